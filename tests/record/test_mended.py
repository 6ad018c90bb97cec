import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from mendrun.cli.launch import job_of
from mendrun.job.configs.files import read_config
from mendrun.job.job import Resume
from mendrun.job.launchers import parse_launch
from mendrun.job.settings import Setting
from mendrun.policy.load import load_policy
from mendrun.record import mended


def test_the_lasting_fix_has_the_remedy_and_not_the_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text("fp16: true  # fast\nresume: null\n")
    command = ["torchrun", "--max-restarts", "3", "train.py", "a.yaml", "--workers", "8"]
    job = job_of(parse_launch(command, {}), load_policy())
    launched = job.launch.with_option("max_restarts", "0")
    resume = Setting("config", ("resume",), "out/20", "a.yaml")
    job = job.set(Setting("config", ("fp16",), True, "a.yaml"), False)
    job = replace(job, resume=Resume("out/20", (), 20, (resume,)))
    assert mended.config_diffs(job)["a.yaml"].splitlines()[3:] == [
        "-fp16: true  # fast",
        "+fp16: false  # fast",
        " resume: null",
    ]
    assert mended.command(job, launched) == []
    job = job.set(Setting("flag", ("--workers",), "8"), 4)
    assert mended.command(job, launched) == [*command[:-1], "4"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "fp16:\n  enabled: true"),
        ("my a.YAML", "\ufeff# é\nfp16:\n     enabled:   True # kept\n\nl:\n- 1\n"),
        ("ds.json", '{"fp16": {"enabled": true}, "lr": 1e-4}'),
        ("ds.JSON", '\ufeff{\n\t"fp16": { // kept\n\t\t\t"enabled" : true,\n\t},\n}'),
    ],
)
def test_patch_applies_the_diff_to_the_users_file(tmp_path, monkeypatch, name, text, newline):
    monkeypatch.chdir(tmp_path)
    path = Path(name)
    path.write_bytes(text.replace("\n", newline).encode())
    job = job_of(parse_launch(["python", "train.py", name], {}), load_policy())
    edits = {("fp16", "enabled"): False, ("bf16", "enabled"): True}
    expected = read_config(path) | edits
    for key, value in edits.items():
        job = job.set(Setting("config", key, None, name), value)
    diff = mended.config_diffs(job)[name]
    subprocess.run(["patch", "-p0", "--batch", "--fuzz=0"], input=diff.encode(), check=True)
    assert read_config(path) == expected
    assert path.read_bytes().count(b"kept") == text.count("kept")
