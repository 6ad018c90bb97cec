"""Damaged and hostile files get a verdict, and never through the last-resort handler."""

import json
import os
import pickle
import random
import struct
import warnings
import zipfile

import numpy as np
import pytest

from checkpoints import samples
from mendrun.checkpoints.formats import pickles
from mendrun.checkpoints.formats.reading import Meter, opened
from mendrun.checkpoints.formats.tensors import Storage, Tensor, Worst, holds
from mendrun.checkpoints.verdict import State
from mendrun.checkpoints.verifying.verify import verify

files, shards = samples.files, samples.shards


def judged(path):
    found = verify(path)
    assert " raised " not in found.reason and found.reason.isprintable(), found
    return found


def as_torch(path, pickled, records=(), **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in {**dict(records), "archive/data.pkl": pickled}.items():
            archive.writestr(name, data)
    return path


def as_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def mutants(data, count):
    rng = random.Random(len(data))
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at, other, size = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 8)
            piece = rng.choice([rng.randbytes(1), b"\xff" * size, data[other : other + size]])
            mutant[at : at + len(piece)] = piece
        yield bytes(mutant)


@pytest.fixture(autouse=True)
def _quiet_escapes():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "invalid (octal )?escape")
        yield


@pytest.mark.parametrize("name", ["full.pt", "no_crc.pt", "legacy.pt", "masks.safetensors"])
def test_mutated_files(files, tmp_path, name):
    states = set()
    for mutant in mutants((files / "sound" / name).read_bytes(), 300):
        (tmp_path / name).write_bytes(mutant)
        states.add(judged(tmp_path / name).state)
    assert len(states) > 1


@pytest.mark.parametrize("name", ["records", "unusual", "module_with_masks", "optimizer_object"])
def test_mutated_pickles_with_valid_checksums(files, tmp_path, name):
    with zipfile.ZipFile(files / "sound" / f"{name}.pt") as archive:
        records = {n.replace(name, "archive"): archive.read(n) for n in archive.namelist()}
    paths = (
        as_torch(tmp_path / "a", m, records) for m in mutants(records["archive/data.pkl"], 200)
    )
    assert {judged(path).state for path in paths} >= {State.SOUND, State.UNKNOWN}


@pytest.mark.long
@pytest.mark.trains
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_mutated_dcp(shards, tmp_path, name):
    folder, states = samples.copy(shards / "dcp_weights", tmp_path), set()
    for mutant in mutants((folder / name).read_bytes(), 200):
        (folder / name).write_bytes(mutant)
        states.add(judged(folder).state)
    assert len(states) > 1


DOUBLED_TUPLE = b")" + b"q\0h\0\x86" * 80  # 2**80 leaves
HOSTILE = {
    "doubling": (DOUBLED_TUPLE + b".", State.SOUND),
    "doubling key": (b"}" + DOUBLED_TUPLE + b"Ns.", State.SOUND),
    "deep key": (b"})" + b"\x85" * 200_000 + b"Ns.", State.SOUND),
    "cycle": (b"]q\0h\0a.", State.SOUND),
    "huge memo index": (b"Nr\xff\xff\xff\xff.", State.SOUND),
    "deep tuple": (b")" + b"\x85" * 200_000 + b".", State.UNKNOWN),
    "deep calls": (
        b"ca\nb\nq\0" + b"h\0" * 100_000 + b")" + b"R\x85" * 100_000 + b".",
        State.UNKNOWN,
    ),
    "huge string": (b"\x8d" + struct.pack("<Q", 1 << 62) + b".", State.UNKNOWN),
    "endless": (b"N0" * (pickles.MAX_INSTRUCTIONS // 2) + b"N.", State.UNKNOWN),
    "oversized": (pickle.dumps(bytes(33 << 20)), State.UNKNOWN),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_pickles(tmp_path, name):
    pickled, state = HOSTILE[name]
    assert judged(as_torch(tmp_path / "a.pt", pickled)).state is state


def test_a_compressed_zip_is_not_expanded(tmp_path):
    path = as_torch(tmp_path / "a.pt", bytes(1 << 24), compression=zipfile.ZIP_DEFLATED)
    assert judged(path).reason == "a.pt is a compressed zip"


def test_zip_members_that_share_their_bytes(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"N." + bytes(100_000))
        archive.filelist *= 100
    assert judged(tmp_path / "a.pt").reason == "a.pt has zip members that overlap"


def entry(start, end, shape=(1,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    "header",
    [
        b'{"a": nonsense}',
        pytest.param(b'{"a":' + b"[" * 100_000, id="deep"),
        {"a": 1},
        {"a": entry(0, 4, [1 << 62])},
        {"a": entry(-4, 0)},
        {"a": entry(0, 4), "b": entry(0, 4)},
        {"a": {**entry(0, 4), "dtype": []}},
    ],
)
def test_malformed_safetensors(tmp_path, header):
    assert judged(as_safetensors(tmp_path / "a", header, bytes(4))).state is State.UNKNOWN


@pytest.mark.parametrize("length", [1 << 30, 1 << 60])
def test_an_oversized_safetensors_header(tmp_path, length):
    (tmp_path / "a").write_bytes(struct.pack("<Q", length) + b'{"a":')
    assert judged(tmp_path / "a").state is State.UNKNOWN


def test_a_name_cannot_drive_the_terminal(tmp_path):
    nan = struct.pack("<f", float("nan"))
    path = as_safetensors(tmp_path / "a", {"\x1b[2J\n.weight": entry(0, 4)}, nan)
    assert judged(path).reason == "?[2J?.weight holds NaN"


@pytest.mark.parametrize("shard", ["../outside", "{tmp}/outside", "a\0b", "\ud800", "", "a" * 300])
def test_an_index_cannot_leave_its_folder(tmp_path, shard):
    as_safetensors(tmp_path / "outside", {"weight": entry(0, 4)}, bytes(4))
    (tmp_path / "model").mkdir()
    index = {"weight_map": {"weight": shard.format(tmp=tmp_path)}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    found = judged(tmp_path / "model")
    assert found.state is State.UNKNOWN and found.reason.endswith("outside its folder")


def test_fifos_and_links_that_loop(tmp_path):
    as_safetensors(tmp_path / "model.safetensors", {"weight": entry(0, 4)}, bytes(4))
    os.mkfifo(tmp_path / "optimizer.pt")
    (tmp_path / "here").symlink_to(tmp_path)
    (tmp_path / "itself.pt").symlink_to("itself.pt")
    assert judged(tmp_path).state is State.SOUND
    for name in ("optimizer.pt", "itself.pt", "absent.pt"):
        assert judged(tmp_path / name).state is State.UNKNOWN


def test_a_view_holds_nan_exactly_when_numpy_says_so(tmp_path):
    rng, meter, outcomes = random.Random(0), Meter(0, None), set()
    meter.buffer = meter.buffer[:64]
    for _ in range(500):
        base = np.zeros((5, 6, 7), np.float32)
        base.flat[rng.sample(range(base.size), 3)] = np.nan
        cuts = tuple(slice(rng.randrange(3), rng.randint(3, 7), rng.randint(1, 3)) for _ in "xyz")
        view = base[cuts].transpose(rng.sample(range(3), 3))
        offset = (view.ctypes.data - base.ctypes.data) // 4
        base.tofile(tmp_path / "a")
        with opened(tmp_path / "a") as region:
            strides = tuple(stride // 4 for stride in view.strides)
            tensor = Tensor(Storage(region), "float32", offset, view.shape, strides)
            found = holds(tensor, Worst.NAN, meter)
        assert found == np.isnan(view).any()
        outcomes.add(found)
    assert outcomes == {True, False}
