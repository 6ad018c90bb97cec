"""Programs with no profile: mendrun finds their resume setting, wherever it is defined."""

import pytest

from harness import KILL_ON_18, ONE_PROCESS, TWO_RANKS, script

pytestmark = [pytest.mark.trains, pytest.mark.long]

NO_PARSER = "args = argparse.Namespace(steps=30, resume=None)"
DATACLASS = """
from dataclasses import dataclass, field
@dataclass
class Saving:
    resume_from: str | None = None
@dataclass
class Config:
    saving: Saving = field(default_factory=Saving)
"""
CONFIGURATOR = """
    for word in sys.argv[1:]:
        name, value = word.removeprefix("--").split("=")
        globals()[name] = value
"""
# How each reads its settings, and the argument that it must be given.
READERS = {
    "module globals": (
        """
init_from = "scratch"
exec(open("configurator.py").read())
args.resume = init_from == "resume" and "out/ckpt_15.pt"
""",
        "--init_from=resume",
    ),
    "hydra": (
        """
import hydra
@hydra.main(config_path="conf", config_name="train", version_base=None)
def main(config):
    args.resume = config.ckpt_path
main()
""",
        "ckpt_path=PATH",
    ),
    "omegaconf": (
        DATACLASS
        + """
from omegaconf import OmegaConf
args.resume = OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.from_cli()).saving.resume_from
""",
        "saving.resume_from=PATH",
    ),
    "tyro": (
        DATACLASS + "import tyro\nargs.resume = tyro.cli(Config).saving.resume_from",
        "--saving.resume-from PATH",
    ),
    "fire": (
        """
import fire
def main(resume=None):
    args.resume = resume
fire.Fire(main)
""",
        "--resume=PATH",
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_default_that_the_command_does_not_mention_is_set(trial, reader):
    code, argument = READERS[reader]
    text = script(before=KILL_ON_18).replace("args = parser.parse_args()", f"{NO_PARSER}\n{code}")
    trial.write("train.py", text)
    trial.write("configurator.py", CONFIGURATOR)
    (trial.dir / "conf").mkdir()
    trial.write("conf/train.yaml", "ckpt_path: null\nname: ${now:%H}\n")
    summary = trial.run(ONE_PROCESS, causes=["crash", None])
    assert trial.result["started_at"] == 15 and summary["attempts"][1]["resume"] == "full"
    path = str(trial.dir / "out/ckpt_15.pt")
    assert trial.result["argv"] == argument.replace("PATH", path).split()


def epochs(trial, resume="load(args.resume)", saves="  if rank == 0:", skip=""):
    """Six epochs of five steps, in a loop that starts at an option."""
    text = script(
        options="""
            parser.add_argument("--resume")
            parser.add_argument("--start-epoch", type=int, default=0)
        """,
        resume=f"if args.resume:\n    {resume}",
        before=f"{skip}\n{KILL_ON_18}",
    )
    loops = "for epoch in range(args.start_epoch, 6):\n  for batch in range(5):\n"
    loops += "    step = 5 * epoch + batch + 1\n"
    text = text.replace("while step < args.steps:\n    step += 1\n", loops)
    trial.write("train.py", text.replace("    if step % 5 == 0 and rank == 0:", saves))


def test_the_start_epoch_is_set_for_a_script_that_does_not_restore_it(trial):
    epochs(trial)
    summary = trial.run(ONE_PROCESS, causes=["crash", "user_error", None])
    assert summary["attempts"][2]["changes"] == ["--start-epoch 0 -> 3"]
    assert summary["attempts"][2]["resume"] == "full" and summary["verified"]


def test_an_epoch_that_is_trained_twice_is_no_full_resume(trial):
    epochs(trial, saves="    if step % 4 == 0:")
    summary = trial.run(ONE_PROCESS, causes=["crash", "user_error", None])
    assert summary["attempts"][2]["resume"] is None and "that one again" in summary["warnings"][0]


@pytest.mark.parametrize(
    "habit",
    [
        {"resume": "args.start_epoch += load(args.resume) // 5"},
        {"resume": "step = load(args.resume)", "skip": "if step <= started_at: continue"},
    ],
)
def test_a_script_that_finds_its_own_place_is_given_no_epoch(trial, habit):
    epochs(trial, **habit)
    summary = trial.run(ONE_PROCESS, causes=["crash", None])
    assert "--start-epoch" not in trial.result["argv"] and summary["attempts"][1]["last_step"] == 30


def test_a_resumed_job_that_leaves_its_remaining_steps_out_has_not_finished(trial):
    trial.script(resume="if args.resume:\n    step = 2 * load(args.resume)", before=KILL_ON_18)
    summary = trial.run(ONE_PROCESS, 93, ["crash", "user_error"])
    assert not summary["verified"] and "has not finished" in summary["explanation"]


def test_a_script_that_finds_a_held_checkpoint_is_told_so(trial):
    trial.script(
        end='[torch.load(path) for path in Path().glob("run/held/*/*.pt")]',
        before="if step == 29: time.sleep(3)",
        save='step < 30 and torch.save(state(), out / f"ckpt_{step}.pt")',
    )
    assert "mendrun's copy" in trial.run(ONE_PROCESS, causes=[None])["warnings"][0]


def test_a_job_loads_its_own_pickled_arguments_but_no_other_file(trial):
    resume = """
        if args.resume:
            step = load(args.resume)
            try:
                torch.load("other.pt")
            except Exception as error:
                Path("refused").write_text(str(error))
        else:
            torch.save(args, "other.pt")
    """
    save = 'torch.save({**state(), "args": args}, out / f"ckpt_{step}.pt")'
    trial.script(resume=resume, save=save, before=KILL_ON_18)
    summary = trial.run(ONE_PROCESS, causes=["crash", None])
    assert trial.result["started_at"] == 15 and summary["attempts"][1]["resume"] == "full"
    assert "Weights only load failed" in (trial.dir / "refused").read_text()


@pytest.mark.parametrize("command", ["PYTHONPATH=. python train.py", "python -I train.py"])
@pytest.mark.cold
def test_the_probe_gets_past_a_replaced_path(trial, command):
    trial.script(before=KILL_ON_18)
    trial.write("train.sh", command)
    summary = trial.run("exec bash train.sh", causes=["crash", None])
    assert trial.result["started_at"] == 15 and summary["verified"]
    assert not summary["warnings"]


def test_a_huge_learning_rate_is_named_in_the_cure(trial):
    trial.script(setup="optimizer.param_groups[0]['lr'] = 1e12")
    summary = trial.run(ONE_PROCESS, 93)
    assert "learning rate, which is 1e+12" in summary["attempts"][-1]["cure"]


def test_a_link_to_the_latest_save_follows_the_roll_back(trial):
    """As Composer's latest-rank0.pt. The newest save is torn."""
    save = """
        torch.save(state(), path := out / f"ep0-ba{step}-rank0.pt")
        (out / "latest-rank0.pt").unlink(missing_ok=True)
        (out / "latest-rank0.pt").symlink_to(path.name)
        if step == 15 and once():
            path.write_bytes(path.read_bytes()[:500])
            die()
    """
    resume = 'if (out / "latest-rank0.pt").is_symlink():\n    step = load(out / "latest-rank0.pt")'
    trial.script(options="", resume=resume, save=save)
    trial.run(ONE_PROCESS, causes=["crash", None])
    assert trial.result["started_at"] == 10


def test_a_nan_from_the_update_of_sharded_weights_is_not_blamed_on_the_data(trial):
    """As in torchtitan: the next all-gather brings it to the first layer."""
    setup = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        net = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 1))
        fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    """
    forward = """
        distance = (net(torch.arange(4)) * (step < 4)).square().sum().sqrt()
        loss = distance / 4
    """
    trial.script(setup=setup, forward=forward, save="")
    summary = trial.run(f"{TWO_RANKS} train.py", 93, ["nonfinite", "nonfinite"])
    assert "SqrtBackward" in summary["explanation"] and "in the data" not in summary["explanation"]
