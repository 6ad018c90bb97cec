"""What the trail costs a step that is recorded, and one that is not."""

import argparse
import subprocess
import sys
from pathlib import Path

from launching import BIN, scratch

# The fastest block is the least disturbed.
UNRECORDED = """
import time, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
loader = torch.utils.data.DataLoader([torch.zeros(1)] * 200, batch_size=None)
def block():
    start = time.perf_counter()
    for batch in loader:
        model(batch).backward()
        optimizer.step()
    return (time.perf_counter() - start) / 200
print(min(block() for _ in range(100)) * 1e6)
"""
# The three steps after a save are recorded. The first of them also pays for the save's fingerprint.
RECORDED = """
import time, torch
class Model(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs[0, :1])
model = Model(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
inputs = torch.rand(250, 100_000)
def step():
    start = time.perf_counter()
    model(inputs).backward()
    optimizer.step()
    return time.perf_counter() - start
def copy():
    start = time.perf_counter()
    inputs.clone()
    return time.perf_counter() - start
recorded, others = [], []
for _ in range(40):
    torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
    times = [step() for _ in range(10)]
    recorded += times[1:3]
    others += times[5:]
median = lambda values: sorted(values)[len(values) // 2] * 1e6
print(median(recorded) - median(others), median([copy() for _ in range(20)]))
"""


def measure(mendrun, code):
    with scratch() as running:
        (running.folder / "job.py").write_text(code)
        command = [mendrun, "exec", sys.executable, "job.py"]
        return [
            float(word) for word in subprocess.check_output(command, cwd=running.folder).split()
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--against",
        type=lambda path: Path(path).absolute(),
        metavar="MENDRUN",
        help="a mendrun that records no trail, to take turns with on steps that are not recorded",
    )
    args = parser.parse_args()
    cost, copy = min(measure(BIN / "mendrun", RECORDED) for _ in range(args.repeats))
    print(f"a recorded step with 100 MB of inputs: {cost:.0f} µs, {cost / copy:.1%} of one copy")
    if args.against:
        launchers = (BIN / "mendrun", args.against)
        pairs = [[measure(each, UNRECORDED)[0] for each in launchers] for _ in range(args.repeats)]
        ours, other = map(min, zip(*pairs, strict=True))
        print(
            f"a step that is not recorded: {ours - other:+.1f} µs ({ours:.1f} against {other:.1f})"
        )


if __name__ == "__main__":
    main()
