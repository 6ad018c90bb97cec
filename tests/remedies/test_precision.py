from dataclasses import replace

import pytest

from mendrun.errors import CannotApply
from mendrun.job.configs.discovery import with_configs
from mendrun.job.launchers import parse_launch
from mendrun.remedies.precision import current_precision, set_precision
from remedies.specimens import HF, NEGATABLE, SWITCH, Relaunch, job, parser_of, trainer

PAIR = {"--fp16": SWITCH, "--bf16": SWITCH}
MIXED = {"--mixed_precision": {"choices": ["no", "fp16", "bf16"]}}
NEGATABLE_PAIR = {"--fp16": NEGATABLE | {"default": True}, "--bf16": NEGATABLE}
TRUTHY = {"--fp16": {"type": bool}, "--bf16": {"type": bool}}
AMP = {"--amp": SWITCH, "--amp-dtype": "float16"}


def mended(failed, new):
    return Relaunch(set_precision(failed, new))


@pytest.mark.parametrize(
    ("given", "options", "bf16", "fp32"),
    [
        ("--fp16", PAIR, "--bf16", ""),
        ("--fp", PAIR, "--bf16", ""),
        ("--use_fp16", {"--use_fp16": SWITCH, "--use_bf16": SWITCH}, "--use_bf16", ""),
        ("--half", {"--half": SWITCH, "--bf16": SWITCH}, "--bf16", ""),
        ("--half", {"--half": SWITCH}, "--half", ""),
        ("--half", {"--fp16 --half": SWITCH, "--bf16": SWITCH}, "--bf16", ""),
        ("--amp", {"--amp": SWITCH}, "--amp", "--amp"),
        ("--amp", AMP, "--amp-dtype bfloat16 --amp", "--amp-dtype float32 --amp"),
        ("--mixed_precision fp16", MIXED, "--mixed_precision bf16", "--mixed_precision no"),
        ("--dtype=float16", {"--dtype": None}, "--dtype=bfloat16", "--dtype=float32"),
        ("-p FP16", {"-p --precision": None}, "-p BF16", "-p FP32"),
        ("--prec 16-true", {"--precision": None}, "--prec bf16-true", "--prec 32-true"),
        ("", {"--precision": "fp16"}, "--precision bf16", "--precision fp32"),
        ("--amp fp16", {"--amp": {"choices": ["off", "fp16"]}}, "--amp fp16", "--amp off"),
        ("--fp16 False", TRUTHY, "--bf16 true --fp16 ''", "--fp16 ''"),
        ("--fp16 1", {"--fp16": 0, "--bf16": 0}, "--bf16 1 --fp16 0", "--fp16 0"),
        ("--fp16 yes", {"--fp16": "no", "--bf16": "no"}, "--bf16 yes --fp16 no", "--fp16 no"),
        ("", NEGATABLE_PAIR, "--bf16 --no-fp16", "--no-fp16"),
        ("--fp16 --no-bf16", NEGATABLE_PAIR, "--no-fp16 --bf16", "--no-fp16 --no-bf16"),
        ("--fp16", HF, "--bf16 True --fp16 False", "--fp16 False"),
    ],
)
def test_flags_change_in_a_way_that_their_parser_takes(given, options, bf16, fp32):
    failed = job(f"train.py {given}", options, precision="fp16")
    for new, expected in (("bf16", bf16), ("fp32", fp32)):
        relaunch = mended(failed, new)
        assert relaunch.line == expected
        parser_of(options).parse_args(relaunch.args)
        assert set_precision(failed, new).remedies.live.precision == ("fp16", new)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("trainer.precision=16 lr=1", "trainer.precision=bf16 lr=1"),
        ("+trainer.precision=16-mixed", "+trainer.precision=bf16-mixed"),
        ("--set train.dtype=float16", "--set train.dtype=bfloat16"),
        ("--verbose amp.dtype=fp16", "--verbose amp.dtype=bf16"),
        ("fp16=true bf16=false", "fp16=false bf16=true"),
    ],
)
def test_overrides(given, expected):
    assert mended(job(f"train.py {given}", precision="fp16"), "bf16").line == expected


@pytest.mark.parametrize(
    "text",
    [
        "cache_dtype: float16",
        "data: {dtype: float16}",
        "export: {fp16: true}",
        "precision: 16",
        "metrics: {precision: half}",
        "matmul_precision: high",
        "fp16: true",  # nothing shows that it would read a bf16 key
    ],
)
def test_what_may_mean_something_else_is_left_to_the_probe(text):
    changed = set_precision(
        job("train.py c.yaml", files={"c.yaml": text}, precision="fp16"), "bf16"
    )
    assert changed.edits == ()
    assert changed.changes == ("precision fp16 -> bf16 (in-process)",)


def test_a_bare_16_changes_once_lightning_is_seen_to_get_it():
    files, live = {"c.yaml": "precision: 16"}, {"Trainer": {"precision": 16}}
    failed = job("train.py c.yaml", files=files, live=live, precision="fp16")
    assert mended(failed, "bf16").config("c.yaml") == {"precision": "bf16"}
    assert mended(failed, "fp32").config("c.yaml") == {"precision": 32}


def test_a_yaml_and_the_deepspeed_config_that_it_names_change_together():
    files = {
        "c.yaml": "fp16: true\ndeepspeed: ds.json\n",
        "ds.json": {"fp16": {"enabled": True, "loss_scale": 0}},
    }
    failed = job("t.py c.yaml", HF, files=files, in_config=True, live=trainer(fp16=True))
    relaunch = mended(failed, "bf16")
    assert relaunch.line == "copy:c.yaml"
    copy = relaunch.copies["ds.json"]
    assert relaunch.config("c.yaml") == {"fp16": False, "bf16": True, "deepspeed": copy}
    assert relaunch.config("ds.json") == {
        "fp16": {"enabled": False, "loss_scale": 0},
        "bf16": {"enabled": True},
    }


@pytest.mark.parametrize(
    ("before", "bf16"),
    [
        ({"fp16": {"enabled": "auto"}}, "auto"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": False}}, "auto"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, "auto"),
        ({"bf16": {"enabled": False}}, True),
    ],
)
def test_deepspeed_goes_on_agreeing_with_trainer(before, bf16):
    files, live = {"ds.json": before}, trainer(fp16=True)
    failed = job("t.py --fp16 --deepspeed ds.json", HF, files=files, live=live)
    assert mended(failed, "bf16").config("ds.json") == before | {"bf16": {"enabled": bf16}}


def test_deepspeeds_autocast_is_turned_off_for_fp32():
    files = {"ds.json": {"torch_autocast": {"enabled": True, "dtype": "float16"}}}
    failed = job("t.py --deepspeed_config ds.json --teacher-model-fp16", files=files)
    bf16, fp32 = mended(failed, "bf16"), mended(failed, "fp32")
    assert bf16.config("ds.json")["torch_autocast"] == {"enabled": True, "dtype": "bfloat16"}
    assert fp32.config("ds.json")["torch_autocast"]["enabled"] is False
    assert bf16.line == fp32.line == "--deepspeed_config copy:ds.json"


def test_a_deepspeed_dict_in_the_script_is_changed_in_process():
    failed = job("t.py", live={"DeepSpeed": {"fp16.enabled": True}}, precision="fp16")
    expected = {"DeepSpeed fp16.enabled": False, "DeepSpeed bf16.enabled": True}
    assert mended(failed, "bf16").live == expected


def test_accelerates_config_file_is_outvoted_through_its_variables():
    failed = job("t.py", files={"ds.json": {"fp16": {"enabled": True}}}, precision="fp16")
    variables = {
        "ACCELERATE_MIXED_PRECISION": "fp16",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json",
    }
    failed = replace(failed, program=with_configs(replace(failed.program, variables=variables)))
    relaunch = mended(failed, "fp32")
    assert list(relaunch.variables.values()) == ["no", relaunch.copies["ds.json"]]


def test_accelerates_flag_declares_the_precision_before_any_run():
    launch = parse_launch(["accelerate", "launch", "--mixed_precision", "fp16", "t.py"], {})
    assert current_precision(replace(job("t.py"), launch=launch)) == "fp16"


@pytest.mark.parametrize(
    ("given", "text", "expected"),
    [
        ("precision=bf16", "precision: fp16", "bf16"),
        ("", "amp: {enabled: false, dtype: float16}", None),
        ("", "amp: {enabled: true, dtype: float16}", "fp16"),
    ],
)
def test_only_what_is_heeded_declares_a_precision(given, text, expected):
    assert current_precision(job(f"t.py c.yaml {given}", files={"c.yaml": text})) == expected


def test_before_any_run_the_twin_of_fp16_is_a_guess():
    assert mended(job("t.py --fp16 --lr 1", seen=False), "bf16").line == "--bf16 --lr 1"


def test_both_on_leaves_one():
    assert mended(job("t.py --fp16 --bf16", PAIR), "bf16").line == "--bf16"


def test_leaving_fp32_keeps_the_parts_that_are_exact_on_purpose():
    failed = job("t.py --reduce_dtype float32 --dtype float32", precision="fp32")
    assert mended(failed, "bf16").line == "--reduce_dtype float32 --dtype bfloat16"
    assert mended(job("t.py", PAIR, precision="fp32"), "bf16").line == "--bf16"


def test_a_second_remedy_still_replaces_what_the_script_hard_codes():
    once = set_precision(job("t.py", precision="fp16"), "bf16")
    once = replace(once, observed=replace(once.observed, precision="bf16"))
    assert set_precision(once, "fp32").remedies.live.precision == ("fp16", "fp32")


@pytest.mark.parametrize(
    ("observed", "why"),
    [({"precision": "bf16"}, "bf16 already"), ({"probed": False}, "no setting")],
)
def test_with_nothing_to_change_it_says_why(observed, why):
    with pytest.raises(CannotApply, match=why):
        set_precision(job("t.py --lr 1", **observed), "bf16")
