"""Comparisons as Markdown, CSV, LaTeX and HTML."""
