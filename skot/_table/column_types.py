"""What a column holds, so that it can be read as floats and written back as it came."""

import datetime
from dataclasses import dataclass, field, replace
from numbers import Integral, Number
from typing import Any, Literal, Self, TypeAlias

import narwhals.dependencies as nwd
import narwhals.stable.v2 as nw
import numpy as np

from skot._arrays import Array, UserData
from skot._table.containers import as_series, convert_to_labels, is_categorical_dtype

Kind: TypeAlias = Literal[
    "float", "integer", "boolean", "time", "date", "duration", "label", "category", "ordered"
]

_TIME_UNITS = "D", "h", "m", "s", "ms", "us", "ns"
_MAX_DECIMALS = 6


@dataclass(frozen=True)
class ColumnType:
    """A "category" or an "ordered" column has a categorical dtype; other labels have none."""

    content: Kind
    dtype: str = ""  # NumPy's name for the values, or for an Arrow dictionary's indices
    pandas_dtype: str = ""
    time_zone: str | None = None
    time_unit: str = "us"  # a time is read as its count of this unit
    categories: list[Any] = field(default_factory=list)  # the user's own values
    decimals: int | None = None  # to which draws are rounded

    @classmethod
    def from_column(cls, column: UserData, name: str) -> Self:
        pandas_dtype = _get_pandas_dtype(column)
        if is_categorical_dtype(column):
            return cls(*_describe_categories(column), pandas_dtype)._add_categories(column)
        raw = read_values(column, name)
        if raw.dtype == object:
            return cls("label", "", pandas_dtype).include_column(column, name)
        series, dtype = as_series(column), str(raw.dtype)
        kind: Kind = {"b": "boolean", "i": "integer", "u": "integer", "m": "duration"}.get(
            raw.dtype.kind, "float"
        )  # type: ignore[assignment]
        if series is not None and series.dtype.is_integer():  # missing cells make it float
            kind, dtype = "integer", str(series.dtype).lower().replace("128", "64")
        elif raw.dtype.kind == "f" and np.asarray(column).dtype == object:
            kind, dtype = _describe_numbers(column)
        if raw.dtype.kind == "M":
            kind = "date" if dtype == "datetime64[D]" else "time"
        zone = _get_time_zone(column) if kind == "time" else None
        return cls(kind, dtype, pandas_dtype, zone, "D").include_column(column, name)

    @property
    def has_labels(self) -> bool:
        return self.content in ("label", "category", "ordered")

    @property
    def is_time(self) -> bool:
        return self.content in ("time", "date", "duration")

    def include_column(self, column: UserData, name: str) -> Self:
        """Return a type that also covers another column: its labels, or its finer times."""
        if self.has_labels:
            known, values = set(convert_to_labels(self.categories)), _convert_to_list(column)
            new = dict(zip(convert_to_labels(values).tolist(), values))
            added = [value for key, value in new.items() if key is not None and key not in known]
            return replace(self, categories=self.categories + added)
        if not self.is_time:
            return self
        times = self._read_times(column, name)
        times, units = times[~np.isnat(times)], _TIME_UNITS[_TIME_UNITS.index(self.time_unit) :]
        is_exact = ((times.astype(f"{times.dtype.kind}8[{u}]") == times).all() for u in units)
        return replace(self, time_unit=next((u for u, flag in zip(units, is_exact) if flag), "ns"))

    def learn_decimals(self, values: Array) -> Self:
        """Find the fewest decimals that hold all of a column's `values`."""
        dtype = np.float32 if self.dtype == "float32" else np.float64
        values = values[~np.isnan(values)].astype(np.float64)
        for decimals in range(_MAX_DECIMALS + 1):
            if (values.round(decimals).astype(dtype) == values).all():
                return replace(self, decimals=decimals)
        return self

    def read_numbers(self, column: UserData, name: str) -> Array:
        """Return a column of numbers or times as floats."""
        if self.is_time:
            times = self._read_times(column, name)
            spans = times - np.datetime64(0, "D") if times.dtype.kind == "M" else times
            return spans / np.timedelta64(1, self.time_unit)  # type: ignore[call-overload]
        raw = read_values(column, name)
        if raw.dtype.kind in "Mm":
            raise ValueError(f"{name} has dtype {raw.dtype}; expected numbers, as in fit.")
        return raw.astype(np.float64)

    def write_times(self, counts: Array) -> Array:
        """Invert `read_numbers`."""
        code = "m" if self.content == "duration" else "M"
        times = counts.astype(np.float64).round().astype(f"{code}8[{self.time_unit}]")
        return times.astype(np.result_type(times.dtype, self.dtype or times.dtype))

    def write_labels(self, keys: list[Any]) -> Array:
        """Return the user's own value of each key from `convert_to_labels`."""
        own = dict(zip(convert_to_labels(self.categories).tolist(), self.categories))
        return np.fromiter((own.get(key, key) for key in keys), object, len(keys))

    def _read_times(self, column: UserData, name: str) -> Array:
        raw, code = read_values(column, name), "m" if self.content == "duration" else "M"
        if raw.dtype.kind == "f" and np.isnan(raw).all():
            return raw.astype(f"{code}8[D]")
        if raw.dtype.kind != code:
            raise ValueError(f"{name} has dtype {raw.dtype}; expected a {self.content}, as in X.")
        return raw

    def _add_categories(self, column: UserData) -> Self:
        declared = getattr(getattr(column, "dtype", None), "categories", None)
        if hasattr(declared, "to_list"):  # pandas' categorical, or an enum of polars
            return replace(self, categories=declared.to_list())  # type: ignore[union-attr]
        if _is_arrow(column):
            chunks = _as_arrow(column).unify_dictionaries().chunks
            return replace(self, categories=chunks[0].dictionary.to_pylist())
        return self.include_column(column, "")


def read_values(column: UserData, name: str) -> Array:
    """Return a column as NumPy's numbers or times in UTC, or as objects if it holds labels."""
    series = as_series(column)
    if series is not None and series.dtype == nw.Datetime:
        unit, zone = series.dtype.time_unit, series.dtype.time_zone  # type: ignore[attr-defined]
        if zone is not None:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if (raw := series.to_numpy()).dtype != object:
            return raw.astype(f"M8[{unit}]")
    raw = np.fromiter(column, object) if isinstance(column, list) else np.asarray(column)
    if raw.dtype.kind == "c":
        raise ValueError(f"{name} has dtype {raw.dtype}; expected real numbers, times or labels.")
    if raw.dtype.kind in "biufMm":
        return raw
    raw = raw.astype(object)
    is_observed = convert_to_labels(raw) != None  # noqa: E711
    observed, types = raw[is_observed], set(map(type, raw[is_observed]))

    def holds_only(*bases: type) -> bool:
        return all(issubclass(item, bases) for item in types)

    if types and holds_only(datetime.timedelta, np.timedelta64):
        values = observed.astype("m8[us]")
    elif holds_only(Number, np.bool_):
        values = observed.astype(np.float64)
    elif holds_only(datetime.date, np.datetime64):
        has_clock = any(issubclass(item, datetime.datetime | np.datetime64) for item in types)
        values = np.array(list(map(_convert_to_utc, observed)), "M8[us]" if has_clock else "M8[D]")
    elif any(issubclass(item, Number) for item in types):
        example = next(value for value in observed if not isinstance(value, Number))
        raise ValueError(
            f"{name} mixes numbers with strings such as {example!r}; expected one kind. Use NaN "
            "for a missing value."
        )
    else:
        return raw
    result = np.full(len(raw), np.nan).astype(values.dtype)
    result[is_observed] = values
    return result


def _convert_to_utc(time: Any) -> Any:
    has_zone = getattr(time, "tzinfo", None) is not None
    return time.astimezone(datetime.UTC).replace(tzinfo=None) if has_zone else time


def _convert_to_list(column: UserData) -> list[Any]:
    series = as_series(column)
    return np.asarray(column, object).tolist() if series is None else series.to_list()


def _describe_numbers(column: UserData) -> tuple[Kind, str]:
    values = np.asarray(column)
    types = set(map(type, values[convert_to_labels(values) != None]))  # noqa: E711
    if types and types <= {bool, np.bool_}:
        return "boolean", "bool"
    is_integer = types and all(issubclass(item, Integral) for item in types)
    return ("integer", "int64") if is_integer else ("float", "float64")


def _describe_categories(column: UserData) -> tuple[Kind, str]:
    if _is_arrow(column):
        dictionary = _as_arrow(column).type
        return "ordered" if dictionary.ordered else "category", str(dictionary.index_type)
    series = as_series(column)
    return "ordered" if series is not None and nw.is_ordered_categorical(series) else "category", ""


def _is_arrow(column: UserData) -> bool:
    return nwd.is_pyarrow_chunked_array(column) or hasattr(column.dtype, "pyarrow_dtype")


def _as_arrow(column: UserData) -> UserData:
    return column.array.__arrow_array__() if nwd.is_pandas_series(column) else column


def _get_pandas_dtype(column: UserData) -> str:
    """Return a name from which pandas builds the dtype again."""
    if not nwd.is_pandas_series(column):
        return ""
    dtype, name = column.dtype, str(column.dtype)
    if name == "string":
        return f"string[{dtype.storage}]"
    if name.startswith(("decimal", "Sparse")):
        return ""
    return "utf8[pyarrow]" if name == "string[pyarrow]" else name


def _get_time_zone(column: UserData) -> str | None:
    series = as_series(column)
    if series is not None and series.dtype == nw.Datetime:
        zone = series.dtype.time_zone  # type: ignore[attr-defined]
    else:
        zones = (getattr(time, "tzinfo", None) for time in np.asarray(column))
        zone = next(filter(None, zones), None)
    # dateutil names a zone by its file.
    return None if zone is None else str(zone).split("zoneinfo/")[-1].removesuffix("')")
