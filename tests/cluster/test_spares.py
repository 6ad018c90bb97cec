"""Real jobs of two nodes, with a third to spare."""

import json
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from cluster.nodes import Node, c10d, static, two_ports
from harness import wait_for
from rescues import COLD, leftovers
from snapshots import loops

pytestmark = [pytest.mark.trains, pytest.mark.system]

QUICK = f"{COLD} --mend-set cluster.lost_after=8s"
# The job stands still in the middle of step 14, until a test has struck.
PAUSE = """
real_fault = fault
def fault():
    real_fault()
    while calls == 14 and "NODE" in os.environ and not os.path.exists("go"):
        os.path.exists(f"paused-{RANK}") or open(f"paused-{RANK}", "w").write(str(os.getpid()))
        time.sleep(0.05)
"""


def write_job(trial, kind):
    trial.write("train.py", loops.HEAD + PAUSE + loops.dedent(loops.ON_RANKS[kind]))
    return loops.undisturbed_ranks(trial)


def start(trial, number, arguments, **env):
    env = {"MENDRUN_NODE_NAME": f"machine-{number}", **env}
    return Node(trial, number, f"{QUICK} {arguments} train.py", run="run", env=env)


def spares(trial):
    return json.loads(trial.command("status --json run").stdout or "{}").get("spares")


def wait_for_spare(trial, nodes):
    nodes[0].wait_until(lambda: trial.has("paused-0") and trial.has("paused-1"))
    nodes[0].wait_until(lambda: [spare["problem"] for spare in spares(trial) or ()] == [None])


def exit_codes(nodes):
    codes = [node.process.wait(120) for node in nodes]
    assert not any("error of its own" in node.output for node in nodes), nodes[0].output
    return codes


def results(trial, ranks=2):
    return [trial.read(f"result-{rank}.json") for rank in range(ranks)]


@pytest.mark.cold
def test_a_spare_takes_a_lost_node_s_rank_and_no_step_is_redone(trial):
    """The spare's address comes first in torchrun's own order, which would give it rank 0."""
    wanted = write_job(trial, "ddp")
    port = two_ports()
    nodes = [start(trial, 0, f"{c10d(port, conf='is_host=1')} --local-addr 127.0.0.2")]
    nodes.append(start(trial, 1, f"{c10d(port, conf='is_host=0')} --local-addr 127.0.0.3"))
    nodes[0].wait_until(lambda: trial.has("paused-1"))
    nodes.append(start(trial, 2, f"{c10d(port, conf='is_host=0')} --local-addr 127.0.0.1"))
    wait_for_spare(trial, nodes)
    assert "1 ready: machine-2" in trial.command("status run").stdout
    nodes[1].signal_all(signal.SIGKILL)
    trial.go_on()
    assert exit_codes(nodes) == [0, -signal.SIGKILL, 0], nodes[0].output + nodes[2].output
    assert results(trial) == wanted
    # The killed node may have taken a timed snapshot, and cannot clean its own folder.
    assert all(path.is_relative_to(trial.dir / "run/node-1") for path in leftovers(trial))
    assert "resumed at step 13 (full), and repeats" in nodes[0].output
    assert "briefly" not in nodes[2].output
    summaries = [json.loads(file.read_text()) for file in (trial.dir / "run").rglob("summary.json")]
    assert [(each["outcome"], each["resumable"]) for each in summaries] == [
        ("succeeded", False)
    ] * 3


# A library draws from Python's generator as it is imported, and the script then draws with no seed.
START_UP = """
import os, sys
was_warm = "torch" in sys.modules
sys.path.insert(0, "site-packages")
import draws, random, torch
with open(f"start-{os.environ['RANK']}", "a") as file:
    print(was_warm, random.random(), torch.rand(1), hash("a"), os.environ["GROUP_RANK"], file=file)
"""


def count_events(trial, kind):
    files = (trial.dir / "run").rglob("events.jsonl")
    return sum(file.read_text().count(f'"event": "{kind}"') for file in files)


def count_settled_standbys(trial):
    """At their idle priority, they would wait for as long as another test keeps the cores busy."""
    for process in trial.survivors():
        with suppress(OSError):
            Path(f"/proc/{process.pid}/autogroup").write_text("0")
    time.sleep(0.5)
    return count_events(trial, "standby") + count_events(trial, "standby_dropped")


@pytest.mark.cold
def test_a_spare_waits_warm_and_starts_up_as_the_node_whose_rank_it_gets(trial):
    """It has imported as the last node does, and the middle one is lost."""
    trial.write("train.py", START_UP + loops.HEAD + PAUSE + loops.dedent(loops.ON_RANKS["ddp"]))
    (trial.dir / "site-packages").mkdir()
    trial.write("site-packages/draws.py", "import random; random.randrange(3)")
    trial.run("--standalone --nproc_per_node 3 train.py", launcher=["torchrun"])
    wanted = results(trial, 3)
    for each in (*trial.dir.glob("start-*"), *trial.dir.glob("result-*"), trial.dir / "steps.txt"):
        each.unlink()
    port = two_ports()
    nodes = [start(trial, n, f"--mend-set standby=true {static(port, n, 3)}") for n in range(4)]
    nodes[0].wait_until(lambda: all(trial.has(f"paused-{rank}") for rank in range(3)))
    wait_for(lambda: count_settled_standbys(trial) == 4)
    nodes[1].signal_all(signal.SIGKILL)
    trial.go_on()
    assert exit_codes(nodes) == [0, -signal.SIGKILL, 0, 0], nodes[0].output + nodes[3].output
    assert count_events(trial, "standby_released") == 3, nodes[0].output + nodes[3].output
    assert "resumed at step 13 (full), and repeats" in nodes[0].output
    assert results(trial, 3) == wanted
    for rank in range(3):
        cold, warm = map(str.split, (trial.dir / f"start-{rank}").read_text().splitlines())
        assert cold[1:] == warm[1:] and (cold[0], warm[0]) == ("False", "True")


def test_a_sharded_job_saves_for_a_preempted_node_and_goes_on_without_it(trial):
    wanted = write_job(trial, "fsdp")
    port = two_ports()
    nodes = [start(trial, n, static(port, n), PAUSE="0.1") for n in range(3)]
    wait_for_spare(trial, nodes)
    nodes[1].process.send_signal(signal.SIGTERM)
    trial.go_on()
    assert exit_codes(nodes) == [0, 143, 0], nodes[0].output + nodes[2].output
    assert results(trial) == wanted and "and repeats its recorded steps" in nodes[2].output
    assert loops.steps_run(trial) <= 41


def test_a_node_that_fails_its_check_is_passed_over(trial):
    wanted = write_job(trial, "ddp")
    trial.go_on()
    check = """--mend-set 'cluster.check=[sh, -c, "test $NODE != 1"]'"""
    port = two_ports()
    nodes = [start(trial, n, f"{check} {static(port, n)}") for n in range(3)]
    assert exit_codes(nodes) == [0, 75, 0], nodes[0].output
    assert (
        "is not used: cluster.check exited with 1" in nodes[1].output and results(trial) == wanted
    )
    assert "cluster.check exited with 1" in trial.command("report run").stdout


def test_a_node_that_fails_twice_alone_is_given_up_and_is_not_used_after_a_requeue(trial):
    """Its sharded state is in its memory, and the spare gets that too."""
    wanted = write_job(trial, "fsdp")
    port = two_ports()
    env = {"FAULTS": "kill:16:1,kill:28:1,term:36:0", "SNAPSHOT_SECONDS": "0.1", "PAUSE": "0.15"}
    nodes = [start(trial, n, static(port, n), **env) for n in range(3)]
    wait_for_spare(trial, nodes)
    trial.go_on()
    assert exit_codes(nodes) == [75, 75, 75], nodes[0].output
    assert "second time that node 1 (machine-1) has failed alone" in nodes[1].output
    assert "resumes from run" in nodes[2].output and "/rescue/" in nodes[2].output
    nodes = [start(trial, n, static(port, n), **env) for n in range(3)]
    assert exit_codes(nodes) == [0, 0, 0], nodes[0].output
    assert "waits as a spare" in nodes[1].output and results(trial) == wanted


def test_nodes_that_have_never_met_name_the_address_and_ask_for_no_retry(trial):
    """The master address is that of a host on which no node runs."""
    trial.write("train.py", "print('never')")
    port = two_ports()
    node = start(trial, 1, f"--mend-set cluster.join_timeout=2s {static(port, 1)}")
    assert f"No leader answered at 127.0.0.1:{port + 1}" in node.finish(93)["explanation"]
