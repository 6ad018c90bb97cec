"""Makes gloo's collectives behave as NCCL's do, with a flight recorder and a watchdog."""

import os
import pickle
import sys
import threading
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from . import stream

C10D = torch._C._distributed_c10d
WAIT_VARIABLE = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
# With FAKE_NCCL_NETWORK, a dead peer gives an error. Its value is that variable's default, in ms.
watchdog = SimpleNamespace(given_wait=None, error="SUCCESS")
_aborted = threading.Event()
_entries = []


def abort():
    """As when NCCL's communicators are aborted: the queue goes on, with whatever is in memory."""
    watchdog.error = "COMM_ERROR"
    _aborted.set()


def launch(operator, args, kwargs, is_for_gpu):
    if not is_for_gpu:  # it carries an object or is a barrier, for which the host waits
        stream.drain()
        return operator(*args, **kwargs)
    if watchdog.error != "SUCCESS" and not _aborted.is_set():
        raise dist.DistBackendError("NCCL error: remote process exited or a network error")
    entry = dict(
        profiling_name=f"nccl:{operator.__name__.partition('.')[0].strip('_')}",
        process_group=("0", "default_pg"),
        collective_seq_id=len(_entries) + 1,
        input_sizes=[],
        state="scheduled",
        retired=False,
    )
    _entries.append(entry)
    submit = partial(stream.submit_slow, partial(_communicate, entry, operator, args, kwargs))
    if torch._C._current_graph_task_id() == -1:
        submit()
    else:  # DDP's runs beside the backward pass, and only its end waits for it
        torch.autograd.Variable._execution_engine.queue_callback(submit)
    done = torch.futures.Future()
    done.set_result(args[0])
    work = C10D._create_work_from_future(done).boxed()
    return (args[0], work) if len(operator._schema.returns) == 2 else work


def _communicate(entry, operator, args, kwargs):
    try:
        result = None if _aborted.is_set() else operator(*args, **kwargs)
        if result is not None:
            C10D.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            entry.update(state="completed", retired=True)
    except RuntimeError:
        if "FAKE_NCCL_NETWORK" in os.environ:  # over NVLink, a dead peer gives no error
            threading.Thread(target=_watch, daemon=True).start()
        _aborted.wait()


def _watch():
    watchdog.error = "COMM_ERROR"
    text = "ncclRemoteError: A call failed possibly due to a network error or a remote process"
    print(text, "exiting prematurely.", file=sys.stderr, flush=True)
    threading.Event().wait(4 * int(watchdog.given_wait or os.environ["FAKE_NCCL_NETWORK"]) / 1000)
    os.abort()


def _dump(with_entries, *_):
    done = sum(entry["retired"] for entry in _entries)
    entries = _entries[-100:] if with_entries else []
    return pickle.dumps({"pg_status": {"0": (len(_entries), done)}, "entries": entries})


def install():
    join, make, backend_of = (
        dist.init_process_group,
        dist.ProcessGroup,
        dist.ProcessGroup._get_backend,
    )
    gloo = dist.distributed_c10d.ProcessGroupGloo

    class Nccl:
        def get_error(self):
            return SimpleNamespace(name=watchdog.error)

    class ReadsVariables(gloo):
        def __init__(self, *args, **kwargs):
            watchdog.given_wait = os.environ.get(WAIT_VARIABLE)
            super().__init__(*args, **kwargs)

    def init_process_group(backend=None, *args, **kwargs):
        dist.distributed_c10d.ProcessGroupGloo = ReadsVariables
        try:
            return join("gloo", *args, **kwargs)
        finally:
            dist.distributed_c10d.ProcessGroupGloo = gloo

    def get_backend(group, device):
        is_ours = device.type == "cuda" and stream.is_probe(sys._getframe(1))
        return Nccl() if is_ours else backend_of(group, device)

    dist.init_process_group, make._get_backend = init_process_group, get_backend
    C10D.ProcessGroupNCCL, C10D._dump_nccl_trace = Nccl, _dump
    C10D._dump_fr_trace = lambda *_: pickle.dumps({})
