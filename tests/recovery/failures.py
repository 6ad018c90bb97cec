"""Answers a job's failures one after another, as the supervisor's loop does, with no process."""

from dataclasses import replace

from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.recovery.decide import decide
from mendrun.recovery.state import RunState
from mendrun.recovery.types import AttemptResult, Restart, ResumeOptions
from mendrun.remedies.types import Machine
from monitor.history import policy
from remedies.specimens import job, point

MACHINE = Machine(bf16=True, free_port=4000)
OPTIONS = {"--precision": "fp16", "--batch_size": 8, "--grad_accum": 1, "--resume": None}
JOB = job("train.py", OPTIONS, precision="fp16")


def failure(cause, *details, step=25, text="It failed.", **fields):
    diagnosis = Diagnosis(cause, text, "Mend it.", (text,), frozenset(details))
    return AttemptResult(diagnosis, **{"last_step": step, "trained": True, **fields})


def saved(step=20, **fields):
    return ResumeOptions(point(f"/out/ckpt_{step}.pt", step), **fields)


SAVED = saved()


class Run:
    def __init__(self, *settings, job=JOB, machine=MACHINE, **state):
        self.policy, self.machine = policy(*settings), machine
        self.job, self.state = job, RunState(**state)

    def answer(self, result, checkpoints=SAVED, leader=None):
        job = replace(self.job, changes=(), investigation=None)
        if (workers := job.remedies.live.loader_workers) is not None:  # as the probe would report
            job = replace(job, observed=replace(job.observed, loader_workers=workers))
        decision = decide(self.policy, job, result, checkpoints, self.state, self.machine, leader)
        if isinstance(decision, Restart):
            self.job, self.state = decision.job, decision.state
        return decision
