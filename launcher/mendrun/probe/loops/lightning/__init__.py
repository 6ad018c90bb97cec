"""Saves and restores Lightning's Trainer, under both of its package names."""
