"""Plays a job's messages to a Monitor, with no process and no clock."""

import math
from functools import cache

from mendrun.job.job import Job
from mendrun.job.launchers import parse_launch
from mendrun.job.program import Program
from mendrun.job.spellings import Vocabulary
from mendrun.monitor.actions import Alarm, Confirm, Send, Usage, Warn
from mendrun.monitor.monitor import Monitor
from mendrun.monitor.starts import KnownSaves
from mendrun.monitor.workers import Worker
from mendrun.policy.load import load_policy
from mendrun.probe.protocol import Exiting, Fingerprint, FirstUpdate, Gone, Hello, Reply, Step

NAN = math.nan
JOB = Job(parse_launch(["torchrun", "train.py"], {}), Program("train.py"), Vocabulary())


@cache
def policy(*settings):
    return load_policy(settings=settings)


def fingerprint(*values, **fields):
    known = dict(optimizer=0, shapes="net", dtypes="fp32", checksum=repr(values), leading=())
    return Fingerprint(values=values, **{**known, "has_state": True, "updates": 20, **fields})


class History:
    def __init__(self, *settings, job=JOB, known=None, **options):
        self.now, self.actions, self._pid = 1.0, [], 100
        self.monitor = Monitor(policy(*settings), job, known or KnownSaves(), self.now, **options)
        self.workers = self.monitor.workers

    def start(self, rank=None, parent=None, program="train.py"):
        self._pid, self.now = self._pid + 1, self.now + 0.01
        env = {} if rank is None else {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        hello = Hello(self._pid, parent.os_pid if parent else 1, program, (), "/job", env)
        worker = Worker(hello, self.now, self._pid)
        worker.is_mended = worker.can_answer = True
        self.workers.add(worker)
        return worker

    def say(self, worker, *messages):
        for message in messages:
            self.actions += self.monitor.on_message(worker, message, self.now)

    def begin(self, worker, model=0, **fields):
        self.say(worker, FirstUpdate(1, model, **{"shapes": "net", **fields}))
        return worker

    def train(self, worker, losses, model=0, seconds=0.1, **fields):
        for loss in losses:
            self.now += seconds
            number = worker.training(model).step + 1
            self.say(worker, Step(number, self.now, loss, model=model, **fields))

    def finish(self, worker):
        self.say(worker, Exiting(), Gone())

    def tick(self, **usage):
        self.actions += self.monitor.on_tick(Usage(**usage), self.now)

    def exit(self, **usage):
        self.actions += self.monitor.on_exit(Usage(**usage))

    def of(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    @property
    def alarm(self):
        """The first, which is the one that ends the attempt."""
        return next((action.diagnosis for action in self.of(Alarm)), None)

    @property
    def warnings(self):
        return " ".join(action.text for action in self.of(Warn))

    @property
    def confirmed(self):
        return [action.text for action in self.of(Confirm)]

    @property
    def replies(self):
        return [send.command for send in self.of(Send) if isinstance(send.command, Reply)]


def training(*settings, losses=(1.0,) * 30, **options):
    """One process that has trained for a while."""
    run = History(*settings, **options)
    worker = run.begin(run.start())
    run.train(worker, losses)
    return run, worker
