"""Real jobs of two nodes on this machine's loopback address."""

import json
import os
import signal

import pytest

from cluster.nodes import NOTE_STEP, OVERFLOW, Node, c10d, finish, raw_data, static, two_ports
from fake_nvml.fake_machine import H100, V100, FakeMachine
from harness import NO_SNAPSHOTS, WAIT_FOR_STANDBY

pytestmark = pytest.mark.trains

QUICK = "--mend-set cluster.lost_after=6s"


def machine(trial, name, *gpus):
    fake = FakeMachine(trial.dir / f"machine-{name}.json")
    fake.describe(*gpus)
    return fake.env


def test_a_nan_on_one_node_gets_the_precision_that_every_node_has(trial):
    trial.script(**OVERFLOW, before=raw_data(12, node=1))
    port, gpus = two_ports(), [H100, V100]
    nodes = [
        Node(trial, n, f"{static(port, n)} train.py", "run", env=machine(trial, n, gpus[n]))
        for n in (0, 1)
    ]
    finish(nodes, 0, ["nonfinite", None])
    summaries = [json.loads(path.read_text()) for path in trial.dir.glob("run/**/summary.json")]
    assert len(summaries) == 2 and trial.has("fault")
    for first, second in (summary["attempts"] for summary in summaries):
        assert (first["cause"], first["rank"]) == ("nonfinite", 1)
        assert second["changes"] == ["--precision fp16 -> fp32"]
        assert (second["resumed_from"], second["resume"]) == ("out/ckpt_10.pt", "full")
    assert trial.result["started_at"] == 10


@pytest.mark.long
def test_the_origin_beats_a_node_that_finished(trial):
    """Node 0's command exits with 0, as a shell script may, before node 1 fails."""
    trial.write(
        "job.py",
        """
        import os, time
        while os.environ["NODE"] == "1" and not os.path.exists("done"):
            time.sleep(0.05)
        open("done", "w").close()
        if os.environ["NODE"] == "1":
            import no_such_package
        """,
    )
    settings = f"cluster={{nodes: 2, host: 127.0.0.1, port: {two_ports()}}}"
    nodes = [Node(trial, n, f"exec --mend-set '{settings}' python job.py") for n in (0, 1)]
    for summary in finish(nodes, 93, ["user_error"]):
        assert "no_such_package" in summary["explanation"]


@pytest.mark.long
def test_a_shard_that_is_torn_on_one_node_s_disk_disqualifies_the_save(trial):
    trial.script(
        save="pass",
        before="""
            if step % 5 == 1 and step > started_at + 1:
                saved = state() | {"step": step - 1}
                torch.save(saved, out / f"ckpt_{step - 1}.pt")
                if step == 16 and rank == 1 and not Path("fault").exists():
                    os.truncate(out / "ckpt_15.pt", 900)
            if step == 18 and rank == 1 and once():
                die()
        """,
    )
    port = two_ports()
    for n in (0, 1):
        (trial.dir / f"disk-{n}").mkdir()
    nodes = [Node(trial, n, f"{static(port, n)} ../train.py", cwd=f"disk-{n}") for n in (0, 1)]
    for summary in finish(nodes, 0, ["crash", None]):
        assert summary["attempts"][1]["resumed_from"] == "out/ckpt_10.pt"
    assert all("Set aside out/ckpt_15.pt" in node.output for node in nodes)
    assert trial.read("disk-0/result.json")["started_at"] == 10


@pytest.mark.parametrize("writer", [0, 1], ids=["the writer stays", "the writer is replaced"])
@pytest.mark.long
def test_a_preempted_job_goes_on_with_its_remedy_though_one_node_is_new(trial, writer):
    hold = 'if step == 23 and args.precision == "bf16" and not Path("go").exists(): time.sleep(200)'
    hold = f'{hold}\nif step == 22 and args.precision == "bf16": Path("ready").touch()'
    saver = f'rank = int(os.environ["NODE"] != "{writer}")'  # c10d hands out ranks as it likes
    trial.script(**OVERFLOW, setup=saver, before=f"{raw_data(12, node=1)}\n{hold}")
    job = f"{NO_SNAPSHOTS * writer} {c10d(two_ports())} --local-addr 127.0.0.1 train.py"
    nodes = [Node(trial, n, job) for n in (0, 1)]
    nodes[0].wait_until(lambda: trial.has("ready"))
    nodes[1].process.send_signal(signal.SIGTERM)
    assert [s["outcome"] for s in finish(nodes, 143)] == ["interrupted"] * 2

    (trial.dir / "go").touch()
    nodes = [Node(trial, 0, job), Node(trial, 1, job, run="run-new")]
    for summary in finish(nodes, 0, ["nonfinite", None, None]):
        last = summary["attempts"][2]
        assert last["resumed_from"].endswith("out/ckpt_20.pt" if writer else "/snapshot")
        assert last["resume"] == "full"
    assert nodes[1].summary["attempts"][2]["changes"] == ["--precision fp16 -> bf16"]


@pytest.mark.long
@pytest.mark.cold
def test_an_elastic_job_outlives_a_node_and_takes_it_back(trial):
    pace = 'if not Path("fault").exists() or dist.get_world_size() == 1: time.sleep(0.1)'
    stop = 'if step == started_at + 1 and Path("fault").exists() and dist.get_world_size() == 2:'
    trial.script(
        before=f"{NOTE_STEP}\n{pace}\n{stop} args.steps = step + 5",
        end='result["nodes"] = dist.get_world_size()',
    )
    job = f"{QUICK} {c10d(two_ports(), '1:2')} --local-addr 127.0.0.1 train.py --steps 9999"
    leader = Node(trial, 0, job.replace("=60", "=60,is_host=1"))
    follower = Node(trial, 1, job.replace("=60", "=60,is_host=0"))
    follower.reach(8)
    follower.signal_all(signal.SIGKILL)
    (trial.dir / "fault").touch()
    leader.wait_until(lambda: leader.events("proven"))
    follower = Node(trial, 1, job.replace("=60", "=60,is_host=0"))
    for summary in finish([leader, follower], 0, ["node_lost", None, None]):
        assert "nodes 1 -> 2" in summary["attempts"][2]["changes"]
        assert summary["attempts"][2]["resume"] == "full"
    assert "its global batch is 1/2 of what it was" in leader.output
    assert trial.result["nodes"] == 2


@pytest.mark.long
@pytest.mark.cold
def test_a_frozen_leader_is_given_up(trial):
    trial.script(before=NOTE_STEP)
    port = two_ports()
    nodes = [Node(trial, n, f"{QUICK} {static(port, n)} train.py --steps 9999") for n in (0, 1)]
    nodes[0].reach(20)
    nodes[0].signal_all(signal.SIGSTOP)
    assert "node 0" in nodes[1].finish(75, ["node_lost"])["explanation"]
    nodes[0].signal_all(signal.SIGKILL)


@pytest.mark.long
def test_a_bad_gpu_on_one_node_ends_the_other(trial):
    trial.script()
    port, gpus = two_ports(), [H100, {"fail": {"*": "GpuIsLost"}}]
    nodes = [
        Node(trial, n, f"{static(port, n)} train.py", env=machine(trial, n, gpus[n]))
        for n in (0, 1)
    ]
    for summary in finish(nodes, 75, []):
        assert summary["cause"] == "gpu_hardware" and "node 1" in summary["explanation"]


def test_a_node_whose_launcher_is_hidden_is_never_restarted_alone(trial):
    trial.write("job.py", "import os; open('fault', 'a').write('x'); os.kill(os.getpid(), 9)")
    trial.write("train.sh", "RANK=1 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 python job.py")
    summary = trial.run("exec bash train.sh", 75, ["crash"])
    assert "cluster.nodes" in summary["explanation"]
    assert os.path.getsize(trial.dir / "fault") == 1


@pytest.mark.long
@pytest.mark.cold
def test_both_nodes_restart_from_their_standbys(trial):
    kill = "if step == 18 and rank == 1 and once(): wait_for_standby(nodes=2); die()"
    trial.script(top=WAIT_FOR_STANDBY, before=kill)
    port = two_ports()
    nodes = [Node(trial, n, f"{static(port, n)} train.py") for n in (0, 1)]
    finish(nodes, 0, ["crash", None])
    events = [path.read_text() for path in trial.dir.glob("run*/events.jsonl")]
    assert ["standby_released" in text for text in events] == [True, True]
    assert [node.summary["attempts"][1]["first_step"] for node in nodes] == [18, 18]


@pytest.mark.long
def test_every_record_names_the_node_that_failed(trial):
    trial.script(before="if step == 7 and rank == 1 and once(): die()")
    port = two_ports()
    nodes = [Node(trial, n, f"{static(port, n)} train.py") for n in (0, 1)]
    for summary in finish(nodes, 0, ["crash", None]):
        assert summary["attempts"][0]["node"].startswith("node 1")
    trial.run("report run-0")
    assert "On rank 1, node 1 (" in trial.stdout
