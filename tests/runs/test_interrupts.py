"""A Ctrl-C that the script handles is the script's. One that it does not handle ends the run."""

import os
import pty
import select
import signal

import pytest

from harness import MENDRUN, TWO_RANKS, wait_for

pytestmark = pytest.mark.cold

NO_GRACE = "--mend-set signals.grace=500ms"
NOTICE = "Press Ctrl-C again"  # it comes long after that grace
HEAD = """\
import ctypes, os, signal, time
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
def start():
    open("started" + os.environ.get("RANK", ""), "w").close()
"""
CATCHES = """
try:
    start(); wait_for("never")
except KeyboardInterrupt:
    wait_for("go")
    open("saved", "w").close()
"""


def interrupted(trial, job, command="exec python job.py", started=("started",)):
    trial.write("job.py", HEAD + job)
    process = trial.start(command.replace("exec", f"exec {NO_GRACE}"))
    wait_for(lambda: all(map(trial.has, started)))
    process.send_signal(signal.SIGINT)
    return process


def wait_for_notice(trial, process):
    wait_for(lambda: NOTICE in trial.stderr or process.poll() is not None)
    assert process.poll() is None, trial.stderr


@pytest.mark.long
def test_a_script_that_handles_it_has_no_time_limit(trial):
    process = interrupted(trial, CATCHES)
    wait_for_notice(trial, process)
    trial.go_on()
    assert trial.finish(process, 130)["outcome"] == "interrupted" and trial.has("saved")


@pytest.mark.long
@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_ends_it(trial, second):
    job = "for n in (2, 15): signal.signal(n, lambda *_: None)\nstart(); wait_for('never')"
    process = interrupted(trial, job)
    wait_for_notice(trial, process)
    process.send_signal(second)
    trial.finish(process, 130)


@pytest.mark.parametrize(
    "job",
    [
        "import threading\nthreading.Thread(target=wait_for, args=['never']).start()\n"
        "start(); wait_for('never')",
        "lock = ctypes.create_string_buffer(64); take = ctypes.CDLL(None).pthread_mutex_lock\n"
        "take(lock); __import__('threading').Timer(0.5, start).start(); take(lock)",
    ],
    ids=["stuck on its way out", "deadlocked in compiled code"],
)
def test_one_that_is_not_handled_ends_the_run(trial, job):
    trial.finish(interrupted(trial, job), 130)


@pytest.mark.long
@pytest.mark.trains
@pytest.mark.parametrize("is_handled", [True, False])
def test_under_torchrun(trial, is_handled):
    job = CATCHES if is_handled else "start(); wait_for('never')"
    command = f"exec torchrun {TWO_RANKS} job.py"
    process = interrupted(trial, job, command, ("started0", "started1"))
    if is_handled:
        wait_for_notice(trial, process)
        trial.go_on()
    trial.finish(process, 130)
    assert trial.has("saved") == is_handled


def test_in_a_debugger_it_is_routine(trial):
    trial.write("job.py", HEAD + "breakpoint()\nstart(); wait_for('go')\nprint('the end')")
    ours, theirs = pty.openpty()
    in_terminal = ["setsid", "--ctty", "--wait", *MENDRUN]
    command = f"exec {NO_GRACE} python job.py"
    process = trial.start(command, in_terminal, stdin=theirs, stdout=theirs)

    def answer(keys, expected):
        screen = bytearray()

        def shows():
            assert process.poll() is None or select.select([ours], [], [], 0)[0], screen
            screen.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
            return all(text in screen for text in expected)

        os.write(ours, keys)
        wait_for(shows, 60)
        assert b"mendrun/probe" not in screen

    answer(b"", [b"(Pdb)"])
    for _ in range(3):
        answer(b"\x03", [b"KeyboardInterrupt", b"(Pdb)"])
    answer(b"continue\n", [])
    wait_for(lambda: trial.has("started"))
    answer(b"\x03", [b"Program interrupted", b"(Pdb)"])
    trial.go_on()
    answer(b"continue\n", [b"the end"])
    assert trial.finish(process, 0)["outcome"] == "succeeded"
