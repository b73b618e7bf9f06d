"""Rows so far out that their squares would dominate the covariances and the loss.

Their mass hardly moves the optimal map of the others, so they are dropped. But if the other
sample has far rows on the same side of the same column, they are each other's partners and stay.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from skot._arrays import Array, map_rows
from skot._outliers import MAX_OUTLIER_FRACTION, MIN_DISTANCE_RATIO, find_tail_edge
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions, group_row_indices

_MAX_ROW_COUNT = 20_000  # estimate the tails, together with the rows beyond their range
_MIN_CATEGORY_ROWS = 20  # for a median to measure from
_MAX_MASS_RATIO = 4  # between two clusters that are each other's counterparts


class FilteredSample(NamedTuple):
    sample: Sample
    is_far: Array  # the rows that stay, though far out: too rare to hold out
    dropped_counts: dict[int, int]  # by column


class _Tail(NamedTuple):
    outliers: Array  # the rows of its distant cluster
    far_rows: Array  # the rows far beyond its bulk, whether or not a gap separates them
    far_mass: float


def remove_outliers(samples: list[Sample], layout: Layout) -> list[FilteredSample]:
    """Clean canonical samples, each in view of the other."""
    tails = [_measure_tails(sample, layout) for sample in samples]
    cleaned = []
    for k, sample in enumerate(samples):
        row_count, counts = len(sample.weight), dict[int, int]()
        is_dropped, is_far = np.zeros((2, row_count), bool)
        for key, tail in tails[k].items():
            mass = sample.weight[tail.outliers].sum()
            other_mass = tails[1 - k][key].far_mass if len(samples) > 1 else 0.0
            is_small = mass <= max(2 * MAX_OUTLIER_FRACTION, 3 / row_count)
            if is_small and mass > _MAX_MASS_RATIO * other_mass:
                is_dropped[tail.outliers] = True
                counts[key[0]] = counts.get(key[0], 0) + len(tail.outliers)
            elif len(tail.far_rows) < _MIN_CATEGORY_ROWS:
                is_far[tail.far_rows] = True
        if counts:  # in the order that the other rows would have had alone
            kept = sample._replace(validation=is_far).take(~is_dropped)
            sample = canonicalize_sample(kept)
            sample, is_far = (
                sample._replace(validation=np.zeros_like(sample.validation)),
                sample.validation,
            )
        cleaned.append(FilteredSample(sample, is_far, counts))
    return cleaned


def _measure_tails(sample: Sample, layout: Layout) -> dict[tuple[int, int], _Tail]:
    """Return each tail, by its column and sign. A category may lie anywhere."""
    cells, cell = find_unique_conditions(sample.conditions[:, layout.categorical])
    is_measured = np.bincount(cell)[cell] >= _MIN_CATEGORY_ROWS
    medians = np.zeros((len(cells), sample.values.shape[1]))
    for k, rows in enumerate(group_row_indices(cell, len(cells))):
        if len(rows) >= _MIN_CATEGORY_ROWS:
            medians[k] = np.median(sample.values[rows[: _MAX_ROW_COUNT // 4]], axis=0)

    def compute_offsets(rows: Array | slice) -> Array:
        return (sample.values[rows] - medians[cell[rows]]) * is_measured[rows, None]

    head = compute_offsets(slice(_MAX_ROW_COUNT))
    low, high = head.min(0), head.max(0)
    is_extreme = map_rows(
        lambda rows: ((part := compute_offsets(rows)) != np.clip(part, low, high)).any(1),
        *sample.values.shape,
    )
    offsets = np.vstack([head, compute_offsets(np.flatnonzero(is_extreme))]).T.copy()

    tails = {}
    for j, sign in product(range(len(offsets)), (1, -1)):
        column, none = sign * offsets[j], np.zeros(0, int)
        edge, cluster_size = find_tail_edge(column)
        limit = MIN_DISTANCE_RATIO * min(edge, np.quantile(column, 0.995, method="lower"))
        if j in layout.label_columns or not 0 < limit < column.max():
            tails[j, sign] = _Tail(none, none, 0.0)
            continue
        column = sign * (sample.values[:, j] - medians[cell, j]) * is_measured
        far_rows = np.flatnonzero(column > limit)
        outliers = np.flatnonzero(column > MIN_DISTANCE_RATIO * edge) if cluster_size else none
        tails[j, sign] = _Tail(outliers, far_rows, sample.weight[far_rows].sum())
    return tails
