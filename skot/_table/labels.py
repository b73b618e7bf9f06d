"""Find each column's type, and order the labels of those that are transported."""

from collections.abc import Hashable
from dataclasses import replace
from numbers import Real

import numpy as np

from skot._arrays import Array, UserData
from skot._table.annotated import AnnotatedMatrix
from skot._table.column_types import ColumnType
from skot._table.containers import (
    convert_to_labels,
    get_column,
    is_categorical_dtype,
    read_condition,
    sort_labels,
)
from skot._table.layout import MAX_CATEGORIES, Layout
from skot._table.sample import select_row_subset

_MIN_ROWS_PER_LABEL, _FEW_LABELS = 2, 50  # a column with fewer rows a label holds identifiers
_MAX_ROW_COUNT = 20_000  # estimate the labels' order


def learn_columns(
    layout: Layout, tables: list[UserData], name: str = "X", has_label_limit: bool = True
) -> Layout:
    """Find the types of the first table's columns, with the labels and times of all tables."""
    X, others = tables[0], [(Z, layout.locate_columns(Z, "the target")) for Z in tables[1:]]
    matrix = X.matrix if isinstance(X, AnnotatedMatrix) else X
    if getattr(getattr(matrix, "dtype", None), "kind", "O") in "biuf":
        types = [ColumnType.from_column(np.zeros(1, matrix.dtype), name)] * matrix.shape[1]
        for j in range(matrix.shape[1], layout.n_features):
            description = f"The condition {layout.get_column_label(j)} of {name}"
            types.append(_describe_condition(get_column(X, j), description))
        return replace(layout, types=types)
    types, labels, movable_index = [], dict[int, list[Hashable]](), -1
    for j in range(layout.n_features):
        column, description = get_column(X, j), f"{layout.get_column_label(j)} of {name}"
        if j in layout.positions:
            types.append(_describe_condition(column, f"The condition {description}"))
            continue
        column_type, movable_index = ColumnType.from_column(column, description), movable_index + 1
        columns = [column, *(get_column(Z, where[j]) for Z, where in others)]
        for other in columns[1:]:
            column_type = column_type.include_column(other, layout.get_column_label(j))
        if column_type.has_labels:
            labels[movable_index] = _list_labels(column_type, columns)
            if has_label_limit:
                _check_label_count(len(labels[movable_index]), len(column), description)
        types.append(column_type)
    return replace(layout, types=types, labels=labels)


def _describe_condition(column: UserData, name: str) -> ColumnType:
    """A condition's labels may mix numbers with strings."""
    is_label = read_condition(column, name).is_categorical and not is_categorical_dtype(column)
    if is_label and np.asarray(column).dtype == object:
        pandas_dtype = "object" if str(getattr(column, "dtype", "")) == "object" else ""
        if not hasattr(column, "iloc") or pandas_dtype:
            return ColumnType("label", "", pandas_dtype).include_column(column, name)
    return ColumnType.from_column(column, name)


def _check_label_count(count: int, row_count: int, name: str) -> None:
    limit = min(MAX_CATEGORIES, max(_FEW_LABELS, row_count // _MIN_ROWS_PER_LABEL))
    if count > limit:
        raise ValueError(
            f"{name} has {count:,} distinct labels, and the limit for {row_count:,} rows is "
            f"{limit}. Drop the column, group its labels, or convert it to numbers."
        )


def _list_labels(column_type: ColumnType, columns: list[UserData]) -> list[Hashable]:
    distinct = set().union(*(convert_to_labels(column).tolist() for column in columns)) - {None}
    if column_type.content != "ordered":
        return sort_labels(distinct)
    return [key for key in convert_to_labels(column_type.categories).tolist() if key in distinct]


def order_labels(layout: Layout, values: Array, weight: Array) -> Layout:
    """Order nominal labels along the direction in which they best predict the other columns.

    Adjacent codes then have similar rows, so their dependence is as near to monotone as it can be.
    """
    rows = select_row_subset(len(values), _MAX_ROW_COUNT)
    values, weight = values[rows], weight[rows] / weight[rows].sum()
    blocks = [
        1.0 * (column[:, None] == np.arange(min(len(layout.labels[j]), _FEW_LABELS)))
        if j in layout.labels
        else column[:, None]
        for j, column in enumerate(values.T)
    ]
    for k, block in enumerate(blocks):
        block = np.nan_to_num(
            block - weight @ np.nan_to_num(block) / np.maximum(weight @ np.isfinite(block), 1e-300)
        )
        blocks[k] = block / (np.sqrt(weight @ (block**2).sum(1)) or 1)
    labels = dict(layout.labels)
    for j, own in layout.labels.items():
        has_order = layout.types[layout.movable[j]].content == "ordered" or all(
            isinstance(label, Real) for label in own
        )
        if len(own) > 2 and len(blocks) > 1 and not has_order:
            members = (values[:, j, None] == np.arange(len(own))).T * weight
            root = np.sqrt(members.sum(1, keepdims=True) + 1 / len(weight))
            sums = np.hstack([members @ block for block in blocks[:j] + blocks[j + 1 :]])
            score = (np.linalg.svd(sums / root, full_matrices=False)[0][:, :1] / root)[:, 0].round(
                9
            )
            labels[j] = [
                own[k]
                for k in np.argsort(score if score[0] <= score[-1] else -score, kind="stable")
            ]
    return replace(layout, labels=labels)
