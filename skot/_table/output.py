"""Write transported values and their conditions as an array or a DataFrame."""

from numbers import Real
from typing import Literal, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skot._arrays import Array, Matrix, UserData, to_dense
from skot._table.column_types import ColumnType, read_values
from skot._table.containers import Condition, Table, convert_to_labels
from skot._table.layout import Layout

Library: TypeAlias = Literal["pandas", "polars"]


def decode_columns(layout: Layout, values: Array, is_typed: bool) -> dict[int, Array]:
    """Return each transported column by its index in X, with its labels or times if `is_typed`."""
    columns = dict(zip(layout.movable, values.T))
    for index, (j, column) in enumerate(columns.items()) if is_typed else ():
        if (labels := layout.labels.get(index)) is not None:
            codes = np.nan_to_num(np.clip(column.round(), 0, len(labels) - 1), nan=-1)
            columns[j] = layout.types[j].write_labels([*labels, np.nan])[codes.astype(int)]
        elif layout.types[j].is_time:
            columns[j] = layout.types[j].write_times(column)
    return columns


def write_array(layout: Layout, table: Table, is_typed: bool) -> Matrix:
    """Return an array, in a dtype that keeps the labels, times and conditions as they are."""
    is_typed = is_typed and bool(layout.special_columns)
    if not (table.conditions or is_typed):
        return table.values
    if sparse.issparse(table.values):
        return _append_sparse_conditions(layout, table)
    columns = decode_columns(layout, table.values, is_typed)
    is_numeric = not is_typed or all(
        layout.types[layout.movable[index]].has_labels
        and all(isinstance(key, Real) and abs(key) < 2**53 for key in layout.labels[index])
        for index in layout.special_columns
    )
    dtype = next(
        dtype
        for dtype in (*((table.values.dtype, np.float64) if is_numeric else ()), object)
        if all(column.fits_dtype(np.dtype(dtype)) for column in table.conditions.values())
    )
    columns |= {layout.positions[k]: item.raw for k, item in table.conditions.items()}
    array = np.empty((len(table.values), len(columns)), dtype)
    for index, (_, column) in enumerate(sorted(columns.items())):
        # NumPy would turn an array of nanoseconds into integers.
        array[:, index] = list(column) if column.dtype.kind in "Mm" else column
    return array


def _append_sparse_conditions(layout: Layout, table: Table) -> Matrix:
    for k, condition in table.conditions.items():
        if not condition.fits_dtype(np.dtype(np.float64)):
            raise ValueError(
                f"A sparse output cannot hold the condition {layout.get_label(k)}, which is not "
                "numeric. Set keep_conditions=False."
            )
    columns = np.column_stack([item.raw for item in table.conditions.values()]).astype(np.float64)
    order = np.argsort([*layout.movable, *(layout.positions[k] for k in table.conditions)])
    return sparse.hstack([table.values, columns], format="csr")[:, order]


def write_frame(
    layout: Layout, table: Table, is_typed: bool, library: Library, X: UserData = None
) -> UserData:
    """Return a DataFrame with the dtypes of `fit`, and with the index and conditions of any X."""
    original = nw.from_native(X, eager_only=True, pass_through=True)
    is_copy = isinstance(original, nw.DataFrame) and original.implementation.value == library
    names: list[UserData] = layout.names or [f"x{j}" for j in range(layout.n_features)]
    if is_copy:
        names = original.columns
    elif library == "polars":
        names = list(map(str, names))

    columns = decode_columns(layout, to_dense(table.values), is_typed)
    types = list(layout.types)
    for j in () if is_typed else columns:
        types[j] = ColumnType("float")
    for k, condition in () if is_copy else table.conditions.items():
        j = layout.positions[k]
        columns[j] = _decode_condition(types[j], condition)
    make_series = _make_pandas_series if library == "pandas" else _make_polars_series
    nullable = {layout.movable[index] for index in layout.nan_columns}
    series = [
        nw.from_native(
            make_series(*_cast_numbers(columns[j], types[j]), j in nullable), series_only=True
        ).alias(names[j])
        for j in sorted(columns)
    ]
    if is_copy:
        kept = sorted([*columns, *(layout.positions[k] for k in table.conditions)])
        return original[:, kept].with_columns(series).to_native()
    return nw.concat([item.to_frame() for item in series], how="horizontal").to_native()


def _decode_condition(column_type: ColumnType, condition: Condition) -> Array:
    if column_type.has_labels:
        return column_type.write_labels(condition.categories.tolist())
    values = read_values(condition.raw, "conditions")
    return values.astype(column_type.dtype or values.dtype) if column_type.is_time else values


def _cast_numbers(values: Array, column_type: ColumnType) -> tuple[Array, Array, ColumnType]:
    """Return the values in the column's dtype, a mask of the missing ones, and their type.

    The target may hold fractions, or a wider range than X does. The type then widens.
    """
    is_missing = values != values
    if column_type.content == "float":
        return values.astype(column_type.dtype or values.dtype), is_missing, column_type
    if column_type.content not in ("integer", "boolean"):
        return values, is_missing, column_type
    own = column_type.dtype or {"integer": "int64", "boolean": "bool"}[column_type.content]
    for dtype in own, "int64":
        with np.errstate(invalid="ignore"):
            cast = np.where(is_missing, 0, values).astype(dtype)
        if (is_missing | (cast == values)).all():
            return cast, is_missing, column_type if dtype == own else ColumnType("integer")
    return values, is_missing, ColumnType("float")


def _make_pandas_series(
    values: Array, is_missing: Array, column_type: ColumnType, is_nullable: bool
) -> UserData:
    import pandas as pd  # type: ignore[import-untyped]

    kind, dtype = column_type.content, column_type.pandas_dtype
    if kind in ("category", "ordered"):
        categories = column_type.categories
        index = {key: k for k, key in enumerate(convert_to_labels(categories).tolist())}
        codes = [index.get(key, -1) for key in convert_to_labels(values).tolist()]
        labels = pd.Categorical.from_codes(codes, categories, kind == "ordered")
        if not dtype.endswith("[pyarrow]"):
            return pd.Series(labels)
        import pyarrow as pa  # type: ignore[import-untyped]

        value_type = dtype.split("values=")[1].split(",")[0]
        arrow_type = pa.dictionary(column_type.dtype, value_type, kind == "ordered")
        return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(labels).cast(arrow_type)))

    is_masked = values.dtype.kind in "biu" and (is_nullable or is_missing.any())
    series = pd.Series(pd.array(values) if is_masked else values).mask(is_missing)
    if column_type.time_zone is not None:
        series = series.dt.tz_localize("UTC").dt.tz_convert(column_type.time_zone)
    if kind == "date" and not dtype.startswith("datetime64"):
        series = series.dt.date
    if dtype == "object":
        return series.astype(object).mask(is_missing, None)
    is_numpy = dtype.startswith(("datetime64", "timedelta64")) or dtype == str(values.dtype)
    return series if is_numpy or not dtype else series.astype(dtype)


def _make_polars_series(
    values: Array, is_missing: Array, column_type: ColumnType, is_nullable: bool
) -> UserData:
    import polars as pl

    if column_type.has_labels:
        known = pl.Series(column_type.categories or values[~is_missing].tolist())
        series = pl.Series(np.where(is_missing, np.array(None), values).tolist(), dtype=known.dtype)
        if column_type.content == "label" or known.dtype != pl.String:
            return series
        return series.cast(pl.Enum(known) if column_type.content == "ordered" else pl.Categorical)
    if values.dtype.kind in "Mm" and column_type.content != "date":  # polars has no coarser unit
        values = values.astype(np.result_type(values.dtype, f"{values.dtype.kind}8[ms]"))
    series = pl.Series(values).scatter(np.flatnonzero(is_missing), None)
    if column_type.time_zone is None:
        return series
    return series.dt.replace_time_zone("UTC").dt.convert_time_zone(column_type.time_zone)
