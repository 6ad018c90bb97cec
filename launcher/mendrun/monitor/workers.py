"""The job's Python processes, and what their probes have reported."""

import hashlib
import math
import os
import re
from collections import Counter, deque
from collections.abc import Sequence

from mendrun.job.launchers import is_launcher_program
from mendrun.monitor.losses import BadRun, LossRange
from mendrun.probe import protocol
from mendrun.probe.protocol import FirstUpdate, Hello, Message, Step

_MOST_WORKERS = 256
_MOST_MESSAGES = 256  # of one kind, from one process
_RECENT_RATES = 4096
_ROLL_BACK_SECONDS = 60.0


class Training:
    """One model, in one process. Its steps are counted from the start of the attempt."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.first_update = FirstUpdate(None, number)
        self.step = 0
        self.read_step = 0  # the last whose loss is known, which lags on a GPU
        self.bad_run = BadRun()
        self.loss_range = LossRange()
        self.rates: deque[float] = deque(maxlen=_RECENT_RATES)  # up to that of `step`
        self.first_rate = 0.0
        self._times = (0.0, 0.0)  # of its first step and its last
        self.was_main = False
        self.quit_after = -1  # the last step before the script left a loop at a NaN loss
        self.first_checksums: tuple[str, ...] = ()
        self.is_fresh = True  # it began at step 0 in this attempt
        self.has_saved = False
        self.nonfinite_at: int | None = None  # the step at which its weights were found so
        self.may_roll_back_until = 0.0
        self.final_weights: bool | None = None  # whether they were finite at its end

    def see(self, step: Step) -> None:
        if step.updated and step.number > self.step:
            self.rates.extend([math.nan] * min(step.number - self.step - 1, _RECENT_RATES))
            self.rates.append(step.rate)
            if not self.step and math.isfinite(step.rate):
                self.first_rate = step.rate
            self.step, self.final_weights = step.number, None
            self._times = (self._times[0] or step.time, step.time)
        if step.is_read:
            self.read_step = max(self.read_step, step.number)
            self.bad_run.see(step)
            is_back = self.bad_run.since is None and step.number > (self.nonfinite_at or 0)
            if is_back and self.may_roll_back_until:
                self.nonfinite_at, self.may_roll_back_until = None, 0.0

    def see_nonfinite_weights(self, step: int, at_save: bool, now: float) -> None:
        """A script may roll back by itself, but not once it saves such weights."""
        if at_save or self.nonfinite_at is None:
            self.may_roll_back_until = 0.0 if at_save else now + _ROLL_BACK_SECONDS
        self.nonfinite_at = self.nonfinite_at or max(step, 1)

    @property
    def quit_at_nan(self) -> bool:
        """Say whether it has ended at a loss that it did not train on."""
        return self.quit_after >= self.step

    @property
    def seconds_per_step(self) -> float:
        return (self._times[1] - self._times[0]) / max(1, self.step - 1)

    def rate_at(self, step: int) -> float:
        age = self.step - step
        return self.rates[-1 - age] if 0 <= age < len(self.rates) else math.nan


class Worker:
    """A Python process of the job. Launchers and helpers are among them, but do not `train`."""

    def __init__(
        self, hello: Hello, now: float, os_pid: int, ancestors: Sequence[int] = ()
    ) -> None:
        self.hello, self.started = hello, now
        self.os_pid = os_pid  # as the kernel knows it, whatever the process says
        self.ancestors = ancestors
        self.program, self.env = hello.program, hello.env
        self.is_launcher = is_launcher_program(self.program)
        self.rank = number(self.env.get("RANK")) if "LOCAL_RANK" in self.env else None
        self.launch_number = 0  # how many processes of its name the attempt had started before it
        self.is_mended = False  # it was given the attempt's edits
        self.is_helper = False  # a process that trains has started it
        self.is_in_shell_loop = False  # the script that started it will start its program again
        self.was_ended_by_job = False
        self.can_answer = False
        self.trainings: dict[int, Training] = {}
        self.main: Training | None = None  # the model that the script is about, for now
        self.earlier_models = 0  # folds, trials or stages before that one
        self.has_optimizer = False
        self.world_size = 0  # of its process group
        self.leaves_with: str | None = None  # the exception, while it destroys that group
        self.leaves_at = math.inf
        self.trainer_calls = 0
        self.loader_workers = 0
        self.recipe: str | None = None
        self.options: list[protocol.ParserOptions] = []
        self.settings: list[protocol.FrameworkSettings] = []
        self.empty_passes: list[protocol.EmptyPass] = []
        self.first_update: FirstUpdate | None = None
        self.labels_masked: protocol.LabelsMasked | None = None
        self.nan_origin: protocol.NanOrigin | None = None
        self.bad_index: protocol.BadIndex | None = None
        self.rejection: str | None = None
        self.crash: protocol.Crashed | None = None
        self.crash_stacks = ""  # what it wrote at a fatal signal
        self.status: int | None = None
        # The times of its first update, its crash, its interpreter's exit and its end.
        self.updated_at = self.crashed_at = self.exited_at = self.gone_at = math.inf

    def see(self, message: Message, now: float) -> None:
        match message:
            case Step():
                self._see_step(message)
            case FirstUpdate():
                self._see_first_update(message, now)
            case protocol.NonfiniteWeights(model, step, at_save):
                self.training(model).see_nonfinite_weights(step, at_save, now)
            case protocol.FinalWeights(model, _, finite) if model in self.trainings:
                training = self.trainings[model]
                training.final_weights = finite and training.final_weights is not False
            case protocol.OptimizerCreated():
                self.has_optimizer = True
            case protocol.JoinsGroup(world_size):
                self.world_size = world_size
            case protocol.TrainingBegins(by_framework=True):
                self.trainer_calls += 1
            case protocol.QuitAtNan(model, step):
                self.training(model).quit_after = step
            case protocol.LoaderWorkers(workers):
                self.loader_workers = workers
            case protocol.Imported(recipe):
                self.recipe = recipe
            case protocol.ParserOptions() if len(self.options) < _MOST_MESSAGES:
                self.options.append(message)
            case protocol.FrameworkSettings() if len(self.settings) < _MOST_MESSAGES:
                self.settings.append(message)
            case protocol.EmptyPass():
                self.empty_passes.append(message)
            case _:
                self._see_trouble(message, now)

    def _see_trouble(self, message: Message, now: float) -> None:
        match message:
            case protocol.LabelsMasked():
                self.labels_masked = message
            case protocol.NanOrigin() if self.nan_origin is None:
                self.nan_origin = message
            case protocol.BadIndex() if self.bad_index is None:
                self.bad_index = message
            case protocol.ArgumentsRejected(text):
                self.rejection = text
            case protocol.Crashed() if self.crash is None:
                self.crash, self.crashed_at = message, now
                self.rank = self.rank if message.setup.rank is None else message.setup.rank
            case protocol.LeavesGroup(traceback):
                self.leaves_with, self.leaves_at = traceback, now if traceback else math.inf
            case protocol.Exiting():
                self.exited_at = now
            case protocol.Gone(status):
                self.status = self.status if status is None else status
                self.gone_at = now

    def training(self, model: int) -> Training:
        if model not in self.trainings:
            self.trainings[model] = Training(model)
            self.main = self.main or self.trainings[model]
        return self.trainings[model]

    def _see_first_update(self, update: FirstUpdate, now: float) -> None:
        training = self.training(update.model)
        training.first_update = update
        training.first_checksums = tuple(each.checksum for each in update.fingerprints)
        if self.first_update is None:
            self.first_update, self.updated_at = update, now
            self.rank = self.rank if update.setup.rank is None else update.setup.rank
        main = self.main or training
        if not update.beside_earlier or update.shapes == main.first_update.shapes:
            self.promote(training)

    def _see_step(self, step: Step) -> None:
        training = self.training(step.model)
        training.see(step)
        main = self.main
        if main and main is not training and step.is_read:
            if training.number < main.number or training.step > max(main.step, 100):
                self.promote(training)
        elif len(self.trainings) > _MOST_MESSAGES:  # throwaway models, such as linear probes
            self.trainings = {training.number: training}

    def promote(self, training: Training) -> None:
        """It is the main model now. If it was that before, the one in between was a throwaway."""
        main, self.main = self.main, training
        if main and main is not training:
            main.was_main = True
            is_alike = main.first_update.shapes == training.first_update.shapes
            if training.number < main.number:
                self.earlier_models = max(0, self.earlier_models - 1)
            elif is_alike or main.has_saved:
                self.earlier_models += 1

    @property
    def step(self) -> int:
        return self.main.step if self.main else 0

    @property
    def trains(self) -> bool:
        return bool(self.main or self.has_optimizer)

    @property
    def is_alive(self) -> bool:
        return self.gone_at == math.inf

    @property
    def is_exiting(self) -> bool:
        return self.exited_at < math.inf

    @property
    def died_unseen(self) -> bool:
        """It ended abruptly, and its parent took its status before mendrun could read it."""
        return self.status is None and not (
            self.is_alive or self.is_exiting or self.was_ended_by_job
        )

    @property
    def failed(self) -> bool:
        return bool(self.crash or (self.status and not self.was_ended_by_job))

    @property
    def args(self) -> tuple[str, ...]:
        return tuple(a for a in self.hello.args if not re.match(r"--local[-_]rank=", a))

    @property
    def stage(self) -> str:
        """Tells apart the trainings that one shell script runs."""
        return hashlib.sha256(ascii((self.program, self.args)).encode()).hexdigest()[:16]

    @property
    def has_finished(self) -> bool:
        has_exited = self.is_exiting and not self.is_alive
        return bool(self.step and has_exited and not self.failed)

    @property
    def label(self) -> str:
        return "the job" if self.rank is None else f"rank {self.rank}"


class Workers:
    """The processes of one attempt, and which of them are its ranks."""

    def __init__(self) -> None:
        self.all: list[Worker] = []
        self.by_pid: dict[int, Worker] = {}  # as each process knows its own
        self.bases: dict[int, int] = {}  # the step that each model resumed at
        self._launches: Counter[tuple[str, str]] = Counter()
        self.some_unprobed = False  # a Python process of the job was seen without a probe

    def add(self, worker: Worker) -> None:
        self.all.append(worker)
        worker.launch_number = self._launches[process_name(worker.hello)]
        self._launches[process_name(worker.hello)] += 1
        self.by_pid[worker.hello.pid] = worker
        worker.is_helper = self._is_helper(worker)

    def see(self, worker: Worker, message: Message, now: float) -> None:
        worker.see(message, now)
        if isinstance(message, Step):
            return
        if isinstance(message, FirstUpdate):
            for each in self.all:
                each.is_helper = self._is_helper(each)
        elif isinstance(message, protocol.SentSignal) and not worker.is_launcher:
            child = self.by_pid.get(message.pid)
            if child and (worker.os_pid in child.ancestors or self.parent(child) is worker):
                child.was_ended_by_job = True
        elif isinstance(message, protocol.Reaped) and message.pid in self.by_pid:
            self.by_pid[message.pid].status = message.status
        elif isinstance(message, protocol.Gone):
            self._forget_if_idle(worker)

    def _is_helper(self, worker: Worker) -> bool:
        """Lightning's first rank starts the others, so a child with a rank of its own is none."""
        return any(
            other.first_update is not None
            and (other.os_pid in worker.ancestors or other is self.parent(worker))
            and worker.rank in (None, other.rank)
            and worker.env.get("LOCAL_RANK", "0") == other.env.get("LOCAL_RANK", "0")
            for other in self.all
        )

    def _forget_if_idle(self, worker: Worker) -> None:
        """Loaders and shells start short-lived processes without end."""
        parent = self.parent(worker)
        is_child = parent is not None and not parent.is_launcher and not worker.failed
        if worker not in self.ranks and (is_child or len(self.all) > _MOST_WORKERS):
            self.all.remove(worker)
            self.by_pid.pop(worker.hello.pid, None)

    def driver_of(self, worker: Worker) -> Worker | None:
        """The job's own program that started it, as Ray does, where that is no launcher or rank."""
        by_pid = {other.os_pid: other for other in self.all}
        above = [by_pid[pid] for pid in worker.ancestors if pid in by_pid]
        if any(other.is_launcher or other.step for other in above):
            return None
        return next((other for other in above if other.rank is None), None)

    def parent(self, worker: Worker) -> Worker | None:
        return self.by_pid.get(worker.hello.parent)

    @property
    def ranks(self) -> list[Worker]:
        """The workers proper, lowest rank first. Of a script's several launches, the latest."""
        found = [w for w in self.all if not w.is_helper and (w.trains or self._is_rank(w))]
        latest = [worker for worker in found if not self._is_superseded(worker, found[-1])]
        return sorted(latest, key=lambda worker: worker.rank or 0)

    def _is_superseded(self, worker: Worker, newest: Worker) -> bool:
        parent = self.parent(worker)
        same_launch = parent is not None and parent.is_launcher and parent is self.parent(newest)
        return worker.gone_at < newest.started and not same_launch

    def _is_rank(self, worker: Worker) -> bool:
        """A launcher's child. A rank's own children inherit its variables, and are not."""
        if worker.is_launcher or worker.rank is None or worker.program == "-c":
            return False
        parent = self.parent(worker)
        return parent is None or parent.is_launcher or parent.rank is None

    @property
    def main(self) -> list[Worker]:
        """The ranks; or, where none got as far as training, whatever ran in their place."""
        others = [worker for worker in self.all if not worker.is_launcher]
        return self.ranks or [w for w in others if w.failed] or others[:1]

    @property
    def living(self) -> list[Worker]:
        return [worker for worker in self.main if worker.is_alive]

    @property
    def lead(self) -> Worker | None:
        """The process whose arguments are the job's. Spawned ranks take them from their parent."""
        lead = next(iter(self.main), None)
        while lead and lead.program == "-c" and self.parent(lead):
            lead = self.parent(lead)
        return lead

    def finished_before(self, worker: Worker) -> list[Worker]:
        """The trainings that ran to their end before this process. Empty if any other has not."""
        others = [
            w for w in self.all if w.trains and not w.is_helper and w.started < worker.started
        ]
        is_over = all(w.has_finished and w.gone_at <= worker.started for w in others)
        return others if is_over else []

    def base_of(self, training: Training) -> int:
        return self.bases.get(training.number, 0)

    @property
    def position(self) -> tuple[int, int]:
        """The main model, and the step of the run that it has reached."""
        trainings = [worker.main for worker in self.main if worker.main]
        if not trainings:
            return next(iter(self.bases.items()), (0, 0))
        furthest = max(trainings, key=lambda training: (training.number, training.step))
        return furthest.number, self.base_of(furthest) + furthest.step

    def has_reached(self, model: int, step: int) -> bool:
        trainings = [worker.trainings[model] for worker in self.all if model in worker.trainings]
        return any(self.base_of(training) + training.step >= step for training in trainings)

    def note_save(self, model: int) -> None:
        """A newer model whose state is saved is the one that the script is about."""
        for worker in self.ranks:
            if training := worker.trainings.get(model):
                training.has_saved = True
                if worker.main and model > worker.main.number:
                    worker.promote(training)

    def has_read_loss_after(self, model: int, step: int) -> bool:
        """On every rank; or the ranks have moved on to another model."""
        mains = [worker.main for worker in self.ranks if worker.main]
        return bool(mains) and all(
            main.number != model or self.base_of(main) + main.read_step > step for main in mains
        )


def process_name(hello: Hello) -> tuple[str, str]:
    """Its program and its rank. Lightning starts its other ranks by the script's absolute path."""
    return os.path.basename(hello.program), hello.env.get("RANK", hello.env.get("LOCAL_RANK", ""))


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
