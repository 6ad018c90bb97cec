"""The quick way to write a snapshot in memory gives what `torch.save` would."""

import zipfile

import pytest
import torch

from mendrun.checkpoints.memory_files import MemoryFiles
from mendrun.probe.loops.snapshots import quick_save


def tensors(size):
    tied = torch.randn(size)
    model = {"tied": tied, "empty": torch.empty(0), "again": tied, "turned": torch.randn(3, 5).T}
    rest = {str(number): torch.randn(4).bfloat16() for number in range(12)}
    return {"numbers": [1], "model": model, "optimizer": {"state": rest}, "one": torch.tensor(3)}


def test_a_smaller_one_over_a_larger_loads_and_has_checksums_once_on_disk(tmp_path):
    files = MemoryFiles()
    files.make(tmp_path / "snapshot", ["rank-0.pt"])
    path = tmp_path / "snapshot/rank-0.pt"
    for size in (100_000, 7):
        quick_save.save(saved := tensors(size), str(path))
        torch.testing.assert_close(torch.load(path, weights_only=True, mmap=True), saved)
    files.move_to_disk(path.parent)
    torch.testing.assert_close(torch.load(path, weights_only=True), saved)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


@pytest.fixture
def half_saved(tmp_path):
    """Gives a large weight, its file, and what is still to be copied to that."""
    weight = torch.randn(10_000_001)
    saved = {"model": {"weight": weight}, "step": torch.tensor(3.0)}
    path = tmp_path / "rank-0.pt"
    path.touch()
    pending = quick_save.save(saved, str(path), saved["model"].values())
    saved["step"] += 1
    yield weight, path, pending
    pending.close()


def test_only_what_can_wait_is_copied_later(half_saved):
    weight, path, pending = half_saved
    assert not pending.is_intact()
    pending.copy()
    assert pending.is_intact()
    loaded = torch.load(path, weights_only=True)
    assert torch.equal(loaded["model"]["weight"], weight)
    assert loaded["step"] == 3


def test_one_bit_that_is_changed_during_the_copy_shows_even_if_it_is_put_back(half_saved):
    weight, _, pending = half_saved
    weight.data.view(torch.int32)[-2] ^= 1
    pending.copy()
    weight.data.view(torch.int32)[-2] ^= 1
    assert not pending.is_intact()


def test_memory_that_the_job_has_freed_gives_an_error_and_stays_free(half_saved):
    weight, _, pending = half_saved
    weight.untyped_storage().resize_(0)
    with pytest.raises((OSError, RuntimeError)):
        pending.copy()
    assert weight.untyped_storage().nbytes() == 0


def test_a_small_state_is_copied_at_once(tmp_path):
    (tmp_path / "rank-0.pt").touch()
    saved = tensors(1000)
    assert quick_save.save(saved, str(tmp_path / "rank-0.pt"), saved["model"].values()) is None
