"""Reports the settings that the script accepts, and those that reach its framework.

A remedy can then name the script's own option. Where a setting is written in the code,
`framework_settings.py` changes it on its way into the framework.
"""
