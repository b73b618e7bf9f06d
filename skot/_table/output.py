"""Write transported values and their conditions as an array or a DataFrame."""

from collections.abc import Hashable
from numbers import Real
from typing import Literal, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from skot._arrays import Array, UserData
from skot._table.containers import Table, sort_labels
from skot._table.layout import Layout

Library: TypeAlias = Literal["pandas", "polars"]


def decode_columns(layout: Layout, table: Table, has_labels: bool) -> dict[int, Array]:
    """Return each output column by its index in X, with labels in place of their codes."""
    columns = dict(zip(layout.movable, table.values.T))
    for index, labels in layout.labels.items() if has_labels else ():
        is_numeric = all(isinstance(label, Real) for label in labels)
        choices = np.array([*labels, np.nan], float if is_numeric else object)
        codes = np.clip(table.values[:, index].round(), 0, len(labels) - 1)
        columns[layout.movable[index]] = choices[np.nan_to_num(codes, nan=-1).astype(int)]
    return dict(
        sorted(
            (
                columns | {layout.positions[k]: item.raw for k, item in table.conditions.items()}
            ).items()
        )
    )


def write_array(layout: Layout, table: Table, has_labels: bool) -> Array:
    """Return an array, in a dtype that keeps the labels and the conditions as they are."""
    if not table.conditions and not (has_labels and layout.labels):
        return table.values
    columns = decode_columns(layout, table, has_labels)
    has_objects = any(columns[j].dtype == object for j in layout.movable)
    dtype = next(
        dtype
        for dtype in (
            *(() if has_objects else (table.values.dtype, np.dtype(np.float64))),
            np.dtype(object),
        )
        if all(column.fits_dtype(dtype) for column in table.conditions.values())
    )
    array = np.empty((len(table.values), len(columns)), dtype)
    for index, column in enumerate(columns.values()):
        # NumPy would turn an array of nanoseconds into integers.
        array[:, index] = list(column) if column.dtype.kind in "Mm" else column
    return array


def write_frame(
    layout: Layout, table: Table, has_labels: bool, library: Library, X: UserData = None
) -> UserData:
    """Return a DataFrame, with the index and the conditions of X, or else with `fit`'s dtypes."""
    columns, movable = decode_columns(layout, table, has_labels), layout.movable
    original = nw.from_native(X, eager_only=True, pass_through=True)
    is_copy = isinstance(original, nw.DataFrame) and original.implementation.value == library
    names: list[UserData] = layout.names or [f"x{j}" for j in range(layout.n_features)]
    if is_copy:
        names = original.columns
    elif library == "polars":
        names = list(map(str, names))

    series = {}
    for j in [] if is_copy else columns.keys() & layout.positions:
        # A condition's levels name times and intervals by strings, so its own values serve.
        levels = (
            list(dict.fromkeys(columns[j].tolist()))
            if layout.kinds[j] in ("category", "ordered")
            else []
        )
        series[j] = _make_series(
            columns[j], "category" if levels else layout.kinds[j], levels, False, library
        )
    for index, j in enumerate(movable):
        # The target of `transform` need not hold integers where X does.
        kind = layout.kinds[j] if has_labels and (X is None or layout.kinds[j] != "integer") else ""
        series[j] = _make_series(
            columns[j], kind, layout.labels.get(index, []), index in layout.nan_columns, library
        )
    named = [series[j].alias(names[j]) for j in sorted(series)]
    if is_copy:
        return original[:, list(columns)].with_columns(named).to_native()
    return nw.concat([item.to_frame() for item in named], how="horizontal").to_native()


def _make_series(
    values: Array, kind: str, labels: list[Hashable], is_nullable: bool, library: Library
) -> UserData:
    """Return a column with a dtype of its `kind`, if its values allow that."""
    is_missing = values != values
    dtype = {"boolean": bool, "integer": np.int64, "category": np.int64, "ordered": np.int64}.get(
        kind
    )
    if values.dtype.kind == "f" and dtype is not None:
        converted = np.nan_to_num(values).astype(dtype)
        values = converted if (is_missing | (converted == values)).all() else values
    data: UserData = values
    is_nullable |= bool(is_missing.any())
    if values.dtype == object or (
        is_nullable and (library == "polars" or values.dtype.kind in "bi")
    ):
        data = np.where(is_missing, np.array(None), values).tolist()
    is_categorical = kind in ("category", "ordered") and bool(labels)

    if library == "pandas":
        import pandas as pd  # type: ignore[import-untyped]

        if is_categorical:
            is_ordered = kind == "ordered"
            data = pd.Categorical(data, labels if is_ordered else sort_labels(labels), is_ordered)
        elif is_nullable and values.dtype.kind in "bi":
            data = pd.array(data, "boolean" if values.dtype == bool else "Int64")
        return nw.from_native(pd.Series(data), series_only=True)
    series = nw.new_series("", data, backend=library)
    if is_categorical and series.dtype == nw.String:
        return series.cast(
            nw.Enum(list(map(str, labels))) if kind == "ordered" else nw.Categorical()
        )
    return series
