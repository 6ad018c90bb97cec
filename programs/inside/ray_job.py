"""A regression under Ray Train, on two CPU workers that Ray replaces if one dies."""

import argparse
import tempfile
from pathlib import Path

import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

BATCH_SIZE = 8


def restore(model, optimizer):
    """Loads the checkpoint that Ray hands to a new worker, and returns the next epoch."""
    if not (checkpoint := train.get_checkpoint()):
        return 0
    with checkpoint.as_directory() as folder:
        state = torch.load(Path(folder, "state.pt"))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    print(f"Restored {state['epochs']} epochs")
    return state["epochs"]


def report(model, optimizer, epochs, loss):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if train.get_context().get_world_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "epochs": epochs}, Path(folder, "state.pt"))
            checkpoint = train.Checkpoint.from_directory(folder)
        train.report({"loss": loss}, checkpoint=checkpoint)


def work(config):
    torch.manual_seed(0)
    model = prepare_model(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(1 + train.get_context().get_world_rank())
    batches = torch.randn(config["epoch_length"], BATCH_SIZE, 8)
    for epoch in range(restore(model.module, optimizer), config["epochs"]):
        for inputs in batches:
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        report(model.module, optimizer, epoch + 1, loss.item())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--epoch_length", type=int, required=True)
    args = parser.parse_args()
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # on finding one, Ray would ask the cloud's metadata server
        include_dashboard=False,
        object_store_memory=80 * 2**20,
    )
    result = TorchTrainer(
        work,
        train_loop_config=vars(args),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            storage_path=str(Path("out").absolute()),
            failure_config=train.FailureConfig(max_failures=1),
        ),
    ).fit()
    result.checkpoint.to_directory("out/final")


if __name__ == "__main__":
    main()
