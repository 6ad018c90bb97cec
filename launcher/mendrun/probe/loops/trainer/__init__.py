"""Saves and restores the Trainer of transformers, and all that is built on it."""
