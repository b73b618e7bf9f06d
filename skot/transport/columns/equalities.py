"""Linear equalities that every row of a sample satisfies, such as proportions that sum to 1."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from skot._arrays import Array
from skot._table.sample import Sample

_TOLERANCE = 1e-5  # of the residual, in the columns' standard deviations: above float32 rounding
_MAX_ROW_COUNT = 5000


class Equality(NamedTuple):
    columns: list[int]
    coef: Array
    total: float


def find_equalities(sample: Sample) -> list[Equality]:
    """Return a basis in which each equality has a column that no other one has."""
    values = sample.subsample_rows(_MAX_ROW_COUNT).values
    varying = np.flatnonzero(np.ptp(values, axis=0) > 0)
    if len(values) <= 2 * len(varying) or len(varying) < 2:  # few rows always span a subspace
        return []
    mean, std = values[:, varying].mean(0), values[:, varying].std(0)
    standard = (values[:, varying] - mean) / std
    variances, axes = np.linalg.eigh(standard.T @ standard / len(values))
    null = axes[:, variances < _TOLERANCE**2].T
    if len(null) == 0:
        return []
    pivots = qr(null, mode="r", pivoting=True)[1][: len(null)]
    equalities = []
    for pivot, row in zip(pivots, np.linalg.solve(null[:, pivots], null)):
        used = np.flatnonzero(np.abs(row) > 10 * _TOLERANCE)
        coef = row[used] * std[pivot] / std[used]
        coef = np.where(np.abs(coef - coef.round()) < 1e-6 * np.abs(coef), coef.round(), coef)
        residual = sample.values[:, varying[used]] @ coef
        if np.ptp(residual) < 100 * _TOLERANCE * std[pivot]:
            equalities.append(Equality(varying[used].tolist(), coef, float(np.median(residual))))
    return equalities
