"""A Gaussian map for each category, shrunk towards the common one by the category's size.

Each category's overall scale and the shape of its covariance are shrunk apart, by empirical
Bayes: the more the categories differ beyond their noise, the more each is trusted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import polar
from scipy.special import digamma, gammainc, ndtri, polygamma

from skot._arrays import Array
from skot._gaussian import compute_gaussian_map
from skot._table.sample import Sample, compute_effective_size, group_row_indices
from skot._training import as_tensor
from skot.transport.brenier.latent_transform import CategoryTransform
from skot.transport.conditions.effects import compute_reliability

_MAX_LEADING = 64  # coordinates get a full matrix, which each point must fetch
_MAX_ENTRIES = 2**22  # in all categories' matrices
_MIN_VARIANCE = 1e-3  # of a direction in which a category is flat, as a fraction of its mean
_MIN_SCALE = 1e-8  # of the common variance


class CategoryCovariances(NamedTuple):
    """Each category's covariance, in coordinates where the common one is the identity."""

    scale: Array  # the mean variance
    shape: Array  # the covariance of the leading coordinates, divided by that


def estimate_category_covariances(
    whitened: Callable[[Array], Array], category: Array, sample: Sample, category_count: int
) -> CategoryCovariances:
    """`whitened` gives some rows' residuals in those coordinates."""
    feature_count = whitened(np.arange(1)).shape[1]
    identity = np.eye(_count_leading_coordinates(feature_count, category_count))
    log_scale, shape = np.zeros(category_count), np.tile(identity, (category_count, 1, 1))
    scale_noise, shape_noise = np.full((2, category_count), np.inf)

    weight = sample.weight
    for k, rows in enumerate(group_row_indices(category, category_count)):
        if len(rows) < 2 or feature_count == 0:
            continue
        group = np.unique(sample.group[rows], return_inverse=True)[1]
        if (row_count := compute_effective_size(np.bincount(group, weight[rows]))) < 1.5:
            continue
        points, fraction = whitened(rows), weight[rows] / weight[rows].sum()
        lengths = (points**2).mean(1)
        scale = max(fraction @ lengths, _MIN_SCALE)
        log_scale[k] = np.log(scale)
        scale_noise[k] = max(fraction @ (lengths / scale - 1) ** 2, 2 / feature_count) / (
            row_count - 1
        )

        leading = points[:, : len(identity)] / np.sqrt(scale)
        shape[k] = leading.T * fraction @ leading
        fourth = fraction @ (leading**2).sum(1) ** 2 - (shape[k] ** 2).sum()
        shape_noise[k] = max(fourth, identity.size + len(identity) - 2, 1e-9) / (row_count - 1)

    scale = np.exp(_shrink_log_variances(log_scale, scale_noise))
    reliability = compute_reliability(
        ((shape - identity) ** 2).sum((1, 2)), shape_noise, identity.size
    )[:, None]
    variances, axes = np.linalg.eigh(shape)
    # Mixing with the identity alone would inflate a small variance, however well it is known.
    prior = reliability * np.sqrt(np.maximum(variances, 0)) + 1 - reliability
    variances = np.maximum(reliability * variances + (1 - reliability) * prior, _MIN_VARIANCE)
    return CategoryCovariances(scale, axes * variances[:, None] @ axes.mT)


def _shrink_log_variances(log_variance: Array, noise: Array) -> Array:
    """Each is the logarithm of a gamma variable, whose lower tail is long if its rows are few."""
    is_measured = np.isfinite(noise)
    shape = 1 / np.where(is_measured, noise, 1)
    unbiased = (log_variance - digamma(shape) + np.log(shape)) * is_measured
    noise = np.where(is_measured, polygamma(1, shape), np.inf)
    score = ndtri(gammainc(shape, shape * np.exp(log_variance)))
    squared_distance = np.minimum(unbiased**2, score**2 * polygamma(1, shape))
    return compute_reliability(squared_distance, noise, 1) * unbiased


def _count_leading_coordinates(feature_count: int, category_count: int) -> int:
    return min(feature_count, _MAX_LEADING, int((_MAX_ENTRIES / category_count) ** 0.5))


def compute_category_transforms(
    spreads: tuple[CategoryCovariances | None, CategoryCovariances | None],
    shifts: tuple[Array, Array],
    std: Array,
) -> tuple[CategoryTransform, CategoryTransform, Array]:
    """Return both category transforms, and the scale that gives every category the common
    variance.
    """
    category_count = len(shifts[0])
    leading_count = _count_leading_coordinates(len(std), category_count)
    common = CategoryCovariances(
        np.ones(category_count), np.tile(np.eye(leading_count), (category_count, 1, 1))
    )
    source, target = (common if spread is None else spread for spread in spreads)
    units = np.outer(std[:leading_count], std[:leading_count])

    forward, backward = common.shape.copy(), common.shape.copy()
    differs = np.abs(source.shape - target.shape).max((1, 2), initial=0) > 1e-12
    for k in np.flatnonzero(differs):
        P, Q, _ = compute_gaussian_map(source.shape[k] * units, target.shape[k] * units)
        rotation, _ = polar(P)  # that leaves the map's symmetric root, so that the axes stay
        forward[k], backward[k] = P @ rotation.T, Q @ rotation.T

    source_part, target_part = source.scale**-0.5, target.scale**-0.5
    return (
        CategoryTransform(
            *map(as_tensor, (shifts[0], source_part[:, None, None] * forward, source_part))
        ),
        CategoryTransform(
            *map(as_tensor, (shifts[1], target_part[:, None, None] * backward, target_part))
        ),
        np.sqrt(source_part * target_part),
    )
