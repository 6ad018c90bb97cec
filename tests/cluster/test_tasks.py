"""A task for each rank, with no torchrun; and a node that only waits for another."""

import shutil
import signal
import socket

import pytest

from cluster.nodes import NOTE_STEP, OVERFLOW, Node, finish, raw_data, static, two_ports
from harness import wait_for

pytestmark = pytest.mark.trains

NOTE_START = 'with open(f"starts-{rank}", "a") as file: print(step, file=file)'


def tasks(trial, arguments="exec python train.py", port=None):
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port or two_ports()),
    }
    return [Node(trial, n, arguments, env={**shared, "RANK": str(n)}) for n in (0, 1)]


def starts(trial):
    return [(trial.dir / f"starts-{rank}").read_text().split() for rank in (0, 1)]


@pytest.mark.long
def test_tasks_share_a_diagnosis_a_remedy_a_checkpoint_and_a_notice(trial):
    trial.script(**OVERFLOW, setup=NOTE_START, before=raw_data(12, node=1))
    notify = """--mend-set 'notify={command: [sh, -c, "echo $NODE >>notices"]}'"""
    summaries = finish(tasks(trial, f"exec {notify} python train.py"), 0, ["nonfinite", None])
    assert starts(trial) == [["0", "10"]] * 2
    assert [s["attempts"][1]["changes"] for s in summaries] == [["--precision fp16 -> bf16"]] * 2
    shutil.copytree(trial.dir / "run-1", trial.dir / "run-0/node-1")
    (trial.dir / "run-0/node-1/attempt-1/failure.log").write_text("the log of task 1")
    trial.run("report run-0 --html report.html")
    assert "the log of task 1" in (trial.dir / "report.html").read_text()
    assert set((trial.dir / "notices").read_text().split()) == {"0"}


@pytest.mark.long
@pytest.mark.cold
def test_tasks_that_were_all_killed_go_on_together(trial):
    trial.script(setup=NOTE_START, before=NOTE_STEP + "\nif step == 18 and rank: pause()")
    first = tasks(trial)
    wait_for(lambda: trial.has("paused") and len(first[0].events("checkpoint")) == 3)
    for task in first:
        task.signal_all(signal.SIGKILL)
        task.process.wait()
    finish(tasks(trial))
    assert starts(trial) == [["0", "15"]] * 2


@pytest.mark.long
def test_no_task_confirms_a_resume_that_failed_on_another(trial):
    trial.script(
        setup="if args.resume and rank: model[0].weight.data += 1",
        before="if step in (6, 11, 16): torch.save(state(), out / f'shard_{rank}_{step}.pt')\n"
        "if step == 18 and rank and once(): die()",
        save="",
    )
    nodes = tasks(trial)
    assert [s["attempts"][-1]["resume"] for s in finish(nodes, 93)] == ["none"] * 2
    assert not any("(full)" in node.output for node in nodes)


@pytest.mark.long
def test_tasks_whose_mendruns_cannot_meet_still_finish(trial):
    wait = "while step == 10 and not Path('go').exists(): time.sleep(0.05)"
    trial.script(before=wait)
    port = two_ports()
    with socket.create_server(("127.0.0.1", port + 1)):
        nodes = tasks(trial, "exec --mend-set cluster.lost_after=3s python train.py", port)
        wait_for(lambda: all("have not met" in node.output for node in nodes))
        trial.go_on()
        assert all(summary["verified"] for summary in finish(nodes, 0, [None]))


@pytest.mark.long
def test_tasks_with_no_process_group_are_jobs_of_their_own(trial):
    helper = "subprocess.run([sys.executable, '-c', 'import time; time.sleep(1)'])"
    trial.write("job.py", f"import os, subprocess, sys\n{helper}\nassert os.environ['RANK'] == '0'")
    healthy, failing = tasks(trial, "exec python job.py")
    assert healthy.finish(0, [None])["warnings"] == []
    failing.finish(93, ["user_error"])


@pytest.mark.long
def test_a_node_that_waits_while_another_works_is_not_hung(trial):
    prepare = """
        for second in range(0 if rank else 16):
            print("tokenizing", second, flush=True)
            time.sleep(1)
        dist.barrier()
    """
    trial.script(setup=prepare)
    port = two_ports()
    flags = "--mend-set hang.timeout=6s"
    finish([Node(trial, n, f"{flags} {static(port, n)} train.py") for n in (0, 1)], 0, [None])
