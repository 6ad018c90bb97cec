"""Which indices a skipped step is said to have read."""

import pytest
from torch.utils.data import DataLoader, dataloader

from mendrun.probe.context import Probe
from mendrun.probe.patches.samples import Samples
from mendrun.probe.training.data.loaders import Loaders


@pytest.fixture
def samples(tmp_path, monkeypatch):
    iterator = dataloader._BaseDataLoaderIter
    wrapped = {
        iterator: ("_reset", "_next_index", "__next__"),
        DataLoader: ("__init__", "__iter__"),
    }
    for owner, names in wrapped.items():
        for name in names:  # so that they are put back
            monkeypatch.setattr(owner, name, getattr(owner, name))
    probe = Probe(str(tmp_path))
    Loaders(probe)
    return Samples(probe)


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_loop_may_accumulate_and_read_ahead(samples, ahead, accumulation):
    batches = iter(DataLoader(range(100), 2))
    queue = [next(batches) for _ in range(ahead)]
    for step in range(5):
        queue += [next(batches) for _ in range(accumulation)]
        used, queue = queue[:accumulation], queue[accumulation:]
        expected = [str(index) for batch in used for index in batch.tolist()]
        named = list(samples.of_step())
        assert (named if step else named[: len(expected)]) == expected
        samples.end_step()


def test_a_loop_that_has_passed_over_batches_names_none(samples):
    batches = iter(DataLoader(range(100), 2))
    for taken in (9, 1):
        samples.end_step()
        for _ in range(taken):
            next(batches)
    assert samples.of_step() == ()
