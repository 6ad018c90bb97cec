import json
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import free_port, wait_for
from mendrun.job.launchers import parse_launch
from mendrun.notify.connect import speaks_for_job
from mendrun.notify.metrics import Textfile
from mendrun.notify.notifier import Notifier
from mendrun.policy.load import fingerprint, load_policy
from mendrun.record.folder import RunFolder
from mendrun.record.journal import Listener

SECRET = "q7Zp2LmX9vT4kR8w"
FAILS_ONCE = """\
import os, sys
if not os.path.exists("fault"):
    open("fault", "w").close()
    print("StorageError: <!channel> refused", os.environ.get("STORE_TOKEN"), *sys.argv[1:])
    sys.exit(1)
"""
POLICY = """\
standby: false
rules:
  storage: {when: {log: StorageError}, try: [{env: {MIRROR: backup}}]}
"""


@pytest.fixture
def flaky(trial):
    trial.write("job.py", FAILS_ONCE)
    trial.write("mendrun.yaml", POLICY)

    def run(*settings, arguments="", **options):
        flags = " ".join(f"--mend-set {shlex.quote(setting)}" for setting in settings)
        summary = trial.run(f"exec {flags} python job.py {arguments}", **options)
        assert trial.has("fault")
        return summary

    return run


def notify(journal, *settings):
    policy = load_policy(settings=[f"notify.{setting}" for setting in settings])
    journal.listeners.append(Notifier(journal, policy.notify, "train.py"))


def test_every_receiver_hears_of_a_remedy_and_the_finish_but_of_no_secret(trial, flaky, server):
    flaky(
        f"notify.webhook={server.url}/json/{SECRET}3",
        "notify.slack_webhook=$HOOK",
        "notify.command=tee -a 'heard; $x'",
        "metrics.textfile=metrics/job.prom",
        arguments=f"--api-key {SECRET}2",
        env={"HOOK": f"{server.url}/slack", "STORE_TOKEN": f"{SECRET}1"},
    )
    posts = [body for path, _, body in server.posts if path.startswith("/json")]
    remedy, finish = sorted(posts, key=lambda body: body["time"])
    assert (remedy["event"], remedy["attempt"], finish["event"]) == ("remedy", 2, "finish")
    assert remedy["changes"] == finish["changes"]
    assert remedy["changes"][0].startswith("MIRROR unset -> backup")
    heard = map(json.loads, (trial.dir / "heard; $x").read_text().splitlines())
    assert sorted(heard, key=lambda body: body["time"]) == [remedy, finish]
    slack = str([body for path, _, body in server.posts if path == "/slack"])
    assert "&lt;!channel&gt; refused [redacted]" in slack and "<" not in slack
    metrics = (trial.dir / "metrics/job.prom").read_text()
    assert 'mendrun_attempts_total{run="run",script="job.py"} 2.0\n' in metrics

    assert SECRET in trial.stdout  # the job's own output is left alone
    own = trial.stderr + str(posts) + slack + metrics
    trial.run("report run --html page.html")  # without the job's variables
    assert (
        "StorageError: &lt;!channel&gt; refused [redacted]" in (trial.dir / "page.html").read_text()
    )
    for name in ("page.html", "run/summary.json", "run/events.jsonl"):
        own += (trial.dir / name).read_text()
    assert SECRET not in own
    assert (trial.dir / "run").stat().st_mode & 0o077 == 0


def test_receivers_that_never_answer_hold_up_neither_the_job_nor_the_exit(flaky, server):
    settings = (f"notify.webhook={server.url}/slow", "notify.command=sleep 1000")
    summary = flaky(*settings, "notify.timeout=1h")
    assert len(server.posts) == 2 and not server.released.is_set()
    assert sum("was not delivered (no answer" in text for text in summary["warnings"]) == 2


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("webhook={url}/broken", "Internal Server Error"),
        ("webhook={url}/moved", "Found"),
        ("webhook={url}/slow", "timed out"),
        ("webhook=http://127.0.0.1:{closed}", "refused"),
        ("webhook=$NO_SUCH_VARIABLE", "NO_SUCH_VARIABLE is not set"),
        ("command=false", "exited with 1"),
        ("command=sleep 1000", "timed out"),
        ("command=./missing", "No such file"),
    ],
)
def test_a_failed_delivery_is_a_warning(recorded, server, setting, problem):
    journal = recorded()
    timeout = "0.1s" if problem == "timed out" else "1m"
    notify(journal, setting.format(url=server.url, closed=free_port()), f"timeout={timeout}")
    journal.event("end")
    assert problem in wait_for(lambda: journal.summary.warnings, 30)[0]


def test_only_the_chosen_events_are_sent_with_the_urls_login(recorded, server):
    journal = recorded(outcome="stopped", exit_code=93)
    notify(journal, f"webhook={server.url.replace('//', '//me:a%40b@')}", "events=stop")
    journal.event("attempt")
    journal.event("end")
    journal.close()
    [(_, headers, body)] = server.posts
    assert (body["event"], body["exit_code"], body["cause"]) == ("stop", 93, "nonfinite")
    assert headers["Authorization"] == "Basic bWU6YUBi"


def test_a_listener_that_raises_is_turned_off(recorded):
    class Faulty(Listener):
        def hear(self, event):
            raise KeyError("bug")

    journal = recorded()
    journal.listeners.append(Faulty())
    journal.event("progress")
    assert not journal.listeners
    assert "Its Faulty is turned off" in journal.summary.warnings[0]


@pytest.mark.parametrize(
    ("flags", "folder", "speaks"),
    [
        ("--standalone", "run/node-1", True),
        ("--nnodes 2 --node-rank 0", "run", True),
        ("--nnodes 2 --node-rank 1", "own", False),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a", "run", True),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a", "run/node-1", False),
    ],
)
def test_one_node_speaks_for_a_job(flags, folder, speaks, monkeypatch):
    monkeypatch.delenv("SLURM_NODEID", raising=False)
    launch = parse_launch(["torchrun", *flags.split(), "train.py"], {})
    assert speaks_for_job(launch, RunFolder(Path(folder))) is speaks


def test_nodes_may_differ_in_whom_they_tell():
    told = load_policy(settings=["notify.command=true", "metrics.textfile=a.prom"])
    assert fingerprint(told) == fingerprint(load_policy())


def test_metrics_carry_the_losses_and_keep_labels_as_text(recorded):
    journal = recorded()
    journal.listeners.append(Textfile(journal, Path("job.prom"), {"run": 'a"} 1\n\\'}))
    journal.save()
    lines = Path("job.prom").read_text().replace(r'run="a\"} 1\n\\"', "").splitlines()
    assert {
        "mendrun_last_step{} 60.0",
        "mendrun_lost_steps{} 5.0",
        "mendrun_lost_seconds{} 16.0",
        'mendrun_failures_total{cause="nonfinite",} 1.0',
        'mendrun_outcome{outcome="succeeded",} 1.0',
    } <= set(lines)


@pytest.mark.parametrize(
    ("settings", "env", "group"),
    [
        ((), {}, "None"),
        (("wandb.group=true",), {}, "job-run"),
        (("wandb.group=true",), {"WANDB_RUN_GROUP": "mine"}, "mine"),
    ],
)
def test_attempts_share_a_wandb_group_if_asked(trial, flaky, settings, env, group):
    trial.env.pop("WANDB_RUN_GROUP", None)
    trial.write("job.py", f"import os\nprint('in', os.getenv('WANDB_RUN_GROUP'))\n{FAILS_ONCE}")
    flaky(*settings, env=env)
    assert trial.stdout.count(f"in {group}\n") == 2


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_the_real_wandb_takes_the_group_offline(trial, flaky):
    logs = "import wandb\nwith wandb.init() as run:\n    print('run', run.group, run.id)\n"
    trial.write("job.py", logs + FAILS_ONCE)
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(trial.dir)}
    flaky("wandb.group=true", env=env)
    first, second = (line.split() for line in trial.stdout.splitlines() if line.startswith("run "))
    assert first[1] == second[1] == "job-run"
    assert first[2] != second[2]
