"""What any engine needs of a vision encoder: where it is, and how to read its layers."""
