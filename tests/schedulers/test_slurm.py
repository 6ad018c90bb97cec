"""Jobs on a real Slurm."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from cluster.test_spares import results, write_job
from fake_nvml.fake_machine import H100, FakeMachine
from harness import JOBS, TWO_RANKS, free_port, script
from rescues import COLD, SCRIPT, steps_run
from schedulers.slurm_cluster import ClusterSettings
from schedulers.support import REPOSITORY, require, text_of, wait_for
from snapshots import loops

pytestmark = pytest.mark.system

WAITER = Path(__file__).with_name("waiter.py")
ENDS = ("COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "TIMEOUT")


@pytest.fixture(scope="module")
def cluster():
    require("slurmctld", "slurmd", "sbatch", "munged")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        Path(folder).chmod(0o755)  # munged insists that anyone can reach its socket
        cluster = ClusterSettings(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


def start_waiter(slurm, folder, *options, tasks=1):
    command = f"srun mendrun exec python {WAITER}"
    job = slurm.submit(folder, "--open-mode=append", "--output=log", *options, "--wrap", command)
    wait_for(lambda: text_of(folder / "notes").count("started") == tasks, "the job to start")
    return job


def submit_overflow(slurm, folder, precision):
    options = ["--partition=cancels", "--export=ALL,NPROC_PER_NODE=1", "--output=log"]
    script = [REPOSITORY / "tests/jobs/ddp_overflow.py", "--output_dir=out", "--steps=90"]
    sbatch_file = REPOSITORY / "configs/slurm/train.sbatch"
    return slurm.submit(folder, *options, sbatch_file, *script, precision)


def preempt(slurm, folder):
    slurm.submit(folder, "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap", "true")


def finish(slurm, job, restarts):
    wait_for(lambda: slurm.show(job)["Restarts"] == str(restarts), f"{restarts} restarts")
    fields = slurm.wait_until(job, *ENDS)
    assert fields["Restarts"] == str(restarts)
    return fields


def summary_of(folder, job):
    return json.loads((folder / ".mendrun" / job / "summary.json").read_text())


def test_a_task_for_each_rank_is_one_job(slurm, tmp_path):
    top = (
        'os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])'
    )
    note = 'with open(f"starts-{rank}", "a") as file: print(step, file=file)'
    kill = "if step == 18 and rank == 2 and once(): die()"
    (tmp_path / "train.py").write_text(script(top=top, setup=note, before=kill))
    variables = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} GLOO_SOCKET_IFNAME=lo"
    command = f"{variables} srun --kill-on-bad-exit mendrun exec python train.py"
    job = slurm.submit(tmp_path, "--nodes=2", "--ntasks=3", "--output=log", "--wrap", command)
    assert slurm.wait_until(job, *ENDS)["JobState"] == "COMPLETED", text_of(tmp_path / "log")
    assert [text_of(tmp_path / f"starts-{rank}").split() for rank in range(3)] == [["0", "15"]] * 3
    assert [attempt["cause"] for attempt in summary_of(tmp_path, job)["attempts"]] == [
        "crash",
        None,
    ]


def test_a_warning_lets_every_task_save_once_and_requeues_once(slurm, tmp_path):
    job = start_waiter(slurm, tmp_path, "--nodes=2", tasks=2)
    slurm.run("scancel", "--signal=USR1", job)
    assert finish(slurm, job, restarts=1)["JobState"] == "COMPLETED"
    notes = text_of(tmp_path / "notes")
    assert (notes.count("saving on SIGUSR1"), notes.count("saved")) == (2, 2)
    assert text_of(tmp_path / "log").count("Requeued job") == 1
    assert len(summary_of(tmp_path, job)["attempts"]) == 2


@pytest.mark.parametrize("partition", ["requeues", "cancels-at-once"])
def test_a_preempted_job_comes_back_whoever_requeues_it(slurm, tmp_path, partition):
    job = start_waiter(slurm, tmp_path, f"--partition={partition}")
    preempt(slurm, tmp_path)
    assert finish(slurm, job, restarts=1)["JobState"] == "COMPLETED"
    assert "saved" in text_of(tmp_path / "notes")
    assert ("Requeued job" in text_of(tmp_path / "log")) == (partition != "requeues")


@pytest.mark.parametrize("warned", [False, True])
def test_a_cancelled_job_is_not_requeued(slurm, tmp_path, warned):
    job = start_waiter(slurm, tmp_path, "--export=ALL,SAVE_SECONDS=1")
    if warned:
        slurm.run("scancel", "--signal=USR1", job)
        wait_for(lambda: "saving" in text_of(tmp_path / "notes"), "the save")
    slurm.run("scancel", job)
    assert finish(slurm, job, restarts=0)["JobState"] == "CANCELLED"
    assert "is not requeued: it was cancelled" in text_of(tmp_path / "log")


@pytest.mark.parametrize(
    ("code", "program"), [(93, "import absent"), (94, "import os; os.abort()")]
)
def test_a_hopeless_job_is_not_requeued(slurm, tmp_path, code, program):
    command = f"srun mendrun exec --mend-set restarts.max=0 python -c '{program}'"
    fields = finish(slurm, slurm.submit(tmp_path, "--wrap", command), restarts=0)
    assert (fields["JobState"], fields["ExitCode"]) == ("FAILED", f"{code}:0")


def test_a_node_with_a_bad_gpu_is_left_behind(slurm, tmp_path):
    FakeMachine(tmp_path / "n2.json").describe(H100)
    broken = FakeMachine(tmp_path / "n1.json")
    broken.describe({"fail": {"*": "GpuIsLost"}})
    variables = f"PYTHONPATH={broken.env['PYTHONPATH']} FAKE_NVML=$SLURMD_NODENAME.json"
    command = f"{variables} srun mendrun exec python {WAITER}"
    fields = finish(slurm, slurm.submit(tmp_path, "--wrap", command), restarts=1)
    assert (fields["JobState"], fields["ExcNodeList"]) == ("COMPLETED", "n1")
    assert text_of(tmp_path / "notes") == "started on n2\n"


@pytest.mark.trains
def test_of_two_nodes_only_the_one_with_the_bad_gpu_is_excluded(slurm, tmp_path):
    FakeMachine(tmp_path / "n1.json").describe(H100)
    broken = FakeMachine(tmp_path / "n2.json")
    broken.describe({"fail": {"*": "GpuIsLost"}})
    task = f"FAKE_NVML=$SLURMD_NODENAME.json exec mendrun {WAITER}"
    command = f"PYTHONPATH={broken.env['PYTHONPATH']} srun sh -c '{task}'"
    job = slurm.submit(tmp_path, "--nodes=2", "--wrap", command)
    wait_for(lambda: slurm.show(job)["Restarts"] == "1", "the requeue")
    fields = slurm.wait_until(job, *ENDS, "PENDING")
    assert (fields["Restarts"], fields["ExcNodeList"]) == ("1", "n2")


@pytest.mark.trains
@pytest.mark.long
def test_a_job_with_no_handler_dies_of_the_warning_and_resumes(slurm, tmp_path):
    job = submit_overflow(slurm, tmp_path, "--precision=fp32")
    wait_for(lambda: "step 42 " in text_of(tmp_path / "log"), "training")
    slurm.run("scancel", "--signal=USR1", job)
    assert finish(slurm, job, restarts=1)["JobState"] == "COMPLETED"
    first, second = summary_of(tmp_path, job)["attempts"]
    assert (first["cause"], second["cause"]) == (None, None) and second["first_step"] > 40


@pytest.mark.trains
def test_the_sbatch_file_carries_a_remedy_across_a_preemption(slurm, tmp_path):
    job = submit_overflow(slurm, tmp_path, "--precision=fp16")

    def is_past_the_overflow():
        return "step 42 " in text_of(tmp_path / "log").partition("fp16 -> bf16")[2]

    wait_for(is_past_the_overflow, "the remedied job's progress")
    preempt(slurm, tmp_path)
    assert finish(slurm, job, restarts=1)["JobState"] == "COMPLETED"

    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["precision"], result["final_step"]) == ("bf16", 90)
    summary = summary_of(tmp_path, job)
    assert result["weights_finite"] and summary["attempts"][2]["first_step"] > 40
    assert [attempt["cause"] for attempt in summary["attempts"]] == ["nonfinite", None, None]
    assert summary["verified"]
    log = text_of(tmp_path / "log")
    assert "Slurm's 2 nodes meet at 127.0.0.1:" in log
    assert f"Requeued job {job}: it is being preempted" in log  # by one node, or by both at once


@pytest.mark.trains
def test_a_warned_and_then_a_preempted_job_lose_no_step(slurm, tmp_path):
    """Slurm signals the launcher and the loader's workers too."""
    shutil.copy(JOBS / SCRIPT, tmp_path)
    command = f"srun mendrun {COLD} {TWO_RANKS} {SCRIPT} trainer --seconds 0.5 --workers 1"
    options = ["--partition=requeues", "--open-mode=append", "--output=log", "--wrap"]
    job = slurm.submit(tmp_path, *options, f"GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 {command}")
    wait_for(lambda: len(steps_run(tmp_path)) >= 2, "training")
    slurm.run("scancel", "--signal=USR1", job)
    wait_for(lambda: "Attempt 2" in text_of(tmp_path / "log"), "the requeue")
    done = len(steps_run(tmp_path))
    wait_for(lambda: len(steps_run(tmp_path)) >= done + 2, "training")
    slurm.run("scontrol", "requeue", job)
    assert finish(slurm, job, restarts=2)["JobState"] == "COMPLETED", text_of(tmp_path / "log")
    assert steps_run(tmp_path) == list(range(1, 25)), text_of(tmp_path / "log")
    assert text_of(tmp_path / "log").count("all ranks save") == 2


def submit_with_spare(slurm, trial, *options):
    wanted = write_job(trial, "ddp")
    flags = ["--partition=spares", "--nodes=3", "--output=log"]
    flags += ["--export=ALL,NPROC_PER_NODE=1,SPARES=1,NODE=any"]
    quick = ["--mend-set=standby=false", "--mend-set=cluster.lost_after=8s"]
    sbatch_file = REPOSITORY / "configs/slurm/train.sbatch"
    job = slurm.submit(trial.dir, *flags, sbatch_file, *quick, *options, "train.py")
    wait_for(lambda: trial.has("paused-0") and trial.has("paused-1"), "step 14")
    status = f"status .mendrun/{job}"
    wait_for(lambda: "1 ready: node 2 (n3)" in trial.command(status).stdout, "the spare")
    return job, wanted


@pytest.mark.trains
def test_a_spare_takes_a_lost_node_s_place_without_a_requeue(slurm, trial):
    job, wanted = submit_with_spare(slurm, trial)
    for process in psutil.process_iter(["environ"]):
        env = process.info["environ"] or {}
        if (env.get("SLURM_CONF"), env.get("SLURMD_NODENAME")) == (slurm.env["SLURM_CONF"], "n2"):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=lost")
    try:
        trial.go_on()
        fields = finish(slurm, job, restarts=0)
    finally:
        with suppress(AssertionError):  # it has come back by itself
            slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert results(trial) == wanted and loops.steps_run(trial) <= 41, text_of(trial.dir / "log")
    assert "The model is sound" in trial.command(f"report .mendrun/{job}").stdout
    assert fields["JobState"] == "COMPLETED"


@pytest.mark.trains
def test_a_node_that_was_given_up_waits_unused_and_is_excluded_from_the_requeue(slurm, trial):
    check = 'cluster.check=[sh, -c, "test ! -e broken-$SLURMD_NODENAME"]'
    job, _ = submit_with_spare(slurm, trial, f"--mend-set={check}")
    (trial.dir / "broken-n2").touch()
    psutil.Process(int(text_of(trial.dir / "paused-1"))).kill()
    wait_for(lambda: "takes the place of node 1" in text_of(trial.dir / "log"), "the spare")
    wait_for(lambda: "Not used" in trial.command(f"status .mendrun/{job}").stdout, "its status")
    assert slurm.show(job)["Restarts"] == "0"
    slurm.run("scancel", "--signal=USR1", job)
    trial.go_on()
    wait_for(lambda: slurm.show(job)["ExcNodeList"] == "n2", "the exclusion")
    assert slurm.show(job)["Restarts"] == "1"
