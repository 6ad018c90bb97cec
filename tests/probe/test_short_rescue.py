"""One short rescue of each loop, in a script that every supported release can run.

`make test-versions` runs it against the oldest and the newest.
"""

import pytest

HEAD = """
import json, os, signal, torch
torch.manual_seed(0)
DATA = torch.randn(64, 4)
def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
def die_once(step):
    if step == 5 and os.environ["RANK"] == "1" and not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
def keep_weights(model):
    if os.environ["RANK"] == "0":
        with open("weights.json", "w") as file:
            json.dump([each.tolist() for each in model.parameters()], file)
"""
TRAINER = """
import transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def forward(self, x):
        die_once(trainer.state.global_step)
        return {"loss": self.layers(x).square().mean()}
settings = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, max_steps=10, save_strategy="no", use_cpu=True,
    ddp_backend="gloo", disable_tqdm=True, report_to="none",
)
trainer = transformers.Trainer(Model(), settings, train_dataset=[{"x": x} for x in DATA])
trainer.train()
keep_weights(trainer.model)
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def training_step(self, batch, index):
        die_once(self.global_step)
        return self.layers(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
trainer = lightning.Trainer(
    max_steps=10, accelerator="cpu", devices=2, strategy="ddp", logger=False,
    enable_checkpointing=False, enable_progress_bar=False,
)
trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 2, shuffle=True))
keep_weights(trainer.lightning_module)
"""


@pytest.mark.trains
@pytest.mark.long
@pytest.mark.parametrize("loop", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_killed_rank_costs_no_step(trial, loop):
    trial.write("train.py", HEAD + loop)
    command = "--standalone --nproc_per_node 2 train.py"
    (trial.dir / "died").touch()
    trial.run(command, launcher=["torchrun"])
    undisturbed = trial.read("weights.json")
    for name in ("died", "weights.json"):
        (trial.dir / name).unlink()

    summary = trial.run(command, causes=["crash", None])
    resumed = summary["attempts"][1]
    assert (resumed["first_step"], resumed["last_step"]) == (6, 10)
    assert trial.read("weights.json") == undisturbed
    assert resumed["exact"] is not False and summary["warnings"] == []
