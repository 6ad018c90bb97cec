"""Runs jobs as forks of a warm process, so that no case waits for torch's imports.

| File | Job |
| --- | --- |
| `client.py` | starts a warm process, and asks it for forks |
| `server.py` | the loop of a warm process |
| `warm_job.py` | the warm process that has the probe and the libraries, and becomes a script |
| `warm_supervisor.py` | the warm process that has mendrun, and becomes the command |
| `recording.py` | the `probe` fixture: a script, the real probe, and a link that records |
| `trial.py` | the `trial` fixture: the real supervisor and guard over forked scripts |

A fork differs from a cold start as a standby worker does, and in these ways:

- The libraries are imported before the script's first line, without the case's own variables.
- `/proc/PID/cmdline`, `/proc/PID/environ` and the seed of `hash` are the warm process's.
- A frame of `<string>` lies below the script's.
- Until mendrun seeds them, generators start from a state that depends only on how many scripts the
  trial has launched.
"""
