"""The command line: finds the subcommand, and reports errors in its use."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from mendrun import __version__, exits
from mendrun.cli.options import OPTIONS, take_options, torchrun
from mendrun.errors import UsageError, suggestion
from mendrun.text import message

# Each is a module of this package with `main(words) -> int`. It is imported only when it is
# used, so that a launch starts quickly. The row gives its arguments and its purpose for --help.
SUBCOMMANDS = {
    "exec": ("[--mend-*] [--] <any command>", "run deepspeed, accelerate launch, python, bash..."),
    "check": ("[--mend-*] [--] <any command>", "check the hardware and config; launch nothing"),
    "diagnose": ("[--mend-*] [--json] LOG...", "cause and cure from saved logs; - is stdin"),
    "status": ("[RUN_DIR] [--json] [--watch]", "what a running job is doing"),
    "report": ("[RUN_DIR] [--html FILE]", "what happened; the newest run by default"),
    "save": ("[RUN_DIR]", "have a running job write a checkpoint now"),
    "stop": ("[RUN_DIR]", "have it save and end, with no requeue"),
    "policies": ("[--mend-*] [--schema]", "validate, and list the rules in force"),
}
HELP = """\
A drop-in torchrun that names the cause of a failure, mends it and resumes.

usage:
  mendrun [--mend-*] <anything torchrun takes>    run a job
{subcommands}

options:
{options}
  --version             print mendrun's version

examples:
  mendrun --nproc_per_node 8 train.py --fp16
  mendrun --mend-set hang.timeout=10m --nproc_per_node 8 train.py
  mendrun exec deepspeed --num_gpus 8 train.py --deepspeed ds.json
  mendrun diagnose slurm-1234.out
  mendrun report --html report.html

exit codes:
  0 finished and sound, 2 bad option or policy, 75 retry elsewhere or later,
  93 a retry cannot help, 94 restart budget spent, 128+N ended by signal N

Each subcommand has its own --help. For the launcher's options, see torchrun --help.
"""


def main(argv: Sequence[str] | None = None) -> int:
    _prepare_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(words)
    except UsageError as error:
        from mendrun.redaction.redactor import Redactor, named_arguments

        text = Redactor(named_arguments(words)).text(str(error))  # it may quote a setting
        sys.stderr.write(message(text, colour=os.isatty(2)))
        return exits.USAGE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `mendrun report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141


def _prepare_streams() -> None:
    # If one were left closed, the next file to be opened would become the job's stdout.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    # Policies and logs are UTF-8 in every locale, so what mendrun prints of them is too.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _dispatch(words: list[str]) -> int:
    _, rest = take_options(words, {}, leading_only=True)
    first = next(iter(rest), "")
    leading = words[: len(words) - len(rest)]
    if first in ("-h", "--help") or not words:
        print(_help(), end="", file=sys.stdout if words else sys.stderr)
        return exits.SOUND if words else exits.USAGE
    if first == "--version":
        print(f"mendrun {__version__}")
        return exits.SOUND
    if first in SUBCOMMANDS:
        return int(import_module(f"mendrun.cli.{first}").main(leading + rest[1:]))
    if first.isalpha() and not os.path.exists(first):
        raise UsageError(f"{first}: no such script or command; {suggestion(first, SUBCOMMANDS)}")
    from mendrun.cli.exec import start

    options, arguments = take_options(words, os.environ)
    return start([*torchrun(), *arguments], options)


def _help() -> str:
    subcommands = [
        f"  {f'mendrun {name} {arguments}':48}{purpose}"
        for name, (arguments, purpose) in SUBCOMMANDS.items()
    ]
    options = [f"  {f'{flag} {value}':22}{purpose}" for flag, (value, purpose) in OPTIONS.items()]
    return HELP.format(subcommands="\n".join(subcommands), options="\n".join(options))
