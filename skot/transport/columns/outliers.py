"""Rows so far out that their squares would dominate the covariances and the loss.

If the other sample has distant rows on the same side of the same column, the two clusters are each
other's images, and stay as they are. Otherwise a source's are compressed towards its other rows,
and a target's are dropped.
"""

import warnings
from typing import NamedTuple

import numpy as np

from skot._arrays import Array, iter_columns
from skot._outliers import MAX_OUTLIER_FRACTION, MIN_DISTANCE_RATIO, find_tail_edge
from skot._table.containers import get_column
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions, group_row_indices
from skot.transport.columns.curves import Knots

_MAX_ROW_COUNT = 20_000  # estimate the tails, together with the rows beyond their range
_MIN_CATEGORY_ROWS = 20  # for a median to measure from
_MAX_MASS_RATIO = 4  # between two clusters that are each other's images
_TAIL_WIDTH = 0.01  # of the other rows' range: the length of each e-fold of a compressed tail


class Outliers(NamedTuple):
    clusters: dict[tuple[int, int], Array]  # the rows that have no image, by column and sign
    is_far: Array  # the other distant rows, which are too rare to hold out

    def compute_bulk_limits(self, values: Array) -> Array:
        """Return each column's range without its clusters; infinite on a side that has none."""
        limits = np.full((2, values.shape[1]), np.inf) * [[-1], [1]]
        for (j, sign), rows in self.clusters.items():
            limits[int(sign > 0), j] = sign * np.max(sign * np.delete(get_column(values, j), rows))
        return limits


class _Tail(NamedTuple):
    outliers: Array  # the rows of its distant cluster
    far_rows: Array  # the rows far beyond its bulk, whether or not a gap separates them
    far_mass: float


def find_outliers(samples: list[Sample], layout: Layout) -> list[Outliers]:
    """Find the outliers of one sample, or of two in view of each other."""
    tails, results = [_measure_tails(sample, layout) for sample in samples], []
    for k, sample in enumerate(samples):
        outliers = Outliers({}, np.zeros(len(sample.weight), bool))
        for key, tail in tails[k].items():
            other_mass = tails[1 - k][key].far_mass if len(samples) > 1 else 0.0
            if sample.weight[tail.outliers].sum() > _MAX_MASS_RATIO * other_mass:
                outliers.clusters[key] = tail.outliers
            elif len(tail.far_rows) < _MIN_CATEGORY_ROWS:
                outliers.is_far[tail.far_rows] = True
        results.append(outliers)
    return results


def drop_outliers(
    sample: Sample, outliers: Outliers, layout: Layout, name: str
) -> tuple[Sample, Array]:
    """Drop the smallest clusters, up to a limit in all. Returns the mask `is_far` too."""
    is_dropped, counts = np.zeros(len(sample.weight), bool), []
    limit = max(MAX_OUTLIER_FRACTION, 1.5 / len(is_dropped))
    for (j, _), rows in sorted(outliers.clusters.items(), key=lambda item: len(item[1])):
        if sample.weight[np.union1d(rows, np.flatnonzero(is_dropped))].sum() <= limit:
            is_dropped[rows] = True
            counts.append(f"{len(rows)} in {layout.get_column_label(layout.movable[j])}")
    if not counts:
        return sample, outliers.is_far
    warnings.warn(
        f'fit dropped distant rows of {name}: {", ".join(counts)}. Set metric="rank" to keep them.',
        stacklevel=2,
    )
    # The other rows get the order that they would have had alone.
    kept = canonicalize_sample(sample._replace(validation=outliers.is_far).take(~is_dropped))
    return kept._replace(validation=np.zeros_like(kept.validation)), kept.validation


def make_tail_knots(column: Array, limits: Array, unit: float) -> Knots:
    """Return a curve that is a line within `limits`, and an exponential beyond them."""
    lower, upper = max(limits[0], column.min()), min(limits[1], column.max())
    width = _TAIL_WIDTH * ((upper - lower) or np.ptp(column))
    # A distance of width·expm1(t) becomes width·t.
    below, above = (
        np.arange(2 + np.log1p(distance / width) if distance else 1)
        for distance in (lower - column.min(), column.max() - upper)
    )
    x = np.r_[lower - width * below[::-1], upper + width * above]
    y = np.r_[lower - width * np.expm1(below[::-1]), upper + width * np.expm1(above)]
    slope, (x, first) = np.exp(np.r_[below[::-1], above]), np.unique(x, return_index=True)
    return Knots(x / unit, y[first], np.linspace(0, 1, len(x)), unit * slope[first])


def compress_tails(column: Array, knots: Knots) -> Array:
    """Invert the curve of `make_tail_knots`: exactly on the line, and nearly beyond it."""
    return np.interp(column, knots.y, knots.x)


def _measure_tails(sample: Sample, layout: Layout) -> dict[tuple[int, int], _Tail]:
    """Return each tail, by its column and sign. A category may lie anywhere."""
    cells, cell = find_unique_conditions(sample.conditions[:, layout.categorical])
    is_measured = np.bincount(cell)[cell] >= _MIN_CATEGORY_ROWS
    medians = np.zeros((len(cells), sample.values.shape[1]))
    for k, rows in enumerate(group_row_indices(cell, len(cells))):
        if len(rows) >= _MIN_CATEGORY_ROWS:
            head = sample.take(rows[: _MAX_ROW_COUNT // 4]).select_dense_rows()
            medians[k] = np.median(head.values, axis=0)

    tails, none = {}, np.zeros(0, int)
    for j, column in enumerate(iter_columns(sample.values)):
        offsets = (column - medians[cell, j]) * is_measured
        head = offsets[:_MAX_ROW_COUNT]
        probed = np.r_[head, offsets[(offsets < head.min()) | (offsets > head.max())]]
        for sign in 1, -1:
            edge, cluster_size = find_tail_edge(tail := sign * probed)
            limit = MIN_DISTANCE_RATIO * min(edge, np.quantile(tail, 0.995, method="lower"))
            if j in layout.label_columns or not 0 < limit < tail.max():
                tails[j, sign] = _Tail(none, none, 0.0)
                continue
            far_rows = np.flatnonzero(sign * offsets > limit)
            is_outlier = sign * offsets > MIN_DISTANCE_RATIO * edge
            outliers = np.flatnonzero(is_outlier) if cluster_size else none
            tails[j, sign] = _Tail(outliers, far_rows, sample.weight[far_rows].sum())
    return tails
