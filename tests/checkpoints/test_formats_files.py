"""Single files, as torch and safetensors wrote them."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from checkpoints import samples
from checkpoints.samples import copy, halve
from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.verify import verify

files = samples.files


@pytest.mark.parametrize("state", [State.SOUND, State.NONFINITE])
def test_only_poisoned_weights_and_moments_are_nonfinite(files, state):
    verdicts = {path.name: verify(path) for path in (files / state.value).iterdir()}
    assert len(verdicts) > 40
    assert {name: found for name, found in verdicts.items() if found.state is not state} == {}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("weight.pt", "model.0.weight holds NaN"),
        ("infinite_bias.pt", "model.2.bias holds an infinity"),
        ("moment.pt", "optimizer.state.1.exp_avg_sq holds an infinity"),
        ("negative_moment.pt", "optimizer.state.1.exp_avg holds an infinity"),
        ("gate_with_both.pt", "gate holds an infinity"),
        ("gate_with_nan.pt", "gate holds NaN"),
        ("module.pt", "temperature holds an infinity"),
        ("bfloat16_nan.safetensors", "fc.weight holds NaN"),
    ],
)
def test_the_reason_names_the_tensor(files, name, reason):
    assert verify(files / "nonfinite" / name).reason == reason


@pytest.mark.parametrize(
    ("name", "weights", "optimizer", "step"),
    [
        ("full", True, True, 20),
        ("legacy", True, True, 20),
        ("protocol5", True, True, 20),
        ("step_in_tensor", True, True, 7),
        ("step_nested", True, True, 12),
        ("step_in_optimizer", True, True, 3),
        ("weights", True, False, None),
        ("module", True, False, None),
        ("parameter_list", True, False, None),
        ("sgd", False, True, None),
        ("optimizer_object", False, True, 3),
        ("rng", False, False, None),
        ("scheduler", False, False, None),
        ("arguments", False, False, None),
    ],
)
def test_contents(files, name, weights, optimizer, step):
    found = verify(files / "sound" / f"{name}.pt")
    assert (found.has_weights, found.has_optimizer, found.step) == (weights, optimizer, step)


@pytest.mark.parametrize(
    ("name", "format"), [("full.pt", "torch"), ("masks.safetensors", "safetensors")]
)
def test_the_suffix_does_not_matter(files, tmp_path, name, format):
    found = verify(shutil.copy(files / "sound" / name, tmp_path / "state.json"))
    assert (found.state, found.format) == (State.SOUND, format)


@pytest.mark.parametrize("name", ["full.pt", "no_crc.pt", "legacy.pt", "masks.safetensors"])
def test_a_file_cut_anywhere_is_broken(files, tmp_path, name):
    data = (files / "sound" / name).read_bytes()
    for length in (0, *range(24, len(data), 53), len(data) - 1):
        (tmp_path / name).write_bytes(data[:length])
        assert verify(tmp_path / name).state is State.BROKEN, length


def test_zeroed_tensor_bytes_fail_the_checksum(files, tmp_path):
    path = copy(files / "sound/large.pt", tmp_path)
    with path.open("r+b") as file:
        file.seek(300_000)
        file.write(bytes(4))
    found = verify(path)
    assert (found.state, found.reason) == (State.BROKEN, "large.pt fails its checksum")


def test_a_missing_storage_is_broken(files, tmp_path):
    with (
        zipfile.ZipFile(files / "sound/full.pt") as source,
        zipfile.ZipFile(tmp_path / "a.pt", "w") as target,
    ):
        for name in source.namelist():
            if not name.endswith("data/1"):
                target.writestr(name, source.read(name))
    assert verify(tmp_path / "a.pt").reason == "a.pt lacks the bytes of a tensor"


def test_neither_torch_nor_pickled_code_runs(files):
    script = (
        "import sys, pathlib; from mendrun.checkpoints.verifying.verify import verify;"
        "print(verify(pathlib.Path('sound/payload.pt')).state.value, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=files, text=True)
    assert output == "sound False\n"
    assert not (files / "executed").exists()


def test_progress_rises_to_the_total(files):
    path, calls = files / "sound/large.pt", []
    verify(path, lambda *call: calls.append(call))
    size = path.stat().st_size
    assert (calls[0], calls[-1]) == ((0, size), (size, size))
    assert len(set(calls)) > 3 and calls == sorted(calls)


def test_a_file_that_is_rewritten_meanwhile_is_not_condemned(files, tmp_path):
    path = copy(files / "sound/large.pt", tmp_path)
    found = verify(path, lambda done, total: 0 < done < total and halve(path))
    assert (found.state, found.reason) == (State.UNKNOWN, "large.pt changed while it was read")


def test_a_plain_folder_is_the_sum_of_its_files(files, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "tokens.bin").touch()
    (tmp_path / "code.zip").write_bytes(b"PK\3\4 cut short")
    assert verify(tmp_path).state is State.UNKNOWN

    copy(files / "sound/weights.pt", tmp_path)
    (tmp_path / "more").mkdir()
    optimizer = copy(files / "sound/sgd.pt", tmp_path / "more")
    shutil.copy(files / "nonfinite/parameter_list.pt", tmp_path / "outputs.pt")
    found = verify(tmp_path)
    assert (found.state, found.format) == (State.SOUND, "folder")
    assert found.has_weights and found.has_optimizer

    optimizer.write_bytes(bytes(100))
    assert verify(tmp_path).state is State.UNKNOWN
    optimizer.write_bytes(b"")
    found = verify(tmp_path)
    assert (found.state, found.reason) == (State.BROKEN, "more: sgd.pt is empty")
