import argparse
import random
from dataclasses import replace

import pytest

from mendrun.job.arguments import edit_arguments, read_arguments
from mendrun.job.configs.discovery import config_names
from mendrun.job.program import Option, Program
from mendrun.job.settings import Setting, matching

VALUED, SWITCHES = ("alpha", "beta_size", "gamma.rate"), ("fast", "quiet")
VALUES = ("1", "-2", "a b", "x=y", "", "é", "${z}")


def parse(args):
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    for name in VALUED:
        parser.add_argument(f"--{name}", dest=name)
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    return vars(parser.parse_args(args))


def random_arguments(rng):
    parts = [["corpus"], *([f"--{name}"] for name in rng.choices(SWITCHES, k=2))]
    for name in rng.choices(VALUED, k=rng.randint(0, 4)):
        value = rng.choice(VALUES)
        parts.append(rng.choice([[f"--{name}", value], [f"--{name}={value}"]]))
    return [word for part in rng.sample(parts, len(parts)) for word in part]


def test_an_edit_sets_one_option_and_is_idempotent():
    rng = random.Random(0)
    for _ in range(500):
        args, name = random_arguments(rng), rng.choice(VALUED + SWITCHES)
        value = rng.choice((True, False) if name in SWITCHES else (*VALUES, None, "--odd"))
        edit = Setting("switch" if name in SWITCHES else "flag", (f"--{name}",), value)
        edited = edit_arguments(args, edit)
        assert parse(edited) == parse(args) | {name: value}, (args, edited)
        assert edit_arguments(edited, edit) == edited


@pytest.mark.parametrize(
    ("args", "edit", "expected"),
    [
        ("fit --lr 1", Setting("flag", ("--x",), 2), "fit --x 2 --lr 1"),
        ("fit", Setting("flag", ("--x",), 2), "fit --x 2"),
        ("--local_rank=0 fit", Setting("flag", ("--x",), 2), "--local_rank=0 fit --x 2"),
        ("c.yml -- --nproc 2", Setting("flag", ("--x",), 2), "c.yml --x 2 -- --nproc 2"),
        ("--opts a=1 --fp16", Setting("override", ("b",), 2), "--opts a=1 b=2 --fp16"),
        ("-b 1 -B 2", Setting("flag", ("-b",), 3), "-b 3 -B 2"),
    ],
)
def test_where_an_edit_goes(args, edit, expected):
    assert " ".join(edit_arguments(args.split(), edit)) == expected


def test_the_last_spelling_of_an_option_counts():
    options = [Option(("-l", "--lr"), "value"), Option(("--amp", "--no-amp"), "switch")]
    settings = read_arguments(["--lr", "1", "--amp", "-l", "2", "--no-amp"], options)
    assert {setting.name: setting.value for setting in settings} == {"lr": "2", "amp": False}


def test_the_first_pattern_decides_and_may_rule_a_name_out():
    settings = [
        Setting("config", tuple(name.split(".")), 1) for name in ("log.size", "a.size", "len")
    ]
    settings.append(replace(settings[2], given=False))
    assert matching(settings, ["len", r"!log\..*", "size"]) == [
        settings[2],
        settings[1],
        settings[3],
    ]


def test_data_sets_and_outputs_are_not_configs():
    args = "a.json --data d.json --save_config o.yaml --ds_config=ds.json -c runs/lr=1/c.yaml"
    names = config_names(Program("t.py", tuple(args.split())))
    assert list(names) == ["a.json", "ds.json", "runs/lr=1/c.yaml"]
