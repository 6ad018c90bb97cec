"""Rewrites the loops that may train, as their file is imported or run. No file is changed."""
