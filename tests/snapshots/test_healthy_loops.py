"""A healthy job does not notice that its loops are followed."""

import subprocess
import sys

import pytest

from harness import ONE_PROCESS, TWO_RANKS
from mendrun.probe.protocol import NoSnapshots, Orders, Rescuable
from snapshots.loops import script

pytestmark = pytest.mark.trains
FOLLOWED = Orders(rescue_signals=(15,), snapshots=True)
TRAIN = """
    def train(model, steps=10):
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(steps):
            error(model, ROWS).backward()
            optimizer.step()
"""

LOOKS_AT_ITSELF = """\
'''Its docstring.'''
import inspect, runpy, sys, traceback
import helper
for epoch in range(2):
    print([each.name for each in traceback.extract_stack()], helper.fit(epoch))
print(__doc__, __file__, __spec__, __package__, type(__loader__), sys.argv, sys.path[0])
print(inspect.getsource(helper.fit), runpy._run_module_as_main.__name__, "\\d" is "")
try:
    import broken
except SyntaxError:
    traceback.print_exc()
exec(sys.argv[1])
"""
HELPER = "def fit(count):\n    for epoch in range(count):\n        count += 1\n    return count\n"


@pytest.mark.cold
@pytest.mark.parametrize("ending", ["next(iter([]))", "raise KeyboardInterrupt", "sys.exit(3)"])
def test_a_script_starts_and_ends_as_under_python_alone(trial, ending):
    trial.write("train.py", LOOKS_AT_ITSELF)
    trial.write("helper.py", HELPER)
    trial.write("broken.py", "def (")
    command = [sys.executable, "./train.py", ending]
    env = {k: v for k, v in trial.env.items() if k != "PYTHONDONTWRITEBYTECODE"}
    trial.env = env
    plain = subprocess.run(command, cwd=trial.dir, env=env, capture_output=True, text=True)
    (cached,) = trial.dir.glob("__pycache__/*")
    bytecode = cached.read_bytes()
    cached.unlink()

    trial.write("job.sh", f"python ./train.py '{ending}' 2> errors; echo $? > status")
    trial.run("exec sh job.sh")
    assert (trial.stdout, (trial.dir / "errors").read_text()) == (plain.stdout, plain.stderr)
    status = plain.returncode
    assert int((trial.dir / "status").read_text()) == (128 - status if status < 0 else status)
    assert cached.read_bytes() == bytecode


def test_nothing_keeps_a_model_alive_after_its_loop(probe):
    body = """
    import gc, weakref
    gc.disable()
    model = net()
    train(model)
    memory = torch.multiprocessing.reductions.StorageWeakRef(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert memory.expired()
    """
    assert probe.run(script(TRAIN + body), FOLLOWED).one(Rescuable).snapshots_of


def test_an_iterator_that_the_job_has_dropped_is_let_go_of(probe):
    body = """
    import weakref
    model, sources = net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(9):
        batches = itertools.cycle([ROWS.clone()])
        x = next(batches)
        sources.append(weakref.ref(x))
        error(model, x).backward()
        optimizer.step()
        assert not any(each() is not None for each in sources[:-3])
    """
    assert probe.run(script(body), FOLLOWED).one(Rescuable).snapshots_of


def test_a_function_that_is_pickled_works_in_a_process_without_the_probe(probe):
    body = """
    import cloudpickle, subprocess
    def count():
        step = 0
        while step < 3:
            for epoch in range(2):
                step += 1
        return step
    code = "import pickle, sys; assert pickle.load(sys.stdin.buffer)() == 4"
    assert "__mendrun__" in count.__code__.co_names
    subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(count), env={}, check=True)
    """
    probe.run(script(body), FOLLOWED)


@pytest.mark.long
def test_compiled_code_has_no_new_break_and_no_second_compilation(probe):
    body = """
    graphs = []
    class Rollout(nn.Linear):
        def step(self, x):
            return torch.tanh(nn.functional.linear(x, self.weight, self.bias))
        def forward(self, x):
            for _ in range(2):
                x = self.step(x)
            count = 0
            while count < 2:
                x = self.step(x)
                count += 1
            return x
    assert "__mendrun__" in Rollout.forward.__code__.co_names
    model = Rollout(4, 4)
    assert torch.equal(torch.jit.script(model)(ROWS), model(ROWS))
    backend = lambda graph, _: graphs.append(graph) or graph
    train(torch.compile(model, backend=backend, fullgraph=True), 30)
    assert len(graphs) == 1
    """
    assert probe.run(script(TRAIN + body), FOLLOWED).one(Rescuable).snapshots_of


def test_under_a_tracer_nothing_is_rewritten(probe):
    probe.trial.write("helper.py", HELPER)
    body = """
    sys.settrace(lambda *_: None)
    import helper
    assert "__mendrun__" not in vars(helper)
    """
    probe.run(script(body), FOLLOWED)


def test_a_loader_takes_its_argument_by_name_too(probe):
    probe.trial.write("helper.py", HELPER)
    body = """
    from importlib.machinery import SourceFileLoader
    assert SourceFileLoader("helper", "helper.py").get_code(fullname="helper").co_names
    """
    probe.run(script(body), FOLLOWED)


def test_a_corpus_is_not_copied(probe):
    body = """
    import tracemalloc
    train(net(), 0)
    text = "x" * 2**25
    files = [b"x" * 2**25 for _ in range(2)]
    splits = {"train": text[1:], "name": "corpus"}
    documents = [f"{n:1024}" for n in range(2**15)]
    images = [bytes([n]) * 2**18 for n in range(128)]
    tracemalloc.start()
    train(net())
    assert tracemalloc.get_traced_memory()[1] < 2**24, tracemalloc.get_traced_memory()
    """
    assert probe.run(script(TRAIN + body), FOLLOWED).one(Rescuable).snapshots_of


def test_an_object_that_cannot_be_looked_into_costs_only_the_snapshots(probe):
    body = """
    class Odd(torch.Tensor):
        def detach(self):
            raise NotImplementedError
    odd = ROWS.as_subclass(Odd)
    train(net())
    """
    recording = probe.run(script(TRAIN + body), FOLLOWED)
    assert "NotImplementedError" in recording.one(NoSnapshots).obstacle
    assert len(recording.steps) == 10


def test_a_loop_that_is_not_followed_is_named(probe):
    body = """
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    def updates():
        for _ in range(3):
            error(model, ROWS).backward()
            yield optimizer.step()
    list(updates())
    """
    source = script(body)
    line = source.splitlines().index("    for _ in range(3):") + 1
    assert f"line {line} of train.py" in probe.run(source, FOLLOWED).one(NoSnapshots).obstacle


def test_with_snapshots_off_nothing_is_rewritten(trial):
    trial.write(
        "train.py", script(TRAIN + "\n    train(net(), 3)\n    time.sleep(1.2)\n    print(dir())")
    )
    summary = trial.run(f"--mend-set rescue.snapshots=false {ONE_PROCESS}")
    assert "__mendrun__" not in trial.stdout
    assert "rescue.snapshots is off" in summary["rescue"]


@pytest.mark.long
def test_ranks_with_uneven_inputs_are_not_held_up_by_timed_snapshots(trial):
    body = """
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(3):
        with model.join():
            for x in ROWS.split(2)[: 5 + 15 * RANK]:
                error(model, x).backward()
                optimizer.step()
                time.sleep(0.05)
    dist.destroy_process_group()
    """
    trial.write("train.py", script(body))
    trial.run(f"--mend-set rescue.every=100ms {TWO_RANKS} train.py", causes=[None])
    assert trial.events("timed_save")
