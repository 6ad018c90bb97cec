"""A Trial whose mendrun, guard and script are forks of warm processes."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from forked.client import WarmProcess, can_fork
from harness import MENDRUN, Trial


class WarmProcesses:
    """The two warm processes, for the mendrun that is installed in `python`."""

    def __init__(self, python=sys.executable):
        env = Trial(Path()).env
        del env["TRIAL"], env["MENDRUN_DIR"]
        self.job = WarmProcess(python, "warm_job", env)
        self.supervisor = WarmProcess(python, "warm_supervisor", env, self.job.address)

    def close(self):
        self.supervisor.close()
        self.job.close()


class ForkedTrial(Trial):
    """Forks mendrun, torchrun and `python SCRIPT.py`. Any other command starts cold."""

    def __init__(self, folder, warm):
        super().__init__(folder)
        self._warm = warm

    def beside(self, folder):
        return ForkedTrial(folder, self._warm)

    def spawn(self, command, cwd, env, out, err, **streams):
        is_mendrun = command[: len(MENDRUN)] == MENDRUN
        if streams or not (is_mendrun or can_fork(command)):
            return super().spawn(command, cwd, env, out, err, **streams)
        warm = self._warm.supervisor if is_mendrun else self._warm.job
        command = ["mendrun", *command[len(MENDRUN) :]] if is_mendrun else command
        with open(os.devnull, "rb") as nothing:
            return warm.fork(command, cwd, env, [nothing, out, err])

    def undisturbed(
        self, arguments="train.py", env=(), fired=("fault", "paused"), under_mendrun=False
    ):
        """Runs the script without mendrun, and returns the trial that it ran in.

        That is a new folder with this trial's inputs. The files named in `fired` are there
        already, so the script's `once()` is false and its faults do not strike.
        A script with no seed needs `under_mendrun`, for the random state of this trial's.
        """
        folder = tempfile.mkdtemp(prefix=f"{self.dir.name}-undisturbed-", dir=self.dir.parent)
        plain = self.beside(Path(folder))
        for name, content in {**dict.fromkeys(fired, b""), **self.inputs}.items():
            (plain.dir / name).parent.mkdir(parents=True, exist_ok=True)
            (plain.dir / name).write_bytes(content)
        try:
            if under_mendrun:
                plain.run(f"exec python {arguments}", env=env)
            else:
                plain.run(arguments, launcher=["python"], env=env)
        finally:
            plain.kill_survivors()
        return plain

    def check_clean(self):
        self._warm.job.check_alive()
        self._warm.supervisor.check_alive()
        super().check_clean()

    def survivors(self):
        """A fork shows the warm process's variables, so it is known by its folder."""
        found = super().survivors()
        for warm in (self._warm.job, self._warm.supervisor):
            for process in psutil.Process(warm.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if Path(process.cwd()).is_relative_to(self.dir.resolve()):
                        found.append(process)
        return found
