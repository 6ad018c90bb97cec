"""Rescues in a real job of two nodes."""

import signal

import pytest

from cluster.nodes import Node, c10d, finish, static, two_ports
from rescues import COLD, SCRIPT, TORCHRUN, leftovers, starts, steps_run, struck, undisturbed
from snapshots import loops

pytestmark = [pytest.mark.trains, pytest.mark.long]

JOB = f"{SCRIPT} trainer {{}} --accumulation 2"


def start(trial, faults):
    port, flags = two_ports(), f"{COLD} --mend-set cluster.lost_after=6s"
    return [Node(trial, n, f"{flags} {static(port, n)} {JOB.format(faults)}") for n in (0, 1)]


@pytest.mark.cold
def test_a_rank_and_then_its_whole_node_are_lost_and_no_step_is(trial):
    trial.copy(SCRIPT)
    faults = "kill:forward:5:0 wait:forward:12:0"
    first, second = start(trial, faults)
    first.wait_until(lambda: struck(trial) == 2)
    assert not first.summary["warnings"] and not second.summary["warnings"]
    first.signal_all(signal.SIGKILL)
    summary = second.finish(75, ["crash", "node_lost"])
    assert "out/checkpoint-11" in summary["explanation"]
    assert "lacks the random state of rank 0" in summary["warnings"][0]
    for summary in finish(start(trial, faults)):
        assert summary["attempts"][-1]["resumed_from"] == "out/checkpoint-11"
    assert starts(summary) == [4, 11] and "random state" in summary["attempts"][-1]["difference"]
    assert steps_run(trial.dir) == list(range(1, 25)) and not leftovers(trial)


def test_a_request_to_one_node_has_both_save_and_stop(trial):
    trial.copy(SCRIPT)
    faults = "kill:forward:4:0 --seconds 0.2"
    nodes = start(trial, faults)
    nodes[0].wait_until(lambda: len(steps_run(trial.dir)) >= 5)
    assert "Saved and verified" in trial.command("save run-1").stdout
    assert trial.command("stop run-1").returncode == 0
    finish(nodes, 143, ["crash", None])
    finish(start(trial, faults), 0, ["crash", None, None])
    assert steps_run(trial.dir) == list(range(1, 25)) and not leftovers(trial)
    plain = undisturbed(trial, f"{TORCHRUN} {JOB.format('')}")
    assert trial.read("out/result.json")["weights"] == plain["weights"]


def test_each_node_keeps_its_ranks_shards_in_memory(trial):
    trial.write("train.py", loops.script(loops.ON_RANKS["fsdp"]))
    wanted = loops.undisturbed_ranks(trial)
    port, env = two_ports(), {"FAULTS": "kill:38:1", **loops.TIMED}
    nodes = [
        Node(trial, n, f"{COLD} {c10d(port)} --local-addr 127.0.0.1 train.py", env=env)
        for n in (0, 1)
    ]
    for number, summary in enumerate(finish(nodes, 0, ["crash", None])):
        assert summary["attempts"][1]["resumed_from"].startswith(f"run-{number}/rescue/")
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted
    assert not leftovers(trial)
