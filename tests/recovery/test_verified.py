"""What `verified` means."""

from dataclasses import replace
from pathlib import Path

import pytest

from mendrun.checkpoints.verdict import State, Verdict
from mendrun.recovery.types import AttemptResult
from mendrun.recovery.verified import (
    FinalFiles,
    doubts,
    is_verified,
    success,
    unwatched_end,
    was_resumed_at_end,
)
from rescue.scripted import own_save

FINISHED = AttemptResult(last_step=40, trained=True, verified=True, saw_final_weights=True)
TORN = own_save(40, Verdict(State.BROKEN, "it is cut short"))


def test_it_takes_sound_losses_and_a_run_that_was_not_only_observed():
    assert is_verified(FINISHED, FinalFiles(), observe=False)
    assert not is_verified(FINISHED, FinalFiles(), observe=True)
    assert not is_verified(replace(FINISHED, verified=False), FinalFiles(own_save(40)), False)


@pytest.mark.parametrize(
    ("save", "expected"), [(None, False), (own_save(39), False), (own_save(40), True)]
)
def test_a_sound_save_of_the_last_step_stands_in_for_the_final_weights(save, expected):
    unseen = replace(FINISHED, saw_final_weights=False)
    assert is_verified(unseen, FinalFiles(save), observe=False) == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (FinalFiles(TORN), "its last save, /out/40, cannot be used: it is cut short"),
        (FinalFiles(TORN, {Path("/out/40"): "it is empty"}), "its last save"),
        (FinalFiles(unusable={Path("/out/ema.pt"): "it has NaN"}), "ema.pt cannot be used"),
        (FinalFiles(loaded_copy=Path("/run/held/a.pt")), "mendrun's copy of a checkpoint"),
    ],
)
def test_a_bad_file_is_named_once_and_rules_it_out(files, words):
    (doubt,) = doubts(files)
    assert words in doubt and not is_verified(FINISHED, files, observe=False)


def test_an_attempt_without_a_step_must_have_loaded_the_last_one():
    assert was_resumed_at_end(own_save(40), has_read=True, reached=40)
    assert not was_resumed_at_end(own_save(30), has_read=True, reached=40)
    assert not was_resumed_at_end(own_save(40), has_read=False, reached=40)
    assert not was_resumed_at_end(TORN, has_read=True, reached=40)
    assert not was_resumed_at_end(None, has_read=False, reached=0)


def test_the_last_line_names_each_known_cause_once():
    stop = success(True, ["crash", "unknown", "hang", "crash", None], has_difference=False)
    assert (stop.code, stop.verified) == (0, True)
    assert stop.explanation == (
        "The job finished on attempt 5, after crash and hang; its loss and weights are finite."
    )
    text = success(False, [None], has_difference=True).explanation
    assert text.startswith("The job finished; mendrun could not") and "not exactly" in text


@pytest.mark.parametrize(("status", "code"), [(0, 0), (3, 3), (-9, 137), (None, 1)])
def test_an_unwatched_run_keeps_its_status_and_is_never_verified(status, code):
    stop = unwatched_end(AttemptResult(), status)
    assert (stop.code, stop.verified) == (code, False)
