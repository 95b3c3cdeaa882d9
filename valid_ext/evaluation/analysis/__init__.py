"""Choosing a method's settings, and looking into its layers and steps."""
