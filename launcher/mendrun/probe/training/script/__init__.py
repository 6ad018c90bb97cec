"""Reads the user's script: its running loops, its variables, and what its source says of them.

The trail uses this to record the state that a script keeps for itself, and to tell which of it
decides what the job trains. Nothing here runs any of the job's own code.
"""
