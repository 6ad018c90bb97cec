"""A job goes on from its rescue on another machine, which has only the script and `rescue.dir`."""

import os
import shutil
import signal
import subprocess
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import pytest

from harness import ONE_PROCESS, free_port, wait_for
from mendrun.job.program import Program
from mendrun.supervisor.remote.store import RemoteStore, StoreError
from rescues import SCRIPT, starts, steps_run, undisturbed
from schedulers.support import kill_tree, tool

pytestmark = pytest.mark.trains

SECRET = "s3cr3t-of-the-store"
NOISE = "x = x + torch.randn(16, 8)"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The variables by which fsspec finds a MinIO server, which has the bucket `rescues`."""
    data = tmp_path_factory.mktemp("minio")
    (data / "rescues").mkdir()
    address = f"127.0.0.1:{free_port()}"
    env = {"MINIO_ROOT_USER": "mendrun", "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(data.parent)}
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [tool("minio"), "server", "--quiet", "--address", address, data]
    server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)

    def is_ready():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://{address}/minio/health/cluster").status == 200

    try:
        wait_for(is_ready, 60)
        yield {
            "AWS_ACCESS_KEY_ID": "mendrun",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "FSSPEC_S3_ENDPOINT_URL": f"http://{address}",
        }
    finally:
        kill_tree(server)


def machine(trial, name, **parts):
    (trial.dir / name).mkdir()
    other = trial.beside(trial.dir / name)
    other.script(**{"options": "", "resume": "", "save": "", "before": NOISE, **parts})
    return other


def undisturbed_weights(trial):
    plain = machine(trial, "plain")
    plain.run("train.py", launcher=["python"])
    return plain.result["weights"]


@pytest.mark.long
def test_a_preempted_loop_goes_on_in_another_folder_and_leaves_nothing_behind(trial):
    command = f"--mend-set rescue.dir={trial.dir}/store {ONE_PROCESS}"
    wanted = undisturbed_weights(trial)
    first = machine(trial, "first", before=f"{NOISE}; step == 18 and pause()")
    process = first.start_and_pause(command)
    process.send_signal(signal.SIGTERM)
    first.go_on()
    assert "for any other machine" in first.finish(process, 143)["explanation"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (trial.dir / "store").rglob("*"))
    shutil.rmtree(first.dir)
    second = machine(trial, "second", before=f"{NOISE}; step == 18 and pause()")
    second.go_on()
    summary = second.run(command, 0, [None, None])
    assert starts(summary)[0] >= 18 and summary["attempts"][1]["exact"]
    assert second.result["weights"] == wanted
    assert not [path for path in (trial.dir / "store").rglob("*") if path.is_file()]


@pytest.mark.long
@pytest.mark.cold  # forks would all draw one seed, which names the run
def test_a_failed_run_is_fetched_only_when_asked_for_and_a_damaged_one_is_refused(trial):
    command = f"--mend-set rescue.dir={trial.dir}/store {ONE_PROCESS}"
    wanted = undisturbed_weights(trial)
    machine(trial, "first", before=f"{NOISE}; step == 18 and mistyped").run(command, 93)
    (tensors,) = (trial.dir / "store").rglob("*.pt")
    whole = tensors.read_bytes()
    machine(trial, "afresh").run(command, 0, [None])
    tensors.write_bytes(whole[:-1] + b"!")
    damaged = machine(trial, "damaged").run(f"--mend-resume {command}", 2)
    assert "fails its checksum" in damaged["explanation"]
    tensors.write_bytes(whole)
    mended = machine(trial, "mended")
    assert starts(mended.run(f"--mend-resume {command}", 0, ["user_error", None])) == [17]
    assert mended.result["weights"] == wanted


@pytest.mark.system
def test_a_trainer_goes_on_from_s3_after_its_machine_has_died_without_warning(trial, s3):
    job = f"python {SCRIPT} trainer --seconds 0.3"
    command = f"--mend-set rescue.dir=s3://rescues/spot exec {job}"
    first, second = (machine(trial, name) for name in ("first", "second"))
    for each in (first, second):
        each.copy(SCRIPT)
    process = first.start(command, env=s3)
    wait_for(lambda: len(steps_run(first.dir)) >= 3 or process.poll() is not None)
    assert "It is copied to s3://rescues/spot/" in first.command("save run").stdout, first.stderr
    process.kill()
    wait_for(lambda: not first.survivors())
    (saved,) = first.events("uploaded")
    summary = second.run(command, env=s3)
    assert starts(summary) == [saved["step"]]
    assert second.read("out/result.json") == undisturbed(trial, f"python {SCRIPT} trainer")
    records = [path for path in trial.dir.glob("*/run/**/*") if path.is_file()]
    assert not [path for path in records if SECRET.encode() in path.read_bytes()]


@pytest.mark.system
@pytest.mark.parametrize(
    ("url", "variables", "words"),
    [
        ("s3://absent/spot", {}, "bucket does not exist"),
        ("s3://rescues/spot", {"AWS_SECRET_ACCESS_KEY": "mistyped-secret"}, "signature"),
        ("s4://rescues/spot", {}, "Protocol not known"),
    ],
)
def test_a_store_that_cannot_be_written_is_named_before_the_launch(
    trial, s3, url, variables, words
):
    trial.script()
    summary = trial.run(f"--mend-set rescue.dir={url} {ONE_PROCESS}", 2, [], env=s3 | variables)
    assert url in summary["explanation"] and words in summary["explanation"]


@pytest.mark.system
def test_an_upload_that_is_cut_short_leaves_the_last_one_good(tmp_path, s3, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    program = Program("train.py", (), str(tmp_path))
    signals = SimpleNamespace()

    def upload(store, folder, source):
        return store.start("put", folder=f"a/{folder}", sources={"weights": str(source)})

    store = RemoteStore("s3://rescues/cut", program, signals)
    (tmp_path / "old").write_bytes(b"old")
    checksums = upload(store, "old", tmp_path / "old").result()
    store.start("commit", run="a", folder="old", manifest={"folder": "old"}).result()
    os.mkfifo(tmp_path / "new")
    request = upload(store, "new", tmp_path / "new")
    with (tmp_path / "new").open("wb") as pipe:
        pipe.write(bytes(50_000_000))  # several parts have arrived once this returns
        store.close()
    assert isinstance(request.exception(), StoreError)
    store = RemoteStore("s3://rescues/cut", program, signals)
    assert store.start("manifests").result() == [{"folder": "old"}]
    targets = {"weights": str(tmp_path / "back")}
    store.start("get", folder="a/old", checksums=checksums, targets=targets).result()
    store.close()
    assert (tmp_path / "back").read_bytes() == b"old"
