import pytest

from checkpoints.simulation import Run


@pytest.fixture
def run(tmp_path):
    """A simulated job under a manager. `run.job` is its current attempt."""
    return Run(tmp_path)
