"""How long many supervisors on one store take to agree on a restart, and what each does for it.

The leader runs as in a job, with its helper process. The others share a few more processes,
each with the real protocol and its own connections. One of them fails, and all go through the
six rounds of a restart: cause, files read, checkpoint, decision, moves and readiness.

torch asks DNS for the name of every connection, so run it where that costs nothing:
unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/agreement.py'

Usage: python benchmarks/agreement.py [--nodes 8 64 512] [--repeats 5]
"""

import argparse
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import time
from collections import Counter
from operator import itemgetter
from types import SimpleNamespace

import psutil

from mendrun.cluster import messages
from mendrun.cluster.checkpoints import (
    Candidate,
    CheckpointProposal,
    FilesRead,
    Piece,
    merge_files_read,
    merge_proposals,
)
from mendrun.cluster.leader import Round
from mendrun.cluster.multi_node import MultiNode
from mendrun.cluster.rendezvous import Rendezvous
from mendrun.cluster.wire import SharedSettings
from mendrun.diagnosis.diagnosis import Diagnosis
from mendrun.policy.ladders import Choice
from mendrun.process.helper import Helper
from mendrun.recovery.types import AttemptResult, LeaderDecision

PROCESSES = 2
NO_SIGNALS = SimpleNamespace(ending=set(), first_ending=None, endings=0)
ORIGIN = Diagnosis("crash", "A process died without a Python exception.", rank=1)
ECHO = Diagnosis("network", "Connection closed by peer. " * 8, evidence=("x" * 300,), echo=True)
SAVE = Candidate(20, (Piece("out/global_step20", "deepspeed", True, True),), finished=True)
DECISION = LeaderDecision("rule crash-or-hang, for crash", Choice("crash-or-hang", 0))


def join(port, nodes, number, kind):
    rendezvous = Rendezvous("127.0.0.1", port, nodes, nodes, f"node {number}", leads=number == 0)
    node = kind(rendezvous, SharedSettings("1", "policy", str(nodes)), NO_SIGNALS, Helper)
    node.arrive(messages.JoinRequest(bf16=True), messages.merge_join_requests)
    return node


def restart(members, origin=None):
    """Returns when these nodes had been told to stop, and when they could launch again."""

    def agree(report, merge):
        for node in members:
            node.post(report(node), Round(type(report(node)), merge))
        return [node.collect() for node in members]

    while not all(node.halted for node in members):
        time.sleep(0.1)  # an attempt's tick
    stopped = time.time()
    accounts = agree(
        lambda c: AttemptResult(ORIGIN if c is origin else ECHO), messages.merge_results
    )
    agree(lambda _: FilesRead((os.urandom(6).hex(),)), merge_files_read)
    offers = agree(lambda _: CheckpointProposal(SAVE, wrote=(10, 20)), merge_proposals)
    decisions = agree(lambda node: DECISION if node.leads else LeaderDecision(), itemgetter(0))
    agree(lambda _: messages.Barrier(), itemgetter(0))
    agree(lambda _: messages.Readiness(), messages.merge_readiness)
    assert {account.diagnosis for account in accounts} == {ORIGIN} and set(decisions) == {DECISION}
    assert all(offer.best == SAVE for offer in offers) and all(node.has_enough for node in members)
    return stopped, time.time()


class Counted:
    def __init__(self, store, counts):
        self.store, self.counts = store, counts

    def __getattr__(self, name):
        self.counts[name] += 1
        return getattr(self.store, name)


def follow(port, nodes, numbers, pipe):
    from mendrun.cluster.store import StoreClient

    class CountingClient(StoreClient):
        def _connect(self, listener=None):
            return Counted(super()._connect(listener), counts)

    class NodeInProcess(MultiNode):
        def _connect(self, _, deliver):
            return CountingClient(self.rendezvous, deliver)

    counts, most_files = Counter(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(1)  # or hundreds of threads spend their time asking for the lock
    members = []
    for number in numbers:
        members.append(join(port, nodes, number, NodeInProcess))
        time.sleep(0.01)  # the threads share one interpreter
    for node in members:
        node.arrivals(messages.JoinRequest)
    pipe.send("ready")
    while pipe.recv():
        before, origin = counts.total(), members[0] if numbers[0] == 1 else None
        members[0].tell(halt=origin is not None)
        pipe.send((*restart(members, origin), counts.total() - before))


def cpu_seconds(node):
    return sum(
        sum(psutil.Process(pid).cpu_times()[:2]) for pid in (None, node.connection.helper.pid)
    )


def measure(nodes, repeats):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    leader, context = join(port, nodes, 0, MultiNode), multiprocessing.get_context("spawn")
    pipes, followers, rows = [], [], []
    for first in range(1, PROCESSES + 1):
        pipe, theirs = context.Pipe()
        arguments = (port, nodes, range(first, nodes, PROCESSES), theirs)
        followers.append(context.Process(target=follow, args=arguments, daemon=True))
        followers[-1].start()
        pipes.append(pipe)
    leader.arrivals(messages.JoinRequest)
    assert all(pipe.recv() == "ready" for pipe in pipes)
    for _ in range(repeats):
        time.sleep(0.5)
        began, before = time.time(), cpu_seconds(leader)
        for pipe in pipes:
            pipe.send(True)
        restart([leader])
        work = cpu_seconds(leader) - before
        stopped, agreed, operations = zip(*(pipe.recv() for pipe in pipes), strict=True)
        rows.append(
            (max(stopped) - began, max(agreed) - began, sum(operations) / (nodes - 1), work)
        )
    for process in followers:
        process.kill()
    leader.go_alone()
    leader.close(0)
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print("| Nodes | All told to stop | All agreed | Store operations, each | Leader's CPU |")
    print("| --- | --- | --- | --- | --- |")
    for nodes in args.nodes:
        stopped, agreed, operations, work = measure(nodes, args.repeats)
        cells = f"{stopped:.2f} s | {agreed:.2f} s | {operations:.0f} | {work * 1000:.0f} ms"
        print(f"| {nodes} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
