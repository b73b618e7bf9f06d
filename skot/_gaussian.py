"""The optimal map between two Gaussians, and covariances that are safe to build it from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, qr

from skot._arrays import Array

# Even the first leaves a trace of the samples' difference, which splits a column's ties.
_INTENSITIES = (0.99, 0.6, 0.3, 0.1, 0.03, 0.01, 0.003, 0.0)  # of the prior, in the order tried
_RANK_RTOL = 1e-12  # of the largest eigenvalue of a correlation matrix: below this it is rounding
_PRIOR_FLOOR = 1e-3  # of each variance, so that the prior is positive definite
_NULL_SPACE_VARIANCE_RATIO = (
    0.01  # of the target's variance, so that the map stretches a flat source tenfold
)


class GaussianMap(NamedTuple):
    """The map is PPᵀ and its inverse QQᵀ, with Pᵀ·source·P = Qᵀ·target·Q = diag(variances)."""

    P: Array
    Q: Array
    variances: Array


class Covariances(NamedTuple):
    source: Array
    target: Array


class Shrinkage(NamedTuple):
    """How far both covariances move towards their pooled correlations."""

    intensity: float
    pooled_scales: bool  # or else each sample keeps its own variances

    @property
    def is_total(self) -> bool:
        """Whether the covariances become all but equal, and the map a shift."""
        return self.pooled_scales and self.intensity == _INTENSITIES[0]


def compute_gaussian_map(source: Array, target: Array) -> GaussianMap:
    """Work from Cholesky factors, which keeps columns of very different scales accurate."""
    source_root, target_root = np.linalg.cholesky(source), np.linalg.cholesky(target)
    left, variances, right = np.linalg.svd(source_root.T @ target_root)
    # Choose the singular vectors' signs, so that rounding cannot flip a latent axis.
    generic = np.random.default_rng(0).uniform(1, 2, len(variances))
    scale = np.sign(right @ generic) / np.sqrt(variances)
    return GaussianMap(target_root @ right.T * scale, source_root @ left * scale, variances)


def find_varying_axes(covariance: Array) -> Array:
    """The axes of the columns that vary, by falling scale.

    That order keeps the small singular values of `compute_gaussian_map` accurate.
    """
    variance = covariance.diagonal()
    order = np.argsort(-variance, kind="stable")[: np.count_nonzero(variance)]
    return np.eye(len(variance))[:, order]


def compute_affine_span(covariance: Array) -> Array:
    """An orthonormal basis of the directions in which a sample varies, by falling scale.

    Ranks are judged on correlations, so that a column in small units is not taken for flat.
    """
    axes = find_varying_axes(covariance)
    if axes.shape[1] == 0:
        return axes
    varying = axes.T @ covariance @ axes
    scale = np.sqrt(varying.diagonal())
    values, vectors = np.linalg.eigh(varying / np.outer(scale, scale))
    varies = values > _RANK_RTOL * values[-1]
    if varies.all():
        return axes
    root = scale[:, None] * vectors[:, varies] * np.sqrt(values[varies])
    return axes @ qr(root, mode="economic", pivoting=True)[0]


def regularize_null_space(covariances: Covariances, source_span: Array) -> Covariances:
    """Give a flat source a little variance off its span, or the map would be vertical there."""
    source, target = covariances
    if source_span.shape[1] == len(source):
        return covariances
    off_span = np.eye(len(source)) - source_span @ source_span.T
    null_space_variance = _NULL_SPACE_VARIANCE_RATIO * min(1, source.trace() / target.trace())
    return Covariances(source + null_space_variance * off_span @ target @ off_span, target)


def shrink_covariances(
    covariances: Covariances, shrinkage: Shrinkage, whole: Covariances
) -> Covariances:
    """Shrink the covariances of some rows. Those of the `whole` samples set a floor."""
    source_variance, target_variance = whole.source.diagonal(), whole.target.diagonal()
    is_constant = source_variance <= _RANK_RTOL**2 * target_variance
    floors = np.where(is_constant, target_variance, source_variance), target_variance
    variances = [cov.diagonal() + _PRIOR_FLOOR * floor for cov, floor in zip(covariances, floors)]
    if shrinkage.pooled_scales:
        variances = [(variances[0] + variances[1]) / 2] * 2

    units = [np.outer(np.sqrt(variance), np.sqrt(variance)) for variance in variances]
    correlation = (covariances.source / units[0] + covariances.target / units[1]) / 2
    prior = correlation + _PRIOR_FLOOR * np.eye(len(correlation))
    intensity = shrinkage.intensity
    return Covariances(
        *((1 - intensity) * cov + intensity * prior * unit for cov, unit in zip(covariances, units))
    )


def choose_shrinkage(whole: Covariances, first: Covariances, second: Covariances) -> Shrinkage:
    """Choose the shrinkage of two covariances by two-fold cross-validation.

    With few rows most of their difference is noise, and the map between them is worse than the
    identity. The Gaussian likelihood sets how far they may go, since it gives small columns an
    equal influence. Within that, the semi-dual chooses.
    """

    def compute_validation_loss(
        loss: Callable[[Covariances, Covariances], float], option: Shrinkage
    ) -> float:
        folds = (first, second), (second, first)
        return sum(
            loss(shrink_covariances(training, option, whole), validation)
            for training, validation in folds
        )

    def find_best_shrinkage(
        loss: Callable[[Covariances, Covariances], float],
        max_intensity: float,
        kinds: Sequence[bool],
    ) -> Shrinkage:
        paths = [
            [Shrinkage(intensity, kind) for intensity in _INTENSITIES if intensity <= max_intensity]
            for kind in kinds
        ]
        minima = [
            _find_first_minimum(partial(compute_validation_loss, loss), path) for path in paths
        ]
        return min(minima, key=lambda result: result[0])[1]

    limit = find_best_shrinkage(_compute_gaussian_deviance, 1.0, (True, False))
    if limit.intensity == 0:
        return limit
    return find_best_shrinkage(
        _compute_semi_dual, limit.intensity, (True, False) if limit.pooled_scales else (False,)
    )


def _find_first_minimum(
    loss: Callable[[Shrinkage], float], path: list[Shrinkage]
) -> tuple[float, Shrinkage]:
    """Follow the path until the loss rises: each step costs several decompositions."""
    min_loss, best = loss(path[0]), path[0]
    for option in path[1:]:
        value = loss(option)
        if not value < min_loss:
            break
        min_loss, best = value, option
    return min_loss, best


def _try_cholesky(covariance: Array) -> Array | None:
    """The upper factor; None if the matrix is singular to rounding."""
    factor, failed = lapack.dpotrf(covariance)
    is_singular = failed or (factor.diagonal() ** 2 < _RANK_RTOL * covariance.diagonal()).any()
    return None if is_singular else factor


def _compute_gaussian_deviance(estimates: Covariances, others: Covariances) -> float:
    """Twice the negative Gaussian log-likelihood of other rows."""
    total = 0.0
    for estimate, other in zip(estimates, others):
        factor = _try_cholesky(estimate)
        if factor is None:
            return np.inf
        upper = lapack.dpotri(factor)[0]  # half of the inverse
        trace = 2 * (upper * other).sum() - upper.diagonal() @ other.diagonal()
        total += trace + 2 * np.log(factor.diagonal()).sum()
    return total


def _compute_semi_dual(estimates: Covariances, others: Covariances) -> float:
    """Twice the semi-dual of the estimates' map, on other rows."""
    if any(_try_cholesky(estimate) is None for estimate in estimates):
        return np.inf
    P, Q, _ = compute_gaussian_map(*estimates)
    return np.vdot(others.source @ P, P) + np.vdot(others.target @ Q, Q)
