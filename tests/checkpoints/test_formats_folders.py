"""Folders, as transformers, PEFT, accelerate, Lightning, DeepSpeed and FSDP wrote them."""

import os
import shutil
from contextlib import closing

import pytest

from checkpoints import samples
from checkpoints.samples import copy, halve
from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.verifier import Verifier
from mendrun.checkpoints.verifying.verify import verify
from mendrun.process.helper import Helper

pytestmark = pytest.mark.trains
folders, shards = samples.folders, samples.shards

ZERO = [f"zero{stage}{precision}" for stage in range(4) for precision in ("", "_bf16")]


def facts(path):
    found = verify(path)
    assert (found.state, found.has_weights) == (State.SOUND, True), found
    return found.format, found.has_optimizer, found.step, found.world_size


def broken(path):
    found = verify(path)
    assert found.state is State.BROKEN, found
    return found.reason


def assert_each_is_needed(source, tmp_path, pattern, damage):
    names = [path.relative_to(source) for path in source.glob(pattern)]
    assert names
    for index, name in enumerate(names):
        (tmp_path / str(index)).mkdir()
        folder = copy(source, tmp_path / str(index))
        damage(folder / name)
        assert name.name in broken(folder)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trainer/checkpoint-4", ("trainer", True, 4)),
        ("only_model/checkpoint-2", ("trainer", False, 2)),
        ("trainer_lora/checkpoint-2", ("trainer", True, 2)),
        ("peft", ("peft", False, None)),
        ("peft_bin", ("peft", False, None)),
        ("sharded", ("safetensors", False, None)),
        ("sharded_bin", ("folder", False, None)),
        ("accelerate/checkpoint-3", ("accelerate", True, 3)),
        ("lightning/best.ckpt", ("lightning", True, 5)),
        ("lightning/weights.ckpt", ("lightning", False, 5)),
    ],
)
def test_sound(folders, name, expected):
    assert facts(folders / name) == (*expected, None)


@pytest.mark.parametrize(
    ("name", "tensor"), [("sharded_nan", "ln_f.weight"), ("lightning/nan.ckpt", "fc.bias")]
)
def test_nonfinite(folders, name, tensor):
    found = verify(folders / name)
    assert found.state is State.NONFINITE and found.reason.endswith(f"{tensor} holds NaN")


@pytest.mark.parametrize(
    ("name", "pattern", "damage"),
    [
        ("trainer/checkpoint-4", "[most]*", halve),
        ("trainer/checkpoint-4", "trainer_state.json", os.remove),
        ("accelerate/checkpoint-3", "*", halve),
        ("peft", "adapter*", halve),
        ("peft", "*.safetensors", os.remove),
        ("sharded", "model*", halve),
        ("sharded", "*.safetensors", os.remove),
        ("sharded_bin", "*.bin", os.remove),
    ],
)
def test_damaged(folders, tmp_path, name, pattern, damage):
    assert_each_is_needed(folders / name, tmp_path, pattern, damage)


def test_shards_that_end_before_their_index(folders, tmp_path):
    folder = copy(folders / "sharded", tmp_path)
    last = max(folder.glob("*.safetensors"))
    last.unlink()
    (folder / "model.safetensors.index.json").unlink()
    assert broken(folder) == f"{last.name} is missing"


def test_trainer_without_weights_or_marked_incomplete(folders, tmp_path):
    folder = copy(folders / "trainer/checkpoint-4", tmp_path)
    (folder / "model.safetensors").unlink()
    assert broken(folder) == "the weights are missing"
    (folder / "checkpoint-is-incomplete.txt").touch()
    assert "checkpoint-is-incomplete.txt" in broken(folder)


def test_the_name_alone_does_not_make_a_trainer_folder(folders, tmp_path):
    folder = tmp_path / "checkpoint-4"
    folder.mkdir()
    copy(folders / "trainer/checkpoint-4/model.safetensors", folder)
    assert facts(folder)[0] == "safetensors"
    copy(folders / "trainer/checkpoint-2", tmp_path)
    assert broken(folder) == "trainer_state.json is missing"


def test_an_output_folder_does_not_answer_for_its_checkpoints(folders, tmp_path):
    output = copy(folders / "sharded", tmp_path)
    halve(copy(folders / "trainer/checkpoint-2", output) / "optimizer.pt")
    assert verify(output).state is State.SOUND


@pytest.mark.long
@pytest.mark.parametrize("name", ZERO)
def test_deepspeed(shards, name):
    ranks = None if name.startswith("zero0") else 2
    assert facts(shards / name / "global_step3") == ("deepspeed", True, 3, ranks)
    found = verify(shards / f"{name}_nan/global_step3")
    assert found.state is State.NONFINITE and found.reason.endswith("exp_avg holds NaN")


@pytest.mark.long
@pytest.mark.parametrize("damage", [halve, os.remove])
@pytest.mark.parametrize("name", ["zero1", "zero2_bf16", "zero3"])
def test_zero_needs_every_file(shards, tmp_path, name, damage):
    assert_each_is_needed(shards / name / "global_step3", tmp_path, "*", damage)


@pytest.mark.long
def test_a_node_judges_its_own_share_of_zero_s_shards(shards, tmp_path):
    def share(name, damage=None):
        folder = copy(shards / name / "global_step3", tmp_path / str(bool(damage)))
        next(folder.glob("*rank_0_*optim_states.pt")).unlink()
        if damage:
            damage(next(folder.glob("*rank_1_*optim_states.pt")))
        with closing(Verifier(Helper, partial=True)) as verifier:
            return verifier.submit(folder).result()

    found = share("zero2")
    assert (found.state, found.has_optimizer, found.world_size) == (State.SOUND, True, 2)
    assert found.lacks == "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    assert share("zero2", halve).state is State.BROKEN


@pytest.mark.long
def test_a_node_cannot_read_its_share_of_dcp_without_the_index(shards, tmp_path):
    names = ["__1_0.distcp"]
    assert verify(shards / "dcp", only=names).missing == ".metadata"
    found = verify(shards / "dcp", only=names, partial=True)
    assert (found.state, found.lacks) == (State.UNKNOWN, ".metadata")
    assert verify(shards / "dcp", only=[*names, ".metadata"]).missing == "__0_0.distcp"


@pytest.mark.long
def test_zero_that_ended_before_its_first_optimizer_shard(shards, tmp_path):
    folder = copy(shards / "zero2/global_step3", tmp_path)
    for shard in folder.glob("*optim_states.pt"):
        shard.unlink()
    assert broken(folder).endswith("optim_states.pt is missing")


@pytest.mark.long
def test_trainer_with_deepspeed(shards, tmp_path):
    folder = shards / "trainer/checkpoint-4"
    assert facts(folder) == ("trainer", True, 4, 2)
    assert_each_is_needed(folder, tmp_path, "global_step4/*", os.remove)


@pytest.mark.long
def test_trainer_with_fsdp(folders, shards, tmp_path):
    """Trainer runs FSDP only on a GPU, so its layout is put together from real parts."""
    folder = copy(folders / "only_model/checkpoint-2", tmp_path)
    (folder / "model.safetensors").unlink()
    shutil.copytree(shards / "dcp_weights", folder / "pytorch_model_fsdp_0")
    shutil.copytree(shards / "dcp_optimizer", folder / "optimizer_0")
    assert facts(folder) == ("trainer", True, 2, None)
    (folder / "optimizer_0/.metadata").unlink()
    assert broken(folder) == "optimizer_0: .metadata is missing"


@pytest.mark.long
def test_dcp(shards):
    assert facts(shards / "dcp") == facts(shards / "dcp_per_rank") == ("dcp", True, 30, None)
    assert facts(shards / "dcp_weights") == ("dcp", False, None, None)
    assert verify(shards / "dcp_nan").reason == "model.0.weight holds NaN"
    assert verify(shards / "dcp_safetensors").state is State.UNKNOWN


@pytest.mark.long
@pytest.mark.parametrize("damage", [halve, os.remove])
@pytest.mark.parametrize("name", ["dcp", "dcp_per_rank"])
def test_dcp_needs_every_file(shards, tmp_path, name, damage):
    assert_each_is_needed(shards / name, tmp_path, "*", damage)


@pytest.mark.long
@pytest.mark.parametrize(("old", "new"), [("dcp", "dcp_wider"), ("dcp_wider", "dcp")])
def test_dcp_metadata_beside_shards_of_another_layout(shards, tmp_path, old, new):
    folder = copy(shards / old, tmp_path)
    copy(shards / new / "__1_0.distcp", folder)
    assert broken(folder).startswith("__1_0.distcp")


@pytest.mark.long
def test_dcp_shard_newer_than_its_metadata(shards, tmp_path):
    folder = copy(shards / "dcp", tmp_path)
    os.utime(folder / "__1_0.distcp")
    found = verify(folder)
    assert (found.state, found.reason) == (
        State.UNKNOWN,
        "__1_0.distcp was written after .metadata",
    )
    assert verify(folder.rename(tmp_path / "a_copy")).state is State.SOUND


@pytest.mark.long
def test_dtensors_in_one_file(shards):
    assert facts(shards / "dtensor_1.pt") == ("torch", True, 30, None)
    assert verify(shards / "dtensor_nan_1.pt").reason == "model.0.weight holds NaN"
