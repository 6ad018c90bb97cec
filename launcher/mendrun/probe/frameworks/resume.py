"""Hands the resume point to a framework's training loop, whether or not the script would."""

from __future__ import annotations

import os

from ..context import Probe
from ..hooks import Call
from ..protocol import TrainerStarted


class ResumeArgument:
    """The parameter through which a training loop takes a checkpoint."""

    def __init__(self, probe: Probe, parameter: str) -> None:
        self._probe, self._parameter = probe, parameter
        self.calls = 0

    def fill_in(self, call: Call, output_folder: str) -> bool:
        """Returns whether this call is the one that resumes."""
        self.calls += 1
        self._probe.link.send(TrainerStarted(self.calls))
        resume = self._probe.orders.resume
        if not resume or not resume.in_process:
            return False
        # In a script that trains several models, the checkpoint belongs to just one of them.
        folder = os.path.abspath(output_folder) + os.sep
        is_its = self.calls == 1 if resume.sole else resume.path.startswith(folder)
        is_its = self.calls == resume.call if resume.call else is_its
        if is_its:
            call.set(self._parameter, resume.path)
        elif resume.call and call.get(self._parameter) == resume.path:
            call.set(self._parameter, None)  # the script hands its option to each of its stages
        return is_its
