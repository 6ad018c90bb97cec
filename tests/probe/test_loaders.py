"""The batch sizes by which a smaller micro-batch is proven."""

from types import SimpleNamespace
from unittest.mock import Mock

from torch.utils.data import DataLoader

from mendrun.probe.training.data.loaders import Loaders


class MegatronSampler(list):
    micro_batch_size = 4


def test_a_sampler_may_call_it_micro_batch_size():
    loaders, setup = Loaders(Mock()), {}
    loaders.made(SimpleNamespace(args=[DataLoader([], batch_sampler=MegatronSampler())]), None)
    loaders.describe(setup)
    assert setup["batch_sizes"] == (4,)
