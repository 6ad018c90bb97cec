"""Jobs whose ranks each hold a part of the weights."""

import pytest

from harness import JOBS
from mendrun.probe.protocol import Orders, SkippedUpdate

pytestmark = [pytest.mark.trains, pytest.mark.long]

RESHARDED = """
    import os, signal, sys, torch, torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from pathlib import Path
    from torch import nn
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 1)))
    optimizer, start = torch.optim.AdamW(model.parameters(), 1e-2), 0

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    if saves := sorted(Path().glob("out/*/.metadata")):
        saved, start = state(), int(saves[-1].parent.name)
        dcp.load(saved, checkpoint_id=saves[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    for step in range(start + 1, 21):
        x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))[rank::size]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True)).backward()
        optimizer.step()
        if step % 5 == 0:
            dcp.save(state(), checkpoint_id=f"out/{step:02}")
        if step == 14 and not start and rank == 0:
            Path("ranks").write_text("1")
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()
"""

TWO_OPTIMIZERS = """
    import torch

    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], 0.1) for weight in weights]
"""
# As in a GAN, the second one's NaN is still there when the first one next steps.
TAKING_TURNS = f"""{TWO_OPTIMIZERS}
    for step in range(1, 5):
        for turn, (weight, optimizer) in enumerate(zip(weights, optimizers)):
            optimizer.zero_grad()
            (weight.sum() * (torch.nan if (step, turn) == (2, 1) else 1)).backward()
            optimizer.step()
    assert [round(weight[0].item(), 3) for weight in weights] == [0.6, 0.7]
"""
SPOILT_LATE = f"""{TWO_OPTIMIZERS}
    sum(weights).sum().backward()
    optimizers[0].step()
    weights[1].grad.fill_(torch.nan)
    optimizers[1].step()
"""


def test_a_resume_on_fewer_ranks_goes_on_and_is_not_called_confirmed(trial):
    trial.write("train.py", RESHARDED)
    trial.write("job.sh", 'torchrun --standalone --nproc_per_node "$(cat ranks)" train.py')
    (trial.dir / "ranks").write_text("2")
    attempt = trial.run("exec sh job.sh", 0, ["crash", None])["attempts"][1]
    assert (attempt["resumed_from"], attempt["resume"]) == ("out/10", None)
    assert "split over the ranks in another way" in trial.stderr
    assert "Confirmed" not in trial.stderr and trial.has("out/20/.metadata")


def test_a_nan_in_one_shard_drops_the_update_on_every_rank_that_shares_the_model(probe):
    script = (JOBS / "nan_in_one_shard.py").read_text()
    seen = probe.run(script, Orders(nonfinite_skips=10, drops_nonfinite=True))
    first, second = (probe.trial.read(f"changed{rank}.json") for rank in (0, 1))
    dropped, kept = [True, False, True], [True] * 3
    unlike = {
        "no gradients on rank 0": ([False] * 3, dropped),
        "whole, with two optimizers": (kept, dropped),
        "apart": (kept, [*dropped, True]),
        "apart, in subgroups": (kept, [*dropped, True]),
        "out of drops": (kept, kept),
    }
    changed = {name: (first[name], second[name]) for name in first}
    assert changed == dict.fromkeys(first, (dropped, dropped)) | unlike
    skips = seen.all(SkippedUpdate)
    assert len(skips) == 17 and all(skip.took_effect and not skip.is_partial for skip in skips)


def test_a_drop_takes_in_the_optimizers_of_one_backward_pass_and_no_others(probe):
    seen = probe.run(TAKING_TURNS, Orders(nonfinite_skips=10, drops_nonfinite=True))
    assert not seen.one(SkippedUpdate).is_partial


def test_a_drop_that_comes_after_another_optimizers_update_is_partial(probe):
    seen = probe.run(SPOILT_LATE, Orders(nonfinite_skips=10, drops_nonfinite=True))
    assert seen.one(SkippedUpdate).is_partial
