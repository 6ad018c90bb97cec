"""How rows are wrapped, and what a missing name turns off, shown on a library of the test's own."""

import functools
import sys
import threading
from importlib import import_module
from types import SimpleNamespace

import pytest

from mendrun.preflight.libraries import LibrarySources
from mendrun.probe.capabilities import Capability
from mendrun.probe.hooks import Hooks
from mendrun.probe.patch_table import Library, Patch
from mendrun.probe.patcher import Patcher
from mendrun.probe.protocol import HookFailed

SOURCES = {
    "__init__.py": "__version__ = '2.9.1'\n",
    "base.py": "class Base:\n    def inherited(self): return 'inherited'\n",
    "loop.py": """
from .base import Base
class Loop(Base):
    def __init__(self): self._count = 0
    def run(self, n): return 10 // n
    def log(self): return 'log'
    @classmethod
    def make(cls): return cls.__name__
""",
    "late.py": "def finish(): return 'finish'\n",
}
TOY = Library("Toy", {"toy": "toy", "twin": "twin"})
SAVING = Capability("Saving", "")
LOGGING = Capability("Logging", "")
UPLOADING = Capability("Uploading", "", needs=SAVING)


def row(module, attribute, capability, kind="wrapped", optional=""):
    return Patch(TOY, module, attribute, capability, kind, optional, is_module_optional=False)


RUN = row("loop", "Loop.run", SAVING)
INHERITED = row("loop", "Loop.inherited", SAVING)
COUNT = row("loop", "Loop._count", SAVING, "field")
FINISH = row("late", "finish", SAVING)
LOG = row("loop", "Loop.log", LOGGING)
NEW = row("loop", "Loop.new", LOGGING, optional="only in some releases")
MAKE = row("loop", "Loop.make", UPLOADING)
ROWS = [RUN, INHERITED, COUNT, FINISH, LOG, NEW, MAKE]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    sent = []
    hooks = Hooks(SimpleNamespace(send=sent.append))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [hooks, *sys.meta_path])

    def install(renamed="nothing", package="toy"):
        (tmp_path / package).mkdir()
        for name, text in SOURCES.items():
            path = tmp_path / package / name.replace(renamed, "other")
            path.write_text(text.replace(renamed, "other"))

    patcher = Patcher(hooks, ROWS)
    yield SimpleNamespace(patcher=patcher, hooks=hooks, sent=sent, install=install, dir=tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("toy", "twin")]:
        del sys.modules[name]


def hooked_calls(toy):
    """Calls the functions of three capabilities, and returns those whose hooks ran."""
    seen = []
    for each in (RUN, LOG, NEW, MAKE):
        toy.patcher.wrap(each, before=lambda _, name=each.name: seen.append(name))
    loop = import_module("toy.loop").Loop()
    if (toy.dir / "toy" / "late.py").exists():
        import_module("toy.late")
    assert (loop.run(5), loop.log(), loop.make()) == (2, "log", "Loop")
    toy.patcher.start_reporting()
    return seen


def test_a_whole_library_gets_all_hooks_and_no_line(toy):
    toy.install()
    assert hooked_calls(toy) == ["run", "log", "make"]
    assert toy.sent == []


MISSING = {"inherited": "inherited", "_count": "_count", "finish": "finish", "late": "toy.late"}


@pytest.mark.parametrize("renamed", MISSING)
def test_a_missing_name_turns_off_all_of_its_capability_and_no_other(toy, renamed):
    toy.install(renamed)
    assert hooked_calls(toy) == ["log"]
    assert [each.text for each in toy.sent] == [
        f"Saving is off: Toy 2.9 has no `{MISSING[renamed]}`."
    ]
    assert [toy.patcher.is_on(each) for each in (SAVING, UPLOADING, LOGGING)] == [0, 0, 1]


@pytest.mark.parametrize("renamed", MISSING)
def test_the_source_shows_the_same_without_an_import(toy, renamed):
    toy.install(renamed)
    found = [LibrarySources().missing_part("toy", each) for each in ROWS if not each.optional]
    assert list(filter(None, found)) == [MISSING[renamed]]
    assert "toy" not in sys.modules


def test_an_old_release_under_the_other_package_name_leaves_this_one_on(toy):
    toy.install("inherited", "twin")
    toy.install()
    import_module("twin.loop")
    assert hooked_calls(toy) == ["run", "log", "make"]


def test_a_folder_of_the_jobs_own_is_not_taken_for_the_library(toy):
    (toy.dir / "toy").mkdir()
    import_module("toy")
    toy.patcher.start_reporting()
    assert toy.sent == []


@pytest.fixture
def loop(toy):
    toy.install()
    return import_module("toy.loop").Loop


def test_hooks_share_one_wrapper_with_the_latest_outermost(toy, loop):
    original = loop.run
    seen = []
    undos = [
        toy.patcher.wrap(RUN, lambda _, n=n: seen.append(n), lambda *_, n=n: seen.append(-n))
        for n in (1, 2)
    ]
    assert loop.run.__wrapped__ is original
    loop().run(1)
    undos[0]()
    loop().run(1)
    undos[1]()
    assert seen == [2, 1, -1, -2, 2, -2]
    assert loop.run is original


def test_a_hook_may_change_the_arguments_and_sees_what_the_call_raises(toy, loop):
    errors = []
    toy.patcher.wrap(RUN, lambda call: call.set("n", 0), failed=lambda _, e: errors.append(e))
    with pytest.raises(ZeroDivisionError) as raised:
        loop().run(5)
    assert errors == [raised.value]


def test_a_hook_that_raises_retires_alone(toy, loop):
    results = []
    toy.patcher.wrap(RUN, lambda call: call.nothing, lambda _, result: results.append(result))
    assert [loop().run(5), loop().run(2)] == results == [2, 5]
    assert [type(each) for each in toy.sent] == [HookFailed]


def test_someone_elses_later_patch_stays_in_place(toy, loop):
    seen = []
    undo = toy.patcher.wrap(RUN, before=seen.append)
    ours = loop.run
    loop.run = functools.wraps(ours)(lambda self, n: ours(self, n) + 100)
    undo()
    assert (loop().run(5), seen) == (102, [])


def test_sampled_hooks_run_only_in_the_sampled_thread(toy, loop):
    seen = []
    toy.patcher.wrap(RUN, before=lambda call: seen.append(call.args[1]), sampled=True)
    for n, thread in enumerate((0, threading.get_ident(), 1), start=1):
        toy.hooks.sampled_thread = thread
        loop().run(n)
    assert seen == [2]
