"""The libraries' values come back from a snapshot's JSON as they were, and their changes show."""

import datetime
import decimal
import fractions
import json
import uuid

import numpy as np
import pandas as pd
import pytest
import torch

from mendrun.probe.loops.snapshots.state.tensors import TensorTable, inline
from mendrun.probe.loops.snapshots.state.values import CannotSnapshot, decode, encode
from mendrun.probe.loops.snapshots.state.walk import Slot, signature

MOMENT = datetime.datetime(2026, 1, 2, 3, 4, 5, 678, datetime.timezone.utc)
MIXED = pd.DataFrame(
    {
        "loss": np.float32([0.1, np.nan]),
        "text": ["a", None],
        "count": pd.array([1, None], "Int64"),
        "kind": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
        "when": pd.to_datetime([MOMENT, None]),
        "took": pd.to_timedelta([1, 2], "s"),
        "lists": [[1, 2], [3, 4]],
        7: [True, False],
    }
)
FRAMES = {
    "mixed": MIXED,
    "no rows": pd.DataFrame(columns=["epoch", "loss"]),
    "no columns": pd.DataFrame(index=[3, 4]),
    "repeated labels": pd.concat([MIXED[["loss", "loss"]]] * 2),
    "two levels": MIXED.set_index(["text", "when"]),
    "grouped": MIXED.groupby(7).agg({"loss": ["min", "max"]}),
    "reversed": MIXED[::-1],
}


def through_json(value):
    return decode(json.loads(json.dumps(encode(value, inline))), TensorTable().get)


def signature_of(value):
    return signature(Slot(("module a", "frame"), "long", value, None, False))


@pytest.mark.parametrize(
    "value",
    [
        *(MOMENT, MOMENT.date(), MOMENT.time(), datetime.timedelta(-1, 2, 3), 1 / 3 - 2j),
        *(decimal.Decimal("0.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), torch.device("cpu")),
        *(np.str_(""), np.datetime64("2026-01"), pd.Timestamp(MOMENT), pd.Timedelta(5), pd.NA),
        *(pd.NaT, np.array([["a", None], [1.5, (1, 2)]], object)),
    ],
    ids=repr,
)
def test_a_value_comes_back(value):
    assert repr(through_json(value)) == repr(value)


def test_no_other_class_is_made():
    with pytest.raises(ValueError, match="unknown class"):
        decode({"library": ["builtins.print", "hello"]}, None)


@pytest.mark.parametrize("name", FRAMES)
def test_a_dataframe_comes_back(name):
    pd.testing.assert_frame_equal(through_json(FRAMES[name]), FRAMES[name], check_exact=True)
    assert signature_of(FRAMES[name].copy()) == signature_of(FRAMES[name])


@pytest.mark.parametrize("column", MIXED)
def test_a_series_comes_back_and_a_change_of_one_cell_shows(column):
    pd.testing.assert_series_equal(through_json(MIXED[column]), MIXED[column], check_exact=True)
    changed = MIXED.copy()
    changed.at[1, column] = "other" if column == "lists" else MIXED.at[0, column]
    assert signature_of(changed) != signature_of(MIXED)


def test_a_column_that_cannot_be_made_again_is_refused():
    with pytest.raises(CannotSnapshot, match="it holds a Period"):
        through_json(pd.Series(pd.period_range("2026-01", periods=2, freq="M")))
