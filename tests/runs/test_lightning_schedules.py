"""What Lightning's own resume skips in the epoch that it goes on with."""

import pytest

pytestmark = pytest.mark.trains

SCRIPT = """
import json, sys, lightning, torch
from pathlib import Path
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.utils.data import DataLoader

case, failing_step = sys.argv[1], int(sys.argv[2])
lightning.seed_everything(0)

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        if self.global_step == failing_step and not Path("fault").exists():
            Path("fault").touch()
            raise ConnectionResetError(104, "Connection reset by peer")
        loss = self.layer(batch).square().mean()
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        if case == "swa":
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": case}}

module, data = Module(), DataLoader(torch.randn(32, 8), 4)
callbacks = [StochasticWeightAveraging(0.01, swa_epoch_start=1)] * (case == "swa")
trainer = lightning.Trainer(
    max_epochs=5, callbacks=callbacks, enable_progress_bar=False, enable_checkpointing=False
)
trainer.fit(module, data, data)
Path("result.json").write_text(json.dumps(module.layer.weight.tolist()))
"""


def resumed(trial, arguments):
    trial.write("train.py", SCRIPT)
    return trial.run(f"exec python train.py {arguments}", 0, ["unknown", None])["attempts"][1]


@pytest.mark.long
@pytest.mark.parametrize("step", [16, 18, 23])
def test_a_plateau_scheduler_misses_no_epoch(trial, step):
    attempt = resumed(trial, f"val_loss {step}")
    assert attempt["exact"] and attempt["first_step"] == step + 1
    assert trial.result == trial.undisturbed(f"train.py val_loss {step}").result


@pytest.mark.parametrize(("case", "lost"), [("train_loss", "`train_loss`"), ("swa", "SWALR")])
@pytest.mark.long
def test_what_it_cannot_restore_is_told(trial, case, lost):
    attempt = resumed(trial, f"{case} 18")
    assert attempt["exact"] is False and lost in attempt["difference"]
