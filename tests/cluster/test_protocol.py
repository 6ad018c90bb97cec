"""The rounds, on a real TCPStore. Each node's StoreClient is a thread of this process."""

import os
import random
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from operator import itemgetter

import pytest

from cluster.nodes import two_ports
from harness import wait_for
from mendrun.cluster.cluster import RendezvousError
from mendrun.cluster.messages import (
    Barrier,
    JoinRequest,
    merge_join_requests,
    merge_results,
)
from mendrun.cluster.multi_node import MultiNode
from mendrun.cluster.rendezvous import Rendezvous
from mendrun.cluster.wire import SharedSettings
from mendrun.process.helper import Helper
from mendrun.recovery.types import AttemptResult

pytestmark = pytest.mark.trains  # for torch's import
SHARED = SharedSettings("1.0", "policy", "3")


class Endings:
    def __init__(self):
        self.ending, self.first_ending, self.endings = {signal.SIGTERM}, None, 0

    def receive(self, number, _):
        self.first_ending, self.endings = number, self.endings + 1

    def relay(self, number):
        self.receive(number, None)


class Cable:
    """A StoreClient that can be unplugged."""

    def __init__(self, rendezvous, deliver):
        from mendrun.cluster.store import StoreClient

        self.plugged = True
        self.client = StoreClient(rendezvous, lambda news: self.plugged and deliver(news))
        self.start, self.close = self.client.start, self.client.close

    def send(self, text):
        if self.plugged:
            self.client.send(text)


class NodeInProcess(MultiNode):
    def _connect(self, _, deliver):
        return Cable(self.rendezvous, deliver)


class SlowNode(MultiNode):
    """Its helper takes three times `lost_after` to import torch."""

    def _connect(self, _, deliver):
        cable = Cable(self.rendezvous, deliver)
        cable.start = threading.Timer(3 * self.rendezvous.lost_after, cable.start).start
        return cable


class Job:
    def __init__(self):
        self.port, self.nodes = two_ports(), []

    def add(self, fewest=3, most=3, shared=SHARED, bf16=True, kind=NodeInProcess, **settings):
        settings = {"leads": not self.nodes, "lost_after": 30, **settings}
        name = f"node {len(self.nodes)}"
        node = kind(
            Rendezvous("127.0.0.1", self.port, fewest, most, name, **settings),
            shared,
            Endings(),
            Helper,
        )
        node.arrive(JoinRequest(bf16), merge_join_requests)
        self.nodes.append(node)
        return node

    def form(self, count=3, **settings):
        nodes = [self.add(**{"fewest": count, "most": count, **settings}) for _ in range(count)]
        assert all(node.arrivals(JoinRequest) for node in nodes)
        return nodes

    def store(self):
        from torch.distributed import PrefixStore, TCPStore

        return PrefixStore(
            "mendrun", TCPStore("127.0.0.1", self.port, timeout=timedelta(seconds=9))
        )


@pytest.fixture
def job():
    made = Job()
    yield made
    for node in made.nodes:
        node.go_alone()
    together(made.nodes, lambda node: node.close(0))
    for thread in threading.enumerate():
        if thread.name == "store":  # one that is inside torch at the exit would abort it
            thread.join(30)


def together(nodes, action):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(action, nodes))


def last_steps(nodes):
    def report(node):
        return node.agree(AttemptResult(last_step=nodes.index(node)), merge_results).last_step

    return together(nodes, report)


def refusal(node):
    with pytest.raises(RendezvousError) as error:
        node.arrivals(JoinRequest)
    return error.value.code, str(error.value)


def test_every_node_gets_the_same_answer_and_a_halt_lasts_one_attempt(job):
    nodes = [job.add(bf16=bf16) for bf16 in (True, False, True)]
    assert [node.arrivals(JoinRequest).bf16 for node in nodes] == [False] * 3
    assert not any(node.halted for node in nodes)
    nodes[2].tell(halt=True, progress=True)
    wait_for(lambda: all(node.halted and node.made_progress for node in nodes), 20)
    assert last_steps(nodes) == [2, 2, 2]
    together(nodes, lambda node: node.agree(Barrier(), itemgetter(0)))
    assert not any(node.halted or node.made_progress or node.lost for node in nodes)


def test_of_nodes_that_share_the_leader_s_machine_one_leads(job):
    assert sum(node.leads for node in job.form(leads=None)) == 1


def test_a_silent_follower_is_lost_and_learns_of_it(job):
    nodes = job.form(lost_after=2)
    nodes[2].connection.plugged = False
    wait_for(lambda: all(node.halted for node in nodes), 20)
    assert last_steps(nodes[:2]) == [1, 1]
    assert [(c.lost, c.size, c.has_enough) for c in nodes[:2]] == [(["node 2"], 2, False)] * 2
    assert nodes[2].is_cut_off


def test_a_frozen_store_is_timed_out(job):
    nodes = [job.add(2, 2, lost_after=2, kind=MultiNode), job.add(2, 2, lost_after=2)]
    assert all(node.arrivals(JoinRequest) for node in nodes)
    os.kill(nodes[0].connection.helper.pid, signal.SIGSTOP)
    assert nodes[1].agree(AttemptResult(last_step=7), merge_results).last_step == 7
    assert nodes[1].is_cut_off and nodes[1].lost == ["node 0"]


@pytest.mark.parametrize("stalled", [0, 1])
def test_a_short_stall_changes_nothing(job, stalled):
    nodes = job.form()
    nodes[stalled].connection.plugged = False
    threading.Timer(1.2, setattr, (nodes[stalled].connection, "plugged", True)).start()
    assert last_steps(nodes) == [2, 2, 2]
    assert not any(node.halted or node.lost for node in nodes)


@pytest.mark.parametrize(
    ("shared", "words"),
    [
        (SharedSettings("1.1", "policy", "3"), "different mendrun versions (1.0 and 1.1)"),
        (SharedSettings("1.0", "other", "3"), "different policies"),
        (SharedSettings("1.0", "policy", "4"), "different numbers of nodes"),
    ],
)
def test_nodes_that_differ_all_say_so(job, shared, words):
    for code, text in map(refusal, [job.add(), job.add(shared=shared), job.add()]):
        assert code == 2 and "node 0 and node 1" in text and words in text


def test_a_node_that_never_arrives(job):
    for code, text in map(refusal, [job.add(join_timeout=3), job.add(join_timeout=3)]):
        assert code == 75 and "Only 2 of 3 nodes" in text


def test_a_leader_that_never_arrives(job):
    code, text = refusal(job.add(leads=False, join_timeout=0.5))
    assert code == 75 and f"No leader answered at 127.0.0.1:{job.port}" in text


def test_a_port_that_something_else_holds(job, monkeypatch):
    monkeypatch.setattr("mendrun.cluster.store._CONNECT_TIMEOUT", timedelta(seconds=2))
    with socket.create_server(("127.0.0.1", job.port)):
        for code, text in map(refusal, [job.add(lost_after=1), job.add(lost_after=1)]):
            assert code == 2 and "is in use" in text and "cluster.port" in text


def test_another_job_s_store_is_left_alone(job):
    nodes = job.form(2, job="one")
    assert refusal(job.add(2, 2, job="two", lost_after=1))[0] == 2
    assert job.store().get("tickets") == b"1" and last_steps(nodes) == [1, 1]


def test_a_job_that_runs_without_the_other_mendruns_is_not_ended(job):
    node = job.add(leads=False, lost_after=1)
    node.tell(running=True)
    assert node.arrivals(JoinRequest) is None and node.is_cut_off and not node.halted


def test_nodes_still_meet_if_the_job_trains_before_their_helpers_are_up(job):
    node = job.add(1, 1, lost_after=1, kind=SlowNode)
    node.tell(running=True)
    assert node.arrivals(JoinRequest) and not node.is_cut_off


def test_a_helper_that_never_comes_up_does_not_hold_a_running_job(job, monkeypatch):
    monkeypatch.setattr("mendrun.cluster.store.StoreClient.start", lambda _: None)
    node = job.add(lost_after=1, join_timeout=1)
    node.tell(running=True)
    assert node.arrivals(JoinRequest) is None and node.is_cut_off and not node.halted


def test_junk_on_the_port_and_in_the_store_ends_nothing(job):
    nodes, store, chance = job.form(), job.store(), random.Random(0)
    greeting = b"\0" + struct.pack("<I", 0x3C85F7CE)  # which the store asks of a client
    for start in (b"", b"GET / HTTP/1.1\r\n\r\n", greeting) * 10:
        with socket.create_connection(("127.0.0.1", job.port)) as connection, suppress(OSError):
            connection.sendall(start + chance.randbytes(chance.randrange(1, 5000)))
    for junk in (b"\xff\x00", b"[" * 10**5, b'{"name": 1}', b"99999999", b"x" * 2**21, None):
        for key in ("board", "tickets", "note/1", "note/2"):
            store.delete_key(key) if junk is None else store.set(key, junk)
        time.sleep(0.05)
    assert last_steps(nodes) == [2, 2, 2]
    assert not any(node.halted or node.lost for node in nodes)


def test_a_signal_to_one_node_reaches_all(job):
    nodes = job.form()
    nodes[1].signals.receive(signal.SIGTERM, None)
    wait_for(lambda: all(node.signals.first_ending == signal.SIGTERM for node in nodes), 20)
    assert [node.signals.endings for node in nodes] == [1, 1, 1]


def test_an_elastic_job_drops_a_preempted_node_and_takes_a_new_one(job):
    nodes = job.form(fewest=2)
    nodes[1].signals.receive(signal.SIGTERM, None)
    rest = [nodes[0], nodes[2]]
    wait_for(lambda: all(node.halted for node in nodes), 20)
    assert last_steps(rest) == [1, 1]
    assert all(c.lost == ["node 1"] and c.has_enough and not c.signals.first_ending for c in rest)

    assert refusal(job.add(2, 3, shared=SharedSettings("1.0", "other", "3")))[0] == 2
    newcomer = job.add(2, 3)
    wait_for(lambda: all(node.has_newcomer for node in rest), 20)
    for node in rest:
        node.arrive(JoinRequest(True), merge_join_requests)
    cluster = [*rest, newcomer]
    assert all(node.arrivals(JoinRequest) and node.size == 3 for node in cluster)
    assert last_steps(cluster) == [2, 2, 2]

    spare = job.add(2, 3)
    wait_for(lambda: spare._waiting_since, 20)
    threading.Thread(target=together, args=(cluster, lambda node: node.close(0))).start()
    assert refusal(spare) == (0, "The job ended before it could take this node in.")


def test_an_elastic_job_starts_with_the_fewest_after_the_last_call(job):
    nodes = [job.add(2, 3, last_call=0.3) for _ in range(2)]
    assert all(node.arrivals(JoinRequest) and node.size == 2 for node in nodes)
