"""Whether a restart can go on from its checkpoint."""

from dataclasses import replace

import pytest

from mendrun.recovery.resume import check_resumable, resume_run
from mendrun.recovery.state import RunState
from mendrun.recovery.types import Restart, ResumeOptions, Stop
from recovery.failures import JOB, MACHINE, Run, failure, saved
from remedies.specimens import job, point

WEIGHTS_ONLY = job("minillm/train_minillm.py")


def test_a_job_with_no_known_checkpoint_is_relaunched_since_it_may_resume_by_itself():
    restart = Run(job=JOB).answer(failure("crash", work=3600), ResumeOptions())
    assert restart.job.resume is None


def test_a_job_that_cannot_resume_starts_again_only_if_little_is_lost():
    failed, checkpoints = WEIGHTS_ONLY, saved()
    restart = Run(job=failed).answer(failure("crash", work=60), checkpoints)
    assert (restart.job.resume, restart.state.work) == (None, 0)
    stop = Run(job=failed).answer(failure("crash", work=3600), checkpoints)
    assert stop.code == 93 and "restarts.max_lost_work" in stop.explanation


def test_a_resume_begins_with_the_work_in_its_checkpoint():
    assert Run().answer(failure("crash", work=9000), saved(work=8000)).state.work == 8000


def test_a_requeued_run_goes_on_and_counts_its_progress():
    run = Run()
    restart = resume_run(run.policy, run.answer(failure("crash")), saved(40), MACHINE)
    assert (restart.job.resume.step, restart.state.history.restarts) == (40, 0)


def test_a_save_that_could_be_any_of_several_files_asks_for_the_setting():
    ambiguous, run = ResumeOptions(point(ambiguous=True)), Run()
    requeued = resume_run(run.policy, Restart(JOB), ambiguous, MACHINE)
    for stop in (run.answer(failure("crash"), ambiguous), requeued):
        assert stop.code == 93 and "checkpoints.resume" in stop.explanation


@pytest.mark.parametrize(
    ("world_size", "saved_on", "nodes"), [(16, 2, 2), (None, 2, 1), (16, 0, 1), (16, 2, 0)]
)
def test_shards_are_taken_unless_the_number_of_nodes_is_known_to_differ(
    world_size, saved_on, nodes
):
    restart, machine = Restart(JOB, RunState(nodes=saved_on)), replace(MACHINE, nodes=nodes)
    assert check_resumable(restart, saved(world_size=world_size), machine) == restart


def test_shards_for_another_number_of_ranks_are_refused():
    stop = check_resumable(Restart(JOB, RunState(nodes=2)), saved(world_size=16), MACHINE)
    assert stop.code == 75 and "16 ranks on 2 nodes" in stop.explanation


def test_a_nodes_refusal_ends_a_restart_and_leaves_a_stop_as_it_is():
    refused, stop = ResumeOptions(refusal="it is outside"), Stop("stopped", 75, "Lost a node.")
    assert "it is outside" in check_resumable(Restart(JOB), refused, MACHINE).explanation
    assert check_resumable(stop, refused, MACHINE) is stop
