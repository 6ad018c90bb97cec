"""A resume is `full` only if the weights, the optimizer and the loop's position are all back."""

from dataclasses import replace
from pathlib import Path

import pytest

from mendrun.checkpoints.save import Baseline, Part, Save
from mendrun.checkpoints.save_list import SaveList
from mendrun.job.job import Observed, Resume, ResumeWay
from mendrun.job.settings import Setting
from mendrun.monitor.actions import Exactness, Resumed, ResumedByItself, ResumedInRange
from mendrun.monitor.starts import RESUME_FAILED, KnownSaves
from mendrun.probe.protocol import AboutToWrite, FileEvent, OptimizerReplaced, Reply
from monitor.history import JOB, NAN, History, fingerprint

PATH = "/out/ckpt_20.pt"
WEIGHTS, OLDER = fingerprint(0.5, 0.25), fingerprint(0.6, 0.3, updates=10)
UNTRAINED = fingerprint(0.7, 0.1, has_state=False, updates=0)
IN_RANGE = Baseline(1.0, 2.0, 1.0, rate=1.0, is_known=True)
CONFIRMED = "Confirmed: resumed at step 20 (full), with no replay to prove it exact."
FLAG = (Setting("flag", ("--resume",), PATH),)


def save(step=20, weights=WEIGHTS, **fields):
    part = Part(Path(f"/out/ckpt_{step}.pt"), {".": (1, 1)})
    known = dict(fingerprints={0: [weights]}, counters={"step": step}, baseline=IN_RANGE)
    return Save(step, parts=[part], **known | fields)


def relaunched(saved=None, has_read=True, trainings=0, **resume):
    job = replace(JOB, resume=Resume(PATH, (PATH,), 20, **{"way": ResumeWay.BY_SETTING, **resume}))
    job = replace(job, observed=Observed(trainings=trainings))
    reads = [FileEvent("read", 101, 0, 0.0, False, PATH)] * has_read
    paths = {"/out/ckpt_10.pt": 10, PATH: 20}
    saves = SaveList([save(10, OLDER), saved or save()])
    run = History(job=job, known=KnownSaves(saves, reads, paths))
    return run, run.start(0)


def load(run, worker, weights=WEIGHTS, model=0):
    run.begin(worker, model, fingerprints=(weights,), optimizer_loaded=weights.has_state)


def kind(run):
    return run.of(Resumed)[-1].kind


def test_a_resume_is_called_full_only_at_the_next_save():
    run, worker = relaunched()
    load(run, worker)
    run.train(worker, [1.0] * 10, rate=1.0)
    run.say(worker, AboutToWrite(2, "/out/samples.pt", {}))
    assert (kind(run), run.confirmed, run.workers.position) == (None, [], (0, 30))
    run.say(worker, AboutToWrite(3, "/out/ckpt_30.pt", {"step": 30}))
    assert (kind(run), run.confirmed) == ("full", [CONFIRMED])
    assert run.replies == [Reply(1), Reply(2), Reply(3, is_settled=True)]


def test_a_good_save_concludes_only_a_start_that_it_lies_beyond():
    run, worker = relaunched(save(model=1), trainings=2)
    load(run, worker, model=1)
    for late in (save(36, model=0), save(20, model=1)):
        run.actions += run.monitor.check.on_good_save(late)
    assert run.confirmed == []
    run.actions += run.monitor.check.on_good_save(save(30, model=1))
    assert run.confirmed == [CONFIRMED]


def test_or_at_the_end_of_the_attempt():
    run, worker = relaunched()
    load(run, worker)
    run.actions += run.monitor.check.on_attempt_end()
    assert kind(run) == "full"


@pytest.mark.parametrize("optimizer", [{"has_state": False, "updates": 0}, {"updates": 10}])
def test_without_its_optimizer_it_is_weights_only(optimizer):
    run, worker = relaunched()
    load(run, worker, WEIGHTS._replace(**optimizer))
    run.actions += run.monitor.check.on_attempt_end()
    assert run.confirmed == ["Confirmed: resumed at step 20 (weights-only)."] and run.replies


def test_without_a_fingerprint_it_goes_on_unconfirmed():
    run, worker = relaunched(save(fingerprints={}))
    load(run, worker)
    run.actions += run.monitor.check.on_attempt_end()
    assert (run.alarm, run.confirmed, kind(run)) == (None, [], None)
    assert "not confirmed" in run.warnings


@pytest.mark.parametrize(
    ("weights", "has_read", "words"),
    [
        (fingerprint(0.5, 0.250001), True, "weights are not the ones that were saved"),
        (UNTRAINED, False, "started from step 0"),
        (OLDER, False, "loaded another state"),
    ],
)
def test_other_weights_are_stopped_before_they_can_be_saved(weights, has_read, words):
    run, worker = relaunched(has_read=has_read)
    load(run, worker, weights)
    run.say(worker, AboutToWrite(2, "/out/ckpt_30.pt", {}))
    assert words in run.alarm.explanation and RESUME_FAILED in run.alarm.details
    assert (kind(run), run.replies, run.confirmed) == ("none", [], [])


def test_each_rank_is_compared_with_its_own_shard():
    run, first = relaunched(save(fingerprints={0: [WEIGHTS], 1: [fingerprint(3.0, 4.0)]}))
    load(run, first)
    load(run, run.start(1))
    assert "rank 1 has other weights" in run.alarm.explanation


def test_a_resharded_resume_goes_on_unconfirmed():
    run, worker = relaunched(save(weights=WEIGHTS._replace(layout="1 of 2")))
    load(run, worker, fingerprint(0.5, 0.125, layout="1 of 4"))
    run.train(worker, [1.0] * 10, rate=1.0)
    run.say(worker, AboutToWrite(2, "/out/ckpt_30.pt", {"step": 30}))
    assert (run.alarm, kind(run), run.confirmed) == (None, None, [])
    assert "split over the ranks in another way" in run.warnings


def test_a_resharded_job_that_read_nothing_has_not_resumed():
    run, worker = relaunched(save(weights=WEIGHTS._replace(layout="1 of 2")), has_read=False)
    load(run, worker, UNTRAINED._replace(layout="1 of 4"))
    assert "it started from step 0" in run.alarm.explanation


@pytest.mark.parametrize(("work", "fails"), [(60, False), (3600, True)])
def test_a_job_that_cannot_be_told_may_start_again_if_little_is_lost(work, fails):
    run, worker = relaunched(save(work=work), has_read=False, way=ResumeWay.BY_ITSELF)
    load(run, worker, UNTRAINED)
    assert (bool(run.alarm), kind(run), run.workers.position) == (fails, "none", (0, 0))


def test_a_job_that_cannot_be_told_may_pick_an_older_save():
    run, worker = relaunched(has_read=False, way=ResumeWay.BY_ITSELF)
    load(run, worker, OLDER)
    assert (run.alarm, run.of(Resumed)[-1].save.step, run.workers.position) == (None, 10, (0, 10))


@pytest.mark.parametrize(
    ("counters", "words"), [({"step": 10}, "save step 10 again"), ({}, "ckpt_10.pt again")]
)
def test_a_write_of_an_older_save_shows_that_the_loop_has_started_again(counters, words):
    run, worker = relaunched()
    load(run, worker)
    run.say(worker, AboutToWrite(2, "/out/ckpt_10.pt", counters))
    assert words in run.alarm.explanation and run.replies == [Reply(1)]


def test_redoing_the_saved_epoch_goes_on_and_is_not_exact():
    run, worker = relaunched()
    load(run, worker)
    run.say(worker, AboutToWrite(2, PATH, {"step": 20}))
    assert run.alarm is None and "a second time" in run.of(Exactness)[0].text


@pytest.mark.parametrize(("loss", "in_range"), [(1.5, True), (9.0, False), (NAN, False)])
def test_the_first_loss_vouches_for_the_save(loss, in_range):
    run, worker = relaunched()
    load(run, worker)
    run.train(worker, [loss], rate=1.0)
    assert bool(run.of(ResumedInRange)) == in_range


def test_the_loss_range_and_the_step_count_carry_over():
    run, worker = relaunched()
    load(run, worker)
    run.train(worker, [50.0] * 10 + [NAN] * 20, rate=1.0)
    assert "since step 31" in run.alarm.explanation and run.monitor.numerics.trouble_since == 20


def test_an_earlier_fold_may_train_again_before_the_saved_one_resumes():
    run, worker = relaunched(save(model=1), has_read=False, trainings=2, way=ResumeWay.BY_ITSELF)
    load(run, worker, UNTRAINED)
    run.train(worker, [1.0] * 40, rate=0.1)
    assert run.of(Resumed) == []
    load(run, worker, model=1)
    run.actions += run.monitor.check.on_attempt_end()
    assert (run.alarm, kind(run), run.workers.position) == (None, "full", (1, 20))


@pytest.mark.parametrize(("weights", "fails"), [(UNTRAINED, False), (WEIGHTS, True)])
def test_the_next_fold_must_not_load_the_same_checkpoint(weights, fails):
    run, worker = relaunched(edits=FLAG)
    load(run, worker)
    run.train(worker, [1.0] * 10, rate=1.0)
    load(run, worker, weights, model=1)
    assert (bool(run.alarm), len(run.replies)) == (fails, 2 - fails)


def test_a_job_that_resumes_by_itself_counts_its_steps_from_there():
    run = History()
    worker = run.begin(run.start(), fingerprints=(WEIGHTS,), loaded_from=PATH)
    run.train(worker, [1.0] * 5)
    assert [each.step for each in run.of(ResumedByItself)] == [20]
    assert run.workers.position == (0, 25)


def test_a_rank_that_loads_no_optimizer_makes_it_weights_only():
    run, first = relaunched()
    load(run, first)
    load(run, run.start(1), WEIGHTS._replace(has_state=False, updates=0))
    run.actions += run.monitor.check.on_attempt_end()
    assert kind(run) == "weights-only" and "rank 1 did not load" in run.of(Exactness)[-1].text


def test_after_the_last_save_of_a_fold_other_weights_go_on_unconfirmed():
    run, worker = relaunched(save(ends_stage=True), way=ResumeWay.BY_ITSELF)
    load(run, worker, UNTRAINED)
    assert (run.alarm, run.confirmed, kind(run), run.replies) == (None, [], None, [Reply(1)])


@pytest.mark.parametrize("is_new_stage", [False, True])
def test_a_lower_counter_is_seen_under_a_name_with_the_loss_in_it(is_new_stage):
    saved = save()
    run, worker = relaunched(saved)
    load(run, worker)
    saved.parts[0].path = Path("/out/e2_loss0.52.pt")
    run.train(worker, [1.0] * 10, rate=1.0)
    run.say(worker, *[OptimizerReplaced(0)] * is_new_stage)
    run.say(worker, AboutToWrite(2, "/out/e0_loss0.18.pt", {"step": 10}))
    assert kind(run) == ("full" if is_new_stage else "none")
