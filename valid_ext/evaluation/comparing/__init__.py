"""Methods set against each other on the same questions."""
