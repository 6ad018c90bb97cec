"""Writes a checkpoint of Composer's Trainer at a finished step."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..training_loop import FrameworkLoop, SaveRequest, StepEnd, WrittenSave, own_objects

_FILE_NAME = "ep{epoch}-ba{batch}-rank{rank}.pt"


class ComposerLoop(FrameworkLoop):
    """A call of `Trainer.fit`."""

    name = "Composer's Trainer"
    resume_parameter = "load_path"

    @property
    def model(self) -> Any:
        return self.trainer.state.model

    @property
    def optimizers(self) -> list[Any]:
        return list(self.trainer.state.optimizers)

    @property
    def folder(self) -> str:
        saver = self.trainer._checkpoint_saver
        return "." if saver is None or saver.remote_uploader else self._filled_in(saver.folder)

    def _filled_in(self, name: str) -> str:
        state = self.trainer.state
        fill = sys.modules["composer.utils"].format_name_with_dist_and_time
        return str(fill(str(name).replace("{rank}", "0"), state.run_name, state.timestamp))

    @property
    def step(self) -> int:
        return self.position()

    @property
    def is_stopping(self) -> bool:
        state = self.trainer.state
        return state.max_duration is not None and bool(state.timestamp >= state.max_duration)

    def stop(self, has_begun: bool) -> None:
        if not self.is_stopping:
            self.trainer.state.stop_training()

    def objects(self) -> dict[str, Any]:
        return own_objects(self.trainer.state.callbacks if self.trainer else (), ("composer.",))

    def position(self) -> int:
        return int(self.trainer.state.timestamp.batch.value)

    def has_counted_step(self, since: int) -> bool:
        return self.position() > since

    def _leaves_out(self, end: StepEnd) -> str:
        return "" if end.is_over or not self.trainer.state.evaluators else "any evaluation"

    def only_exits_on(self, handler: Any) -> bool:
        return handler is getattr(sys.modules["composer.core.engine"], "sigterm_handler", self)

    def is_replicated(self) -> bool:
        return not self.trainer.state.fsdp_enabled and super().is_replicated()

    def restore(self, checkpoint: str | None, has_ended: bool) -> None:
        """Does nothing, since Composer's checkpoints hold its callbacks and the random state."""

    def write(self, request: SaveRequest) -> WrittenSave:
        name = self._save(request.folder, request.random_by_rank)
        return WrittenSave(name, self._leaves_out(request.end))

    def _save(self, folder: str, random: list[Any] | None) -> str:
        from composer.utils import checkpoint, reproducibility

        state = self.trainer.state
        saver = self.trainer._checkpoint_saver
        if state.fsdp_sharded_state_dict_enabled:
            file = checkpoint.get_save_filename(state, os.path.join(folder, _FILE_NAME))
            checkpoint._save_checkpoint(state, file)
            return os.path.relpath(os.path.dirname(file), folder)
        given = os.path.basename(saver.filename.filename) if saver else ""
        name = self._filled_in(given if given.endswith(".pt") else _FILE_NAME)  # never compressed
        rng = [_rng(slots[0]) for slots in random] if random else reproducibility.get_rng_state()
        content = {"state": state.state_dict(), "rng": rng}
        if random or self.rank == 0:
            checkpoint._write_checkpoint_file(content, os.path.join(folder, name))
        return name


def _rng(state: Any) -> dict[str, Any]:
    cpu, cuda = state.tensors()
    rng = {"python": state.python, "numpy": state.numpy_state(), "torch": cpu}
    return rng if cuda is None else {**rng, "cuda": cuda}
