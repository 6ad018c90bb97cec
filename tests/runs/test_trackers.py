"""The real W&B client, offline, and the real MLflow client on a local store."""

import signal

import pytest

from harness import wait_for

pytestmark = [pytest.mark.trains, pytest.mark.long]

POLICY = """\
standby: false
rules:
  storage: {when: {log: StorageError}, try: [{env: {MIRROR: backup}}]}
"""
MIRROR = 'import json, os, sys, time\nmirror = os.environ.get("MIRROR", "main")\n'
FAIL_ONCE = 'if mirror == "main":\n    sys.exit("StorageError")\n'


@pytest.fixture(autouse=True)
def _local(trial):
    trial.write("mendrun.yaml", POLICY)
    trial.env = {k: v for k, v in trial.env.items() if not k.startswith(("WANDB", "MLFLOW"))}
    trial.env.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(trial.dir))
    trial.env.update(MLFLOW_TRACKING_URI=f"file:{trial.dir}/store", MLFLOW_ALLOW_FILE_STORE="true")
    trial.env.update(MLFLOW_DISABLE_TELEMETRY="true")


def printed(trial):
    return [line.split()[1:] for line in trial.stdout.splitlines() if line.startswith("run ")]


def test_a_wandb_run_goes_on_through_a_remedy_and_a_requeue_unless_the_script_chose(trial):
    job = """
import wandb
# A server would give a continued run its old config.
with wandb.init(name="main", config={"mirror": "main"}, resume="allow") as run:
    run.config.update({"mirror": mirror})
with wandb.init(resume="never") as fresh, open("ids", "a") as ids:
    print(run.id, fresh.id, file=ids)
"""
    wait = 'if not os.path.exists("waits"):\n    open("waits", "w").close()\n    time.sleep(300)\n'
    trial.write("job.py", MIRROR + job + FAIL_ONCE + wait)
    process = trial.start("exec python job.py")
    wait_for(lambda: trial.has("waits") or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    trial.finish(process, 143)
    summary = trial.run("exec python job.py", 0, ["unknown", None, None])
    runs, fresh = zip(*map(str.split, (trial.dir / "ids").read_text().splitlines()), strict=True)
    assert runs == (summary["tracker_runs"][0]["id"],) * 3 and len(set(fresh)) == 3
    assert len(trial.events("tracker")) == 2


def test_a_fold_s_finished_run_is_not_given_to_the_next_fold(trial):
    job = """
import mlflow, wandb
with wandb.init(name=mirror) as run, mlflow.start_run() as other:
    print("run", run.id, other.info.run_id, file=sys.__stdout__, flush=True)
    if mirror == "backup" and not os.path.exists("failed"):
        open("failed", "w").close()
        raise ValueError("StorageError")
"""
    trial.write("mendrun.yaml", POLICY.replace("backup}}]", "backup}, repeat: true}]"))
    trial.write("job.py", MIRROR + job + FAIL_ONCE)
    trial.run("exec python job.py")
    first, second, third = printed(trial)
    assert set(first).isdisjoint(second) and second == third


def test_mlflow_runs_go_on_with_changed_parameters_unless_they_were_deleted(trial):
    job = """
import mlflow
client = mlflow.MlflowClient()
with mlflow.start_run(run_name="fluent") as run:
    mlflow.log_param("one", mirror)
    mlflow.log_params({"two": mirror, "same": 1})
    mlflow.log_metric("loss", 1.0, step=int(mirror == "backup"))
direct = client.create_run("0", tags={"mlflow.runName": "as Lightning does"})
deleted = client.create_run("0", run_name="deleted")
client.delete_run(deleted.info.run_id)
print("run", run.info.run_id, direct.info.run_id, deleted.info.run_id, run.info.status)
data, losses = client.get_run(run.info.run_id).data, client.get_metric_history(run.info.run_id, "loss")
json.dump([data.params, data.tags, len(losses)], open("result.json", "w"))
"""  # noqa: E501
    trial.write("job.py", MIRROR + job + FAIL_ONCE)
    trial.run("exec python job.py", 0, ["unknown", None])
    first, second = printed(trial)
    assert first[:2] == second[:2] and first[2] != second[2] and second[3] == "RUNNING"
    params, tags, losses = trial.result
    assert params == {"one": "main", "two": "main", "same": "1"} and losses == 2
    changed = {key: value for key, value in tags.items() if key.startswith("mendrun")}
    assert changed == {"mendrun.changed.one": "backup", "mendrun.changed.two": "backup"}
