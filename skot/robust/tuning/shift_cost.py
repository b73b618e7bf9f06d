"""The transport cost, learned from unlabelled rows of the deployment domain.

Let Δ be the move of the Gaussian optimal map from X to those rows, and S = mean(ΔΔᵀ). Moves along
S are made cheap for the adversary, so that the model learns not to rely on those directions.
"""

import warnings

import numpy as np
from scipy.stats import iqr

from skot import _gaussian
from skot._arrays import Array, compute_column_means
from skot._gaussian import Covariances
from skot._outliers import find_outlier_rows
from skot._table.equal_rows import find_distinct_rows
from skot.robust.cost import LowRankCostFactor
from skot.robust.linear.features import compute_gram

MAX_RANK = 4096  # the lesser of the columns and both samples' rows, whose cube is the time
_FLOOR = 0.01  # of S's mean eigenvalue is added in every direction
SHIFT_FRACTION = 0.1  # of coefᵀ·S·coef is added to the error that chooses rho

_MAX_STD_RATIO, _MAX_SHIFT = 2, 5  # between the samples' columns, before a warning on scaling

_TEST_ROWS, _N_PERMUTATIONS = 400, 300  # a side; a shift must beat every permutation
_TEST_RIDGE = (
    0.01  # of the mean variance, so that the test sees low-variance directions but not rounding
)


def estimate_shift_cost(X: Array, weight: Array, Z: Array) -> LowRankCostFactor:
    """If the samples do not clearly differ, every direction costs the same."""
    feature_count = X.shape[1]
    if min(feature_count, len(X) + len(Z)) > MAX_RANK:
        raise ValueError(
            f"X_target needs the features, or both samples' rows, to be at most {MAX_RANK:,}; "
            f"got {feature_count:,} and {len(X) + len(Z):,}. Reduce the features first, as with "
            "PCA."
        )
    samples = [_shuffle_distinct_rows(X, weight), _shuffle_distinct_rows(Z, np.ones(len(Z)))]
    means = [compute_column_means(*sample) for sample in samples]
    shift, weights = means[1] - means[0], [weight for _, weight in samples]
    rows = [values - mean for (values, _), mean in zip(samples, means)]

    # Everything happens in the span of the rows, which is small if they are few.
    if sum(map(len, rows)) < feature_count:
        _, values, span = np.linalg.svd(np.vstack([*rows, shift]), full_matrices=False)
        span = span[values > 1e-10 * values[0]].T
    else:
        spread = np.diag(sum(w @ values**2 for values, w in zip(rows, weights)) + shift**2)
        span = _gaussian.find_varying_axes(spread)
    rows, shift = [values @ span for values in rows], shift @ span
    if span.shape[1] == 0 or not _test_sample_difference([rows[0], rows[1] + shift], weights):
        return LowRankCostFactor(np.zeros((feature_count, 0)), np.zeros(0), 1.0)

    moment = np.outer(shift, shift)
    if min(map(len, rows)) >= 4:  # enough to split in halves
        moment += _compute_linear_displacement_moment(rows, weights, floor=1e-8 * shift**2)
    variances, axes = np.linalg.eigh(moment)
    floor = _FLOOR * moment.trace() / feature_count
    if floor == 0:
        return LowRankCostFactor(np.zeros((feature_count, 0)), np.zeros(0), 1.0)
    kept = variances > 1e-9 * floor
    return LowRankCostFactor(span @ axes[:, kept], variances[kept], float(floor))


def warn_if_unscaled(X: Array, Z: Array) -> None:
    """Warn if X is exactly a scaler's output, and the scale of Z is very different."""
    varies = np.ptp(X, axis=0) > 0
    if not varies.any() or len(Z) < 2:
        return
    X, Z = X[:, varies], Z[:, varies]
    scales = X.std(0), np.abs(X).max(0), iqr(X, axis=0)
    if not any(np.median(np.abs(scale - 1)) < 1e-6 for scale in scales):
        return
    ratio = np.median(np.abs(np.log(np.maximum(Z.std(0), 1e-300) / scales[0])))
    shift = np.median(np.abs(Z.mean(0) - X.mean(0)) / scales[0])
    if ratio > np.log(_MAX_STD_RATIO) or shift > _MAX_SHIFT:
        warnings.warn(
            "X looks scaled and X_target does not: their columns' standard deviations differ "
            f"by a median factor of {np.exp(ratio):.3g}, and their means by {shift:.3g} "
            "standard deviations. "
            "Both must have the same preprocessing. In a Pipeline, set "
            "transform_input=['X_target'].",
            stacklevel=4,
        )


def _shuffle_distinct_rows(X: Array, weight: Array) -> tuple[Array, Array]:
    index, total = find_distinct_rows(weight, X)
    is_inlier = ~find_outlier_rows(X[index])  # a sentinel value would dominate the moments
    if is_inlier.any():
        index, total = index[is_inlier], total[is_inlier]
    order = np.random.default_rng(0).permutation(len(index))
    return X[index[order]], total[order] / total.sum()


def _compute_linear_displacement_moment(
    rows: list[Array], weights: list[Array], floor: Array
) -> Array:
    """The second moment of the moves that the map's linear part makes."""

    def compute_covariances(part: slice) -> Covariances:
        return Covariances(
            *(compute_gram(x[part], w[part] / w[part].sum()) for x, w in zip(rows, weights))
        )

    whole = compute_covariances(slice(None))
    # A column may be constant in either sample.
    variance = np.maximum(whole.source.diagonal(), whole.target.diagonal()) + floor
    scales = Covariances(np.diag(variance), np.diag(variance))
    halves = compute_covariances(slice(0, None, 2)), compute_covariances(slice(1, None, 2))
    shrinkage = _gaussian.choose_shrinkage(scales, *halves)
    P = _gaussian.compute_gaussian_map(*_gaussian.shrink_covariances(whole, shrinkage, scales)).P
    move = P @ P.T - np.eye(len(P))
    return move @ whole.source @ move


def _test_sample_difference(rows: list[Array], weights: list[Array]) -> bool:
    """A permutation test on the means and on the second moments, in whitened coordinates."""
    pooled = np.vstack([values[:_TEST_ROWS] for values in rows])
    weight = np.concatenate([w[:_TEST_ROWS] / w[:_TEST_ROWS].mean() for w in weights])
    pooled = pooled - pooled.mean(0)
    std = pooled.std(0)
    left, values, _ = np.linalg.svd(pooled / np.where(std > 0, std, 1), full_matrices=False)
    if not values.any():
        return False
    kernel = left * (values**2 / (values**2 + _TEST_RIDGE * np.mean(values**2))) @ left.T
    is_target = np.arange(len(pooled)) >= min(len(rows[0]), _TEST_ROWS)
    splits = np.random.default_rng(0).permuted(np.tile(is_target, (_N_PERMUTATIONS, 1)), axis=1)
    splits = np.vstack([is_target, splits])
    contrast = (
        splits * weight / (splits @ weight)[:, None]
        - ~splits * weight / (~splits @ weight)[:, None]
    )

    plain = pooled @ pooled.T
    for matrix in kernel, kernel**2, plain, plain**2:
        np.fill_diagonal(matrix := matrix.copy(), 0)
        distances = (contrast @ matrix * contrast).sum(1)
        if distances[0] > distances[1:].max():
            return True
    return False
