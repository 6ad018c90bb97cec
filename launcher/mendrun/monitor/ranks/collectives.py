"""Works out from the ranks' flight recorders why a collective does not end."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mendrun.monitor.ranks.drift import rank_list
from mendrun.probe.protocol import Collective

# Every rank must give these the same sizes. A gather or an all-to-all may be uneven.
_EVEN = ("all_reduce", "broadcast", "reduce")
_MOST_LINES = 8

_Calls = dict[int, Collective]  # by rank


@dataclass(frozen=True)
class RankCollectives:
    """The last collectives of a rank that has stopped making any."""

    rank: int
    calls: tuple[Collective, ...]
    is_waiting: bool  # in a collective, or for its GPU behind one
    line: str = ""  # where it is now


@dataclass(frozen=True)
class Standstill:
    """Which rank keeps a collective from ending, and how."""

    rank: int
    explanation: str
    lines: tuple[str, ...] = ()
    is_mismatch: bool = False  # it can never end; otherwise that rank may still come


def explain_standstill(ranks: Sequence[RankCollectives]) -> Standstill | None:
    calls: dict[tuple[str, int], _Calls] = defaultdict(dict)
    reached: dict[str, dict[int, int]] = defaultdict(dict)  # each member's last number
    for each in ranks:
        for call in each.calls:
            calls[call.group, call.number][each.rank] = call
            reached[call.group][each.rank] = call.number
    stuck = {key: calls[key] for key in sorted(calls) if _pending(calls[key])}
    if not stuck:
        return None
    lines = tuple(line for made in stuck.values() for line in _lines(made))[:_MOST_LINES]
    for made in stuck.values():
        if len(kinds := _by_kind(_pending(made))) > 1:
            return _mismatch(kinds, lines)
    absent = {
        key: {rank for rank, number in reached[key[0]].items() if number < key[1]} for key in stuck
    }
    waiting = {each.rank for each in ranks if each.is_waiting}
    return _deadlock(stuck, absent, waiting, lines) or _absence(stuck, absent, ranks, lines)


def _pending(made: _Calls) -> _Calls:
    return {rank: call for rank, call in made.items() if call.is_pending}


def _by_kind(made: _Calls) -> list[_Calls]:
    """The odd ones first: the fewest; of equals, those that make an unusual call."""
    kinds: dict[tuple[str, int], _Calls] = defaultdict(dict)
    for rank, call in made.items():
        kinds[call.operation, call.elements if call.operation in _EVEN else 0][rank] = call
    return sorted(kinds.values(), key=lambda kind: (len(kind), _first(kind).is_usual, -min(kind)))


def _first(made: _Calls) -> Collective:
    return made[min(made)]


def _mismatch(kinds: list[_Calls], lines: tuple[str, ...]) -> Standstill:
    odd, usual = kinds[0], kinds[-1]
    with_sizes = _first(odd).operation == _first(usual).operation
    text = (
        f"The ranks' collectives do not match: {rank_list(odd)} entered"
        f" {_name(_first(odd), with_sizes)}, while {rank_list(usual)} entered"
        f" {_name(_first(usual), with_sizes)}."
    )
    return Standstill(min(odd), text, lines, is_mismatch=True)


def _deadlock(
    stuck: dict[tuple[str, int], _Calls],
    absent: dict[tuple[str, int], set[int]],
    waiting: set[int],
    lines: tuple[str, ...],
) -> Standstill | None:
    """Two ranks, each of which waits in another group for the other one."""
    awaited: dict[int, list[tuple[str, int]]] = {}
    for key, made in stuck.items():
        for rank in _pending(made).keys() & waiting:
            awaited.setdefault(rank, []).append(key)
    blocked = {r: keys[0] for r, keys in awaited.items() if len({g for g, _ in keys}) == 1}
    for rank in sorted(blocked, key=lambda r: (len(stuck[blocked[r]]), -r)):
        for other in sorted(absent[blocked[rank]] & blocked.keys()):
            if rank in absent[blocked[other]]:
                text = (
                    f"The ranks wait for each other in different process groups: rank {rank} in"
                    f" {_name(stuck[blocked[rank]][rank])}, and rank {other} in"
                    f" {_name(stuck[blocked[other]][other])}."
                )
                return Standstill(rank, text, lines, is_mismatch=True)
    return None


def _absence(
    stuck: dict[tuple[str, int], _Calls],
    absent: dict[tuple[str, int], set[int]],
    ranks: Sequence[RankCollectives],
    lines: tuple[str, ...],
) -> Standstill | None:
    """A rank that itself waits for another one is not the cause."""
    idle = {r.rank: r for r in ranks if not any(call.is_pending for call in r.calls)}
    for key, made in stuck.items():
        if late := absent[key] & idle.keys():
            rank, waiters = min(late), _pending(made)
            text = (
                f"{rank_list(waiters).capitalize()} entered {_name(_first(waiters))}, and"
                f" {rank_list(late)} never did"
            )
            where = f": rank {rank} is at {idle[rank].line}." if idle[rank].line else "."
            return Standstill(rank, text + where, lines)
    return None


def _lines(made: _Calls) -> Iterator[str]:
    for kind in _by_kind(made):
        call = _first(kind)
        yield (
            f"Collective {call.number} of {call.group}: {_name(call, with_sizes=True)},"
            f" on {rank_list(kind)}."
        )


def _name(call: Collective, with_sizes: bool = False) -> str:
    sizes = f" of {call.elements:,} elements" if with_sizes and call.elements else ""
    return call.operation + sizes + (f" at {call.line}" if call.line else "")
