"""A loop that follows another training is resumed too. The earlier one runs again on the way."""

import pytest

from harness import ONE_PROCESS, TWO_RANKS
from snapshots.loops import OPTIONS, script, steps_run, struck, undisturbed_ranks

pytestmark = [pytest.mark.trains, pytest.mark.long]

TRAIN = """
    def train(model, optimizer, epochs, data=DataLoader(ROWS, 4, shuffle=True)):
        for epoch in range(epochs):
            for x in data:
                loss = error(model, x)
                loss.backward()
                fault()
                optimizer.step(), optimizer.zero_grad()
        return loss.item()
"""
# Each makes 20 steps before its last loop, and 30 in it.
JOBS = {
    "a warm-up that is undone": """
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    first = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for _ in range(20):
        error(model, torch.randn(4, 4)).backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
    model.load_state_dict(first[0]), optimizer.load_state_dict(first[1])
    batches = itertools.cycle(ROWS.split(3))
    for step in range(30):
        error(model, next(batches)).backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
    finish(model)
    """,
    "fine-tuning with another optimizer": """
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    score = train(model, optimizer, 2)
    torch.save(model.state_dict(), "pretrained.pt")
    model[0].requires_grad_(False)
    tuner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    train(model, tuner, 3)
    finish(model, torch.load("pretrained.pt").values(), score=score)
    """,
    "a teacher, and then its student": """
    teacher = net()
    train(teacher, torch.optim.Adam(teacher.parameters(), 0.05), 2)
    student = net()
    optimizer = torch.optim.AdamW(student.parameters(), 0.02)
    for epoch in range(3):
        for x in DataLoader(ROWS, 4, shuffle=True):
            (student(x) - teacher(x).detach()).square().mean().backward()
            fault()
            optimizer.step(), optimizer.zero_grad()
    finish(teacher, student)
    """,
    "a generator that gets its critic later": """
    model, critic = net(), nn.Linear(1, 1)
    optimizer, critics = (torch.optim.Adam(each.parameters(), 0.05) for each in (model, critic))
    train(model, optimizer, 2)
    for x in ROWS.repeat(3, 1).split(4):
        critic(model(x).detach()).square().mean().backward()
        fault()
        critics.step(), critics.zero_grad()
        (error(model, x) - critic(model(x)).mean() / 10).backward()
        optimizer.step(), optimizer.zero_grad(), critics.zero_grad()
    finish(model, critic)
    """,
    "a teacher whose gradients are left": """
    teacher = net()
    train(teacher, torch.optim.Adam(teacher.parameters(), 0.05), 2)
    error(teacher, ROWS).backward()
    student = net()
    train(student, torch.optim.Adam(student.parameters(), 0.05), 3)
    finish(teacher, student)
    """,
    "a linear probe beside its model": """
    model, head = net(), nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    train(model, optimizer, 2)
    train(head, torch.optim.SGD(head.parameters(), 0.05), 3)
    finish(model, head)
    """,
    "persistent workers that augment": """
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    train(model, optimizer, 2, loader)
    train(model, optimizer, 3, loader)
    finish(model)
    """,
}


def run_and_compare(trial, job, faults):
    trial.write("train.py", script(TRAIN + job))
    summary = trial.run(f"{OPTIONS} {ONE_PROCESS}", env={"FAULTS": faults})
    assert struck(trial) == faults.count(",") + 1
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
    return summary


@pytest.mark.parametrize("job", JOBS)
def test_only_the_earlier_training_is_repeated(trial, job):
    summary = run_and_compare(trial, JOBS[job], "raise:14,term:34,raise:45")
    assert steps_run(trial) <= 50 + 2 * 20 + 3, trial.stderr
    assert [each["exact"] for each in summary["attempts"][1:]] == [True] * 3, trial.stderr
    assert summary["verified"] and "before its loop" in trial.stderr


@pytest.mark.parametrize("faults", ["raise:35", "term:35"])
def test_a_critic_that_is_made_between_the_loops(trial, faults):
    """It counts as a model of its own. No file is written, so no step is recorded by the way."""
    made = "critic = nn.Linear(1, 1); critics = torch.optim.Adam(critic.parameters(), 0.05)"
    job = JOBS["a generator that gets its critic later"].replace(
        "    for x", f"    {made}\n    for x"
    )
    quiet = """
    def fault(real=fault):
        real() if calls == 34 else globals().update(calls=calls + 1)
    """
    summary = run_and_compare(trial, quiet + job, faults)
    assert len(summary["attempts"]) == 2 and summary["warnings"] == [], trial.stderr
    assert summary["attempts"][1]["resume"] == "full"


def test_a_script_that_skips_its_finished_stage_goes_on_from_the_snapshot(trial):
    job = """
    model = net()
    def stage(name, epochs, rate):
        optimizer = torch.optim.Adam(model.parameters(), rate)
        if os.path.exists(name):
            return model.load_state_dict(torch.load(name)["model"])
        train(model, optimizer, epochs)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, name)
    stage("first.pt", 2, 0.05)
    stage("second.pt", 3, 0.01)
    finish(model)
    """
    run_and_compare(trial, job, "raise:35")
    assert steps_run(trial) == 51, trial.stderr


def test_a_seed_does_not_get_the_snapshot_of_the_one_before_it(trial):
    """The finished seed is skipped, so the third is now the loop's second visit."""
    job = """
    def run(seed):
        if not os.path.exists(f"{seed}.json"):
            torch.manual_seed(seed)
            model = net()
            score = train(model, torch.optim.Adam(model.parameters(), 0.05), 2)
            json.dump(score, file := open(f"{seed}.json", "w")), file.close()
        return json.load(open(f"{seed}.json"))
    finish(scores=[run(seed) for seed in range(3)])
    """
    run_and_compare(trial, job, "raise:35")
    assert steps_run(trial) == 61, trial.stderr


def test_one_step_before_any_loop(trial):
    job = """
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    error(model, ROWS).backward(), optimizer.step(), optimizer.zero_grad()
    train(model, optimizer, 3)
    finish(model)
    """
    run_and_compare(trial, job, "raise:25")
    assert steps_run(trial) == 31


def test_an_earlier_training_that_ends_otherwise_leaves_no_trace(trial):
    """As it does on a GPU, whose sums come in any order."""
    other = "glob.glob('struck-*') and torch.seed()"
    job = JOBS["fine-tuning with another optimizer"].replace("score = ", f"{other}; ")
    run_and_compare(trial, job.replace(", score=score", ""), "raise:35")
    assert steps_run(trial) == 50 + 20 + 1


def test_a_trial_with_other_settings_does_not_get_the_snapshot(trial):
    """A tuner draws them anew at each launch, and would credit them with the old trial's score."""
    job = """
    def objective(dropout):
        model = net()
        model[1].p = dropout
        return train(model, torch.optim.Adam(model.parameters(), 0.05), 2)
    is_first_launch = "FAULTS" in os.environ and not glob.glob("struck-*")
    finish(scores=list(map(objective, [0.1, 0.2 if is_first_launch else 0.5])))
    """
    run_and_compare(trial, job, "raise:35")
    assert "could not resume from the rescue" in trial.stderr


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_snapshot_is_not_used_after_an_earlier_training_of_another_length(trial, epochs):
    is_first_resume = "glob.glob('struck-*') and not glob.glob('once') and not os.mkdir('once')"
    job = JOBS["fine-tuning with another optimizer"]
    job = job.replace("optimizer, 2", f"optimizer, {epochs} if {is_first_resume} else 2")
    run_and_compare(trial, job, "raise:35")
    assert "could not resume from the rescue" in trial.stderr


def test_a_rank_dies_in_the_second_loop(trial):
    job = """
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net())
    train(model, torch.optim.SGD(model.parameters(), 0.05), 2, ROWS.roll(RANK, 0).split(4))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for x in ROWS.roll(RANK, 0).repeat(3, 1).split(4):
        loss = error(model, x)
        fault()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    finish(model), leave_group()
    """
    trial.write("train.py", script(TRAIN + job))
    wanted = undisturbed_ranks(trial)
    summary = trial.run(f"{OPTIONS} {TWO_RANKS} train.py", env={"FAULTS": "kill:35:0"})
    assert steps_run(trial) == 50 + 20 + 1 and summary["attempts"][1]["exact"]
    assert [trial.read(f"result-{rank}.json") for rank in (0, 1)] == wanted


def test_after_a_long_training_the_next_loop_must_first_run_as_long(trial):
    job = """
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    train(model, optimizer, 30)
    for step in range(400):
        error(model, ROWS).backward(), fault(), optimizer.step(), optimizer.zero_grad()
        while step == 5 and os.environ.get("FAULTS") and not glob.glob("struck-*"):
            if "Not possible" in open("run/events.jsonl").read():
                break
            time.sleep(0.05)
    finish(model)
    """
    summary = run_and_compare(trial, job, "raise:650")
    assert summary["attempts"][1]["first_step"] == 650
    assert any("repeat the 300 steps" in each["text"] for each in trial.events("rescue_support"))
