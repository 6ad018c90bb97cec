"""Works with what starts mendrun on a cluster: Slurm, Kubernetes, or ssh for a hostfile.

`tasks.py` finds this task's place among the scheduler's, and `table.py` hands a run that has ended
back to its scheduler, which may requeue it.
"""
