"""State that a snapshot misses changes no result, even if few steps or none were recorded."""

import pytest

from harness import ONE_PROCESS
from rescues import starts
from snapshots.loops import OPTIONS, script, struck
from snapshots.test_safety import run_and_compare, write

pytestmark = pytest.mark.trains
ONE_BATCH_AHEAD = """
    def numbers():
        offset = 0
        while True:
            {draw}
            yield number
    def batches():
        for number in numbers():
            yield ROWS[number % 36 :][:4]
    model, step, stream = net(), 0, batches()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    x = next(stream)
    while step < 40:
        loss = error(model, x)
        {early}
        loss.backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
        {late}
        step += 1
    finish(model)
"""


def write_one_ahead(trial, draw, moment):
    draws = {"early": "pass", "late": "pass", moment: "x = next(stream)"}
    trial.write("train.py", script(ONE_BATCH_AHEAD.format(draw=draw, **draws)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "moment"), [("raise:25", "late"), ("raise:25", "early"), ("term:25", "late")]
)
def test_a_generator_that_adds_up_the_job_s_numbers_changes_no_result(trial, fault, moment):
    write_one_ahead(trial, "number = offset = offset + step + 1", moment)
    assert starts(run_and_compare(trial, fault))[-1] == 0
    assert "`stream` in __main__ had changed" in trial.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    "draw",
    ["number = random.randrange(36) + int(random.random() * step)", "number = offset = offset + 1"],
    ids=["at random and by the step", "by its own count"],
)
@pytest.mark.parametrize("moment", ["early", "late"])
def test_a_generator_that_carries_nothing_of_the_job_s_costs_no_step(trial, draw, moment):
    write_one_ahead(trial, draw, moment)
    assert starts(run_and_compare(trial, "raise:25")) == [24]
    assert "not exact" not in trial.stderr


KILL_AFTER_SNAPSHOT = """
    def kill_after_snapshot():
        if "FAULTS" in os.environ and not glob.glob("struck-*"):
            time.sleep(0.3)
            events = map(json.loads, open(min(glob.glob("run*/events.jsonl"))))
            saved = [each["step"] for each in events if each["event"] == "rescued"]
            if calls in saved[1:]:
                open(f"struck-{calls}", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.long
@pytest.mark.parametrize("hidden", ["map(float, itertools.count())", "itertools.repeat(1.0)"])
def test_a_kill_just_after_a_timed_snapshot_goes_back_to_one_with_a_replay(trial, hidden):
    setup = f"hidden = {hidden}{KILL_AFTER_SNAPSHOT}"
    write(trial, setup=setup, before="kill_after_snapshot(); x = x + sum(zip([0], hidden), ())[1]")
    options = f"{OPTIONS} --mend-set rescue.every=500ms {ONE_PROCESS}"
    summary = trial.run(options, env={"FAULTS": ""})
    assert struck(trial) == 1 and summary["attempts"][-1]["exact"]
    assert (starts(summary)[-1] == 0) == ("count" in hidden)
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
