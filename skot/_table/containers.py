"""Tables and single columns, in whatever form users hold them."""

import datetime
from collections import Counter
from collections.abc import Iterable
from numbers import Number, Real
from typing import Any, NamedTuple

import narwhals.dependencies as nwd
import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import _safe_indexing, check_array

from skot._arrays import Array, UserData
from skot._validation import check_unmasked, convert_tensor, get_column_labels


class Condition(NamedTuple):
    raw: Array  # as it goes back out
    keys: Array  # floats for numbers and times, or builtin objects for categories

    @property
    def is_categorical(self) -> bool:
        return self.keys.dtype == object

    @property
    def categories(self) -> Array:
        """The keys under which to look the column up, if the fit took it for categories."""
        if self.is_categorical:
            return self.keys
        return self.raw if self.raw.dtype.kind in "iuf" else _convert_object_keys(self.raw, True)

    @property
    def is_time(self) -> bool:
        return self.raw.dtype.kind in "Mm" or not isinstance(self.raw[0], Real)

    def fits_dtype(self, dtype: np.dtype) -> bool:
        """Whether an array of this dtype holds the column unchanged."""
        if dtype.kind == "O" or self.is_categorical or self.is_time:
            return dtype.kind == "O"
        with np.errstate(all="ignore"):
            return bool((self.raw.astype(dtype).astype(self.raw.dtype) == self.raw).all())


class Table(NamedTuple):
    values: Array  # the columns to move
    conditions: dict[int, Condition]  # by their index among the conditions; some may be lacking


def as_table(X: UserData, name: str, has_conditions: bool = False) -> UserData:
    """Return a DataFrame as it is, and anything else as a 2-D array of numbers or objects."""
    labels = get_column_labels(X)
    if labels is not None and 0 not in X.shape:
        if repeated := [label for label, count in Counter(labels).items() if count > 1]:
            raise ValueError(f"{name} has repeated column names: {repeated}. Make them unique.")
        if nwd.is_into_dataframe(X) or not hasattr(X, "__arrow_c_stream__"):
            return X
        return nw.from_arrow(X, backend="pyarrow").to_native()
    check_unmasked(X, name)
    X = convert_tensor(X)
    if isinstance(X, list | tuple):
        array = np.array(X, object) if has_conditions else np.asarray(X)
        X = np.array(X, object) if array.dtype.kind == "U" else array
    return check_array(X, dtype=None, ensure_all_finite=False, input_name=name)


def get_column_kind(column: UserData) -> str:
    """Return "integer", "boolean", "category", "ordered", "float", or "" for any other dtype."""
    series = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return {"i": "integer", "u": "integer", "b": "boolean", "f": "float"}.get(
            np.asarray(column).dtype.kind, ""
        )
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum):
        return "ordered" if nw.is_ordered_categorical(series) else "category"
    if dtype == nw.Boolean:
        return "boolean"
    return "integer" if dtype.is_integer() else "float" if dtype.is_numeric() else ""


def get_column(X: UserData, index: int) -> UserData:
    return _safe_indexing(X, index, axis=1)


def convert_to_labels(column: UserData) -> Array:
    """Return builtin objects that name the values, with None where they are missing."""
    if isinstance(series := nw.from_native(column, series_only=True, pass_through=True), nw.Series):
        column = series.to_list()
    return _convert_object_keys(np.fromiter(column, object), True)


def read_labels(column: UserData, name: str) -> Array | None:
    """Return a transported column's labels, with None where missing; None if it holds numbers."""
    kind = get_column_kind(column)
    if kind in ("integer", "boolean", "float"):
        return None
    raw = np.asarray(column)
    if raw.dtype.kind in "Mmc" and not kind:
        raise ValueError(
            f"{name} has dtype {raw.dtype}; expected real numbers or labels. Times may be "
            "conditions."
        )
    labels = convert_to_labels(column)
    is_number = {isinstance(value, Number | np.bool_) for value in raw[labels != None].tolist()}  # noqa: E711
    if not kind and len(is_number) > 1:
        example = next(value for value in labels if isinstance(value, str))
        raise ValueError(
            f"{name} mixes numbers with strings such as {example!r}; expected one kind. Use NaN "
            "for a missing value."
        )
    return labels if kind or False in is_number else None


def read_condition(column: UserData, name: str) -> Condition:
    """Numbers and times are continuous. Everything else is a category."""
    is_declared = get_column_kind(column) in ("category", "ordered")
    raw = np.asarray(column)
    if raw.dtype.kind == "c":
        raise ValueError(f"{name} must hold real numbers, times or categories; got {raw.dtype}.")
    if raw.dtype.kind in "iufMm" and not is_declared:
        keys = raw.astype(np.float64) if raw.dtype.kind in "iuf" else _convert_to_seconds(raw)
    elif raw.dtype.kind in "Mm":
        keys = _convert_object_keys(raw.astype(str), is_declared)
        keys[np.isnat(raw)] = None
    else:
        raw = raw.astype(object)
        keys = _convert_object_keys(raw, is_declared)
    if (None in set(keys.tolist())) if keys.dtype == object else not np.isfinite(keys).all():
        raise ValueError(f"{name} has missing values (NaN or None) or infinities.")
    return Condition(raw, keys)


def _convert_object_keys(raw: Array, is_declared: bool) -> Array:
    try:
        distinct = set(raw.tolist())
    except TypeError as error:
        raise TypeError(f"Each argument must be a string or a number: {error}.") from error
    if not is_declared:
        if all(isinstance(value, Real) and not isinstance(value, bool) for value in distinct):
            return raw.astype(np.float64)
        if all(isinstance(value, datetime.date | np.datetime64) for value in distinct):
            seconds = {value: _convert_to_epoch_seconds(value) for value in distinct}
            return np.array([seconds[value] for value in raw.tolist()])
    keys = {value: _convert_to_label(value) for value in distinct}
    return np.array([keys.get(value) for value in raw.tolist()], object)


def _convert_to_label(value: object) -> object:
    """A builtin that names the category, since a saved model holds it. None if it is missing."""
    if isinstance(value, np.number | np.str_):
        value = value.item()
    if isinstance(value, str | bytes):
        return value
    if value is None or str(value) in ("nan", "NaT", "<NA>"):
        return None
    return value if isinstance(value, Real) else str(value)


def _convert_to_epoch_seconds(time: datetime.date | np.datetime64) -> float:
    if time != time:  # not a time
        return np.nan
    if isinstance(time, datetime.datetime) and time.tzinfo is not None:
        return time.timestamp()
    return float(_convert_to_seconds(np.array(time, "datetime64[us]")))


def _convert_to_seconds(times: Array) -> Array:
    spans = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
    return spans / np.timedelta64(1, "s")


def sort_labels(labels: Iterable[Any]) -> list[Any]:
    """Return numbers in order, and then strings."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))
