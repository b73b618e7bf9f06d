"""Find equal rows, and tell copies of one observation from rows that are equal by chance."""

import math
from fractions import Fraction

import numpy as np

from skot._arrays import Array, Matrix, iter_row_slices, to_dense

_COLLISION_SAMPLE_SIZE = 2000
_MIN_COLLISION_COUNT = 0.1  # expected copies of a row by chance, from which rows count as discrete
_MAX_MULTIPLE = 50_000  # of one observation's weight, in the least weight


def find_distinct_rows(weight: Array, *tables: Matrix) -> tuple[Array, Array]:
    """Return the index and total weight of each distinct row of positive weight.

    Stochastic training on these rows treats a weight as so many repeats.
    """
    index, is_new = sort_equal_rows(weight > 0, *tables)
    if is_new.all():
        return index, weight[index]
    starts = np.flatnonzero(is_new)
    return index[starts], np.add.reduceat(weight[index], starts)


def sort_equal_rows(is_kept: Array, *tables: Matrix) -> tuple[Array, Array]:
    """Return the kept rows' indices, and a mask of those that differ from the previous one.

    They are sorted by a fixed generic projection, in which equal rows, and almost surely no others,
    tie. That order survives permuting the rows, and shifting or rescaling a column.
    """
    tables = tuple(table for table in tables if table.shape[1])
    key, rng = np.zeros(len(is_kept)), np.random.default_rng(0)
    for table in tables:
        kept = table if is_kept.all() else table[np.flatnonzero(is_kept)]
        low, high = (to_dense(item).ravel().astype(float) for item in (kept.min(0), kept.max(0)))
        direction = rng.uniform(1, 2, len(low)) / np.where(high > low, high - low, 1)
        if not isinstance(table, np.ndarray):
            key += table @ direction
            continue
        for rows in iter_row_slices(len(table), 8 * len(low)):
            # Unlike BLAS, einsum rounds a row in the same way wherever it stands.
            key[rows] += np.einsum("ij,j->i", np.subtract(table[rows], low, order="C"), direction)
    key[~is_kept] = np.inf
    index = key.argsort()[: np.count_nonzero(is_kept)]
    key.sort()
    is_new = np.r_[True, key[1 : len(index)] != key[: len(index) - 1]]
    tied = np.flatnonzero(~is_new)
    for rows in iter_row_slices(len(tied), sum(table.shape[1] for table in tables)):
        this, previous = index[tied[rows]], index[tied[rows] - 1]
        is_new[tied[rows]] = np.any([np.ravel((t[this] != t[previous]).sum(1)) for t in tables], 0)
    return index, is_new


def has_chance_duplicates(distinct_rows: Array, *tables: Matrix) -> bool:
    """Return whether independent columns with these rows' values would often give equal rows."""
    if sum(table.shape[1] for table in tables) == 1:
        return True
    rows = distinct_rows[:: -(-len(distinct_rows) // _COLLISION_SAMPLE_SIZE)]
    expected_count, pair_count = float(len(distinct_rows)), max(len(rows) * (len(rows) - 1), 1)
    for table in (table[rows] for table in tables):
        for columns in iter_row_slices(table.shape[1], len(rows)):
            for column in to_dense(table[:, columns]).T:
                counts = np.unique_counts(column).counts
                expected_count *= int(counts @ (counts - 1)) / pair_count
                if expected_count < _MIN_COLLISION_COUNT:
                    return False
    return True


def find_common_divisor(weight: Array) -> float | None:
    """Return the weight of one observation, if the positive weights are multiples of one."""
    ratios = weight / weight.min()
    smallest = np.unique(ratios)[:20]
    multiple = math.lcm(
        *(Fraction(r).limit_denominator(_MAX_MULTIPLE).denominator for r in smallest)
    )
    if multiple > _MAX_MULTIPLE:
        return None
    counts = multiple * ratios
    return weight.min() / multiple if np.allclose(counts, np.round(counts), 1e-9, 0) else None
