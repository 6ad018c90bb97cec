"""What the subcommands share in reading their arguments."""

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from mendrun.cli.options import OPTIONS, MendOptions, take_options
from mendrun.errors import UsageError, suggestion


class SubcommandParser(argparse.ArgumentParser):
    """Reads one subcommand's arguments. `mend_options` are the `--mend-*` flags that it uses."""

    def __init__(self, name: str, description: str, mend_options: Iterable[str]) -> None:
        super().__init__(prog=f"mendrun {name}", description=description)
        # argparse only lists these in --help. They are read by take_options, as in a launch.
        for flag in mend_options:
            value, purpose = OPTIONS[flag]
            if value:
                self.add_argument(flag, metavar=value, help=purpose)
            else:
                self.add_argument(flag, action="store_true", help=purpose)

    def add_run_folder(self, which: str = "for the newest of them") -> None:
        """Take RUN_DIR. `which` says what a folder of runs stands for."""
        purpose = f"a run folder, or a folder of runs {which}; by default ./.mendrun"
        self.add_argument("folder", nargs="?", type=Path, metavar="RUN_DIR", help=purpose)

    def read(self, words: Sequence[str]) -> tuple[MendOptions, argparse.Namespace]:
        options, rest = take_options(words, os.environ)
        return options, self.parse_intermixed_args(rest)

    def read_command(self, words: Sequence[str]) -> tuple[MendOptions, list[str]]:
        """Read the options before a wrapped command, all of whose words are its own."""
        options, command = take_options(words, os.environ, leading_only=True)
        command = command[1:] if command[:1] == ["--"] else command
        if command[:1] in (["-h"], ["--help"]):
            self.print_help()
            self.exit()
        return options, command

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        hint = f"; {suggestion(unknown[0], self._option_string_actions)}" if unknown else ""
        raise UsageError(f"{self.prog}: {message}{hint}")
