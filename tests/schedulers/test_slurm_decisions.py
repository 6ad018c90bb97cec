import pytest

from mendrun.job.launchers import parse_launch
from mendrun.policy.load import load_policy
from mendrun.schedulers.slurm.requeue import job_name
from mendrun.schedulers.slurm.requeue_rules import UnfinishedRun, decide_requeue
from mendrun.schedulers.slurm.scontrol import read_fields
from mendrun.schedulers.slurm.step import current_step, first_host, with_rendezvous

BATCH = {"SLURM_JOB_ID": "4711", "SLURM_NNODES": "4", "SLURM_NODEID": "0", "SLURM_PROCID": "0"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[08-09,12]",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "2",
}


@pytest.fixture(autouse=True)
def no_scontrol(monkeypatch, tmp_path):
    """As in most containers."""
    monkeypatch.setenv("PATH", str(tmp_path))


def filled(command, env, say=print):
    return with_rendezvous(parse_launch(command.split(), env), env, say)


@pytest.mark.parametrize("flags", ["", "--nnodes 3", "--nproc_per_node 8 --rdzv-id 7"])
def test_a_step_gives_the_nodes_rank_and_rendezvous(flags):
    launch = filled(f"torchrun {flags} train.py --nnodes 9", STEP)
    assert (launch.nnodes, launch.node_rank, launch.endpoint[0]) == ((3, 3), 2, "gpu08")
    assert launch.args == ("--nnodes", "9")


def test_the_users_port_is_kept():
    assert filled("torchrun --master_port 1234 train.py", STEP).endpoint == ("gpu08", 1234)


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ("torchrun --standalone train.py", STEP),
        ("torchrun --nnodes 1 train.py", STEP),
        ("torchrun --nnodes 2:3 train.py", STEP),
        ("torchrun --nnodes 3 --node_rank 0 train.py", STEP),
        ("torchrun --nnodes 3 --rdzv-backend c10d --rdzv-endpoint a:1 train.py", STEP),
        ("torchrun train.py", STEP | {"PET_MASTER_ADDR": "a"}),
        ("torchrun train.py", BATCH),
        ("torchrun train.py", STEP | {"SLURM_PTY_PORT": "5"}),
        ("torchrun train.py", STEP | {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "1"}),
        ("python train.py", STEP),
    ],
)
def test_other_commands_are_left_alone(command, env):
    assert filled(command, env).command == tuple(command.split())


def test_several_tasks_on_a_node_stay_apart_and_are_told_so():
    said = []
    env = STEP | {"SLURM_STEP_NUM_TASKS": "24", "SLURM_PROCID": "0"}
    assert filled("torchrun train.py", env, said.append).nnodes == (1, 1)
    assert "--ntasks-per-node=1" in said[0]


def test_neighbouring_jobs_and_steps_get_ports_of_their_own():
    ports = [
        current_step(STEP | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}).port + offset
        for job in range(66_000_000, 66_000_100)
        for step in range(10)
        for offset in (0, 1)
    ]
    assert len(set(ports)) == len(ports)
    assert 1024 < min(ports) < max(ports) < 29400


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [("a", "a"), ("a-1,b", "a-1"), ("n[007,9-11],m", "n007"), ("r[1-2]n[03-04]-ib", "r1n03-ib")],
)
def test_first_host(hostlist, first):
    assert first_host(hostlist) == first


def test_an_arrays_task_is_requeued_alone():
    assert job_name(BATCH) == "4711"
    assert job_name(BATCH | {"SLURM_ARRAY_JOB_ID": "4711", "SLURM_ARRAY_TASK_ID": "0"}) == "4711_0"


def test_a_jobs_name_and_comment_cannot_pose_as_fields():
    text = "JobId=5 JobName=a JobState=RUNNING\n JobState=COMPLETING PreemptTime=None\n"
    fields = read_fields(text + " Comment=x PreemptTime=now")
    assert fields == {"JobId": "5", "JobState": "COMPLETING", "Comment": "x"}


RUNNING = {"JobState": "RUNNING", "BatchFlag": "1", "Requeue": "1", "EndTime": "12:00"}
ENDED = RUNNING | {"JobState": "COMPLETING"}


@pytest.mark.parametrize(
    ("job", "ending", "settings", "requeue"),
    [
        (RUNNING, UnfinishedRun("USR1", None, 0), [], True),
        (RUNNING, UnfinishedRun("USR1", None, 9), [], True),
        (RUNNING, UnfinishedRun("USR1", None, 10), [], False),
        (RUNNING | {"BatchFlag": "0"}, UnfinishedRun("USR1", None, 0), [], False),
        (RUNNING | {"Requeue": "0"}, UnfinishedRun("USR1", None, 0), [], False),
        (RUNNING, UnfinishedRun("TERM", None, 0), [], False),
        (RUNNING, UnfinishedRun("TERM", None, 0), ["slurm.warnings=TERM"], True),
        (RUNNING | {"PreemptTime": "11:00"}, UnfinishedRun("TERM", None, 0), [], True),
        (RUNNING, UnfinishedRun(None, "node_lost", 0), [], True),
        (RUNNING, UnfinishedRun(None, "preempted", 0), [], False),
        (ENDED, UnfinishedRun("TERM", None, 0), ["slurm.warnings=TERM"], False),
        (ENDED, UnfinishedRun("USR1", None, 0), [], False),
        (ENDED, UnfinishedRun(None, "gpu_hardware", 0), [], False),
        (ENDED | {"PreemptTime": "12:00"}, UnfinishedRun("TERM", None, 0), [], True),
        (ENDED | {"PreemptTime": "11:00"}, UnfinishedRun("TERM", None, 0), [], False),
        (ENDED | {"Reason": "TimeLimit"}, UnfinishedRun("TERM", None, 0), [], False),
        (
            ENDED | {"Reason": "TimeLimit"},
            UnfinishedRun("TERM", None, 0),
            ["slurm.at_time_limit=on"],
            True,
        ),
    ],
)
def test_which_endings_are_requeued(job, ending, settings, requeue):
    assert decide_requeue(job, ending, load_policy([], settings).slurm).requeue == requeue
