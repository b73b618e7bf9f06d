"""Tables and single columns, in whatever form users hold them."""

import datetime
from collections import Counter
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import narwhals.dependencies as nwd
import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, check_array

from skot._arrays import Array, Matrix, UserData
from skot._table.annotated import AnnotatedMatrix, is_anndata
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
    values: Matrix  # the columns to move
    conditions: dict[int, Condition]  # by their index among the conditions; some may be lacking


def as_table(
    X: UserData, name: str, conditions: UserData = None, accept_sparse: bool = False
) -> UserData:
    """Return a DataFrame as it is, an AnnData as a table, and anything else as a 2-D matrix."""
    if accept_sparse and is_anndata(X):
        X = AnnotatedMatrix.from_anndata(X, conditions)
    labels = get_column_labels(X)
    if labels is not None and 0 not in X.shape:
        if repeated := [label for label, count in Counter(labels).items() if count > 1]:
            raise ValueError(f"{name} has repeated column names: {repeated}. Make them unique.")
        if nwd.is_into_dataframe(X) or not hasattr(X, "__arrow_c_stream__"):
            return X
        return nw.from_arrow(X, backend="pyarrow").to_native()
    check_unmasked(X, name)
    X = convert_tensor(X)
    is_array = hasattr(X, "__array__") or isinstance(X, list | tuple) or sparse.issparse(X)
    if not is_array or is_anndata(X):
        raise TypeError(
            f"{name} must be a table, such as an array or a DataFrame; got {type(X).__name__}."
        )
    if isinstance(X, list | tuple):
        array = np.array(X, object) if conditions is not None else np.asarray(X)
        X = np.array(X, object) if array.dtype.kind == "U" else array
    return check_array(
        X, accept_sparse and "csr", dtype=None, ensure_all_finite=False, input_name=name
    )


def as_series(column: UserData) -> "nw.Series | None":
    series = nw.from_native(column, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def is_categorical_dtype(column: UserData) -> bool:
    series = as_series(column)
    return series is not None and series.dtype in (nw.Categorical, nw.Enum)


def get_column(X: UserData, index: int) -> UserData:
    if isinstance(X, AnnotatedMatrix):
        count = X.matrix.shape[1]
        return get_column(X.matrix, index) if index < count else X.annotations[index - count]
    if sparse.issparse(X):
        return X[:, [index]].toarray()[:, 0]
    return _safe_indexing(X, index, axis=1)


def select_columns(X: UserData, order: list[int]) -> UserData:
    X = X.matrix if isinstance(X, AnnotatedMatrix) else X
    return X if order == list(range(X.shape[1])) else _safe_indexing(X, order, axis=1)


def convert_to_labels(column: UserData) -> Array:
    """Return builtin objects that name the values, with None where they are missing."""
    if (series := as_series(column)) is not None:
        column = series.to_list()
    return _convert_object_keys(np.fromiter(column, object), True)


def read_condition(column: UserData, name: str) -> Condition:
    """Numbers and times are continuous. Everything else is a category."""
    is_declared = is_categorical_dtype(column)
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
        if all(
            isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)
            for value in distinct
        ):
            return raw.astype(np.float64)
        if all(isinstance(value, datetime.date | np.datetime64) for value in distinct):
            seconds = {value: _convert_to_epoch_seconds(value) for value in distinct}
            return np.array([seconds[value] for value in raw.tolist()])
        if all(isinstance(value, datetime.timedelta | np.timedelta64) for value in distinct):
            return _convert_to_seconds(raw.astype("m8[us]"))
    keys = {value: _convert_to_label(value) for value in distinct}
    return np.array([keys.get(value) for value in raw.tolist()], object)


def _convert_to_label(value: object) -> object:
    """A builtin that names the category, since a saved model holds it. None if it is missing."""
    if isinstance(value, np.number | np.str_ | np.bool_):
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
