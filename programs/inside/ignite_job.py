"""A regression under Ignite's engine, with its Checkpoint and TerminateOnNan handlers."""

import argparse

import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, TerminateOnNan, global_step_from_engine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 8


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--epoch_length", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--resume_from", help="a checkpoint file")
    return parser.parse_args()


def main():
    args = parse_args()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
    inputs = torch.randn(args.epoch_length * BATCH_SIZE, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), BATCH_SIZE)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    trainer = create_supervised_trainer(model, optimizer, nn.functional.mse_loss)
    state = {"trainer": trainer, "model": model, "optimizer": optimizer}
    saver = DiskSaver("out", require_empty=False)
    step = global_step_from_engine(trainer, Events.ITERATION_COMPLETED)
    checkpoint = Checkpoint(state, saver, n_saved=2, global_step_transform=step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
    if args.resume_from:
        Checkpoint.load_objects(state, args.resume_from)
    trainer.run(loader, max_epochs=args.epochs)
    torch.save({"model": model.state_dict()}, "out/final.pt")


if __name__ == "__main__":
    main()
