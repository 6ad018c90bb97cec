"""Replicas whose checksums differ."""

from mendrun.monitor.ranks.comparison import Comparer, NodeReport
from mendrun.monitor.ranks.drift import UNSYNCED_PATIENCE
from mendrun.probe.protocol import ReplicaChecksums, ReplicaWeights
from monitor.history import History

SAME, ODD = "aaaabbbbcccc", "aaaaffffffff"


class Job:
    """Each node is a list of its ranks."""

    def __init__(self, *nodes):
        self.comparer, self.runs, self.ranks = Comparer(), [History() for _ in nodes], {}
        self.nodes = nodes
        self.launch()

    def launch(self):
        for run, ranks in zip(self.runs, self.nodes, strict=True):
            for rank in ranks:
                worker = run.begin(run.start(rank))
                run.say(worker, ReplicaWeights("net", ("0.weight", "0.bias", "1.weight")))
                self.ranks[rank] = run, worker

    def check(self, step, *checksums, synced=True, is_final=False):
        for rank, own in enumerate(checksums):
            run, worker = self.ranks[rank]
            if own is not None:
                moment = (step, 0) if synced else (0, step)
                run.say(worker, ReplicaChecksums("net", moment, step, own, synced))
        reports = [NodeReport(checksums=run.monitor.ranks.checksums(run.now)) for run in self.runs]
        names = self.runs[0].monitor.ranks.weight_names
        return self.comparer.compare(reports, names, is_final).drift


def test_the_odd_rank_and_the_first_weight_are_named_once():
    job = Job([0, 1], [2, 3])
    assert not job.check(10, SAME, SAME, SAME, SAME)
    assert not job.check(20, SAME, SAME, ODD, SAME)
    (text,) = job.check(30, SAME, SAME, ODD, SAME)
    assert "after step 20, the weights of rank 2 differ from those of ranks 0, 1 and 3" in text
    assert "is 0.bias; 2 of 3 do. They were equal after step 10." in text
    assert job.check(40, SAME, SAME, ODD, SAME, is_final=True) == (text,)


def test_two_replicas_have_no_majority_and_the_end_needs_no_second_check():
    (text,) = Job([0, 1]).check(10, SAME, ODD, is_final=True)
    assert "cannot tell which" in text


def test_a_difference_that_passes_is_no_drift():
    job = Job([0, 1])
    for step in range(10, 500, 20):
        assert not job.check(step, SAME, ODD) and not job.check(step + 10, SAME, SAME)
    assert not job.check(0, is_final=True)


def test_ranks_are_compared_only_at_the_same_moment():
    job = Job([0], [1])
    for step in (10, 30, 50):
        assert not job.check(step, SAME, None) and not job.check(step + 10, None, ODD)
    assert not job.check(0, is_final=True)


def test_a_node_that_reports_late_is_still_compared():
    job = Job([0, 1], [2])
    for step in (10, 20):
        assert not job.check(step, SAME, SAME, None)
    job.check(10, None, None, ODD)
    assert "rank 2 differ" in job.check(20, None, None, ODD)[0]


def test_steps_with_no_sync_get_time_for_their_weights_to_be_averaged():
    forgotten, local_sgd = Job([0, 1]), Job([0, 1])
    for job in (forgotten, local_sgd):
        for step in range(10, UNSYNCED_PATIENCE, 10):
            assert not job.check(step, SAME, ODD, synced=False)
    (text,) = forgotten.check(UNSYNCED_PATIENCE + 10, SAME, ODD, synced=False)
    assert "after step 10," in text and "no gradient sync" in text
    assert not local_sgd.check(UNSYNCED_PATIENCE + 10, "", "", synced=False, is_final=True)


def test_the_trainings_of_one_shell_script_are_not_compared_with_each_other():
    job = Job([0, 1])
    job.check(10, SAME, SAME)
    for run, worker in job.ranks.values():
        run.finish(worker)
    job.launch()
    assert not job.check(10, ODD, ODD, is_final=True)


def test_nor_are_those_that_run_side_by_side():
    job = Job([0, 1])
    job.check(10, SAME, SAME)
    job.launch()
    assert not job.check(10, ODD, SAME, is_final=True)
