"""A relaunch reads what the first launch read, from standard input or an inherited file."""

import shlex
import socket
import subprocess

import pytest

from harness import KILL_ON_18, MENDRUN, WAIT_FOR_STANDBY

pytestmark = pytest.mark.cold

EXEC = f"{shlex.join(MENDRUN)} exec"
# It notes what it has read, and is killed once.
JOB = """\
import os, sys
with open("seen", "a") as seen: print(repr(eval(os.environ.get("READ", "0"))), file=seen)
if not os.path.exists("fault"):
    open("fault", "w").close()
    os.kill(os.getpid(), 9)
"""
LINE = {"READ": "sys.stdin.readline()"}
ALL = {"READ": "sys.stdin.read()"}


def run(trial, line, env=(), code=0, **streams):
    """Returns what each launch has read."""
    trial.write("job.py", JOB)
    trial.write("large.py", JOB + "#\n" * 100_000)
    trial.write("job.sh", "python job.py\n")
    trial.write("data", "a\nb\nc\n")
    trial.run(shlex.quote(line), code, launcher=["bash", "-c"], env=env, **streams)
    assert trial.has("fault")
    return [eval(seen) for seen in (trial.dir / "seen").read_text().splitlines()]


@pytest.mark.parametrize(
    "line",
    [
        f"{EXEC} python - < job.py",
        f"cat large.py | {EXEC} python -u",
        f"{EXEC} python <(cat job.py)",
        f"{EXEC} bash -s <<END\npython job.py\nEND",
        pytest.param(f"cat job.py | {EXEC} python /dev/stdin", marks=pytest.mark.long),
        pytest.param(f"{EXEC} sh -c 'python - <&5' 5< job.py", marks=pytest.mark.long),
        pytest.param(f"{EXEC} bash <(cat job.sh)", marks=pytest.mark.long),
    ],
    ids=["file", "large pipe", "substitution", "heredoc", "/dev/stdin", "fd 5", "shell's pipe"],
)
def test_every_launch_gets_the_program(trial, line):
    assert run(trial, line) == [0, 0]


@pytest.mark.parametrize("line", ["{{ read a; {}; }} < data", "cat data | {{ read a; {}; }}"])
def test_data_is_read_from_the_same_place(trial, line):
    assert run(trial, line.format(f"{EXEC} python job.py"), ALL) == ["b\nc\n"] * 2


@pytest.mark.parametrize(
    "writer", ["seq inf", "until [ -e seen ]; do sleep 0.05; done; echo late; seq inf"]
)
def test_a_pipe_that_cannot_be_given_again_stops_the_run(trial, writer):
    assert len(run(trial, f"({writer}) | {EXEC} python job.py", LINE, 93)) == 1
    assert "read from standard input" in trial.stderr and "to a file" in trial.stderr


def test_a_pipe_that_was_not_read_is_left_as_it_is(trial):
    assert run(trial, f"seq inf | {{ {EXEC} python job.py && head -1; }}") == [0, 0]
    assert trial.stdout == "1\n"


def test_the_offset_of_a_caller_that_reads_the_same_file_stays(trial):
    waits = "until [ -e running ]; do sleep 0.05; done; read a <&3; touch go; wait; cat <&3"
    job = "touch running; until [ -e go ]; do sleep 0.05; done; exec python job.py"
    assert run(trial, f"{{ {EXEC} sh -c '{job}' & {waits}; }} 3< data") == [0, 0]
    assert trial.stdout == "b\nc\n"


def test_an_endless_answer_to_a_prompt_is_the_same_input(trial):
    assert run(trial, f"yes | {EXEC} python job.py", LINE) == ["y\n"] * 2


@pytest.mark.long
def test_a_socket_is_given_again_like_a_pipe(trial):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"text")
        ours.shutdown(socket.SHUT_WR)
        assert run(trial, f"{EXEC} python job.py", ALL, stdin=theirs) == ["text"] * 2


@pytest.mark.long
@pytest.mark.trains
def test_a_training_from_a_pipe_ends_as_the_undisturbed_one(trial):
    trial.script(before=KILL_ON_18)
    process = trial.start("exec python -", stdin=subprocess.PIPE)
    process.communicate(trial.inputs["train.py"])
    trial.finish(process, 0, ["crash", None])
    resumed = trial.result
    trial.run("train.py", launcher=["python"])
    assert (resumed["started_at"], resumed["weights"]) == (15, trial.result["weights"])


@pytest.mark.long
@pytest.mark.trains
def test_a_standby_that_shares_a_file_that_was_read_is_not_used(trial):
    trial.script(
        top=WAIT_FOR_STANDBY,
        setup="text = sys.stdin.read()",
        before="if step == 18 and once(): wait_for_standby(); die()",
        end="result['text'] = text",
    )
    trial.write("data", "text")
    with (trial.dir / "data").open() as data:
        trial.run("--standalone train.py", 0, ["crash", None], stdin=data)
    assert trial.events("standby") and trial.result["text"] == "text"
