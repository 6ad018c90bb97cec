"""Has a restarted job go on with its run in W&B or MLflow. A first attempt is only watched.

The libraries' own variables would not do: they would give one id to every run of every rank, and
a continued run refuses a setting whose value a remedy has changed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import patch_table as table
from ..context import Probe, distributed_rank
from ..hooks import Call, Hook
from ..protocol import TrackerRun
from ..training.script.variables import digest

_WANDB_CHOICES = ("id", "resume_from", "fork_from")
_WANDB_SETTINGS = ("run_id", "resume", "resume_from", "fork_from", "sweep_id")
_CHANGED_TAG = "mendrun.changed."


class Runs:
    """The runs that this process starts in one tracker, and those that it may continue."""

    def __init__(self, probe: Probe, tracker: str) -> None:
        self._probe = probe
        self._tracker = tracker
        self._started: dict[str, TrackerRun] = {}

    def earlier(self, name: object) -> str | None:
        """Finds the run of this name, or else the only open one: a name may hold the time."""
        own = (self._tracker, _process_name())
        runs = [run for run in self._probe.orders.tracker_runs if run[:2] == own]
        if len(runs) > 1 or self._started or any(run.state == "finished" for run in runs):
            runs = [run for run in runs if name and run.label == digest(name)]
        return runs[0].id if len(runs) == 1 and runs[0].id not in self._started else None

    def note(self, run_id: str, name: object) -> None:
        if run_id not in self._started:
            self._probe.rejoin()
            label = digest(name) if name else ""
            self._started[run_id] = TrackerRun(self._tracker, _process_name(), label, run_id)
            self._probe.link.send(self._started[run_id])

    def note_end(self, run_id: str) -> None:
        """Reports that the script itself has ended a run.

        A run is also ended by an exception that passes through it, and at the exit.
        """
        is_by_script = (
            sys.exc_info()[1] is None and sys.modules["threading"].main_thread().is_alive()
        )
        if is_by_script and run_id in self._started:
            self._probe.link.send(self._started[run_id]._replace(state="finished"))


def _process_name() -> str:
    """Names this process by its program and its rank.

    Ranks that a script spawns have no RANK, and may start a run before they join a group.
    """
    rank = os.environ.get("RANK") or distributed_rank()
    multiprocessing = sys.modules.get("multiprocessing")
    if rank is None and multiprocessing and multiprocessing.parent_process():
        rank = multiprocessing.current_process().name
    return f"{os.path.basename(sys.argv[0])}, rank {rank or 0}"


def _through(instead: Hook) -> Callable[[Hook], Hook]:
    """Makes a replacement that gives each Call to `instead`, which makes it."""
    return lambda original: lambda *args, **kwargs: instead(Call(original, args, kwargs))


class WandbRuns:
    """Hooks `wandb.init`."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._runs = Runs(probe, "wandb")
        self._sees_ends = False
        self._note = probe.hooks.guard(self._note_run)
        probe.patcher.wrap(table.WANDB_INIT, replace=_through(self._init))

    def _init(self, call: Call) -> Any:
        is_ours = False
        run = None
        with suppress(Exception):  # as for a run that was deleted: the job gets a new one
            is_ours = not _has_chosen(call)
            if is_ours and (earlier := self._runs.earlier(_wandb_name(call))):
                self._allow_changes()
                run = call.function(*call.args, **{**call.kwargs, "id": earlier, "resume": "allow"})
        if run is None:
            run = call.function(*call.args, **call.kwargs)
        if is_ours:
            self._note(run, call)
        return run

    def _note_run(self, run: Any, call: Call) -> None:
        if isinstance(getattr(run, "id", None), str) and not getattr(run, "disabled", True):
            self._runs.note(run.id, _wandb_name(call))
            if not self._sees_ends:
                self._sees_ends = True
                for row in table.WANDB_ENDS:
                    self._probe.patcher.wrap(row, before=self._finishing, on=type(run))

    def _finishing(self, call: Call) -> None:
        self._runs.note_end(call.args[0].id)

    def _allow_changes(self) -> None:
        """Lets the config change.

        A continued run has the config of the last attempt, and would raise at a new value.
        """
        self._probe.patcher.wrap(
            table.WANDB_SET_CONFIG, before=lambda call: call.set("allow_val_change", True)
        )


def _wandb_name(call: Call) -> object:
    """Returns what tells this run from the job's others.

    Folds often have one name, and a group each.
    """
    parts = tuple(map(call.get, ("name", "group", "job_type")))
    return parts if any(parts) else None


def _has_chosen(call: Call) -> bool:
    """Tells whether the user has said which run to use. Lightning always says `resume="allow"`."""
    settings = call.get("settings") or {}
    settings = settings if isinstance(settings, dict) else vars(settings)
    given = [*map(call.get, _WANDB_CHOICES)]
    for name in _WANDB_SETTINGS:
        given += [settings.get(name), os.environ.get(f"WANDB_{name.upper()}")]
    has_other = any(value not in (None, "", "allow") for value in given)
    return has_other or call.get("resume") not in (None, "allow")


class MlflowRuns:
    """Hooks the client under `start_run` and `MlflowClient`. Given an id, neither creates a run."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._runs = Runs(probe, "mlflow")
        self._note = probe.hooks.guard(self._note_run)
        self._params: dict[str, dict[str, str]] = {}  # of each continued run, by its id
        wrap = probe.patcher.wrap
        wrap(table.MLFLOW_PARAM, before=self._logging_param)
        wrap(table.MLFLOW_BATCH, before=self._logging_batch)
        wrap(table.MLFLOW_END, before=lambda call: self._runs.note_end(call.get("run_id")))
        wrap(table.MLFLOW_CREATE, replace=_through(self._create_run))

    def _create_run(self, call: Call) -> Any:
        run = None
        with suppress(Exception):  # the job gets a new run
            run = self._reopen(call)
        if run is None:
            run = call.function(*call.args, **call.kwargs)
        self._note(run, call)
        return run

    def _reopen(self, call: Call) -> Any:
        client = call.args[0]
        earlier = self._runs.earlier(_run_name(call))
        if earlier is None:
            return None
        info = client.get_run(earlier).info
        if info.lifecycle_stage != "active" or info.experiment_id != str(call.get("experiment_id")):
            return None
        client.store.update_run_info(earlier, _mlflow_status("RUNNING"), None, None)
        run = client.get_run(earlier)
        self._params[earlier] = dict(run.data.params)
        return run

    def _note_run(self, run: Any, call: Call) -> None:
        self._runs.note(run.info.run_id, _run_name(call))

    def _logging_param(self, call: Call) -> None:
        if self._params:
            call.set("value", self._first_value(call, call.get("key"), call.get("value")))

    def _logging_batch(self, call: Call) -> None:
        if self._params and (params := call.get("params")):
            kept = [type(p)(p.key, self._first_value(call, p.key, p.value)) for p in params]
            call.set("params", kept)

    def _first_value(self, call: Call, key: str, value: Any) -> Any:
        """Returns the value that the run has already.

        MLflow raises if a parameter changes, so its new value goes into a tag.
        """
        run_id = call.get("run_id")
        first = self._params.get(run_id, {}).get(key)
        if first is None or first == str(value):
            return value
        with suppress(Exception):
            call.args[0].set_tag(run_id, _CHANGED_TAG + key, value)
        return first


def _run_name(call: Call) -> object:
    return call.get("run_name") or (call.get("tags") or {}).get("mlflow.runName")


def _mlflow_status(name: str) -> Any:
    return sys.modules["mlflow.entities"].RunStatus.from_string(name)
