"""A relaunch from step 0 must not take its step from what the failed attempt has written."""

import pytest

from snapshots.loops import script, struck

pytestmark = [pytest.mark.trains, pytest.mark.long]

LOOP = """
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    step = FIRST
    while GOES_ON:
        error(model, torch.randn(4, 4)).backward()
        fault()
        optimizer.step(), optimizer.zero_grad()
        step += 1
        if step % 10 == 0:
            SAVE
    finish(model)
"""
SAVE = "os.makedirs(d := f'step-{step}', 0o777, True), torch.save(model.state_dict(), d + '/w.pt')"


def write(trial, first, save=SAVE, goes_on="step < 70", set_up=""):
    body = LOOP.replace("FIRST", first).replace("SAVE", save).replace("GOES_ON", goes_on)
    trial.write("train.py", script(f"\n    {set_up}{body}"))


def killed(trial, code=0, flags=""):
    summary = trial.run(f"exec {flags} python train.py", code, env={"FAULTS": "kill:26"})
    assert struck(trial) == 1
    return summary


@pytest.mark.parametrize("has_profile", [False, True])
def test_saves_whose_names_mislead_it_are_set_aside(trial, has_profile):
    write(trial, "max([0, *(int(each[5:-5]) for each in glob.glob('step-*/w.pt'))])")
    profile = "--mend-set 'programs.own={match: train, cannot_resume: it loads nothing}'"
    summary = killed(trial, flags=profile * has_profile)
    assert [attempt["exact"] for attempt in summary["attempts"]] == [None, False, True]
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")


def test_with_no_save_to_set_aside_it_is_stopped(trial):
    first = "int(open('step.txt').read()) if os.path.exists('step.txt') else 0"
    write(trial, first, save="open('step.txt', 'w').write(str(step))")
    summary = killed(trial, 93)
    assert "passes over steps: `step` is 20" in summary["explanation"]
    assert (trial.dir / "step.txt").read_text() == "20"


def test_a_deadline_that_moves_is_no_step(trial):
    write(trial, "0", goes_on="step < 70 and now < end", set_up="end = (now := time.time_ns()) * 2")
    assert len(killed(trial)["attempts"]) == 2
    assert trial.read("result-0.json") == trial.undisturbed().read("result-0.json")
