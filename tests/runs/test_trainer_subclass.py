"""A subclass of Trainer is judged by its own state, and not by the members that it inherits."""

import pytest

from harness import NO_SNAPSHOTS

pytestmark = pytest.mark.trains

SCRIPT = """
    import os, signal
    from pathlib import Path
    import torch
    from transformers import Trainer, TrainingArguments, set_seed

    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x).squeeze(-1) - labels).square().mean()}

    class Own(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._calls = 0
            self.rows_for_the_log = 0

        def compute_loss(self, model, inputs, **_):
            if self.state.global_step == 13 and not Path("fault").exists():
                Path("fault").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            self._calls += 1
            self.rows_for_the_log += len(inputs["x"])
            return model(**inputs)["loss"] * WEIGHT

    set_seed(0)
    data = [{"x": x, "labels": x.sum()} for x in torch.randn(256, 4)]
    args = TrainingArguments("out", max_steps=30, save_steps=10, use_cpu=True, report_to="none")
    trainer = Own(Net(4, 1), args, train_dataset=data)
    trainer.train()
    print("weights", trainer.model.weight.tolist())
"""


@pytest.mark.long
@pytest.mark.parametrize(("weight", "is_exact"), [("1", True), ("(self._calls < 25)", False)])
def test_only_its_own_private_members_count(trial, weight, is_exact):
    trial.write("train.py", SCRIPT.replace("WEIGHT", weight))
    expected = trial.undisturbed().stdout.splitlines()[-1]
    summary = trial.run(f"exec {NO_SNAPSHOTS} python train.py", 0, ["crash", None])
    last = summary["attempts"][1]
    assert (expected in trial.stdout) is is_exact
    assert last["exact"] is is_exact, last["difference"]
    assert is_exact or "`trainer._calls`" in last["difference"]
    assert "_tr_loss" not in trial.stderr
