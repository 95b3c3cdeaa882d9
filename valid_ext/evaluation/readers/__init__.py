"""Files of records, in whichever layout people keep them."""
