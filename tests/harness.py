"""Runs the real mendrun on real jobs, in a scratch folder."""

import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from textwrap import dedent, indent

import psutil

JOBS = Path(__file__).with_name("jobs")
MENDRUN = [sys.executable, "-m", "mendrun"]
TWO_RANKS = "--standalone --nproc_per_node 2"
ONE_PROCESS = "exec python train.py"
NO_SNAPSHOTS = "--mend-set rescue.snapshots=false"  # for a test of a loop's own checkpoints

# A small training script. Tests replace its parts, which are named in capitals.
TEMPLATE = """\
import argparse, json, os, signal, sys, time
from pathlib import Path
TOP
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
OPTIONS
args = parser.parse_args()
out = Path("out")
out.mkdir(exist_ok=True)
rank = int(os.environ.get("RANK", 0))


def once(name="fault"):
    "True the first time only; the file shows the test that the fault fired."
    first = not Path(name).exists()
    Path(name).touch()
    return first


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pause():
    "The first time, wait for the test: see `Trial.start_and_pause`."
    if once("paused"):
        while not Path("go").exists():
            time.sleep(0.02)


def state():
    return {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["step"]


torch.manual_seed(0)
MODEL
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
step = 0
RESUME
started_at, net = step, model
if "RANK" in os.environ:
    dist.init_process_group(os.environ.get("BACKEND", "gloo"))
    net = nn.parallel.DistributedDataParallel(model)
SETUP
while step < args.steps:
    step += 1
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    y = x.sum(dim=1, keepdim=True)
    BEFORE
    FORWARD
    UPDATE
    time.sleep(0.02)
    if step % 5 == 0 and rank == 0:
        SAVE
result = {"started_at": started_at, "step": step, "argv": sys.argv[1:]}
result["weights"] = sum(p.double().sum().item() for p in model.parameters())
END
if rank == 0:
    Path("result.json").write_text(json.dumps(result))
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
"""
PARTS = {
    "options": 'parser.add_argument("--resume")',
    "model": "model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))",
    "resume": "if args.resume:\n    step = load(args.resume)",
    "forward": "loss = nn.functional.mse_loss(net(x).float(), y)",
    "update": "optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    "save": 'torch.save(state(), out / f"ckpt_{step}.pt")',
}
SCALED_UPDATE = """
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
# For `top`. On a busy machine the standby would starve, so its sessions get a share of the CPU.
WAIT_FOR_STANDBY = """
    def wait_for_standby(nodes=1):
        while sum('"standby' in p.read_text() for p in Path().glob("run*/events.jsonl")) < nodes:
            for process in Path("/proc").glob("[0-9]*"):
                try:
                    if os.environb[b"TRIAL"] in (process / "environ").read_bytes():
                        (process / "autogroup").write_text("0")
                except OSError:
                    pass
            time.sleep(0.5)
"""
KILL_ON_18 = "if step == 18 and once(): die()"
PAUSE_ON_18 = "if step == 18: pause()"
NEWEST_BY_ITSELF = {
    "options": "",
    "resume": """
        saved = sorted(out.rglob("ckpt_*.pt"), key=lambda path: int(path.stem[5:]))
        step = load(saved[-1]) if saved else 0
    """,
}


def script(**parts):
    lines = []
    for line in TEMPLATE.splitlines():
        name = line.strip().lower()
        if line.strip().isalpha() and line.isupper():
            code = dedent(parts.pop(name, PARTS.get(name, ""))).strip() or "pass"
            line = indent(code, line[: -len(name)])
        lines.append(line)
    assert not parts, f"no such parts: {parts}"
    return "\n".join(lines) + "\n"


def free_port(count=1):
    """The first of so many. They lie below the ports that the kernel gives to any connection."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with suppress(OSError), ExitStack() as stack:
            for each in range(port, port + count):
                stack.enter_context(socket.create_server(("127.0.0.1", each)))
            return port


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return value


class Trial:
    def __init__(self, folder):
        self.dir = folder
        self.inputs = {}
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("MENDRUN", "SLURM"))}
        self.env.pop("PYTHONUNBUFFERED", None)
        self.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TRIAL=str(folder))
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env["MENDRUN_DIR"] = str(folder / "run")

    def beside(self, folder):
        """Another trial of the same kind."""
        return Trial(folder)

    def write(self, name, text):
        (self.dir / name).write_text(dedent(text))
        self.inputs[name] = dedent(text).encode()

    def protect(self, *names):
        """From now on these files must stay as they are."""
        self.inputs.update({name: (self.dir / name).read_bytes() for name in names})

    def script(self, **parts):
        self.write("train.py", script(**parts))

    def copy(self, *names):
        for name in names:
            if (JOBS / name).is_dir():
                (self.dir / name).mkdir(exist_ok=True)
                files = [file for file in (JOBS / name).iterdir() if file.is_file()]
                self.copy(*(f"{name}/{file.name}" for file in files))
            else:
                self.inputs[name] = shutil.copyfile(JOBS / name, self.dir / name).read_bytes()

    def start(self, arguments, launcher=MENDRUN, env=(), **streams):
        with (self.dir / "stdout").open("wb") as out, (self.dir / "stderr").open("wb") as err:
            command = [*launcher, *shlex.split(arguments)]
            return self.spawn(command, self.dir, self.env | dict(env), out, err, **streams)

    def spawn(self, command, cwd, env, out, err, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **streams}
        return subprocess.Popen(command, cwd=cwd, env=env, **streams)

    def start_and_pause(self, arguments=ONE_PROCESS):
        """Returns once the script is in `pause()`, where it stays until `go_on`."""
        process = self.start(arguments)
        wait_for(lambda: self.has("paused") or process.poll() is not None)
        assert self.has("paused"), self.stderr[-6000:]
        return process

    def go_on(self):
        (self.dir / "go").touch()

    def run(self, arguments, code=0, causes=None, **options):
        """`causes` has one entry for each attempt."""
        return self.finish(self.start(arguments, **options), code, causes)

    def finish(self, process, code=0, causes=None):
        assert process.wait(400) == code, self.stderr[-6000:]
        summary = self.read("run/summary.json") if self.has("run/summary.json") else None
        if causes is not None:
            assert [a["cause"] for a in summary["attempts"]] == causes, self.stderr[-6000:]
        assert not self.events("internal_error"), self.events("internal_error")[0]["traceback"]
        assert "probe hook failed" not in self.stderr, self.stderr[-6000:]
        return summary

    def has(self, name):
        return (self.dir / name).exists()

    def read(self, name):
        return json.loads((self.dir / name).read_text())

    @property
    def result(self):
        return self.read("result.json")

    @property
    def stdout(self):
        return (self.dir / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.dir / "stderr").read_text(errors="replace")

    def events(self, kind):
        path = self.dir / "run/events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.is_file() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def command(self, arguments):
        """Another mendrun command, beside the job that `start` has started."""
        command = [*MENDRUN, *shlex.split(arguments)]
        return subprocess.run(command, cwd=self.dir, env=self.env, capture_output=True, text=True)

    def survivors(self):
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("TRIAL") == str(self.dir)]

    def check_clean(self):
        wait_for(lambda: not self.survivors(), 10)
        for name, content in self.inputs.items():
            assert (self.dir / name).read_bytes() == content, f"{name} was edited"

    def kill_survivors(self):
        for process in self.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()
