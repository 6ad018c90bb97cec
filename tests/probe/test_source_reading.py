"""What the probe reads from a script's source: its module globals, and where its loop starts."""

import itertools
import sys
from textwrap import dedent

import pytest

from mendrun.probe.frames import user_frames
from mendrun.probe.options.module_globals import global_options
from mendrun.probe.training.script.start_epoch import loop_start

NUMBERS = itertools.count()
READ = "for word in sys.argv[1:]:\n    globals().update([word[2:].split('=')])\n"


def run(tmp_path, source, **names):
    path = tmp_path / f"script_{next(NUMBERS)}.py"
    path.write_text(dedent(source))
    exec(compile(dedent(source), str(path), "exec"), names)
    return names, str(path)


def options_of(tmp_path, monkeypatch, source, *arguments):
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    return {each.flags[0]: each for each in global_options(*run(tmp_path, source, sys=sys))}


def test_only_what_is_set_above_the_arguments_and_kept_is_a_setting(tmp_path, monkeypatch):
    source = f"mode = 'gpt2'\nsize = 8\n{READ}size //= 2\nlater = mode == 'resume'"
    found = options_of(tmp_path, monkeypatch, source)
    assert list(found) == ["--mode"] and found["--mode"].choices == ("resume",)


@pytest.mark.parametrize("use", ["config = dict(globals())", "exec('size = 1')", "print(sys.argv)"])
def test_globals_that_no_argument_reaches_are_no_settings(tmp_path, monkeypatch, use):
    assert options_of(tmp_path, monkeypatch, f"resume = ''\n{use}", "data.bin") == {}


def starts(tmp_path, source, start=0):
    """What each save of the script would set the start epoch to."""
    stack, found = [], []

    def update():
        frames = user_frames()[:-1]
        stack[:] = stack or [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]

    def save():
        if stack:
            found.append(loop_start(stack, {"start"}))

    run(tmp_path, source, update=update, save=save, start=start)
    return [each and each.value for each in found]


EPOCHS = "for epoch in range(start, 3):\n"
BATCHES = " for batch in range(2):\n  update()\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"{EPOCHS}{BATCHES} save()", [1, 2, 3]),
        (f"{EPOCHS} save()\n{BATCHES}", [1, 2]),
        (f"{EPOCHS}{BATCHES}  save()", [0, 0, 1, 1, 2, 2]),
        (f"{EPOCHS} while True:\n  update()\n  save()\n  break", [0, 1, 2]),
        (f"def train():\n{BATCHES} save()\n{EPOCHS} train()", [1, 2, 3]),
        (f"for epoch in iter(range(start + 1, 3)):\n{BATCHES} save()", [1, 2]),
        (f"{EPOCHS}{BATCHES}save()", [None]),
        (f"for epoch in range(start, 3, 2):\n{BATCHES} save()", [None, None]),
        (f"first = start\nfor epoch in range(first, 1):\n{BATCHES} save()", [None]),
    ],
)
def test_a_resume_starts_with_the_first_epoch_that_is_not_over(tmp_path, source, expected):
    assert starts(tmp_path, source) == expected


def test_reading_the_epoch_keeps_no_local_alive(tmp_path):
    source = """
        import weakref
        def main():
            tensor = {1}
            reference = weakref.ref(tensor)
            for epoch in range(start, 1):
                update()
                save()
            del tensor
            assert reference() is None
        main()
    """
    assert starts(tmp_path, source) == [1]
