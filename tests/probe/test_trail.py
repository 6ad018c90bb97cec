"""The probe records a trail, and the job does not notice."""

import pytest

from harness import script
from mendrun.probe.protocol import TrailStep, TrainingBegins

pytestmark = pytest.mark.trains


def recorded(run):
    return [step.step for step in run.all(TrailStep) if not step.is_write]


def test_only_the_first_steps_and_those_after_a_save_are_recorded(probe):
    run = probe.run(script(), args="--steps 12")
    assert recorded(run) == [1, 2, 3, 6, 7, 8, 11, 12]
    assert all(s.inputs and s.losses and s.rates for s in run.all(TrailStep) if not s.is_write)


def test_a_linear_probe_or_an_evaluation_after_the_save_is_no_part_of_it(probe):
    save = """
        torch.save(state(), out / "last.pt")
        if "EXTRA" in os.environ:
            model.eval()(torch.ones(3, 8)), model.train()
            head = nn.Linear(2, 1)
            fitter = torch.optim.SGD(head.parameters(), lr=1)
            for _ in range(5): head(torch.ones(2)).backward(), fitter.step()
    """
    runs = [probe.run(script(save=save), env=env, args="--steps 8") for env in ({}, {"EXTRA": ""})]
    plain, extra = (
        [
            (s.inputs, s.losses)
            for s in run.all(TrailStep)
            if s.model == 0 and s.step > 5 and s.losses
        ]
        for run in runs
    )
    assert plain == extra and len(plain) == 3


def test_an_input_that_the_job_changes_in_place_is_left_out(probe):
    model = """
        class Net(nn.Linear):
            def forward(self, x, y): return super().forward(x) - y.mul_(2)
        model = Net(8, 1)
    """
    text = script(model=model, forward="loss = net(x, y).sum()", save="")
    assert list(probe.run(text, args="--steps 1").all(TrailStep)[0].inputs) == ["0:torch.float32"]


def test_a_compiled_model_is_compiled_once_and_gives_no_warning(probe):
    setup = """
        graphs = []
        net = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    """
    run = probe.run(script(setup=setup, end="print(len(graphs))"), args="--steps 12")
    assert (run.stdout, run.stderr) == ("1\n", "") and 6 in recorded(run)


def test_no_code_of_the_job_runs_and_nothing_of_it_is_kept_alive(probe):
    text = """
        import gc, weakref, torch
        class Touchy:
            def __getattr__(self, name): print("asked for", name)
        def train():
            model, touchy, calls = torch.nn.Linear(2, 1), Touchy(), []
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: calls.append(s) or 1)
            for step in range(6):
                batch = torch.ones(2)
                model(batch).backward(), optimizer.step(), schedule.step()
                torch.save(model.state_dict(), "last.pt")
                reference = weakref.ref(batch)
                del batch
                assert reference() is None
            assert calls == list(range(7))
            return weakref.ref(model), weakref.ref(optimizer)
        references = train()
        gc.collect()
        assert [each() for each in references] == [None, None]
    """
    assert probe.run(text).stdout == ""


@pytest.mark.parametrize(
    "loop", ["for fold in (0, 1): train()", "[train() for name in 'ab']"], ids=["for", "list"]
)
def test_loop_variables_tell_trainings_apart_that_are_otherwise_alike(probe, loop):
    text = f"""
        import torch
        def train():
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.ones(2)).backward(), optimizer.step()
        {loop.replace(": ", ":" + chr(10) + " " * 12)}
    """
    first, second = (begins.identity for begins in probe.run(text).all(TrainingBegins))
    assert first.calls != second.calls and first.weights == second.weights


@pytest.mark.parametrize("line", ["model.eval()", "vars(args)", "assert own['kept'] == 1"])
def test_a_functions_variables_are_read_and_its_own_locals_are_left(probe, line):
    setup = f"""
        def train():
            kept = 1
            own = {"locals()" if "own" in line else None}
            for index in range(2):
                model(torch.ones(8)).backward(), optimizer.step()
            {line}
        train()
    """
    first = probe.run(script(setup=setup), args="--steps 0").all(TrailStep)[0]
    assert first.variables["train:index"] == "0"
