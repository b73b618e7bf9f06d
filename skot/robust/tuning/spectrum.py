"""The principal axes of the movable features, which set the range of useful values of rho."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from skot._arrays import Array, Matrix, to_dense
from skot.robust.linear.factorization import (
    compute_graded_svd,
    compute_gram_root,
    compute_scaled_pseudo_inverse,
)
from skot.robust.linear.features import Features, compute_gram

_RANK_RTOL = 1e-13  # of the largest eigenvalue: `eigh` gives smaller ones no correct digits
_MAX_VARIANCE_RATIO = 1e5  # between columns; beyond it, small columns come near that limit
_MAX_EFFECTIVE_RATIO = 1e16


class Spectrum(NamedTuple):
    """The eigenpairs of the movable columns' covariance, after projecting the free columns out."""

    variances: Array
    axes: Array  # in the space of the columns; if X is wide, the rows' principal components
    is_wide: bool


def compute_spectrum(features: Features) -> Spectrum:
    weight, k = features.weight, features.movable_count
    free = to_dense(features.columns[:, k:])
    free_inverse = compute_scaled_pseudo_inverse(compute_gram(free, weight))
    has_mixed_scales = len(features.variances) > 0 and (
        features.variances.max() > _MAX_VARIANCE_RATIO * np.median(features.variances)
        or (
            k < len(weight)
            and features.variances.max() > _MAX_VARIANCE_RATIO * features.variances.min()
        )
    )
    if k < len(weight):
        cross = features.gram[k:, :k]
        moments = features.gram[:k, :k] - cross.T @ free_inverse @ cross
        varies = moments.diagonal() > _RANK_RTOL * features.gram.diagonal()[:k]
        moments *= np.outer(varies, varies)
        if has_mixed_scales and moments.any():
            values, axes = compute_graded_svd(compute_gram_root(moments)[0])
            return Spectrum(values**2, axes.T, False)
        return Spectrum(*_compute_positive_eigenpairs(moments), False)

    root = np.sqrt(weight)[:, None]
    movable, scaled = features.columns[:, :k], free * root
    if has_mixed_scales:
        rows = _compress_columns(movable, features.variances[:k]) * root
        rows -= scaled @ (free_inverse @ (scaled.T @ rows))
        values, axes = compute_graded_svd(rows)
        return Spectrum(values**2, rows @ axes.T / root, True)
    kernel = to_dense(movable @ movable.T) * root * root.T
    for _ in range(2):  # project the free columns out on both sides
        kernel = (kernel - scaled @ (free_inverse @ (scaled.T @ kernel))).T
    variances, vectors = _compute_positive_eigenpairs(kernel)
    return Spectrum(variances, vectors * np.sqrt(variances) / root, True)


def _compress_columns(columns: Matrix, variances: Array) -> Array:
    """Return dense columns with the same kernel, except that none is over 1e8 times the median.

    A larger column is as good as unpenalised, and its rounding would hide the others.
    """
    median = np.median(variances[variances > 0])
    is_large = variances > _MAX_VARIANCE_RATIO * median
    factor = np.sqrt(np.minimum(1, _MAX_EFFECTIVE_RATIO * median / variances[is_large]))
    small = columns[:, ~is_large]
    if sparse.issparse(small):
        values, vectors = _compute_positive_eigenpairs(to_dense(small @ small.T))
        small = vectors * np.sqrt(values)
    return np.hstack([to_dense(columns[:, is_large]) * factor, small])


def list_log_candidates(variances: Array, above: float, below: float, spacing: float) -> Array:
    """Return descending logarithms from `above` decades over each variance to `below` under it.

    A strength in a gap of the spectrum gives the same fit as one at the gap's edge.
    """
    logs = np.sort(np.log10(variances))
    grid = np.arange(logs[-1] + above, logs[0] - below - spacing, -spacing)
    nearest_above = logs[np.searchsorted(logs, grid - above - 1e-9).clip(max=len(logs) - 1)]
    return grid[nearest_above - grid < below + spacing]


def _compute_positive_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > _RANK_RTOL * values.max(initial=1e-300)
    return values[kept], vectors[:, kept]
