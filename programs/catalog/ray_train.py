"""Ray Train's TorchTrainer, under a script of ours. It replaces a dead worker by itself."""

from program import EPOCHS, SAVE_EVERY, Program
from venvs import INSIDE, Install

PROGRAMS = [
    Program(
        name="ray-train",
        install=Install("ray", ("ray[train]==2.61.0",)),
        files={
            "train.py": (INSIDE / "ray_job.py").read_text(),
            # With no such file in HOME, Ray asks three clouds' metadata servers where it runs,
            # even when usage statistics are off.
            "home/ray_bootstrap_config.yaml": "provider: {type: local}\n",
        },
        variables={
            "HOME": "{folder}/home",
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray then takes the loopback address, and connects to no public one to learn its own.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # each save waits for one
        },
        loopback_only=True,
        command=f"python train.py --epochs {EPOCHS} --epoch_length {SAVE_EVERY}",
        weights=("out/final/state.pt",),
        own_resume=r"Restored [1-9]\d* epochs",
        replaces_workers=True,
    )
]
