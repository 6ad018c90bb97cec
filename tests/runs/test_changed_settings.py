"""A setting that a callback has changed is in no checkpoint, so a resume that loses it says so."""

import pytest

from harness import NO_SNAPSHOTS

pytestmark = [pytest.mark.trains, pytest.mark.long]

HEAD = """
import torch
from pathlib import Path
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
data = torch.randn(32, 4)
def loss_on(x, step):
    if step == 11 and not Path("fault").exists():
        Path("fault").touch()
        raise ConnectionResetError(104, "Connection reset by peer")
    return (net(x) - 5).square().mean()
"""
TRAINER = """
import transformers
class Model(torch.nn.Sequential):
    def forward(self, x):
        return {"loss": loss_on(x, trainer.state.global_step)}
class Change(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        step = state.global_step
        CHANGE
args = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, max_steps=20, use_cpu=True, report_to="none"
)
samples = [{"x": x} for x in data]
trainer = transformers.Trainer(Model(net), args, train_dataset=samples, callbacks=[Change()])
trainer.train()
print("weights", [each.tolist() for each in net.parameters()])
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def on_train_batch_start(self, *_):
        step = self.global_step
        CHANGE
    def training_step(self, batch, _):
        return loss_on(batch, self.global_step)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
module = Module()
module.net = net
trainer = lightning.Trainer(max_steps=20, enable_progress_bar=False, enable_checkpointing=False)
trainer.fit(module, torch.utils.data.DataLoader(data, 4))
print("weights", [each.tolist() for each in net.parameters()])
"""
ALL_OF_THEM = "net[0].requires_grad_(False); net[1].p = 0.3; "


def resumed(trial, loop, change, options=NO_SNAPSHOTS):
    """Returns the last attempt, and whether it has ended with the undisturbed run's weights."""
    trial.write("train.py", HEAD + loop.replace("CHANGE", change))
    expected = trial.undisturbed().stdout.splitlines()[-1]
    attempts = trial.run(f"exec {options} python train.py")["attempts"]
    assert trial.has("fault") and expected.startswith("weights")
    return attempts[-1], expected in trial.stdout


@pytest.mark.parametrize(
    ("loop", "change", "words"),
    [
        (TRAINER, "args.max_grad_norm = 0.05", "`args.max_grad_norm` is 1.0, where it was 0.05"),
        (TRAINER, "net[1].p = 0.5", "such as its dropout, is as at the start"),
        (LIGHTNING, "net[0].requires_grad_(False)", "frozen weights is 0, where it was 2"),
        (LIGHTNING, "net[1].eval()", "eval mode is 0, where it was 1"),
        (LIGHTNING, "trainer.gradient_clip_val = 0.05", "gradient_clip_val` is None"),
    ],
    ids=["clipping", "dropout", "freezing", "eval mode", "Lightning's clipping"],
)
def test_a_change_on_one_step_is_lost_and_told(trial, loop, change, words):
    attempt, is_same = resumed(trial, loop, f"if step == 5: {change}")
    assert not is_same and attempt["exact"] is False
    assert words in attempt["difference"]


@pytest.mark.parametrize(
    ("loop", "change"),
    [
        (TRAINER, "args.max_grad_norm = 0.05"),
        (LIGHTNING, "net[0].requires_grad_(False)"),
        (LIGHTNING, "trainer.gradient_clip_val = 0.05"),
    ],
    ids=["clipping", "freezing", "Lightning's clipping"],
)
def test_the_extra_state_has_a_change_on_one_step(trial, loop, change):
    attempt, is_same = resumed(trial, loop, f"if step == 5: {change}", options="")
    assert is_same and attempt["exact"]


@pytest.mark.parametrize(
    ("loop", "change"),
    [(TRAINER, "args.max_grad_norm = 0.05"), (LIGHTNING, "net[1].eval()")],
    ids=["trainer", "lightning"],
)
def test_a_change_on_every_later_step_is_no_difference(trial, loop, change):
    attempt, is_same = resumed(trial, loop, f"if step >= 5: {ALL_OF_THEM}{change}")
    assert is_same and attempt["exact"], attempt["difference"]
