"""Slow ranks, from made-up step times of ranks that wait for each other."""

import random

import pytest

from mendrun.monitor.ranks.comparison import Comparer, NodeReport
from mendrun.probe.protocol import FetchTime, Peers, StepTime
from monitor.history import History

STEP = 0.1


def own_time(loading=0.002, passes=STEP, script=0.003, size=1000, **rest):
    return StepTime(loading + passes + script, loading, passes=passes, size=size, **rest)


class Job:
    """`times(rank, step)` gives the keywords of `own_time`."""

    def __init__(self, ranks=2, peers=lambda rank: Peers("all", cores=str(rank)), in_step=True):
        self.run, self.comparer, self.in_step, self.step = History(), Comparer(), in_step, 0
        self.workers = [self.run.begin(self.run.start(rank)) for rank in range(ranks)]
        for worker in self.workers:
            self.run.say(worker, peers(worker.rank))

    def train(self, times, steps=60):
        """The first step on which a rank was named, with the findings of that step."""
        first = None
        for _ in range(steps):
            self.step += 1
            own = [own_time(**times(worker.rank, self.step)) for worker in self.workers]
            longest = max(time.seconds for time in own)
            for worker, time in zip(self.workers, own, strict=True):
                waiting = longest - time.seconds if self.in_step else 0.0
                self.run.say(worker, time._replace(seconds=time.seconds + waiting, waiting=waiting))
            report = NodeReport(3, "gpu-03", self.run.monitor.ranks.paces(), evidence=())
            self.findings = self.comparer.compare([report], {})
            first = first or (self.findings.slow and (self.step, self.findings))
        return first


def only(odd, **times):
    return lambda rank, step: times if rank == odd else {}


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize(
    ("phase", "times"), [("data", dict(loading=0.033)), ("compute", dict(passes=0.131))]
)
def test_a_rank_that_is_30_percent_slower_is_named_with_its_phase(ranks, odd, phase, times):
    step, findings = Job(ranks).train(only(odd, **times))
    assert step <= 35 and (findings.slow.rank, findings.slow.phase) == (odd, phase)
    assert findings.slow_text.startswith(f"Rank {odd}, on node 3 (gpu-03), is slow")
    assert "about 23% of its time" in findings.slow_text


@pytest.mark.parametrize("seed", range(10))
def test_so_is_one_that_slows_down_later_amid_noise_and_it_is_cleared_when_it_recovers(seed):
    noise, job = random.Random(seed), Job(4)

    def times(factor):
        return lambda rank, _: dict(passes=STEP * noise.gauss(factor if rank == 2 else 1, 0.05))

    assert job.train(times(1), 100) is None
    step, findings = job.train(times(1.3))
    assert step <= 150 and findings.slow.rank == 2
    job.train(times(1), 30)
    assert job.findings.slow is None


def test_a_loader_whose_workers_deliver_in_bursts_is_slow():
    _, findings = Job().train(
        lambda rank, step: dict(loading=0.2 * (rank and step % 4 == 0) + 1e-4)
    )
    assert (findings.slow.rank, findings.slow.phase) == (1, "data")


def test_a_loop_with_no_loader_gets_its_data_between_steps():
    def times(rank, _):
        return dict(loading=0, script=0.04 * rank, leading=0.04 * rank)

    assert Job().train(times)[1].slow.phase == "data"


def test_half_of_the_ranks_may_be_slow():
    _, findings = Job(16).train(lambda rank, _: dict(passes=0.2 if rank >= 8 else STEP))
    assert findings.slow.rank >= 8 and "7 more ranks are slow" in findings.slow_text


def test_a_rank_with_cores_of_its_own_that_waits_for_them_has_a_busy_cpu():
    _, findings = Job().train(only(1, passes=0.2, queued=0.1))
    assert "waits 100 ms of each step for a core" in findings.slow_text


BY_DESIGN = {
    "rank 0 logs on every step": only(0, script=0.1),
    "a rank has twice the batch": only(1, passes=0.2, size=2000),
    "a rank has longer texts": only(1, passes=0.2, size=1450),
    "one rank loads for all": lambda rank, _: dict(loading=0.1 if rank == 1 else 0),
    "nothing shows how much work there is": lambda rank, _: dict(passes=0.1 + rank, size=0),
    "a rank evaluates now and then": lambda rank, step: dict(script=rank * (step % 5 == 0)),
    "a rank compiles at first": lambda rank, step: dict(passes=STEP + 9 * rank * (step < 12)),
    "a passing stall": lambda rank, step: dict(passes=STEP + rank * (40 < step < 55)),
    "a loader stalls once": lambda rank, step: dict(loading=1e-4 + 30 * rank * (step == 40)),
    "a few percent": only(1, passes=0.11),
    "a millisecond": lambda rank, _: dict(passes=0.001 * (1 + rank), script=0),
}


@pytest.mark.parametrize("kind", BY_DESIGN)
def test_ranks_that_differ_by_design_or_briefly_are_not_slow(kind):
    assert Job().train(BY_DESIGN[kind], 120) is None


@pytest.mark.parametrize(
    "peers",
    [lambda rank: Peers(is_stage=True), lambda rank: Peers(f"stage {rank // 2}", is_stage=True)],
)
def test_the_stages_of_a_pipeline_are_not_compared(peers):
    assert Job(4, peers).train(lambda rank, _: dict(passes=STEP * (1 + rank // 2))) is None


def test_but_the_replicas_of_one_stage_are():
    job = Job(4, lambda rank: Peers(f"stage {rank // 2}", is_stage=True))
    assert job.train(only(3, passes=0.2))[1].slow.rank == 3


def test_a_rank_that_nobody_waits_for_holds_nobody_up():
    assert Job(in_step=False).train(only(1, passes=0.2)) is None


def test_ranks_that_share_their_cores_are_not_blamed_for_the_scheduler():
    job = Job(peers=lambda rank: Peers("all", cores="the same"))
    assert job.train(only(1, passes=0.2, queued=0.1)) is None
    assert job.train(only(1, passes=0.2))[1].slow.rank == 1


def test_two_jobs_side_by_side_are_not_compared():
    job = Job()
    job.run.begin(job.run.start(1))
    assert job.train(only(1, passes=0.2)) is None


@pytest.mark.parametrize("seed", range(20))
def test_batches_of_random_lengths_on_a_noisy_machine_raise_no_warning(seed):
    noise = random.Random(seed)

    def times(rank, step):
        length = noise.lognormvariate(0, 0.1 * (seed % 7))
        stall = noise.expovariate(5) * (noise.random() < 0.1)
        passes = STEP * length ** (1 + seed % 2) * noise.uniform(0.8, 1.2) + stall
        return dict(passes=passes, size=int(1000 * length), loading=noise.expovariate(100))

    assert Job(2 + seed % 3).train(times, 300) is None


def test_a_node_whose_ranks_all_wait_for_cores_has_a_busy_cpu():
    job = Job(6, lambda rank: Peers("all", cores=f"node {rank // 2}"))
    _, findings = job.train(lambda rank, _: dict(passes=0.2, queued=0.1) if rank > 3 else {})
    assert findings.slow.rank > 3 and "Its CPU is busy" in findings.slow_text


@pytest.mark.parametrize(("factor", "latest"), [(1.5, 100), (2.5, 35)])
def test_what_a_slow_core_could_explain_has_to_last_for_ten_seconds(factor, latest):
    def times(rank, _):
        return dict.fromkeys(("passes", "running"), STEP * (factor if rank else 1))

    assert latest - 10 < Job().train(times, 100)[0] <= latest


@pytest.mark.parametrize(("fetch", "share"), [(0.204, None), (0.3, "33%"), (None, None)])
def test_where_all_loaders_barely_keep_up_only_their_workers_show_a_slow_one(fetch, share):
    job = Job(peers=lambda rank: Peers("all", cores=str(rank), has_workers=True))
    for worker, seconds in zip(job.workers, (0.2, fetch) if fetch else (), strict=False):
        job.run.say(worker, FetchTime(seconds))
    named = job.train(only(1, loading=(fetch or 0.3) - STEP))
    assert f"about {share} of" in named[1].slow_text if share else named is None
