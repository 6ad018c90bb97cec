"""Follows the data that a training reads: its loaders, its position, and its first input."""
