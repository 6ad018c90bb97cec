"""Saves and restores a job's variables at the head of its training loop. That is a snapshot.

| Folder or file | Job |
| --- | --- |
| `start.py` | sets all of this up |
| `source/` | has the job's loops report to `running.py`, by rewriting them as they are imported |
| `running.py` | knows which loops are running, and which pass each is in |
| `calls.py` | tells apart the calls that come to one outermost loop |
| `heads.py` | does what any such loop needs as it begins, and at its heads |
| `plain_hooks.py`, `plain_loop.py` | add to that for a hand-written loop, and start its rescuer |
| `frameworks/` | adds to it for the loops of Trainer and Lightning |
| `state/` | finds, encodes and puts back the job's variables; it knows nothing of loops |
| `job_state.py` | looks at the variables; `data/` and `gradients.py` add what is in none |
| `rnn_dropout.py` | adds the random state that cuDNN keeps for itself |
| `last_head/` | keeps what a snapshot of the last head needs, for a failure in mid-step |
| `writer.py`, `files.py` | make each rank's part, and write and read it |
| `quick_save.py` | writes its tensors to a file in memory |
| `resume.py` | skips to a snapshot's place, and restores it |
| `written_files.py` | keeps the code that then runs again from spoiling a file |
| `repeated_appends.py` | keeps it from adding its lines to a log a second time |
| `output_folders.py` | brings the training's files into a folder that each launch makes anew |

The head of a loop is the moment before it draws its next item, or tests its condition.
"""
