"""An iterator that outlasts its loops is resumed where it was, and so is what it has kept."""

import pytest

from harness import ONE_PROCESS, TWO_RANKS
from rescues import starts
from snapshots.loops import OPTIONS, script, struck, undisturbed_ranks

pytestmark = pytest.mark.trains
LOOP = """
    from itertools import cycle, islice
    from tqdm import tqdm
    def forever(loader):
        while True:
            yield from loader
    def evaluate():
        {evaluation}
    {group}
    model = {model}
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    stream, held_out = ({kind}(DataLoader(ROWS + n + RANK, 6, shuffle=True)) for n in (0, 1))
    scores = []
    for epoch in range(4):
        for {head}:
            loss = error(model, x)
            {first}, {second}
            optimizer.step(), optimizer.zero_grad()
            {end}
        scores.append(evaluate())
    finish(model, scores=scores)
"""
DEFAULTS = {
    "kind": "forever",
    "head": "x in islice(stream, 10)",
    "first": "loss.backward()",
    "second": "fault()",
    "end": "pass",
    "evaluation": "return sum(error(model, x).item() for x in islice(held_out, 2))",
    "group": "",
    "model": "net()",
}
KINDS = {
    "islice": {},
    "a cycle in a progress bar": {
        "kind": "cycle",
        "head": "_, x in enumerate(tqdm(islice(stream, 10), disable=True))",
        "evaluation": "return [x.sum().item() for _, x in zip(range(3), held_out)]",
    },
    "zip, which draws one too many": {
        "head": "x, _ in zip(stream, DataLoader(ROWS, 4, shuffle=True))",
        "evaluation": "return torch.cat(list(islice(held_out, 5))).sum().item()",
    },
    "a cycle that is left by break": {
        "kind": "cycle",
        "head": "index, x in enumerate(stream)",
        "end": "if index == 9: break",
        "evaluation": "for x in held_out: return x.sum().item()",
    },
}


def check_no_step_is_lost(trial, body):
    trial.write("train.py", script(body))
    assert starts(trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14"})) == [13]
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_each_epoch_goes_on_with_one_iterator(trial, kind):
    trial.write("train.py", script(LOOP.format(**DEFAULTS | KINDS[kind])))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:13,term:24,raise:38"})
    assert struck(trial) == 3 and starts(summary) == [12, 24, 37], trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.long
def test_a_dead_rank_s_iterators_are_resumed_too(trial):
    ddp = {
        "first": "fault()",
        "second": "loss.backward()",
        "group": "dist.init_process_group('gloo')",
        "model": "nn.parallel.DistributedDataParallel(net())",
    }
    trial.write("train.py", script(LOOP.format(**DEFAULTS | ddp) + "    leave_group()\n"))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "kill:26:1"})
    assert starts(summary) == [25]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


@pytest.mark.parametrize(
    "batches",
    ["loader", "(x * 2 for x in loader)", "DataLoader(Slow(), 1, collate_fn=np.stack)"],
    ids=["as loaded", "changed", "without tensors"],
)
@pytest.mark.long
def test_slow_batches_that_a_cycle_keeps_are_all_loaded_again(trial, batches):
    body = f"""
    class Slow(Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            time.sleep(0.8 * (index < 4) * os.path.exists("struck-raise:14"))
            return ROWS[index].numpy()
    model, loader = net(), DataLoader(Slow(), 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    stream = itertools.cycle({batches})
    for step in range(32):
        error(model, torch.as_tensor(next(stream))).backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
    finish(model)
    """
    check_no_step_is_lost(trial, body)


@pytest.mark.parametrize(
    ("noise", "kind", "start"),
    [
        ("torch.rand(4)", "itertools.cycle", 0),
        ("random.random()", "itertools.cycle", 13),
        ("torch.rand(4)", "forever", 13),
    ],
    ids=["shared with dropout", "the loader's alone", "not kept"],
)
def test_kept_batches_must_have_had_the_same_random_numbers(trial, noise, kind, start):
    body = f"""
    class Augmented(Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            return ROWS[index] + {noise}
    def forever(loader):
        while True:
            yield from loader
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    stream = {kind}(DataLoader(Augmented(), 1))
    for step in range(32):
        error(model, next(stream).float()).backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
    finish(model)
    """
    trial.write("train.py", script(body))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:14"})
    assert summary["attempts"][-1]["first_step"] - 1 == start
    assert start or "it keeps its batches for later passes" in trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


def test_tokens_are_counted_without_a_call_for_each(trial):
    body = """
    def batch():
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(event))
        drawn = list(itertools.islice(tokens, 4000))
        sys.setprofile(None)
        assert len(calls) < 400 or not step
        return torch.tensor(drawn).view(-1, 4) / 777
    model, tokens = net(), itertools.cycle(range(777))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for step in range(20):
        error(model, batch()).backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
    finish(model)
    """
    check_no_step_is_lost(trial, body)
