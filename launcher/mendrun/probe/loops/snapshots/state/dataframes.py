"""Turns pandas' DataFrames and Series into lists and arrays, and back.

Many loops keep their log or their predictions in one, and no replay would show that rows are lost.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

_MOST_SAMPLED_COLUMNS = 256
_MOST_SAMPLED_NUMBERS = 2**21
_MOST_SAMPLED_OBJECTS = 1024  # of one column


def is_dataframe(value: Any) -> bool:
    """A Series counts too."""
    kind = type(value)
    return kind.__name__ in ("DataFrame", "Series") and kind is getattr(
        sys.modules.get("pandas"), kind.__name__, None
    )


def sampled_columns(frame: Any) -> Iterator[Any]:
    """Gives an array or a list for the index and each column. A large one may be a data set."""
    if frame.ndim == 2 and frame.shape[1] > _MOST_SAMPLED_COLUMNS:
        frame = frame.iloc[:, :: frame.shape[1] // _MOST_SAMPLED_COLUMNS + 1]
    for column in (frame.index, *_columns(frame)):
        values = getattr(column, "iloc", column)
        if _is_array(column):
            yield values[:: frame.size // _MOST_SAMPLED_NUMBERS | 1].to_numpy()
        else:
            yield values[:: len(frame) // _MOST_SAMPLED_OBJECTS | 1].tolist()


def to_plain(frame: Any) -> dict[str, Any]:
    """Raises TypeError for a column whose type cannot be made again."""
    names = {"name": frame.name} if frame.ndim == 1 else {"columns": _plain_index(frame.columns)}
    data = list(map(_plain_column, _columns(frame)))
    return {**names, "index": _plain_index(frame.index), "data": data}


def from_plain(plain: dict[str, Any]) -> Any:
    import pandas

    columns = list(map(_column_from, plain["data"]))
    if "name" in plain:
        frame = columns[0]
        frame.name = plain["name"]
        return frame.set_axis(_index_from(*plain["index"]))
    index = _index_from(*plain["index"])
    frame = pandas.DataFrame(dict(enumerate(columns)), index=range(len(index)))
    frame.index = index
    frame.columns = _index_from(*plain["columns"])
    return frame


def _columns(frame: Any) -> list[Any]:
    return [frame] if frame.ndim == 1 else [column for _, column in frame.items()]


def _is_array(column: Any) -> bool:
    return isinstance(column.dtype, sys.modules["numpy"].dtype) and not column.dtype.hasobject


def _plain_column(column: Any) -> Any:
    if _is_array(column):
        return column.to_numpy()
    if column.dtype.name == "category":
        values = column.array
        categories = _plain_column(values.categories)
        return {"codes": values.codes, "categories": categories, "ordered": values.ordered}
    if sys.modules["pandas"].api.types.pandas_dtype(column.dtype.name) != column.dtype:
        raise TypeError(f"{column.dtype!r} is not known by its name")
    return {"data": column.tolist(), "dtype": column.dtype.name}


def _column_from(plain: Any) -> Any:
    pandas = sys.modules["pandas"]
    if not isinstance(plain, dict):
        return pandas.Series(plain)
    if "codes" in plain:
        categories = _column_from(plain["categories"])
        kind = pandas.CategoricalDtype(pandas.Index(categories), plain["ordered"])
        return pandas.Series(pandas.Categorical.from_codes(plain["codes"], dtype=kind))
    return pandas.Series(plain["data"], dtype=plain["dtype"])


def _plain_index(index: Any) -> list[Any]:
    if isinstance(index, sys.modules["pandas"].RangeIndex):
        return [[index.name], range(index.start, index.stop, index.step)]
    levels = map(index.get_level_values, range(index.nlevels))
    return [list(index.names), list(map(_plain_column, levels))]


def _index_from(names: list[Any], levels: Any) -> Any:
    pandas = sys.modules["pandas"]
    if type(levels) is range:
        return pandas.RangeIndex(levels, name=names[0])
    columns = list(map(_column_from, levels))
    if len(columns) > 1:
        return pandas.MultiIndex.from_arrays(columns, names=names)
    return pandas.Index(columns[0], dtype=columns[0].dtype, name=names[0])
