"""Which names of a script lead to what it trains or keeps."""

import ast

import pytest

from mendrun.probe.training.script.data_flow import DataFlow

METER = """
class Meter:
    def update(self, value): self.total += value
    def mean(self): return self.total / 2
logged.update(loss); print(logged.mean())
if checked.mean() > 1: save()
"""
STEERING = [
    ("w = 2 * seen\nloss = error * w\nloss.backward()", "<module>:seen"),
    ("if seen > 9: w = 0\n(error * w).backward()", "<module>:seen"),
    ("for _ in x:\n    if min(history) > 1: break", "<module>:history"),
    ("for _ in x:\n    if is_flat(history): break", "<module>:history"),
    ("clip_grad_norm_(weights, median(norms))", "<module>:norms"),
    ("def clip(m, seen): clip_(m, seen[0])\ndef main(): n = []; clip(model, n)", "main:n"),
    ("def rate(): return 1 / steps\ngroup['lr'] = rate()", "<module>:steps"),
    ("order = []\nfor i in hard: order.append(i)\nf(data[order]).backward()", "<module>:hard"),
    ("scheduler.step(mean(scores))", "<module>:scores"),
    ("class A:\n def on_end(s, c):\n  if len(s.seen) > 4: c.should_stop = True", ":A.seen"),
    ("class A:\n def forward(self, x): return x * self.warmup", ":A.warmup"),
    ("def ema(n):\n    if n < 9: return\n    mean.lerp_(weight, 0.1)", "ema:n"),
    (METER, "<module>:checked.total"),
]
HARMLESS = [
    ("losses.append(loss.item())\nloss.backward()\nplot(losses)", "<module>:losses"),
    ("total.add_(loss)\nloss.backward()", "<module>:total"),
    ("if seen % 9 == 0: score = test()\nif score > 1: save()", "<module>:seen"),
    ("def log(rows):\n    if len(rows) < 2: return\n    print(rows)", "log:rows"),
    ("def a(): n = 1; print(n)\ndef b(): n = 2; (x * n).backward()", "a:n"),
    ("if i not in cache: cache[i] = read(i)\nf(cache[i]).backward()", "<module>:cache"),
    ("class A:\n def __getitem__(s, i):\n  if i in s.c: return s.c[i]", ":A.c"),
    (METER, "<module>:logged.total"),
]


@pytest.mark.parametrize(("source", "name"), STEERING)
def test_it_steers(source, name):
    assert DataFlow([ast.parse(source)]).steers(name)


@pytest.mark.parametrize(("source", "name"), HARMLESS)
def test_it_does_not(source, name):
    assert not DataFlow([ast.parse(source)]).steers(name)
