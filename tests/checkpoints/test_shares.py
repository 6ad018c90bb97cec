"""Eight nodes verify one sharded checkpoint on a shared disk, each reading its own share."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mendrun.checkpoints.formats.sharing import Share
from mendrun.checkpoints.layout import part_at
from mendrun.checkpoints.save import Save
from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.shares import files_found_sound, take_on_the_rest
from mendrun.checkpoints.verifying.verify import verify

NODES = 8


class Node:
    def __init__(self, folder, own):
        self.part, self.remembered = part_at(folder), {}
        self.part.unread = tuple(name for name in self.part.stamp if name != own)
        self.save = Save(10, files=[folder / own], parts=[self.part])

    def read(self):
        part = self.part
        share = Share([part.path / name for name in part.unread], self.remembered)
        part.verdict = verify(part.path, only=part.stamp, partial=True, share=share)


def agree(nodes):
    found = {digest for node in nodes for digest in files_found_sound([node.save])}
    for node in nodes:
        take_on_the_rest([node.save], found)
        if node.part.verdict is None:
            node.read()


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pread, preadv = [], os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda *a: sizes.append(len(data := pread(*a))) or data)
    monkeypatch.setattr(os, "preadv", lambda *a: sizes.append(size := preadv(*a)) or size)
    return sizes


def nodes_of(folder, poisoned=None):
    for rank in range(NODES):
        weight = torch.full((2**18,), float("nan") if rank == poisoned else 1.0)
        state = {"model": {"layer.weight": weight}, "optimizer": {"exp_avg": torch.ones(2**18)}}
        torch.save(state, Path(folder, f"rank_{rank}.pt"))
    nodes = [Node(folder, f"rank_{rank}.pt") for rank in range(NODES)]
    for node in nodes:
        node.read()
    return nodes


def test_all_nodes_together_read_it_about_once(tmp_path, bytes_read):
    nodes = nodes_of(tmp_path)
    nodes[0].read()  # as when another node has added a file
    agree(nodes)
    assert all(node.save.is_sound and node.save.has_optimizer for node in nodes)
    assert 1 <= sum(bytes_read) / nodes[0].part.size < 1.05


@pytest.mark.parametrize("is_lost", [False, True])
def test_nobody_trusts_a_file_that_its_writer_has_not_found_sound(tmp_path, is_lost):
    nodes = nodes_of(tmp_path, poisoned=7)
    assert nodes[0].save.is_sound
    agree(nodes[:7] if is_lost else nodes)
    assert {node.part.verdict.state for node in nodes} == {State.NONFINITE}


def test_the_padding_of_megatrons_optimizer_may_hold_anything(tmp_path):
    bucket = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_fp32.bucket_idx_0.exp_avg"
    for name, state in ((bucket, State.SOUND), ("optimizer.state.exp_avg", State.NONFINITE)):
        saved = {"model.weight": torch.ones(4), name: torch.tensor([0.0, float("nan")])}
        dcp.save(saved, checkpoint_id=tmp_path / name, no_dist=True)
        verdict = verify(tmp_path / name)
        assert (verdict.state, verdict.has_optimizer) == (state, True)


def test_a_dcp_shard_of_another_node_is_not_opened(tmp_path, bytes_read):
    saved = {"model": {"weight": torch.ones(2**18)}, "optimizer": {"exp_avg": torch.ones(2**18)}}
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    verdict = verify(tmp_path, partial=True, share=Share(list(tmp_path.glob("*.distcp"))))
    assert verdict.has_weights and verdict.has_optimizer and sum(bytes_read) < 2**14
