"""Saves and restores a training loop that is written by hand. Such a save is a snapshot.

| Folder or file | Job |
| --- | --- |
| `source/` | has the job's loops report to `running.py`, by rewriting them as they are imported |
| `running.py` | knows which loops are running, and which pass each is in |
| `state/` | finds, encodes and puts back the job's variables; it knows nothing of loops |
| `hooks.py` | decides at which heads a snapshot can be taken, and starts the rescuer |
| `loop.py` | is the `TrainingLoop`, which writes a snapshot |
| `last_head/` | keeps what a snapshot of the last head needs, for a failure in mid-step |
| `job_state.py` | looks at the variables; `positions.py` and `gradients.py` add what is in none |
| `resume.py` | skips to a snapshot's place, and restores it |
| `written_files.py` | keeps the code that then runs again from spoiling a file |
| `files.py` | reads and writes a rank's part |

The head of a loop is the moment before it draws its next item, or tests its condition.
"""
