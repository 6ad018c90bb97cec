"""Snapshots of a hand-written loop whose state is on a GPU."""

from textwrap import dedent, indent

import pytest

from gpu.loops import STAND_IN
from harness import ONE_PROCESS
from rescues import starts
from snapshots.loops import LATE_COPIES, OPTIONS, WIDE, script

pytestmark = [pytest.mark.cold, pytest.mark.gpu, pytest.mark.trains]

LOOP = """
    model = net(nn.BatchNorm1d(8)).cuda()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    total = torch.zeros((), device="cuda")
    for epoch in range(4):
        for x in DataLoader(ROWS, 4, shuffle=True):
            loss = error(model, x.cuda())
            total += loss.detach()
            loss.backward()
            fault()
            optimizer.step()
            optimizer.zero_grad()
            for kept, weight in zip(average.parameters(), model.parameters()):
                kept.data.lerp_(weight.data, 0.1)
    finish(model.cpu(), average.cpu(), total=total.item())
"""
# What each step does first, while a snapshot of its head may be on its way.
OPENINGS = {
    "capture": "with torch.cuda.graph(torch.cuda.CUDAGraph()): _ = total + 1; time.sleep(0.3)",
    "offload": "model[3].weight.data = model[3].weight.data.cpu().clone().cuda()",
}


def test_an_exception_and_a_signal_cost_no_step(trial, is_stand_in):
    trial.write("train.py", STAND_IN * is_stand_in + script(LOOP))
    (trial.dir / "site-packages").symlink_to(".")
    trial.run("train.py", launcher=["python"])
    undisturbed = trial.read("result-0.json")
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14,term:24"})
    assert starts(summary) == [13, 24], trial.stderr
    assert [attempt["exact"] for attempt in summary["attempts"][1:]] == [True, True]
    assert trial.read("result-0.json") == undisturbed


def test_a_model_that_is_moved_to_the_host_after_an_exception(trial, is_stand_in):
    """Lightning does that. BatchNorm's statistics are put back there, and not on the GPU."""
    setup, loop = dedent(LOOP).split("for epoch")
    loop, end = loop.split("finish")
    loop = (
        f"{setup}try:\n{indent(f'for epoch{loop}', '    ')}finally:\n    model.cpu()\nfinish{end}"
    )
    trial.write("train.py", STAND_IN * is_stand_in + script(loop))
    (trial.dir / "site-packages").symlink_to(".")
    trial.run("train.py", launcher=["python"])
    undisturbed = trial.read("result-0.json")
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14"})
    assert starts(summary) == [13] and trial.read("result-0.json") == undisturbed, trial.stderr


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_timed_snapshot_comes_through_pinned_memory(trial, is_stand_in, opening):
    """The large buffer takes several pieces. The pause lets a snapshot fall due."""
    large = "    model.register_buffer('large', torch.randn(20_000_000).cuda())\n    for epoch"
    pause = """fault()
            time.sleep(31 * (calls == 9 and "FAULTS" in os.environ) + (10 <= calls < 17))
            model.large.add_(1)"""
    loop = LOOP.replace("    for epoch", large).replace("fault()", pause).replace("0.05", "1e-5")
    loop = loop.replace("model = net(nn.BatchNorm1d(8))", WIDE).replace("range(4)", "range(2)")
    loop = loop.replace("loss = error", f"{OPENINGS[opening]}\n            loss = error")
    trial.write("train.py", STAND_IN * is_stand_in + LATE_COPIES + script(loop))
    (trial.dir / "site-packages").symlink_to(".")
    trial.run("train.py", launcher=["python"])
    undisturbed = trial.read("result-0.json")
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "kill:20"})
    assert starts(summary)[0] >= 9 and summary["attempts"][1]["exact"] is not False, trial.stderr
    assert trial.read("result-0.json") == undisturbed
    is_one_void = len(trial.events("timed_save")) > len(trial.events("rescued"))
    assert (trial.dir / "late-copies.txt").exists() and is_one_void == ("offload" in opening)
