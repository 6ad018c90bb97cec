"""A GPT of GPT-2's smallest size in a hand-written loop, on one GPU. It saves nothing.

It logs the time of every tenth step to steps.log, once the GPU has finished that step.
"""

import argparse
import os
import time

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=768)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--batch", type=int, default=16, help="sequences of 1,024 tokens")
parser.add_argument("--reads-loss", action="store_true", help="wait for the GPU on every step")
args = parser.parse_args()
VOCABULARY, LENGTH = 50_304, 1024


class GPT(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
            for _ in range(layers)
        )
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        hidden = self.tokens(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden @ self.tokens.weight.T


def main():
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT(args.width, args.layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for step in range(1, 10**7):
        tokens = torch.randint(VOCABULARY, (args.batch, LENGTH), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if args.reads_loss:
            loss.item()
        if step % 10 == 0:
            value = loss.item()
            with open("steps.log", "a") as file:
                print(time.time(), os.getpid(), step, value, file=file)


main()
