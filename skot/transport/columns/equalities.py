"""Linear equalities that every row of a sample satisfies, such as proportions that sum to 1."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from skot._arrays import Array, has_nan
from skot._table.column_types import ColumnType
from skot._table.sample import Sample

_TOLERANCE = 1e-5  # of the residual, in the columns' standard deviations: above float32 rounding
_MAX_STEP = 0.03  # standard deviations; an equality of coarser columns must be exact
_MAX_ROW_COUNT = 5000


class Equality(NamedTuple):
    columns: list[int]
    coef: Array
    total: float


def find_equalities(sample: Sample) -> list[Equality]:
    """Return a basis in which each equality has a column that no other one has."""
    sample = (
        sample.take(np.flatnonzero(~np.isnan(sample.values).any(1)))
        if has_nan(sample.values)
        else sample
    )
    # Few rows always span a subspace, and a large sample's d × d matrix is not affordable.
    if len(sample.weight) <= 2 * sample.values.shape[1] or sample.is_large:
        return []
    values = sample.subsample_rows(_MAX_ROW_COUNT).values
    varying = np.flatnonzero(np.ptp(values, axis=0) > 0)
    if len(varying) < 2:
        return []
    values = values[:, varying]
    mean, std = values.mean(0), values.std(0)
    standard = (values - mean) / std
    variances, axes = np.linalg.eigh(standard.T @ standard / len(values))
    step = np.array([_find_rounding_step(column) for column in values.T]) / std
    step[step > _MAX_STEP] = 0
    # Rounding adds a variance of step²/12 to each column.
    tolerance = np.maximum(np.sqrt(step**2 @ axes**2 / 6), _TOLERANCE)
    null = axes[:, variances < tolerance**2].T
    if len(null) == 0:
        return []
    pivots = qr(null, mode="r", pivoting=True)[1][: len(null)]
    equalities, noise = [], tolerance[variances < tolerance**2].max()
    for pivot, row in zip(pivots, np.linalg.solve(null[:, pivots], null)):
        used = np.flatnonzero(np.abs(row) > 10 * noise)
        coef = row[used] * std[pivot] / std[used]
        is_integer = np.abs(coef - coef.round()) < max(1e-6, noise - _TOLERANCE) * np.abs(coef)
        coef = np.where(is_integer, coef.round(), coef)
        residual = sample.values[:, varying[used]] @ coef
        if np.ptp(residual) < (100 * _TOLERANCE + np.abs(row) @ step) * std[pivot]:
            equalities.append(Equality(varying[used].tolist(), coef, float(np.median(residual))))
    return equalities


def _find_rounding_step(column: Array) -> float:
    """Return the last decimal of a rounded column. Integers are taken to be exact."""
    decimals = ColumnType("float").learn_decimals(column).decimals
    return 10.0**-decimals if decimals else 0.0
