"""Factorizations of positive semi-definite matrices whose rank does not depend on column units."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from skot._arrays import Array

RANK_TOLERANCE = 1e-14  # fifty times float64's precision

_MAX_NORM_RATIO = 1e6  # between columns, up to which the usual SVD is accurate enough


def compute_gram_root(moments: Array) -> tuple[Array, Array]:
    """Rows R with RᵀR = moments, and independent columns on which R is upper triangular."""
    scale = np.sqrt(np.maximum(moments.diagonal(), 0))
    scale[scale == 0] = 1
    factor, pivots, rank, _ = lapack.dpstrf(moments / np.outer(scale, scale), tol=RANK_TOLERANCE)
    return np.triu(factor[:rank])[:, np.argsort(pivots)] * scale, pivots[:rank] - 1


def make_cholesky_solver(matrix: Array) -> Callable[[Array], Array]:
    """Solve with a matrix that is positive definite but for rounding."""
    if len(matrix) == 0:
        return np.copy
    jitter = 0.0
    while True:
        try:
            factor = np.linalg.cholesky(matrix).T
            return lambda right: lapack.dpotrs(factor, right)[0]
        except np.linalg.LinAlgError:
            if jitter > 1:
                raise
            jitter = max(100 * jitter, 1e-15)
            matrix = matrix + np.diag(jitter * np.abs(matrix.diagonal()) + np.finfo(float).tiny)


def compute_scaled_pseudo_inverse(moments: Array) -> Array:
    """A pseudo-inverse whose rank does not depend on the units of the columns."""
    if len(moments) <= 1:  # usually the intercept alone
        return np.divide(1, moments, out=np.zeros_like(moments), where=moments > 0)
    scale = np.sqrt(np.where(moments.diagonal() > 0, moments.diagonal(), 1))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(moments / scales, rcond=1e-14 * len(moments), hermitian=True) / scales


def compute_graded_svd(matrix: Array) -> tuple[Array, Array]:
    """Return the positive singular values, and the right singular vectors as rows.

    Jacobi's method keeps the relative accuracy of small values when columns have very different
    units. The rank is that of the matrix with normalized columns.
    """
    norms = np.linalg.norm(matrix, axis=0)
    normalized = matrix / np.where(norms > 0, norms, 1)
    left, values, right = np.linalg.svd(normalized, full_matrices=False)
    kept = values > RANK_TOLERANCE * max(1, len(values) ** 0.5) * values[0]
    if not kept.any() or norms.max() < _MAX_NORM_RATIO * norms[norms > 0].min():
        _, values, right = np.linalg.svd(left[:, kept].T @ matrix, full_matrices=False)
        return values, right
    # joba=2 allows any scaling of the rows, and jobv=3 skips the second set of vectors.
    values, vectors, _, work, *_ = lapack.dgejsv(
        (left[:, kept].T @ matrix).T, joba=2, jobv=3, jobr=0
    )
    return values * work[0] / work[1], vectors.T
