"""Runs one mendrun for each node of a job, in a trial's folder."""

import json
import shlex
import signal
import subprocess
from contextlib import suppress

import psutil

from harness import MENDRUN, free_port, wait_for

# Parts of the harness's script. Each rank notes its steps, so that a test can strike at one.
NOTE_STEP = 'with open(f"steps-{os.environ[\'NODE\']}", "a") as file: print(step, file=file)'
OVERFLOW = dict(
    model="""
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))
        model[0].weight.data *= 4
    """,
    options="""
        parser.add_argument("--resume")
        parser.add_argument("--precision", default="fp16", choices=["fp16", "bf16", "fp32"])
    """,
    forward="""
        dtype = torch.float16 if args.precision == "fp16" else torch.bfloat16
        with torch.autocast("cpu", dtype, enabled=args.precision != "fp32"):
            y_hat = net(x)
        loss = nn.functional.mse_loss(y_hat.float(), y)
    """,
)


def raw_data(step, node):
    """Too large for fp16, and on one node only."""
    condition = f'{step} <= step <= {step + 2} and os.environ["NODE"] == "{node}"'
    return f"if {condition}: x = (x * 60_000).clamp(-60_000, 60_000); once()"


def two_ports():
    """A free port, with a free one after it."""
    return free_port(2)


def static(port, rank, nodes=2, host="127.0.0.1"):
    return f"--nnodes {nodes} --node_rank {rank} --master_addr {host} --master_port {port}"


def c10d(port, nodes="2", host="127.0.0.1", conf="last_call_timeout=60"):
    return f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint {host}:{port} --rdzv-conf {conf}"


class Node:
    def __init__(self, trial, name, arguments, run=None, cwd=".", env=(), prefix=()):
        self.name, self.cwd = str(name), trial.dir / cwd
        self.run = trial.dir / (run or f"run-{name}")
        self.log = trial.dir / f"log-{name}"
        env = trial.env | {"NODE": self.name, "MENDRUN_DIR": str(self.run)} | dict(env)
        with self.log.open("wb") as log:
            command = [*prefix, *MENDRUN, *shlex.split(arguments)]
            self.process = trial.spawn(command, self.cwd, env, log, log)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def summary(self):
        return json.loads((self.run / "summary.json").read_text())

    @property
    def steps(self):
        path = self.cwd / f"steps-{self.name}"
        return [int(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def events(self, kind):
        path = self.run / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def wait_until(self, condition):
        with suppress(AssertionError):  # the output says more than the time limit does
            wait_for(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output[-6000:]

    def reach(self, step):
        self.wait_until(lambda: max(self.steps, default=0) >= step)

    def signal_all(self, number):
        """What a power cut (KILL) or a freeze (STOP) does to the whole machine."""
        assert isinstance(self.process, subprocess.Popen), "only a cold test has the real tree"
        own = psutil.Process(self.process.pid)
        processes = [own, *own.children(recursive=True)]
        for sent in dict.fromkeys([signal.SIGSTOP, number]):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)

    def finish(self, code=0, causes=None):
        assert self.process.wait(120) == code, self.output[-6000:]
        assert not self.events("internal_error"), self.events("internal_error")[0]["traceback"]
        found = [attempt["cause"] for attempt in self.summary["attempts"]]
        assert causes is None or found == causes, self.output[-6000:]
        return self.summary


def finish(nodes, code=0, causes=None):
    return [node.finish(code, causes) for node in nodes]
