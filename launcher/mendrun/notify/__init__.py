"""Tells others how a job is doing: webhooks, a command, Prometheus and W&B.

`connect.py` joins these to a run's journal. `notices.py` words an event, `notifier.py` delivers it
to the `receivers.py`, and `metrics.py` writes the file for Prometheus.
"""
