"""Uses the parts of torch that know functions by identity, and prints what each one did.

With the argument `default` or `all`, the probe's hooks are put in first, with no supervisor.
"""

import json
import pickle
import sys
import warnings

if sys.argv[1] != "none":
    from mendrun.probe import start
    from mendrun.probe.context import Probe
    from mendrun.probe.protocol import Orders

    probe = Probe(".")
    sys.meta_path.insert(0, probe.hooks)
    models = start.Models(probe)
    start._observe(probe, models)
    if sys.argv[1] == "all":
        orders = Orders(precision=("fp16", "bf16"), investigate="index", padding_side="right")
        start._follow(probe, orders._replace(investigated_steps=(0, 99)), models)

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

warnings.simplefilter("ignore")
torch.manual_seed(0)
INDICES = torch.tensor([0, 2])
TABLE = torch.randn(3, 4)


def backward(x):
    y = (x * x).sum()
    torch.autograd.backward([y])
    return x.grad


def save(x):
    torch.save(x, "saved.pt")
    return x


def losses(indices, table):
    scores = functional.embedding(indices, table)
    return functional.cross_entropy(scores, indices) + functional.nll_loss(scores, indices)


def autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x + 1


def casts(x):
    return x.to(torch.float64).half().float()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(TABLE)

    def forward(self, indices):
        return functional.cross_entropy(self.table(indices).to(torch.float64), indices)


class Recorder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def overridden():
    with Recorder() as mode:
        mode.seen = []
        losses(INDICES, TABLE)
        TABLE.to(torch.float64).half()
        torch.autograd.backward(torch.ones((), requires_grad=True))
    seen = [function for function in mode.seen if function in public()[:7]]
    return [torch.overrides.resolve_name(function) for function in seen]


def public():
    return [
        *(torch.save, torch.load, torch.autograd.backward, torch.set_default_dtype),
        *(functional.embedding, functional.cross_entropy, functional.nll_loss),
        *(dist.send, dist.recv, dist.isend, dist.irecv, dist.init_process_group, dist.all_reduce),
        *(torch.Tensor.to, torch.Tensor.half, nn.Module.to, nn.Module.half, nn.Module.state_dict),
    ]


def compiled(function, *args, is_whole=True):
    graphs = []

    def backend(graph, _):
        graphs.append([getattr(n.target, "__name__", n.op) for n in graph.graph.nodes])
        return graph

    return torch.compile(function, backend=backend, fullgraph=is_whole)(*args), graphs


def with_breaks(x):
    y = (x * 2).sum()
    torch.autograd.backward([y])
    torch.save(x.grad + 1, "saved.pt")
    return torch.load("saved.pt") * 3


def collectives(x):
    dist.all_reduce(x)
    whole = torch.empty_like(x)
    dist.all_gather_into_tensor(whole, x + 1)
    dist.reduce_scatter_tensor(x, whole)
    return x


def compiled_collectives():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return compiled(collectives, torch.ones(2))


def after_the_investigation():
    """The hooks on torch.nn.functional leave, after torch has built its tables with them."""
    if sys.argv[1] != "none":
        probe.step = 100
        probe.events.stepped.fire()
    torch.compiler.reset()
    return compiled(losses, INDICES, TABLE), overridden()


CASES = {
    "script backward": lambda: torch.jit.script(backward)(torch.ones(2, requires_grad=True)),
    "script save": lambda: torch.jit.script(save)(TABLE),
    "script losses": lambda: torch.jit.script(losses)(INDICES, TABLE),
    "script the function itself": lambda: torch.jit.script(functional.embedding)(INDICES, TABLE),
    "script autocast": lambda: torch.jit.script(autocast)(TABLE),
    "script casts": lambda: torch.jit.script(casts)(TABLE),
    "script module": lambda: torch.jit.script(Net())(INDICES),
    "trace": lambda: torch.jit.trace(Net(), INDICES)(INDICES),
    "fx": lambda: torch.fx.symbolic_trace(losses).code,
    "fx module": lambda: torch.fx.symbolic_trace(Net()).code,
    "overrides": overridden,
    "pickle": lambda: [pickle.loads(pickle.dumps(f)) == f for f in public()],
    "messages": lambda: [dist.isend is dist.distributed_c10d.isend],
    "compile": lambda: compiled(losses, INDICES, TABLE),
    "compile module": lambda: compiled(Net(), INDICES),
    "compile autocast": lambda: compiled(autocast, TABLE),
    "compile casts": lambda: compiled(casts, TABLE),
    "compile collectives": compiled_collectives,
    "compile with breaks": lambda: compiled(
        with_breaks, torch.ones(2, requires_grad=True), is_whole=False
    ),
    "after the investigation": after_the_investigation,
}
results = {}
for name, case in CASES.items():
    try:
        results[name] = str(case())
    except Exception as error:
        results[name] = f"failed: {error!r}"
print(json.dumps(results))
