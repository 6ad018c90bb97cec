"""Saves and restores Composer's Trainer."""
