"""A rewritten program does what its source says."""

import ast
import random
import sys
import traceback
from itertools import chain, repeat
from textwrap import dedent, indent
from types import SimpleNamespace

import pytest

from mendrun.probe.loops.snapshots.source.candidates import Candidates, may_train
from mendrun.probe.loops.snapshots.source.liveness import dead_variables
from mendrun.probe.loops.snapshots.source.rewrite import rewritten
from mendrun.probe.loops.snapshots.state.values import is_plain_iterator


class Hooks:
    """Stands between a loop and its iterator as the probe does, and checks the order of calls."""

    def __init__(self):
        self.open = []
        self.heads = 0

    def get(self, key, value):
        moment, name, _ = key
        if moment in ("for", "while"):
            self.open.append(name)
        if moment == "leave" and self.open[-1:] == [name]:
            self.open.pop()
        self.heads += moment == "head"
        if moment == "iterator" and is_plain_iterator(value):
            return map(next, map(self.get, repeat(("next", "", 0)), repeat(value)))
        if moment != "for":
            return value
        return map(next, map(self.head, chain.from_iterable(map(repeat, map(iter, [value])))))

    def head(self, iterator):
        self.heads += 1
        return iterator


@pytest.fixture
def hooks(monkeypatch):
    hooks = Hooks()
    monkeypatch.setitem(sys.modules, "hooks", SimpleNamespace(HOOKS=hooks))
    return hooks


def run(tree):
    """Returns all that the program did, with the lines of its exception."""
    log = []
    names = {"step": lambda value: log.append(value) or len(log)}
    try:
        exec(compile(tree, "made.py", "exec"), names)
    except Exception as error:
        places = traceback.extract_tb(error.__traceback__)[1:]
        log.append((repr(error), [(each.name, each.lineno) for each in places]))
    return log, names.get("__doc__")


def statements(draw, depth, in_loop):
    def block(in_loop=in_loop):
        return indent(statements(draw, depth - 1, in_loop), "    ")

    def otherwise():
        return f"else:\n{block()}" * (draw.random() < 0.3)

    number = draw.randrange(1000)
    items = ["range(3)", "[]", "items(2)", "failing()", "stream", "zip(range(2),\n stream)", "5"]
    simple = [f"step({number})", "step(next(stream, 'end'))", "step(next(stream))"]
    simple += ["step([each for _, each in zip(range(2), stream)])"]
    simple += [f"if step({number}) % 3 == 0: {each}" for each in ("return 7", "raise KeyError")]
    simple += [f"if step({number}) % 2: {each}" for each in ("break", "continue")] * 2 * in_loop
    compound = [
        lambda: f"for x in {draw.choice(items)}:\n    step(x)\n{block(True)}{otherwise()}",
        lambda: f"while step({number}) % 5 and step(0) < 99:\n{block(True)}{otherwise()}",
        lambda: f"try:\n{block()}except (KeyError, TypeError):\n{block()}",
        lambda: f"try:\n{block()}finally:\n    step('finally')\n",
    ]
    return "".join(
        draw.choice(compound)() if depth and draw.random() < 0.6 else draw.choice(simple) + "\n"
        for _ in range(draw.randint(1, 3))
    )


PROGRAM = '''\
"""Its docstring."""
from __future__ import annotations
def items(count):
    try:
        for number in range(count):
            yield step(number)
    finally:
        step("closed")
def failing():
    yield 1
    raise KeyError
stream = iter(range(6))
def main():
{}
step(main())
'''


def test_drawn_programs_do_the_same_after_rewriting(hooks):
    for seed in range(400):
        source = PROGRAM.format(indent(statements(random.Random(seed), 3, False), "    "))
        tree = rewritten(ast.parse(source), "made.py", "hooks") or ast.parse(source)
        assert run(tree) == run(ast.parse(source)), source
        assert hooks.open == []
    assert hooks.heads > 500


def chosen(source):
    return sorted(node.lineno for node in Candidates(ast.parse(dedent(source).strip())).loops)


def test_a_loop_is_chosen_by_what_the_functions_that_it_calls_do():
    source = """
        def advance(): loss.backward()
        def go(): advance()
        for _ in range(3): go()
        for text in texts: tokens.append(tokenizer(text))
        while more(): engine.train_batch()
    """
    assert chosen(source) == [3, 5]


@pytest.mark.parametrize(
    "source",
    [
        "def batches():\n for epoch in range(3): yield epoch",
        "@torch.jit.script\ndef rollout():\n for _ in range(3): step()",
        "async def serve():\n for _ in range(3): step()",
    ],
)
def test_generators_and_compiled_functions_are_left_alone(source):
    assert chosen(source) == []


def test_only_an_iterator_that_a_loop_may_leave_unfinished_is_counted():
    source = """
        def other():
            for x in islice(unrelated, 2): pass
        def score():
            later = islice(stored, 2)
            for x, y in zip(weights, averages): pass
            for x in whole: pass
            for x in left: break
            return [x for _, x in zip(range(2), self.paired)]
        for x, y in tqdm(zip(first, islice(second, 5), made())):
            step(score())
    """
    found = Candidates(ast.parse(dedent(source))).iterators
    assert sorted(map(ast.unparse, found)) == ["first", "left", "second", "self.paired"]


def test_a_module_that_uses_numba_is_left_alone():
    loop = "def fit():\n for epoch in range(3): pass\n"
    assert may_train(compile(loop, "", "exec"), is_library=False)
    assert not may_train(compile(f"import numba\n{loop}", "", "exec"), is_library=False)


def test_only_a_variable_that_is_set_before_each_read_is_dead(tmp_path):
    source = """
        def train():
            for x, y in loader:
                if amp:
                    out = model(x, hidden)
                else:
                    out = model(x)
                hidden = out.hidden
                if rare:
                    target = out
                total += target
                loss = out - y
                shown = loss
            print(shown)
            for x in other:
                print(x)
    """
    (tmp_path / "train.py").write_text(dedent(source).strip())
    assert dead_variables(str(tmp_path / "train.py"), 2) == {"x", "y", "out", "loss"}
