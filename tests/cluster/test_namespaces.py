"""Seeded faults across network namespaces. CLUSTER_SEEDS=20 runs each with 20 seeds."""

import os
import random
import signal
import time

import pytest

from cluster.hosts import Hosts
from cluster.nodes import NOTE_STEP, OVERFLOW, Node, c10d, finish, raw_data, static

SEEDS = range(int(os.environ.get("CLUSTER_SEEDS", 1)))
pytestmark = [pytest.mark.cold, pytest.mark.system, pytest.mark.parametrize("seed", SEEDS)]
PORT = 29500
STEPS = 30
EITHER_LAUNCH = pytest.mark.parametrize("per_rank", [False, True], ids=["torchrun", "tasks"])


@pytest.fixture
def hosts(trial):
    trial.env["GLOO_SOCKET_IFNAME"] = "eth0"
    with Hosts(2) as made:
        yield made


def start(trial, hosts, rendezvous, options=""):
    if rendezvous == "tasks":
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts.address(0), "MASTER_PORT": str(PORT)}
        command = f"exec {options} python train.py --steps {STEPS}"
        env = [{**shared, "RANK": str(n)} for n in (0, 1)]
        return [Node(trial, n, command, env=env[n], prefix=hosts.prefix(n)) for n in (0, 1)]

    def flags(n):
        if rendezvous == "static":
            return static(PORT, n, host=hosts.address(0))
        meeting = c10d(PORT, rendezvous, hosts.address(0), f"is_host={int(n == 0)}")
        return f"{meeting} --local-addr {hosts.address(n)}"

    commands = [f"{options} {flags(n)} train.py --steps {STEPS}" for n in (0, 1)]
    return [Node(trial, n, commands[n], prefix=hosts.prefix(n)) for n in (0, 1)]


def fault(seed, per_rank=False):
    """The step, the node and the kind of rendezvous."""
    chance = random.Random(seed)
    kinds = ["tasks"] if per_rank else ["static", "2"]
    return chance.randint(7, 24), chance.randint(0, 1), chance.choice(kinds)


def last_save_before(step):
    return (step - 1) // 5 * 5


@pytest.mark.long
@EITHER_LAUNCH
def test_a_rank_kill(trial, hosts, seed, per_rank):
    step, node, rendezvous = fault(seed, per_rank)
    trial.script(before=f'if step == {step} and os.environ["NODE"] == "{node}" and once(): die()')
    for summary in finish(start(trial, hosts, rendezvous), 0, ["crash", None]):
        assert summary["attempts"][0]["rank"] == node and summary["attempts"][1]["resume"] == "full"
    # With no snapshot, the other node may be stopped in the middle of the save before the step.
    assert last_save_before(step - 1) < summary["attempts"][1]["first_step"] <= step
    assert trial.has("fault") and trial.result["step"] == STEPS


@pytest.mark.long
@EITHER_LAUNCH
def test_a_nan_on_one_node(trial, hosts, seed, per_rank):
    step, node, rendezvous = fault(seed + 100, per_rank)
    trial.script(**OVERFLOW, before=raw_data(step, node))
    for summary in finish(start(trial, hosts, rendezvous), 0, ["nonfinite", None]):
        assert summary["attempts"][1]["changes"] == ["--precision fp16 -> bf16"]
        assert summary["verified"]
    assert trial.has("fault") and trial.result["started_at"] == last_save_before(step)


def test_a_node_lost_from_an_elastic_job(trial, hosts, seed):
    step, _, _ = fault(seed + 200)
    wait = f"if step == {step} and dist.get_world_size() == 2: time.sleep(300)"
    trial.script(before=f"{NOTE_STEP}\n{wait}")
    leader, follower = start(trial, hosts, "1:2", "--mend-set cluster.lost_after=5s")
    leader.reach(step)
    with hosts.cut_off(1):  # so that not even a closed connection gives it away
        follower.signal_all(signal.SIGKILL if seed % 2 else signal.SIGSTOP)
        summary = leader.finish(0, ["node_lost", None])
        follower.signal_all(signal.SIGKILL)
    assert summary["attempts"][1]["changes"] == ["nodes 2 -> 1"]
    assert (trial.result["started_at"], trial.result["step"]) == (last_save_before(step), STEPS)


def test_a_partition_that_heals(trial, hosts, seed):
    step, node, rendezvous = fault(seed + 300)
    wait = f'while step == {step} and not Path("fault").exists(): time.sleep(0.02)'
    trial.script(before=f"{NOTE_STEP}\n{wait}")
    nodes = start(trial, hosts, rendezvous)
    nodes[0].reach(step)
    with hosts.cut_off(node) as dropped:
        (trial.dir / "fault").touch()
        time.sleep(random.Random(seed).uniform(2, 6))
        assert dropped() and max(nodes[0].steps) <= step + 1
    assert all(summary["verified"] for summary in finish(nodes, 0, [None]))
    assert nodes[1].steps == list(range(1, STEPS + 1))
