"""The digests are those of the first release. If one changes, requeued jobs lose their runs."""

from dataclasses import replace

import pytest

from mendrun.job.configs.discovery import with_configs
from mendrun.job.digest import job_digest
from mendrun.job.program import Program

FILES = {
    "plain.yaml": "lr: 1e-4\nwd: 1.0e-2\n"
    "fp16: yes\nday: 2024-01-02\nn: 010\nnone:\nbetas: [0.9, 1]",
    "vars.yml": "root: /data\nout: ${root}/out\nrun: {p: '${trainer.p}'}\ntrainer: {p: 16}\n",
    "anchors.yaml": "a: &a {x: 1, y: &n 8}\nb:\n  <<: *a\n  y: 2\nc: *n\nd: !ref <c>\n1: é\n",
    "nested.yaml": "deepspeed: ds.json\nlist:\n- {a: 1}\n",
    "ds.json": '{"fp16": {"enabled": "auto"}, "lr": 1e-4, "clip": 1.0, "l": [1], "x": NaN}',
    "loose.json": '\ufeff{\r\n// note\r\n"clip": 1.0, "big": 5e8, "l": [1.0,], "n": null,\r\n}',
    "ds.hjson": "# note\nfp16: {\n  enabled: auto\n  scale: 1.0\n}\nlr: 1e-4",
    "twice.yaml": "a: 1\na: 2\n",
    "twice.json": '{"a": 1, "a": 2}',
    "UPPER.YAML": "deepspeed: ds.json\n",
    "ds.JSON": '{"a": 1}',
    "ds.jsonc": '{"a": 1}',
    "indirect.yaml": "name: ds\ndeepspeed: ${name}.json\n",
}
DIGESTS = {
    "--lr 1": "801f33f121a1cb16",
    "plain.yaml": "c5cf33b2931283d5",
    "--config vars.yml root=/x": "02a40fee11c489b2",
    "anchors.yaml": "0ed7b9c5223fa66f",
    "nested.yaml plain.yaml": "d046f969b53098ea",
    "--deepspeed ds.json": "ad591d7e441c35d3",
    "--deepspeed=loose.json": "2ad774cfa8932ac1",
    "--ds ds.hjson": "70c8737e74c26115",
    "twice.yaml twice.json absent.yaml": "5e996e2d0d7e0e55",
    "UPPER.YAML": "229f5b9235226478",
    "--deepspeed ds.JSON --config ds.jsonc": "cd27968432ba8d49",
    "indirect.yaml": "f2bcb201e4343d5c",
}


@pytest.mark.parametrize(("args", "digest"), DIGESTS.items())
def test_the_digest_is_as_released(tmp_path, args, digest):
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(text.encode())
    program = with_configs(Program("train.py", tuple(args.split()), str(tmp_path)))
    assert job_digest(replace(program, cwd="/project")) == digest
