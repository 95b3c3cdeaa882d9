"""Putting questions to a model, and the folder that keeps its answers."""
