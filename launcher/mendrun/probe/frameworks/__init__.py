"""Follows the frameworks that make the updates or take the settings, but leave the loop to others.

Each tells `training/steps.py` of its own loss scale and skipped updates, or reports its settings.
"""
