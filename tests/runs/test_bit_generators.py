"""A Trainer's rescue holds numpy's state, whichever bit generator the script has chosen."""

import signal
from pathlib import Path

import pytest

from harness import wait_for

TRAINER = (Path(__file__).parents[1] / "fixtures/runs/trainer.py").read_text()
WITH_PHILOX = "import numpy\nnumpy.random.set_bit_generator(numpy.random.Philox())\n"


@pytest.mark.long
@pytest.mark.trains
def test_a_job_that_draws_from_philox_ends_as_the_undisturbed_one(trial):
    noisy = TRAINER.replace("dropout(x, 0.2)", "dropout(x, 0.2) + numpy.random.randn()")
    trial.write("train.py", WITH_PHILOX + noisy)
    trial.env["MLFLOW_DISABLE_TELEMETRY"] = "true"
    (trial.dir / "wait").touch()
    process = trial.start("exec python train.py")
    wait_for(lambda: trial.has("waiting"))
    process.send_signal(signal.SIGTERM)
    trial.finish(process, 143)
    (trial.dir / "wait").unlink()
    first_step = trial.run("exec python train.py")["attempts"][-1]["first_step"]
    continued = trial.result
    trial.run("train.py", launcher=["python"])
    assert first_step > 7 and continued["weights"] == trial.result["weights"]
