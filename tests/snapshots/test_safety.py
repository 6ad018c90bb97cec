"""What a snapshot cannot restore never changes a result, and a resume spoils no file."""

import json
import os
import stat

import pytest

from harness import ONE_PROCESS, wait_for
from rescues import starts
from snapshots.loops import OPTIONS, TIMED, script, steps_run, struck

pytestmark = pytest.mark.trains
LOOP = """
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    {setup}
    for epoch in range(4):
        {opening}
        for x in {data}:
            {before}
            error(model, x).backward()
            fault()
            optimizer.step()
            optimizer.zero_grad()
        {closing}
    finish(model, {more})
"""


def write(trial, data="DataLoader(ROWS, 4, shuffle=True)", more="", loop=LOOP, **parts):
    parts = {**dict.fromkeys(("setup", "opening", "before", "closing"), "pass"), **parts}
    trial.write("train.py", script(loop.format(data=data, more=more, **parts)))


def run_and_compare(trial, faults, options=""):
    summary = trial.run(f"{OPTIONS} {options} {ONE_PROCESS}", env={"FAULTS": faults})
    assert struck(trial) == faults.count(",") + 1
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
    return summary


@pytest.mark.long
def test_state_that_the_walk_cannot_see_is_caught_by_the_replay(trial):
    write(
        trial,
        setup="hidden = map(float, itertools.count())",
        before="x = x + sum(zip([0], hidden), ())[1]",
    )
    summary = run_and_compare(trial, "raise:25")
    assert starts(summary)[-1] == 0 and "could not resume from the rescue" in trial.stderr


@pytest.mark.long
def test_other_samples_are_caught_even_if_the_failure_came_before_any_loss(trial):
    data = """
    class Drifting(Dataset):
        offsets = map(float, itertools.count())
        def __len__(self):
            return 40
        def __getitem__(self, index):
            return ROWS[index] + (index > 3) * sum(zip([0], self.offsets), ())[1] / 100
    """
    source = LOOP.replace("            fault()\n", "").replace("{before}", "fault()")
    parts = dict(setup="", opening="", closing="", more="", data="DataLoader(Drifting(), 4)")
    trial.write("train.py", script(data + source.format(**parts)))
    summary = run_and_compare(trial, "raise:25")
    assert starts(summary)[-1] == 0 and "step 25 has other samples" in trial.stderr


@pytest.mark.parametrize(
    ("size", "start"), [(100, 24), (1_000_000, 0)], ids=["a small one", "a large one"]
)
@pytest.mark.long
def test_a_tensor_that_changes_before_the_update_is_not_changed_twice(trial, size, start):
    write(
        trial,
        setup=f"bank = torch.zeros({size})",
        before="bank.data[epoch + 50] += x.sum()",
        more="bank=bank.sum().item()",
    )
    summary = run_and_compare(trial, "raise:25")
    assert starts(summary) == [start]


def test_weights_that_are_changed_after_the_last_head_are_not_saved(trial):
    change = "for p in model.parameters(): p.data.mul_(0.5)"
    crash = "if epoch == 2 and not os.path.exists('struck-x') and os.environ.get('FAULTS'):"
    write(trial, closing=f"{change}\n        {crash} open('struck-x', 'w'), {{}}[0]")
    summary = run_and_compare(trial, "none:0")
    assert starts(summary) == [0] and "No rescue" in trial.stderr


@pytest.mark.long
def test_an_evaluation_that_merges_an_adapter_into_one_weight_is_noticed(trial):
    crash = "if epoch == 2 and not os.path.exists('struck-x') and os.environ.get('FAULTS'):"
    merge = "model[0].weight.data += 0.1"
    write(
        trial,
        setup="model = net(nn.Linear(8, 8)); optimizer = torch.optim.Adam(model.parameters())",
        closing=f"{merge}\n        {crash} open('struck-x', 'w'), {{}}[0]\n        "
        + merge.replace("+", "-"),
    )
    assert starts(run_and_compare(trial, "none:0")) == [0]
    assert "`model.0.weight` in __main__ has changed" in trial.stderr


@pytest.mark.long
def test_a_failure_amid_perturbed_weights_goes_back_to_a_timed_snapshot(trial):
    attack = """error(model, x).backward()
            kept = model[0].weight.data.clone()
            model[0].weight.data += 0.1
            fault()
            model[0].weight.data.copy_(kept)"""
    loop = LOOP.replace("error(model, x).backward()\n            fault()", attack)
    write(trial, loop=loop)
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:25", **TIMED})
    assert struck(trial) == 1 and 0 < starts(summary)[-1] <= 24
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
    assert "did not resume from it exactly" in trial.stderr


@pytest.mark.long
def test_a_folder_that_each_launch_makes_anew_gets_the_training_s_files(trial):
    setup = """os.makedirs('runs', exist_ok=True)
    folder = f"runs/exp{len(os.listdir('runs'))}"
    os.makedirs(f'{folder}/weights')
    log = open(f'{folder}/log.txt', 'w')"""
    closing = """print(epoch, file=log, flush=True)
        epoch or torch.save(model[0].bias.data, f'{folder}/weights/best.pt')
        torch.save(torch.tensor(epoch), f'{folder}/last.pt')
        print(epoch, file=open(f'{folder}/scores.pkl', 'a'), flush=True)
        os.system(f'touch {folder}/stranger-{epoch}')"""
    more = "best=torch.load(f'{folder}/weights/best.pt').tolist(), log=open(log.name).read()"
    write(trial, setup=setup, closing=closing, more=more)
    assert starts(run_and_compare(trial, "raise:15,raise:25")) == [14, 24]
    last = [(trial.dir / f"runs/exp{number}/last.pt").read_bytes() for number in range(3)]
    assert len(set(last)) == 3, "a write has reached an earlier folder"
    scores = [(trial.dir / f"runs/exp{n}/scores.pkl").read_text().split() for n in range(3)]
    assert scores == [["0"], ["0", "1"], ["0", "1", "2", "3"]]
    assert not trial.has("runs/exp1/stranger-0")


def test_a_forced_resume_into_another_folder_overwrites_none_of_its_files(trial):
    setup = "folder = os.environ['FOLDER']; os.makedirs(folder, exist_ok=True)"
    closing = "epoch or [open(f'{folder}/{name}', 'w').write('new') for name in 'ab']"
    write(trial, setup=setup, closing=f"{closing}; epoch < 2 or os.environ['MENDED']")
    (trial.dir / "second").mkdir()
    trial.write("second/a", "the user's")
    trial.run(f"--mend-set standby=false {ONE_PROCESS}", 93, env={"FOLDER": "first"})
    env = {"FOLDER": "second", "MENDED": "1"}
    trial.run(f"--mend-set standby=false --mend-resume {ONE_PROCESS}", env=env)
    assert [(trial.dir / "second" / name).read_text() for name in "ab"] == ["the user's", "new"]


@pytest.mark.long
def test_an_epoch_of_few_accumulated_updates_is_followed(trial):
    loop = LOOP.replace("optimizer.step()", "if n % 4 < 3: continue\n            optimizer.step()")
    write(trial, "enumerate(ROWS.split(5))", loop=loop.replace("for x in", "for n, x in"))
    assert starts(run_and_compare(trial, "raise:31")) == [7]


@pytest.mark.parametrize(("faults", "start"), [("term:24", 24), ("raise:25", 0)])
@pytest.mark.long
def test_gradients_that_are_never_cleared_are_saved_or_else_nothing_is(trial, faults, start):
    write(trial, setup="optimizer.zero_grad = lambda: None")
    assert starts(run_and_compare(trial, faults)) == [start]


@pytest.mark.long
def test_code_that_runs_again_spoils_no_file(trial):
    write(
        trial,
        setup="log = open('log.txt', 'w'); print('head', file=log); torch.save(ROWS, 'best.pt')",
        opening="torch.save(model[0].bias.data, 'new'); os.replace('new', f'before-{epoch}.pt')",
        closing="print(epoch, file=log, flush=True); epoch or torch.save(ROWS + 1, 'best.pt')",
        more="files=[torch.load(name).tolist() for name in ('best.pt', 'before-2.pt')]",
    )
    assert starts(run_and_compare(trial, "raise:25")) == [24]
    assert (trial.dir / "log.txt").read_text().split() == ["head", "0", "1", "2", "3"]


@pytest.mark.long
def test_what_an_epoch_s_opening_code_appends_is_not_repeated(trial):
    score = "error(model, ROWS).item()"
    write(
        trial,
        setup="kept = open('kept.txt', 'a'); print('launch', file=open('launches.txt', 'a'))",
        opening=f"print({score}, file=kept); own = open('own.txt', 'a'); print({score}, file=own)",
        closing="print(epoch, file=kept, flush=True); print(epoch, file=own, flush=True)",
        more="logs=[open(name).read() for name in ('kept.txt', 'own.txt')], open=str(open)",
    )
    assert starts(run_and_compare(trial, "raise:15,term:24")) == [14, 24]
    assert (trial.dir / "launches.txt").read_text().split() == ["launch"] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    "setup",
    [
        "os.makedirs('out', exist_ok=True); torch.save(ROWS, 'out/best.pt')",
        "import shutil; shutil.rmtree('out', ignore_errors=True); os.makedirs('out')",
    ],
    ids=["overwritten", "removed"],
)
def test_a_failure_on_the_way_to_a_snapshot_spoils_no_file(trial, setup):
    die = "os.mkdir('died'), os.kill(os.getpid(), signal.SIGKILL)"
    write(
        trial,
        setup=f"{setup}\n    if glob.glob('struck-*') and not os.path.exists('died'): {die}",
        closing="epoch or torch.save(ROWS + 1, 'out/best.pt')",
        more="best=torch.load('out/best.pt').tolist()",
    )
    summary = run_and_compare(trial, "raise:25")
    assert trial.has("died") and summary["attempts"][-1]["first_step"] == 25


@pytest.mark.long
def test_what_the_set_up_clears_away_comes_back_unless_it_is_a_marker(trial):
    setup = """import shutil
    shutil.rmtree('out', ignore_errors=True), os.makedirs('out')
    [os.remove(name) for name in ('log.txt', 'BUSY') if os.path.exists(name)]
    print('head', file=open('log.txt', 'a'), flush=True)"""
    closing = """print(epoch, file=open('log.txt', 'a'), flush=True)
        print(epoch, file=open(f'out/sample-{epoch}.txt', 'w'), flush=True)
        epoch or print(os.getpid(), file=open('BUSY', 'w'), flush=True)"""
    more = "log=open('log.txt').read(), samples=sorted(os.listdir('out'))"
    write(trial, setup=setup, closing=closing, more=more)
    assert starts(run_and_compare(trial, "raise:25,raise:35")) == [24, 34]
    assert not trial.has("BUSY")


def test_a_script_that_skips_batches_for_its_own_checkpoint_skips_none_twice(trial):
    write(
        trial,
        setup="skip = os.path.exists('own.pt') and 3; skip and optimizer.load_state_dict("
        "torch.load('own.pt'))",
        data="itertools.islice(ROWS.split(4), skip, None)",
        closing="torch.save(optimizer.state_dict(), 'own.pt')",
    )
    assert starts(run_and_compare(trial, "raise:25")) == [24]


def test_frozen_weights_that_come_out_otherwise_are_noticed(trial):
    write(trial, setup="table = nn.Parameter(torch.tensor(os.getpid() * 1.0), requires_grad=False)")
    trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": "raise:25"})
    assert "the frozen weight `table` in __main__ is not as before" in trial.stderr


def stopped_snapshot(trial):
    write(trial)
    trial.run(f"--mend-set standby=false {ONE_PROCESS}", code=93, env={"FAULTS": "raise:25"})
    (folder,) = trial.dir.glob("run/rescue/*/snapshot")
    return folder


@pytest.mark.long
def test_a_mended_script_goes_on_and_only_the_owner_can_read_its_snapshot(trial):
    folder = stopped_snapshot(trial)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())} == {
        0o700,
        0o600,
    }
    trial.write("train.py", "# mended\n\n" + (trial.dir / "train.py").read_text())
    trial.run(f"--mend-resume {ONE_PROCESS}")
    assert steps_run(trial) == 41
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.long
def test_a_snapshot_of_another_loop_is_refused(trial):
    stopped_snapshot(trial)
    write(trial, data="ROWS.split(20)")
    trial.run(f"--mend-resume --mend-set standby=false {ONE_PROCESS}")
    assert "has fewer passes than before" in trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.long
def test_a_damaged_snapshot_is_refused(trial):
    file = stopped_snapshot(trial) / "rank-0.json"
    status = file.stat()
    file.write_text(file.read_text().replace('"count": 4', '"count": 5'))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert json.loads(file.read_text())["version"] == 1
    trial.run(f"--mend-resume --mend-set standby=false {ONE_PROCESS}")
    assert "do not belong together" in trial.stderr
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


def test_a_smaller_micro_batch_does_not_go_on_from_a_snapshot(trial):
    body = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
    args = parser.parse_args()
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for epoch in range(4):
        for index, x in enumerate(DataLoader(ROWS, args.batch_size)):
            if (epoch, index, args.batch_size) == (2, 3, 8):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            (error(model, x) / args.gradient_accumulation_steps).backward()
            if (index + 1) % args.gradient_accumulation_steps == 0:
                optimizer.step(), optimizer.zero_grad()
    """
    trial.write("train.py", script(body))
    summary = trial.run(f"--mend-set standby=false {ONE_PROCESS}")
    assert "does not hold with other micro-batches" in trial.stderr
    assert starts(summary) == [0] and summary["attempts"][1]["last_step"] == 20


@pytest.mark.long
def test_by_default_a_snapshot_is_kept_in_memory_and_goes_to_disk_if_the_run_fails(trial):
    write(
        trial,
        data="DataLoader(ROWS.repeat(20, 1), 4, shuffle=True)",
        before="os.path.exists('die') and os.kill(os.getpid(), signal.SIGKILL)",
    )
    options = "--mend-set standby=false --mend-set restarts.max=0"
    process = trial.start(f"{options} {ONE_PROCESS}", env={"PAUSE": "0.1"})
    (event,) = wait_for(lambda: trial.events("rescued"))
    files = list(trial.dir.glob("run/rescue/*/snapshot/*"))
    assert files and all(os.readlink(each).startswith("/proc/") for each in files)
    wait_for(lambda: steps_run(trial) > event["step"] + 4)
    (trial.dir / "die").touch()
    process.wait(60)
    assert f"up to step {event['step']} is saved" in trial.stderr
    assert not any(each.is_symlink() for each in files)
    (trial.dir / "die").unlink()
    summary = trial.run(f"--mend-resume --mend-set standby=false {ONE_PROCESS}")
    assert starts(summary) == [event["step"]] and summary["attempts"][1]["exact"]
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.long
def test_a_resume_does_not_load_all_the_batches_that_it_drops(trial, workers):
    data = """
    class Slow(Dataset):
        def __len__(self):
            return 40
        def __getitem__(self, index):
            if os.path.exists("struck-raise:39") and not os.path.exists(f"again-{index}"):
                open(f"again-{index}", "w").close()
                time.sleep(0.5 * (index < 30))
            return ROWS[index]
    """
    write(trial, setup=data, data=f"DataLoader(Slow(), 1, num_workers={workers})")
    trial.write("train.py", trial.inputs["train.py"].decode().replace("range(4):", "range(1):"))
    assert starts(run_and_compare(trial, "raise:39")) == [38]
    assert not trial.has("again-20") and trial.has("again-38")


@pytest.mark.long
def test_an_error_that_a_snapshot_has_brought_on_is_not_blamed_on_the_script(trial):
    """The snapshot has the switch, and not the file."""
    write(
        trial,
        setup="is_open, log = False, None",
        before="log, is_open = log if is_open else open(os.devnull, 'w'), True; log.write('.')",
    )
    summary = run_and_compare(trial, "term:25")
    assert summary["attempts"][-1]["first_step"] == 1
    assert "could not resume from the rescue" in trial.stderr


HABITS = """
    def is_worse(score, seen=[]):
        seen.append(score)
        is_worse.calls = getattr(is_worse, "calls", 0) + 1
        is_worse.best = min(score, is_worse.best)
        return (is_worse.calls + len(seen)) % 4 == 0, is_worse.best
    is_worse.best = 9e9
    model, clip = net(), lambda: None
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with open("log.txt", "w") as log:
        for epoch in range(4):
            if epoch == 1:
                CHANGE
            for x in DataLoader(ROWS, 4, shuffle=True):
                loss = error(model, x)
                loss.backward()
                fault()
                clip()
                optimizer.step()
                optimizer.zero_grad()
                print(loss.item(), file=log)
            halves, best = is_worse(error(model, ROWS).item())
            optimizer.param_groups[0]["lr"] /= 1 + halves
    finish(model, best=best, log=open("log.txt").read())
"""


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ("pass", 34),
        ("model[0].weight.register_hook(lambda gradient: gradient * (gradient > 0))", 0),
        ("model[0].forward = lambda x: nn.Linear.forward(model[0], x).relu()", 0),
        ("model[0].forward = model[0].forward", 34),
        ("def clip(): nn.utils.clip_grad_value_(model.parameters(), 0.01)", 0),
    ],
)
@pytest.mark.long
def test_what_functions_and_open_files_hold_is_kept_and_lost_code_is_noticed(trial, change, start):
    trial.write("train.py", script(HABITS.replace("CHANGE", change)))
    summary = run_and_compare(trial, "raise:35")
    assert summary["attempts"][-1]["first_step"] - 1 == start
    assert start or "a pass that a resume skips had given it the" in trial.stderr


@pytest.mark.parametrize(
    ("parts", "start"),
    [
        ({"closing": "act = torch.tanh"}, 0),
        ({"closing": "act = functools.partial(torch.mul, other=epoch + 2)"}, 0),
        ({"before": "act = torch.tanh if calls == 11 else act; x = act(x)"}, 0),
        ({"closing": "epoch or prune.l1_unstructured(model[0], 'weight', 0.3)"}, 0),
        ({"opening": "act = functools.partial(torch.mul, other=epoch + 1)"}, 23),
        ({"closing": "log = open(f'{epoch}.log', 'w'); found = re.match('a', 'a')"}, 23),
    ],
    ids=[
        "once",
        "after each epoch",
        "in a step",
        "pruning",
        "opening",
        "files and temporaries",
    ],
)
@pytest.mark.long
def test_a_library_s_function_that_a_skipped_pass_put_in_place_is_missed(trial, parts, start):
    setup = (
        "import functools, re; from torch.nn.utils import prune; act = functools.partial(abs);"
        " log, found = open('first.log', 'w'), re.match('a', 'a')"
    )
    write(trial, setup=setup, **{"before": "x = act(x); print(calls, file=log)", **parts})
    assert run_and_compare(trial, "raise:24")["attempts"][-1]["first_step"] - 1 == start


@pytest.mark.long
def test_a_few_changed_records_in_a_long_list_are_kept(trial):
    setup = "samples = [{'weight': 1.0} for _ in range(5000)]"
    more = "total=sum(each['weight'] for each in samples)"
    write(trial, setup=setup, before="samples[calls * 42 + 1]['weight'] = 0.5", more=more)
    assert starts(run_and_compare(trial, "term:25")) == [25]


@pytest.mark.parametrize(("count", "start"), [(100, 25), (1000, 0)])
@pytest.mark.long
def test_the_objects_in_a_long_list_are_kept_or_else_nothing_is(trial, count, start):
    write(
        trial,
        setup=f"meters = [types.SimpleNamespace(seen=0) for _ in range({count})]",
        before="meters[calls * 2 + 1].seen += 1",
        more="seen=[each.seen for each in meters]",
    )
    assert run_and_compare(trial, "term:25")["attempts"][-1]["first_step"] - 1 == start


@pytest.mark.parametrize(
    ("setup", "before", "start"),
    [
        ("log = []", "log.append(io.StringIO(str(calls)))", 0),
        ("log = {}", "log[calls] = {'text': io.StringIO(str(calls))}", 0),
        ("log, files = [], {}", "files.setdefault(epoch, io.StringIO())", 25),
        ("log = []", "files = [io.StringIO()] if calls % 10 == 0 else files", 25),
    ],
    ids=["in a list", "in a dict's record", "a cache", "a list of the epoch's"],
)
@pytest.mark.long
def test_a_library_s_object_that_the_job_collects_leaves_no_gap(trial, setup, before, start):
    more = "log=json.dumps(log, default=io.StringIO.getvalue)"
    write(trial, setup=f"import io; {setup}", before=before, more=more)
    assert run_and_compare(trial, "term:25")["attempts"][-1]["first_step"] - 1 == start
    assert start or "has changed, and it holds a StringIO" in trial.stderr


PACKAGE = """
import os
class Meter:
    def __init__(self):
        self.sum, self.window, self.show = 0.0, [], print
    def add(self, value):
        self.sum += value
        self.window.append(value)
class Meters:
    def __init__(self):
        self.by_name = {}
    def __getitem__(self, name):
        return self.by_name.setdefault(name, Meter())
class Log:
    def __init__(self):
        self.file = None
    def write(self, text):
        self.file = self.file or os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(self.file, text)
    def close(self):
        os.close(self.file)
"""


@pytest.mark.parametrize("faults", ["raise:25", "term:25"])
@pytest.mark.long
def test_an_installed_package_s_meters_are_kept_and_its_open_file_is_left_alone(trial, faults):
    (trial.dir / "site-packages").mkdir()
    trial.write("site-packages/tool.py", PACKAGE)
    write(
        trial,
        setup=f"sys.path.append('{trial.dir}/site-packages'); import tool;"
        " meters, log = tool.Meters(), tool.Log()",
        opening="of_epoch = tool.Meter()",
        before="of_epoch.add(x.sum().item()), log.write(b'.')",
        closing="meters[epoch % 2].add(of_epoch.sum)",
        more="sums=[each.window for each in meters.by_name.values()]",
    )
    assert run_and_compare(trial, faults)["attempts"][-1]["first_step"] >= 25


@pytest.mark.long
def test_a_frozen_copy_in_the_optimizer_may_move_before_the_first_update(trial):
    """MoCo does so with its key encoder."""
    setup = (
        "key = copy.deepcopy(model).requires_grad_(False);"
        " optimizer.add_param_group({'params': key.parameters()})"
    )
    before = (
        "[k.data.lerp_(q.data, 0.1) for k, q in zip(key.parameters(), model.parameters())];"
        " x = x + key(x)"
    )
    write(trial, setup=setup, before=before, more="key")
    assert run_and_compare(trial, "term:25")["attempts"][-1]["first_step"] == 26


def test_a_batch_inside_a_generator_inside_an_iterator_is_no_obstacle(trial):
    body = """
        def batches():
            for x in ROWS.split(2):
                item = {"x": x, "counts": {"rows": x.sum()}}
                KEEP(item)  # so that no later one has its id
                yield item
        class Cycle:
            def __init__(self):
                self.inner = batches()
            def __next__(self):
                return self.inner.__next__()
        def main():
            model = net()
            optimizer = torch.optim.Adam(model.parameters(), 0.05)
            data = Cycle()
            for step in range(16):
                batch = next(data)
                error(model, batch["x"]).backward()
                fault()
                optimizer.step(), optimizer.zero_grad()
            finish(model)
        KEEP = __import__("queue").SimpleQueue().put
        main()
    """
    trial.write("train.py", script(body))
    assert starts(run_and_compare(trial, "raise:9")) == [8]
