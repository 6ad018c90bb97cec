"""Has a training loop write a checkpoint that the script did not ask for.

`rescuer.py` obeys the supervisor. `step_boundary.py` knows whether the live state is that
of a finished step, and holds the training thread there. `random_states.py` keeps what would die
with the rank, and `signals.py` puts off a signal until the rescue is over. The writing itself is
the business of a `TrainingLoop`, in `loops/`. `background_copy.py` finishes a timed snapshot.
"""
