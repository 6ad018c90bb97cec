"""TorchScript, torch.fx, dynamo, torch.overrides and pickle take a hooked function for its own."""

import json

import pytest


@pytest.mark.long
@pytest.mark.trains
@pytest.mark.cold
def test_each_does_what_it_does_without_the_probe(trial):
    trial.copy("torch_identities.py")
    results = {}
    for hooks in ("none", "default", "all"):
        trial.run(f"torch_identities.py {hooks}", launcher=["python"])
        results[hooks] = json.loads(trial.stdout)
    assert not [text for text in results["none"].values() if text.startswith("failed")]
    assert results["default"] == results["none"]
    # With `all`, a remedy has made half() mean bfloat16.
    for each in results.values():
        del each["compile casts"]
    assert results["all"] == results["none"]
