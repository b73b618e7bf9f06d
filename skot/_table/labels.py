"""Categorical columns that are transported, as the codes of ordered labels."""

from collections.abc import Hashable
from dataclasses import replace
from numbers import Real

import narwhals.stable.v2 as nw
import numpy as np

from skot._arrays import Array, UserData
from skot._table.containers import (
    convert_to_labels,
    get_column,
    get_column_kind,
    read_condition,
    read_labels,
    sort_labels,
)
from skot._table.layout import MAX_CATEGORIES, Layout
from skot._table.sample import select_row_subset

_MIN_ROWS_PER_LABEL, _FEW_LABELS = 2, 50  # a column with fewer rows a label holds identifiers
_MAX_ROW_COUNT = 20_000  # estimate the labels' order


def learn_labels(layout: Layout, tables: list[UserData], name: str = "X") -> Layout:
    """Find the first table's categorical columns, and their labels in all the tables."""
    X, labels = tables[0], dict[int, list[Hashable]]()
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        return replace(layout, kinds=[get_column_kind(X[:1, 0])] * layout.n_features)
    columns = [get_column(X, j) for j in range(layout.n_features)]
    kinds = [get_column_kind(column) for column in columns]
    for j in layout.positions:
        if (
            not kinds[j]
            and not (
                condition := read_condition(
                    columns[j], f"The condition {layout.get_column_label(j)} of {name}"
                )
            ).is_categorical
        ):
            kinds[j] = (
                "duration"
                if condition.raw.dtype.kind == "m"
                else "time"
                if condition.is_time
                else "float"
            )
    for index, j in enumerate(layout.movable):
        description = f"{layout.get_column_label(j)} of {name}"
        if (own := read_labels(columns[j], description)) is None:
            continue
        distinct = set(own.tolist())
        for other in tables[1:]:
            where = layout.locate_columns(other, "the target")
            distinct |= set(convert_to_labels(get_column(other, where[j])).tolist())
        distinct.discard(None)
        limit = min(MAX_CATEGORIES, max(_FEW_LABELS, len(own) // _MIN_ROWS_PER_LABEL))
        if len(distinct) > limit:
            raise ValueError(
                f"{description} has {len(distinct):,} distinct labels, and the limit for "
                f"{len(own):,} "
                f"rows is {limit}. Drop the column, group its labels, or convert it to numbers."
            )
        declared = []
        if kinds[j] == "ordered":
            categories = nw.from_native(columns[j], series_only=True).cat.get_categories()
            declared = [
                label for label in convert_to_labels(categories.to_numpy()) if label in distinct
            ]
        labels[index] = declared + sort_labels(distinct.difference(declared))
    return replace(layout, kinds=kinds, labels=labels)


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
        has_order = layout.kinds[layout.movable[j]] == "ordered" or all(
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
