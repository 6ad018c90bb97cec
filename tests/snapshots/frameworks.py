"""Trainer and Lightning jobs with state that their checkpoints forget. See loops.py for FAULTS."""

from textwrap import dedent

from snapshots.loops import script

_SHARED = """
DATA = os.environ.get("DATA", "rows")
SAVES = int(os.environ.get("SAVES", 0))
private = np.random.default_rng(RANK)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(40):
            yield torch.randn(4)

def collate(rows):
    return {"x": torch.stack(rows) + float(private.normal())}

class Average:
    def __init__(self):
        self.weights, self.epochs, self.began = None, 0, None
    def add(self, model):
        now = [w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters()]
        now = [each.detach().clone() for each in now]
        self.weights = [0.9 * a + 0.1 * b for a, b in zip(self.weights or now, now)]

data = {"rows": list(ROWS), "stream": Stream(), "noisy": Noisy()}[DATA]
"""

TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net()
    def forward(self, x):
        loss = error(self.layers, x)
        fault()
        return {"loss": loss}

class Averaging(Average, TrainerCallback):
    def on_train_begin(self, *_, **kwargs):
        self.began = time.time()
    def on_epoch_begin(self, *_, **kwargs):
        self.epochs += 1
    def on_step_end(self, *_, model, **kwargs):
        self.add(model)

class Repeating(Trainer):
    "Uses each third batch for three steps, as GRPO does with its rollouts."
    kept, uses = None, 0
    def _prepare_inputs(self, inputs):
        if self.uses % 3 == 0:
            self.kept = [{"x": inputs["x"] + torch.randn(1)} for _ in range(3)]
        self.uses += 1
        return self.kept[self.uses % 3]
    def _save(self, *args, **kwargs):
        open("saved", "w").close()
        super()._save(*args, **kwargs)

args = TrainingArguments(
    "out", use_cpu=True, report_to="none", disable_tqdm=True, max_steps=40, learning_rate=0.05,
    per_device_train_batch_size=4, save_strategy="steps" if SAVES else "no", save_steps=SAVES or 1,
    remove_unused_columns=False, logging_steps=7, **json.loads(os.environ.get("MORE", "{}")),
)
average = Averaging()
trainer = Repeating(Model(), args, collate, data, callbacks=[average])
launched = time.time()
trainer.train()
fault()
assert average.began >= launched
losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
finish(trainer.model.parameters(), average.weights, epochs=average.epochs, losses=losses)
"""

# It has no state that Trainer forgets.
PLAIN_TRAINER = """
from transformers import Trainer, TrainingArguments

class Model(nn.Linear):
    def forward(self, x):
        global calls
        calls = trainer.state.global_step
        try:
            fault()
        finally:
            calls = 0
        return {"loss": error(super().forward, x)}

args = TrainingArguments(
    "out", use_cpu=True, report_to="none", max_steps=40, per_device_train_batch_size=2,
    gradient_accumulation_steps=2, save_strategy="no",
)
trainer = Trainer(Model(4, 1), args, train_dataset=[{"x": x} for x in torch.randn(200, 4)])
trainer.train()
finish(trainer.model)
"""

LIGHTNING = """
import lightning
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.seen, self.scores = net(), 0, []
    def training_step(self, batch, _):
        self.seen += len(batch["x"])
        loss = error(self.layers, batch["x"]) / self.seen
        self.log("loss", loss)
        fault()
        return loss
    def validation_step(self, batch, _):
        self.log("score", score := error(self.layers, batch).item())
        self.scores.append(score)
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]
    def on_save_checkpoint(self, _):
        open("saved", "w").close()

class Averaging(Average, Callback):
    def on_train_epoch_start(self, *_):
        self.epochs += 1
    def on_train_batch_end(self, _, model, *rest):
        self.add(model)

average, model = Averaging(), Model()
saving = [ModelCheckpoint("out", every_n_train_steps=SAVES)] if SAVES else []
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=4, logger=False, enable_checkpointing=bool(SAVES),
    callbacks=[average, *saving], devices=int(os.environ.get("WORLD_SIZE", 1)),
)
loader = DataLoader(data, 4, shuffle=DATA != "stream", collate_fn=collate)
trainer.fit(model, loader, DataLoader(ROWS, 40))
fault()
finish(model, average.weights, epochs=average.epochs, scores=model.scores)
"""


def framework_script(name):
    return script(_SHARED + dedent({"trainer": TRAINER, "lightning": LIGHTNING}[name]))
