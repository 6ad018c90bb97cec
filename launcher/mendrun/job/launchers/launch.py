"""A command taken apart into launcher, launcher options, script and script arguments."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from mendrun.job.launchers.launcher import Launcher
from mendrun.job.launchers.syntax import read_options
from mendrun.job.launchers.topology import Topology


@dataclass(frozen=True)
class Launch:
    """One command, split into the launcher, its options, the script and the script's arguments."""

    launcher: Launcher
    head: tuple[str, ...]
    flags: tuple[str, ...]  # as typed, with any `--` before the script
    program: str | None
    is_module: bool
    args: tuple[str, ...]
    defaults: tuple[tuple[str, str], ...] = ()  # options that torchrun takes from PET_* variables
    default_config: str = ""  # the file that accelerate reads when it is given none
    program_in_flags: bool = False  # python -mpackage

    @property
    def command(self) -> tuple[str, ...]:
        program = () if self.program is None or self.program_in_flags else (self.program,)
        return (*self.head, *self.flags, *program, *self.args)

    def option(self, name: str) -> str | None:
        """A launcher option by its name with underscores. A switch that is on gives "1"."""
        return self._options.get(name)

    def with_option(self, name: str, value: str | None) -> "Launch":
        """Set an option, however it was typed. "" sets a switch; None removes the flag, which
        leaves a PET_* variable in force. A command with no launcher has no options to set."""
        syntax = self.launcher.syntax
        if syntax is None:
            return self
        options = read_options(syntax, self.flags)
        flags = [word for option in options if option.name != name for word in option.words]
        if value is not None:
            flags.append(syntax.format(name, value))
        if self.flags[-1:] == ("--",):
            flags.append("--")
        changed = replace(self, flags=tuple(flags))
        return replace(changed, is_module=bool(changed.option("module")))

    def with_args(self, args: Iterable[str]) -> "Launch":
        return replace(self, args=tuple(args))

    def with_port(self, port: int) -> "Launch":
        """Meet on another port. Unchanged where no option decides it, as with --standalone."""
        if self._topology.port_option is None:
            return self
        name, prefix = self._topology.port_option
        return self.with_option(name, f"{prefix}{port}")

    def with_node_rank(self, rank: int) -> "Launch":
        return self.with_option(self.launcher.node_rank_option, str(rank))

    def without_restarts(self) -> "Launch":
        """Turn the launcher's own restarts off, since mendrun does the restarting."""
        name = self.launcher.restarts_option
        return (
            self.with_option(name, "0") if name and self.max_restarts not in (None, "0") else self
        )

    def with_precision(self, name: str | None) -> "Launch":
        """Change the precision, if the command gives the launcher one. None changes nothing."""
        option = self.launcher.precision_option
        if not (name and option and self.precision):
            return self
        return self.with_option(option, "no" if name == "fp32" else name)

    def for_attempt(self, number: int) -> "Launch":
        """Give each later attempt of a job on several nodes a rendezvous id of its own.

        A rendezvous that the launcher does not host outlives an attempt, and refuses its id again.
        """
        option = self.launcher.run_id_option
        if not option or self.endpoint is not None or number <= 1:
            return self
        return self.with_option(option, f"{self.option(option) or 'none'}-{number}")

    @property
    def max_restarts(self) -> str | None:
        """How often the launcher is told to restart the workers, as typed."""
        option = self.launcher.restarts_option
        return self.option(option) if option else None

    @property
    def precision(self) -> str | None:
        """The precision that the launcher is told to use, as typed."""
        option = self.launcher.precision_option
        return self.option(option) if option else None

    @property
    def nnodes(self) -> tuple[int, int]:
        return self._topology.nnodes

    @property
    def has_spare_rank(self) -> bool:
        """Say whether the command gives this node a rank beyond the job's nodes."""
        return (self.node_rank or 0) >= self.nnodes[1] > 1

    @property
    def local_ranks(self) -> int | None:
        """Workers on this node; None where the launcher counts devices, or it is unknown."""
        return self._topology.local_ranks

    @property
    def node_rank(self) -> int | None:
        return self._topology.node_rank

    @property
    def endpoint(self) -> tuple[str, int] | None:
        """The fixed host and port to bind or join; None for a free port, or an unknown one."""
        return self._topology.endpoint

    @property
    def visible_devices(self) -> str | None:
        """What the launcher puts in place of the user's CUDA_VISIBLE_DEVICES, if anything."""
        return self._topology.visible_devices

    @property
    def wants_help(self) -> bool:
        return bool(self.option("help"))

    @property
    def hides_output(self) -> bool:
        """Whether some worker's output never reaches the launcher's stdout and stderr."""
        return self.launcher.hides_output(self.option)

    @cached_property
    def _options(self) -> dict[str, str]:
        syntax = self.launcher.syntax
        typed = read_options(syntax, self.flags) if syntax else []
        return dict(self.defaults) | {option.name: option.value for option in typed}

    @cached_property
    def _topology(self) -> Topology:
        return self.launcher.topology(self.option, self.default_config)
