from dataclasses import replace

import pytest

from mendrun.errors import CannotApply
from mendrun.job.job import Observed, ResumeWay
from mendrun.job.program import Program
from mendrun.remedies.resume import resume_from
from monitor.history import JOB
from remedies.specimens import HF, NEGATABLE, SWITCH, Relaunch, job, parser_of, point

PATH = "/out/ckpt_20.pt"


def resumed(failed, at=None, template=None, form=0):
    return Relaunch(resume_from(failed, at or point(), template, form))


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        ("", {"--resume": None}, f"--resume {PATH}"),
        ("--resume /out/ckpt_10.pt", {"--resume": None}, f"--resume {PATH}"),
        ("-r old.pt", {"-r --resume": None}, f"-r {PATH}"),
        ("--res=old.pt", {"--resume": None}, f"--res={PATH}"),
        ("", {"--resume": SWITCH}, "--resume"),
        ("--no-resume", {"--resume": NEGATABLE}, "--resume"),
        ("", {"--resume": 0}, "--resume 1"),
        ("", {"--resume": {"choices": ["never", "auto"]}}, "--resume auto"),
        ("--resume latest", {"--resume": None}, "--resume latest"),
        ("--resume out", {"--resume": None}, "--resume /out"),
        ("", {"--resume_dir": None}, "--resume_dir /out"),
        ("", {"--resume": SWITCH, "--resume_path": None}, f"--resume_path {PATH} --resume"),
        ("", {"--auto_resume": SWITCH, "--resume": None}, f"--resume {PATH}"),
        ("--load base.pt", {"--load": None, "--resume": None}, f"--resume {PATH} --load base.pt"),
        ("--load out/ckpt_5.pt", {"--load": None, "--resume": None}, f"--load {PATH}"),
        ("", {"--checkpoint": None}, f"--checkpoint {PATH}"),
        ("--ckpt_path out/ckpt_5.pt", {"--ckpt_path": None}, f"--ckpt_path {PATH}"),
        ("--init_from=scratch", {"--init_from": None}, "--init_from=resume"),
        ("", {"--mode": {"choices": ["train", "resume"]}}, "--mode resume"),
    ],
)
def test_flags(given, options, expected):
    relaunch = resumed(job(f"t.py {given}", options))
    assert relaunch.line == expected
    parser_of(options).parse_args(relaunch.args)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ("--checkpoint out/ckpt_20.pt", {"--checkpoint": None}),  # where it saves
        ("", {"--ckpt_path": "model.pt"}),
        ("", {"--checkpoint": NEGATABLE}),  # activation checkpointing
        ("", {"--restart": SWITCH}),  # from scratch
        ("", {"--restart": 10}),  # a schedule's period
        ("--init_from=gpt2 --mode train", None),
        ("wandb.resume=allow tokenizer.load=t.json data.load_path=d", None),
    ],
)
def test_settings_that_only_look_like_a_resume_are_left_alone(given, options):
    resume = resume_from(job(f"t.py {given}", options), point(), None).resume
    assert (resume.edits, resume.told) == ((), False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resume: null\nwandb: {resume: allow}", {"resume": PATH, "wandb": {"resume": "allow"}}),
        ("checkpoint: {resume_from: old.pt}", {"checkpoint": {"resume_from": PATH}}),
        ("train:\n  resume: false", {"train": {"resume": True}}),
        ("resume: false\nresume_path: ''", {"resume": True, "resume_path": PATH}),
    ],
)
def test_configs(text, expected):
    assert resumed(job("t.py --config c.yaml", files={"c.yaml": text})).config("c.yaml") == expected


def test_no_older_point_is_left_in_the_config_or_in_an_override():
    relaunch = resumed(job("t.py c.yaml resume=b.pt", files={"c.yaml": "resume: a.pt"}))
    assert relaunch.line == f"copy:c.yaml resume={PATH}"
    assert relaunch.config("c.yaml") == {"resume": PATH}


def test_a_path_that_hydra_would_refuse_is_quoted():
    relaunch = resumed(job("t.py ckpt_path=null"), point("/out/epoch=1-step=20.ckpt"))
    assert relaunch.args == ["ckpt_path='/out/epoch=1-step=20.ckpt'"]


def test_deepspeed_is_given_the_parent_folder():
    at = point("/out/global_step20", format="deepspeed")
    assert resumed(job("t.py", {"--load": None}), at).line == "--load /out"


def test_other_forms_are_offered_until_they_run_out():
    failed = job("t.py", {"--resume": SWITCH, "--checkpoint": None})
    assert resume_from(failed, point(), None).resume.other_forms
    assert resumed(failed, form=1).line == f"--checkpoint {PATH} --resume"
    assert not resume_from(failed, point(), None, 1).resume.other_forms


def test_a_later_resume_replaces_an_earlier_one():
    once = resume_from(job("t.py", {"--resume": None}), point(), None)
    assert resumed(once, point("/out/ckpt_40.pt")).line == "--resume /out/ckpt_40.pt"


@pytest.mark.parametrize(
    ("arguments", "trainings", "fields", "template", "way"),
    [
        ("--resume none", 0, {}, None, ResumeWay.BY_SETTING),
        ("", 0, {}, None, ResumeWay.BY_ITSELF),
        ("", 1, {"format": "trainer"}, None, ResumeWay.BY_FRAMEWORK),
        ("", 1, {"format": "trainer"}, ["--load", "{path}"], ResumeWay.BY_SETTING),
        ("", 1, {"is_rescue": True}, ["--load", "{path}"], ResumeWay.BY_PROBE),
    ],
)
def test_the_way_in_which_a_job_resumes(arguments, trainings, fields, template, way):
    failed = replace(JOB, program=Program("train.py", tuple(arguments.split())))
    failed = replace(failed, observed=Observed(trainings=trainings))
    resume = resume_from(failed, replace(point(), **fields), template).resume
    assert resume.way is way and resume.as_told().told
    assert resume.without_edits().told == resume.in_process


def test_trainer_is_told_by_its_flag_and_in_process():
    at = point("/out/checkpoint-20", format="trainer")
    changed = resume_from(job("t.py --resume_from_checkpoint old", HF, trainings=1), at, None)
    assert Relaunch(changed).line == "--resume_from_checkpoint /out/checkpoint-20"
    assert changed.resume.in_process


def test_a_template_replaces_the_users_own_argument():
    failed = job("t.py -w old --at=5", {"-w --warm": None, "--at": None})
    template = ["--warm", "{parent}", "--at", "{step}"]
    assert resumed(failed, template=template).line == "-w /out --at=20"


def test_an_ambiguous_save_names_the_setting():
    with pytest.raises(CannotApply, match=r"checkpoints\.resume"):
        resumed(job("t.py", {"--resume": None}), point(ambiguous=True))
