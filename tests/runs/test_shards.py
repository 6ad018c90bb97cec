"""Jobs whose ranks each hold a part of the weights."""

import pytest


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


def test_a_resume_on_fewer_ranks_goes_on_and_is_not_called_confirmed(trial):
    trial.write("train.py", RESHARDED)
    trial.write("job.sh", 'torchrun --standalone --nproc_per_node "$(cat ranks)" train.py')
    (trial.dir / "ranks").write_text("2")
    attempt = trial.run("exec sh job.sh", 0, ["crash", None])["attempts"][1]
    assert (attempt["resumed_from"], attempt["resume"]) == ("out/10", None)
    assert "split over the ranks in another way" in trial.stderr
    assert "Confirmed" not in trial.stderr and trial.has("out/20/.metadata")
