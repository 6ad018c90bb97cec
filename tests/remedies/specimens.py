"""Jobs as the supervisor knows them after one attempt, and what a relaunch of them would read."""

import argparse
import json
import shlex
import tempfile
from pathlib import Path

import yaml

from mendrun.job.configs.copies import write_copies
from mendrun.job.configs.discovery import with_configs
from mendrun.job.job import Job, Observed
from mendrun.job.launchers import parse_launch
from mendrun.job.program import Option, Program
from mendrun.job.spellings import Vocabulary
from mendrun.probe.options.parsers import describe
from mendrun.remedies.resume import ResumePoint

VOCABULARY = Vocabulary()
SWITCH = {"action": "store_true"}
NEGATABLE = {"action": argparse.BooleanOptionalAction}
# As HfArgumentParser declares a bool.
HF_BOOL = {"type": lambda w: w.lower() in ("true", "1"), "nargs": "?", "const": True}
HF = {
    "--fp16": HF_BOOL | {"default": False},
    "--bf16": HF_BOOL | {"default": False},
    "--per_device_train_batch_size": 8,
    "--per_device_eval_batch_size": 8,
    "--gradient_accumulation_steps": 1,
    "--eval_accumulation_steps": None,
    "--resume_from_checkpoint": None,
    "--deepspeed": None,
}


def parser_of(options):
    """Each key is an option's flags. Its value is the default, or add_argument's keywords."""
    parser = argparse.ArgumentParser()
    for flags, spec in options.items():
        plain = {"default": spec, "type": int if isinstance(spec, int) else str}
        parser.add_argument(*flags.split(), **(spec if isinstance(spec, dict) else plain))
    return parser


def job(command, options=None, *, files=None, live=None, in_config=False, ranks=2, **observed):
    """Writes `files` into the working directory. `command` is a worker's."""
    for name, content in (files or {}).items():
        Path(name).write_text(json.dumps(content) if name.endswith(".json") else content)
    name, *args = shlex.split(command)
    reported = [describe(action) for action in parser_of(options)._actions] if options else []
    known = tuple(Option(*option) for option in reported)
    program = Program(name, tuple(args), str(Path.cwd()), known, in_config, settings=live or {})
    launch = parse_launch(["torchrun", f"--nproc_per_node={ranks}", name, *args], {})
    return Job(launch, with_configs(program), VOCABULARY, Observed(**{"seen": True} | observed))


def trainer(**values):
    """What the probe reports of TrainingArguments."""
    defaults = {"fp16": False, "bf16": False, "fp16_full_eval": False, "bf16_full_eval": False}
    return {"TrainingArguments": defaults | values}


def point(path="/out/ckpt_20.pt", step=20, **fields):
    return ResumePoint(Path(path), (Path(path),), step, **fields)


class Relaunch:
    def __init__(self, mended):
        rewrite = write_copies(mended, Path(tempfile.mkdtemp(dir=".")).absolute())
        self.args = list(rewrite.arguments(mended.program.args))
        self.copies = dict(rewrite.copies)
        self.live = {edit.label(): edit.value for edit in rewrite.of_kind("live")}
        self.variables = {edit.key[0]: edit.value for edit in rewrite.of_kind("variable")}

    @property
    def line(self):
        """The arguments, with a copied config as copy:NAME."""
        line = shlex.join(self.args)
        for name, copy in self.copies.items():
            line = line.replace(copy, f"copy:{name}")
        return line

    def config(self, name):
        return yaml.safe_load(Path(self.copies.get(name, name)).read_text())
