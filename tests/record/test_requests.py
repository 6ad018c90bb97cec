"""`mendrun save` and `mendrun stop`, where there is no job to obey them."""

import os

import pytest

from mendrun.record.folder import RunFolder
from mendrun.record.requests import Answer, Request, open_requests


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.private.mkdir(parents=True)
    return folder


def test_a_request_is_open_until_its_last_answer(folder):
    request = Request.make(folder, "stop")
    request.answer(Answer("waiting"))
    assert open_requests(folder) == [request]
    request.answer(Answer("done", True))
    assert not open_requests(folder) and request.read_answer() == Answer("done", True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")
def test_another_user_s_request_is_not_obeyed(folder):
    os.chown(Request.make(folder, "stop").path, 12345, 12345)
    assert not open_requests(folder)


@pytest.mark.parametrize("command", ["save", "stop"])
def test_without_a_running_job_the_error_says_so(trial, command):
    assert "no such folder" in trial.command(f"{command} run").stderr
    trial.run("exec true")
    answer = trial.command(f"{command} run")
    assert answer.returncode == 2 and "the job is not running" in answer.stderr


@pytest.mark.trains
def test_a_script_with_a_command_s_name_is_launched_by_its_path(trial):
    trial.write("stop", "print('I am a script')")
    assert "no such folder" in trial.command("stop").stderr
    trial.run("./stop", 0, [None])
    assert "I am a script" in trial.stdout
