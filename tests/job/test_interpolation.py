"""What a job's settings hold where its config says `${...}`."""

import subprocess
import sys
from pathlib import Path

import pytest

from mendrun.job.batches import find_batch
from mendrun.job.configs.copies import write_copies
from mendrun.job.configs.discovery import with_configs
from mendrun.job.job import Job
from mendrun.job.launchers import parse_launch
from mendrun.job.program import Program
from mendrun.job.spellings import Vocabulary

CONFIG = "root: /data\nbad: ${\ntrainer: {precision: 16, l: [1]}\nmissing: ???\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", "/scratch")


def job_with(text, *args):
    Path("c.yaml").write_text(CONFIG + text)
    program = with_configs(Program("t.py", ("c.yaml", *args)))
    return Job(parse_launch(["python", "t.py", *program.args], {}), program, Vocabulary())


def setting(job, name):
    return next(each for each in job.settings if each.name == name)


@pytest.mark.parametrize(
    ("text", "args", "value"),
    [
        ("${root}/out", [], "/data/out"),
        ("${trainer.precision}", [], 16),
        ("${.root}", [], "/data"),
        ("${oc.env:SCRATCH}/out", [], "/scratch/out"),
        ("${root}/out", ["root=/other"], "/other/out"),
        ("${root}/out", ["++root=/other"], "/other/out"),
    ],
)
def test_what_is_known_is_resolved(text, args, value):
    assert setting(job_with(f"x: {text}", *args), "x").value == value


@pytest.mark.parametrize(
    "text",
    [
        *["${absent}", "${x}", "${missing}/a", "${bad}", "${trainer}", "${trainer.l}", "${"],
        *["${now:%H}", "${oc.env:NOT_SET_HERE}", "${oc.env:LOCAL_RANK,0}", "${SCRATCH:-/tmp}"],
    ],
)
def test_the_rest_stays_as_text(text):
    assert setting(job_with(f"x: {text}"), "x").value == text


@pytest.mark.parametrize("args", [["--root", "/other"], ["later.yaml"]])
def test_a_key_that_a_flag_or_another_config_sets_is_in_doubt(args):
    Path("later.yaml").write_text("root: /other")
    assert setting(job_with("x: ${root}/out", *args), "x").value == "${root}/out"


@pytest.mark.parametrize(
    ("text", "sizes", "totals"),
    [
        ("batch_size: 8\nmicro_batch_size: ${batch_size}", 2, 0),
        ("batch_size: ${micro_batch_size}\nmicro_batch_size: 8", 2, 0),
        ("batch_size: 8\nglobal_batch_size: ${batch_size}", 0, 2),
    ],
)
def test_batch_settings_that_refer_to_each_other_are_of_one_kind(text, sizes, totals):
    batch = find_batch(job_with(text))
    assert (len(batch.sizes), len(batch.totals)) == (sizes, totals)


def test_a_deepspeed_config_behind_an_interpolation_is_found_and_replaced():
    Path("ds.JSON").write_text('{"fp16": {"enabled": true}}')
    job = job_with("name: ds\ndeepspeed: ${name}.JSON\nout: ${root}/out\n")
    assert job.program.deepspeed_configs == ["ds.JSON"]
    copies = dict(write_copies(job.set(setting(job, "fp16.enabled"), False), Path("run")).copies)
    text = Path(copies["c.yaml"]).read_text()
    assert copies["ds.JSON"] in text and "out: ${root}/out" in text


def test_a_plain_config_loads_no_library_that_it_does_not_need():
    Path("plain.yaml").write_text("a: 1")
    Path("plain.json").write_text('{"a": 1}')
    code = (
        "import sys; from mendrun.job import find_settings, program;"
        "from mendrun.job.configs import copies, discovery;"
        "found = discovery.with_configs(program.Program('t.py', ('plain.yaml', 'plain.json')));"
        "print(len(find_settings.given_settings(found)),"
        " {'ruamel.yaml', 'hjson', 'omegaconf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 set()\n"
