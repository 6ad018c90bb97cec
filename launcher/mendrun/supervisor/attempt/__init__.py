"""Follows a running attempt, until none of its processes is left.

`attempt.py` polls all the other parts. `connections.py` reads the probes' messages, and
`dispatch.py` gives them to the monitor and does what it asks. `saves.py` follows the job's saves,
`forwarding.py` passes signals on, and `cluster_monitor.py` keeps in step with the other nodes.
`rescue_driver.py` runs the rules in `mendrun.rescue`, and `rescue_work.py` does what they ask.
`resume_files.py` keeps the job's files safe while it goes to a snapshot's place.
`monitor/endings.py` says when the attempt is over, and `cleanup.py` then ends its processes.
"""
