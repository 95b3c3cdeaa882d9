"""Each benchmark's questions and scores."""
