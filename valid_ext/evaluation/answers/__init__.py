"""Other scripts' answers, matched to a benchmark's questions."""
