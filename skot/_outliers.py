"""Find small, distant clusters in a column, such as sentinel values, but not heavy tails.

Sort one tail's distances from the center, d₁ ≥ d₂ ≥ …. If the tail is Pareto or lighter, the
scaled spacings k·log(d_k / d_{k+1}) are at most exponential variables with a common mean (Rényi's
representation), which Hill's estimator gives. A cluster ends at a spacing far beyond that mean.
"""

import numpy as np

from skot._arrays import Array

MAX_OUTLIER_FRACTION = 0.055  # of the rows, in each tail
_TAIL_FRACTION = 0.16  # of the rows estimate the tail index
_MIN_SPACING = 12  # in units of the mean spacing: an exponential exceeds it with probability 6e-6
MIN_DISTANCE_RATIO = 3  # between a cluster and the most distant row that remains
_MIN_ROW_COUNT, _NEAR_ROW_COUNT = 20, 30


def find_tail_edge(offsets: Array) -> tuple[float, int]:
    """Return the largest of the `offsets` outside any upper cluster, and that cluster's size."""
    row_count = len(offsets)
    if row_count < _MIN_ROW_COUNT:
        return float(offsets.max()), 0
    max_size = max(1, int(MAX_OUTLIER_FRACTION * row_count))
    tail_size = max(int(_TAIL_FRACTION * row_count), max_size + 4)
    tail = -np.sort(np.partition(-offsets, tail_size)[: tail_size + 1])
    if tail[-1] <= 0:  # a mostly constant column has no scale by which to judge its other values
        tail = tail[tail > 0]
        max_size = min(max_size, len(tail) // _MIN_ROW_COUNT)
    log_ratio = np.log(tail[:-1] / tail[1:])
    spacing = log_ratio * np.arange(1, len(tail))
    for size in np.flatnonzero(log_ratio[:max_size] > np.log(MIN_DISTANCE_RATIO))[::-1] + 1:
        # The index of a light tail falls outwards, so the nearest rows may give the stricter test.
        for rows in tail[size:], tail[size : size + _NEAR_ROW_COUNT]:
            # A mean of few spacings is noisy, so the critical value is that of an F distribution.
            count, hill = len(rows) - 1, np.log(rows[:-1] / rows[-1]).mean()
            if spacing[size - 1] > hill * count * np.expm1(_MIN_SPACING / count):
                return float(tail[size]), int(size)
    return float(offsets.max()), 0


def find_outlier_rows(X: Array) -> Array:
    """Return a mask of the rows that lie in a distant cluster of any column."""
    is_outlier = np.zeros(len(X), bool)
    for column in X.T:
        centered = column - np.median(column)
        for offsets in centered, -centered:
            is_outlier |= offsets > find_tail_edge(offsets)[0]
    return is_outlier
