"""Hand-written loops that use what only CUDA has. They follow the rules of snapshots/loops.py."""

from textwrap import dedent

from snapshots.loops import script

# NCCL refuses two ranks on one GPU of one host, so each rank passes for a host of its own.
SHARE_ONE_GPU = """
import os
os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
os.environ.update(NCCL_IB_DISABLE="1", LOCAL_RANK="0")
"""

# As an installed package, or a snapshot would take its queue for the job's own state.
STAND_IN = "import sys; sys.path.insert(0, sys.path[0] + '/site-packages'); import fake_cuda\n"

_EPOCHS = """
{setup}
for epoch in range(4):
    for x in {batches}:
        loss = {loss}
        {update}
finish(model{more})
"""
_ADAM = "optimizer = torch.optim.AdamW(model.parameters(), 0.01{})"
_UPDATE = "loss.backward(), fault(), optimizer.step(), optimizer.zero_grad()"
_SCALED = (
    "scaler.scale(loss).backward(), fault(), scaler.step(optimizer), scaler.update()\n"
    "        optimizer.zero_grad()"
)


def _epochs(
    setup,
    adam="",
    batches="DataLoader(ROWS, 4, shuffle=True)",
    loss="error(model, x.cuda())",
    update=_UPDATE,
    more="",
):
    setup = dedent(setup).replace("ADAM", _ADAM.format(adam))
    return _EPOCHS.format(setup=setup, batches=batches, loss=loss, update=update, more=more)


ONE_GPU = {
    "a loss scaler and a fused optimizer": _epochs(
        """
        model = net(nn.BatchNorm1d(8)).cuda()
        ADAM
        scaler = torch.amp.GradScaler(init_scale=2.0**12, growth_interval=3)
        """,
        adam=", fused=True",
        loss='torch.autocast("cuda")(error)(model, x.cuda())',
        update=_SCALED,
        more=", scale=scaler.get_scale()",
    ),
    "a loss scaler that skips updates": _epochs(
        """
        model = net().cuda()
        ADAM
        scaler = torch.amp.GradScaler(init_scale=2.0**17, growth_interval=3)
        """,
        loss='torch.autocast("cuda")(error)(model, x.cuda())',
        update=_SCALED,
        more=", scale=scaler.get_scale()",
    ),
    "convolutions in channels_last, and pinned batches from workers": _epochs(
        """
        torch.backends.cudnn.deterministic = True
        model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 1, 3))
        model.to("cuda", memory_format=torch.channels_last)
        ADAM
        loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, pin_memory=True)
        def images(x):
            return x.cuda(non_blocking=True)[..., None, None] + torch.randn(9, 9, device="cuda")
        """,
        batches="loader",
        loss="model(images(x)).square().mean()",
    ),
    "a batch that is prefetched on a side stream": _epochs(
        """
        model = net().cuda()
        ADAM
        def prefetch(loader):
            stream, last = torch.cuda.Stream(), None
            for x in loader:
                with torch.cuda.stream(stream):
                    x = x.cuda(non_blocking=True) + torch.randn(4, device="cuda")
                if last is not None:
                    yield last
                torch.cuda.current_stream().wait_stream(stream)
                x.record_stream(torch.cuda.current_stream())
                last = x
            yield last
        """,
        batches="prefetch(DataLoader(ROWS, 4, shuffle=True, pin_memory=True))",
    ),
    "a generator and an order of samples on the GPU": _epochs(
        """
        model, rows = net().cuda(), ROWS.cuda()
        ADAM
        noise = torch.Generator("cuda").manual_seed(1)
        """,
        batches='rows[torch.randperm(40, device="cuda")].split(4)',
        loss='error(model, x + torch.randn(4, device="cuda", generator=noise))',
    ),
    "attention in bf16, with dropout and activation checkpointing": _epochs(
        """
        from torch.utils.checkpoint import checkpoint
        model = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).cuda().bfloat16()
        ADAM
        def tokens(x):
            return x.cuda().repeat(2, 2, 16).bfloat16()
        """,
        loss="checkpoint(model, tokens(x), use_reentrant=False)[..., 0].float().square().mean()",
    ),
    "cuDNN's LSTM with dropout": _epochs(
        """
        model = nn.LSTM(4, 16, 2, dropout=0.3).cuda()
        ADAM
        """,
        loss="(model(x.cuda())[0] - 1).square().mean()",
    ),
    "torch.compile": _epochs(
        """
        model = net().cuda()
        ADAM
        compiled = torch.compile(model)
        """,
        loss="error(compiled, x.cuda())",
    ),
    "torch.compile with CUDA graphs": _epochs(
        """
        model = net().cuda()
        ADAM
        compiled = torch.compile(lambda x: error(model, x), mode="reduce-overhead")
        """,
        loss="compiled(x.cuda())",
    ),
    "graphed forward and backward passes": _epochs(
        """
        model = torch.cuda.make_graphed_callables(net().cuda(), (ROWS[:4].cuda(),))
        ADAM
        """
    ),
    "an optimizer on the host, and an average in pinned memory": _epochs(
        """
        model = net().cuda()
        masters = [each.detach().cpu().pin_memory() for each in model.parameters()]
        optimizer = torch.optim.AdamW(masters, 0.01)
        def update():
            for master, weight in zip(masters, model.parameters()):
                master.grad, weight.grad = weight.grad.cpu(), None
            optimizer.step(), optimizer.zero_grad()
            for master, weight in zip(masters, model.parameters()):
                weight.data.copy_(master, non_blocking=True)
        """,
        update="loss.backward(), fault(), update()",
    ),
    "a host that runs far ahead, and meters on the GPU": _epochs(
        """
        model, rows = net().cuda(), ROWS.cuda()
        ADAM
        average = torch.optim.swa_utils.AveragedModel(model)
        total = torch.zeros((), device="cuda")
        """,
        batches="rows.split(4)",
        update="torch.cuda._sleep(10**8); total += loss.detach()\n"
        f"        {_UPDATE}, average.update_parameters(model)",
        more=", average, total=total.item()",
    ),
    "accelerate in fp16": _epochs(
        """
        from accelerate import Accelerator
        accelerator, model = Accelerator(mixed_precision="fp16"), net()
        ADAM
        loader = DataLoader(ROWS, 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        """,
        batches="loader",
        update=_UPDATE.replace("loss.backward()", "accelerator.backward(loss)"),
    ),
    "Fabric in bf16": _epochs(
        """
        from lightning.fabric import Fabric
        fabric, model = Fabric(accelerator="cuda", devices=1, precision="bf16-mixed"), net()
        ADAM
        model, optimizer = fabric.setup(model, optimizer)
        loader = fabric.setup_dataloaders(DataLoader(ROWS, 4, shuffle=True))
        """,
        batches="loader",
        update=_UPDATE.replace("loss.backward()", "fabric.backward(loss)"),
    ),
}
WHOLE_STEP_IN_A_GRAPH = """
    model, batch = net().cuda(), ROWS[:4].cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)
    def train():
        optimizer.zero_grad()
        error(model, batch).backward()
        optimizer.step()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(), train(), train()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        train()
    for epoch in range(4):
        for x in DataLoader(ROWS, 4, shuffle=True):
            batch.copy_(x)
            fault()
            graph.replay()
    finish(model)
"""
# The order of the atomic additions changes from run to run.
NOT_REPEATABLE = _epochs(
    """
    model = net().cuda()
    ADAM
    places = torch.randint(4, (2**20,), device="cuda")
    def pooled(y):
        spread = y.float().index_select(0, places) * torch.rand(2**20, 1, device="cuda")
        return torch.zeros(4, 1, device="cuda").index_add(0, places, spread) / 2**17
    """,
    loss='error(lambda x: pooled(torch.autocast("cuda", torch.bfloat16)(model)(x)), x.cuda())',
)

_RANKS = """
dist.init_process_group("nccl")
model = net({layers}).cuda()
{wrap}
torch.manual_seed(1 + RANK)
loader = DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS))
losses, total = [], torch.zeros((), device="cuda")
for epoch in range(4):
    loader.sampler.set_epoch(epoch)
    for x in loader:
        loss = error(model, {batch})
        if f"kill:{{calls + 1}}:{{RANK}}" in os.environ.get("FAULTS", ""):
            torch.cuda.synchronize()  # so that it is known which step its GPU had finished
        loss.register_hook(lambda _: fault())
        {update}
        {note}
finish(model.parameters(), losses=losses, total=total.item())
leave_group()
"""
_DDP = f"model = nn.parallel.DistributedDataParallel(model); {_ADAM.format('')}"


def _ranks(
    wrap,
    update="loss.backward(), optimizer.step(), optimizer.zero_grad()",
    note="losses.append(loss.item())",
    layers="",
    batch="x.cuda()",
):
    parts = dict(wrap=wrap, update=update, note=note, layers=layers, batch=batch)
    return SHARE_ONE_GPU + script(_RANKS.format(**parts))


REPLICATED = {
    "DDP": _ranks(_DDP),
    "DDP with a loss scaler and BatchNorm": _ranks(
        f"{_DDP}; scaler = torch.amp.GradScaler(growth_interval=3)",
        _SCALED.replace(" fault(),", ""),
        layers="nn.BatchNorm1d(8)",
    ),
    "DDP with no sync, a schedule, and a meter on the GPU": _ranks(
        f"{_DDP}; scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)",
        note="total += loss.detach(); scheduler.step()",
        batch="x.cuda(non_blocking=True)",
    ),
}
SHARDED = {
    "FSDP2": _ranks(
        f"from torch.distributed.fsdp import fully_shard; fully_shard(model); {_ADAM.format('')}"
    ),
    "FSDP": _ranks(
        "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP;"
        f" model = FSDP(model); {_ADAM.format('')}"
    ),
    **{
        f"ZeRO-{stage}": _ranks(
            f"import deepspeed; {_ADAM.format('')}; model, *_ = deepspeed.initialize(model=model,"
            " optimizer=optimizer, config={'train_micro_batch_size_per_gpu': 2,"
            f" 'zero_optimization': {{'stage': {stage}, 'reduce_bucket_size': 1000}}}})",
            "model.backward(loss), model.step()",
        )
        for stage in (2, 3)
    },
}
