"""Find replicates and near duplicates, which must stay on one side of a validation split.

Around a point of a smooth m-dimensional density, k·m·log(r_{k+1} / r_k) is a standard exponential
variable, where r_k is the distance to the k-th neighbour. A far larger value shows that the first
k neighbours are no independent draws.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from skot._arrays import Array
from skot._table.sample import find_unique_conditions, renumber_groups

_MAX_GROUP_SIZE, _MIN_GROUP_COUNT = 32, 40  # fewer and larger clusters are the modes of a density
_MIN_GAP_SCORE = 7  # exceeded by chance around about 3% of the rows
_MIN_DISTANCE_RATIO = 1.5  # across the gap; a clumpy density has many smaller gaps
_MIN_GROUPED_FRACTION = 0.25  # of the rows
_PROBE_ROWS, _MAX_ROW_COUNT = 200, 50_000  # a network cannot memorise a larger sample
_MIN_DISTINCT_VALUES = 33  # in a column, or else equal values are no evidence


def find_replicate_groups(conditions: Array, values: Array) -> Array | None:
    """Return each row's group, numbered by first occurrence; None if the rows are independent.

    Rows are replicates if their numeric conditions are nearly equal, or else their values are.
    """
    if not 2 * _MIN_GROUP_COUNT <= len(values) <= _MAX_ROW_COUNT:
        return None
    is_continuous = _count_distinct_values(conditions) >= _MIN_DISTINCT_VALUES
    conditions, discrete = conditions[:, is_continuous], conditions[:, ~is_continuous]
    # Evenly spaced values of one condition are codes or days, whose own effects are to be learned.
    if conditions.shape[1] == 1:
        gaps = np.diff(np.unique(conditions))
        if len(np.unique((gaps / gaps.min()).round(3))) < len(gaps) / 2:
            conditions = conditions[:, :0]
    if conditions.size and (group := _link_neighbors(conditions)) is not None:
        # Rows that differ in a discrete condition are no replicates.
        return renumber_groups(find_unique_conditions(np.c_[group, discrete])[1])
    values = values[:, _count_distinct_values(values) > len(values) / 2]
    return _link_neighbors(np.c_[conditions, values]) if values.size else None


def _count_distinct_values(table: Array) -> Array:
    return 1 + np.count_nonzero(np.diff(np.sort(table, 0), axis=0), axis=0)


def _link_neighbors(table: Array) -> Array | None:
    from sklearn.neighbors import NearestNeighbors

    row_count = len(table)
    table = (table - table.mean(0, np.float64)) / table.std(0, np.float64)
    neighbor_count = int(np.clip(2 * row_count // _MIN_GROUP_COUNT, 8, _MAX_GROUP_SIZE))
    search = NearestNeighbors(n_neighbors=neighbor_count + 1, algorithm="brute").fit(table)

    def measure_gaps(rows: Array) -> tuple[Array, Array]:
        distance, neighbors = search.kneighbors(rows)
        log_distance = np.log(distance[:, 1:] + 1e-6)
        return np.diff(log_distance) * np.arange(1, neighbor_count), neighbors

    gaps, _ = measure_gaps(table[:: max(1, row_count // _PROBE_ROWS)])
    # The far neighbours give the intrinsic dimension.
    dimension = min(
        table.shape[1], np.log(2) / max(np.median(gaps[:, neighbor_count // 2 :]), 1e-9)
    )

    def compute_group_sizes(gaps: Array) -> Array:
        is_wide = gaps > np.log(_MIN_DISTANCE_RATIO) * np.arange(1, neighbor_count)
        scores = dimension * gaps * is_wide
        return np.where(scores.max(1) > _MIN_GAP_SCORE, scores.argmax(1) + 2, 0)

    if np.mean(compute_group_sizes(gaps) > 0) < _MIN_GROUPED_FRACTION:
        return None
    gaps, neighbors = measure_gaps(table)
    size = compute_group_sizes(gaps)
    rows, rank = np.nonzero(np.arange(neighbor_count + 1) < size[:, None])
    graph = csr_array((np.ones(len(rows)), (rows, neighbors[rows, rank])), (row_count, row_count))
    # Mutual links alone, so that an isolated row does not join two groups.
    group_count, group = connected_components(graph.multiply(graph.T), directed=False)
    is_plausible = _MIN_GROUP_COUNT <= group_count < (1 - _MIN_GROUPED_FRACTION / 2) * row_count
    return group if is_plausible and np.bincount(group).max() <= 2 * _MAX_GROUP_SIZE else None
