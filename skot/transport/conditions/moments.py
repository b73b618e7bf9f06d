"""Fit the latent transform to two samples' means and covariances."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import polar
from torch import Tensor

from skot import _gaussian
from skot._arrays import Array, compute_column_means, iter_row_slices
from skot._factors import compute_factor_parameters, is_wide
from skot._gaussian import Covariances
from skot._table.folds import assign_folds
from skot._table.sample import Sample, select_row_subset
from skot._training import as_tensor
from skot.transport.brenier.latent_transform import (
    AffineTransform,
    CategoryTransform,
    LatentTransform,
)
from skot.transport.brenier.subspace import Subspace, fit_subspace
from skot.transport.conditions.covariances import (
    CategoryCovariances,
    compute_category_transforms,
    estimate_category_covariances,
)
from skot.transport.conditions.effects import ConditionalMean, fit_conditional_mean, fit_log_scale
from skot.transport.conditions.encoder import EncodedConditions, Encoder

_MAX_SUBSPACE_ROWS = 20_000
_MIN_TARGET_ROW_COUNT = 4  # target rows; fewer define a convex hull, not a distribution
_MIN_SHIFT_CHI_SQUARE = 2  # its mean square, in standard errors: below this, none is more accurate


class EncodedSample(NamedTuple):
    """A sample with its encoded conditions, and its mean given them."""

    sample: Sample  # each row is its conditional mean plus its out-of-sample residual
    encoded: EncodedConditions
    mean: ConditionalMean

    @classmethod
    def from_sample(
        cls, sample: Sample, encoder: Encoder, is_condition_independent: bool
    ) -> "EncodedSample":
        encoded, feature_count = encoder.encode(sample), sample.values.shape[1]
        if is_condition_independent or encoded.features.shape[1] == 0:
            slopes, shift = (
                np.zeros((count + 1, feature_count))
                for count in (encoded.features.shape[1], encoder.category_count)
            )
            return cls(
                sample,
                encoded,
                ConditionalMean(
                    compute_column_means(sample.values, sample.weight), slopes, shift, None
                ),
            )
        mean = fit_conditional_mean(sample, encoded, encoder)
        offsets = (
            encoded.features @ mean.slopes[:-1] + mean.slopes[-1] + mean.shift[encoded.category]
        )
        return cls(
            sample._replace(values=mean.mean + (offsets[encoded.cell] + mean.residuals)),
            encoded,
            mean,
        )


class _Moments:
    """A sample's means, and the covariance of its residuals: whole, and in two halves."""

    def __init__(self, encoded_sample: EncodedSample, encoder: Encoder) -> None:
        self.sample, self.encoded, (self.mean, self.trend, self.shift, self.residuals) = (
            encoded_sample
        )
        weight, self.encoder = self.sample.weight, encoder
        self.is_condition_independent = self.residuals is None
        self.category = self.encoded.category[self.encoded.cell]
        self.log_scale: Array | None = None
        self.row_scale = np.broadcast_to(1.0, (len(weight), 1))
        self.factors: list[Tensor] | None = None

    def fit_covariance(self, projection: Array | None) -> None:
        """Estimate the covariance of the residuals, after any `projection` of them."""
        values, weight = self.sample.values, self.sample.weight
        feature_count = values.shape[1] if projection is None else projection.shape[1]
        # Replicates and copies of one row must fall in the same half.
        half = assign_folds(self.sample.group, 2)
        self.row_count = np.count_nonzero(np.bincount(self.sample.group))
        sums = np.zeros((2, feature_count, feature_count))
        for rows in iter_row_slices(*values.shape, min_size=2 * feature_count):
            scaled = self.compute_residuals(rows) * np.sqrt(weight[rows, None])
            scaled = scaled if projection is None else scaled @ projection
            for k in (0, 1):
                part = scaled[half[rows] == k]
                sums[k] += part.T @ part
        self.covariance = sums.sum(0)
        self.halves = sums / np.maximum(np.bincount(half, weight, 2), 1e-300)[:, None, None]

    def fit_log_scale(self, whitening: Array) -> None:
        """Fit the conditions' main effects on the spread. A single condition needs none."""
        if self.residuals is None or whitening.size == 0 or len(self.encoder.columns) == 1:
            return
        squares = ((self.residuals @ whitening) ** 2).mean(1)
        self.log_scale = fit_log_scale(self.sample, self.encoded, self.encoder, squares)
        by_cell = self.encoded.features @ self.log_scale[:, :-1].T + self.log_scale[:, -1]
        self.row_scale = np.exp(by_cell)[self.encoded.cell]

    def compute_residuals(self, rows: Array | slice) -> Array:
        return (
            self.sample.values[rows] - self.mean if self.residuals is None else self.residuals[rows]
        )

    def compute_span(self, covariance: Array, min_rows: int = 0) -> Array:
        """The directions in which the population varies. Too few rows cannot show them all."""
        span = _gaussian.compute_affine_span(covariance)
        n_means = 1 if self.is_condition_independent else max(1, len(self.shift) - 1)
        if self.row_count >= min_rows and span.shape[1] >= self.row_count - n_means:
            return _gaussian.find_varying_axes(covariance)
        return span

    def estimate_category_covariances(self, whitening: Array) -> CategoryCovariances | None:
        if self.is_condition_independent:
            return None
        return estimate_category_covariances(
            lambda rows: self.compute_residuals(rows) @ whitening * self.row_scale[rows],
            self.category,
            self.sample,
            len(self.shift),
        )

    def make_affine_transform(
        self, basis: Array, correction: CategoryTransform | None = None
    ) -> AffineTransform:
        return AffineTransform(
            as_tensor(self.mean[:, None]),
            as_tensor(self.trend.T),
            as_tensor(basis),
            correction,
            None if self.log_scale is None else as_tensor(self.log_scale),
            self.factors,
        )


def fit_latent_transform(
    source: EncodedSample, target: EncodedSample, encoder: Encoder, previous: LatentTransform | None
) -> LatentTransform:
    """Fit the latent transform. Its axes are aligned with those of `previous`, if any."""
    x, y = _Moments(source, encoder), _Moments(target, encoder)
    subspace = _fit_subspace(x, y, previous)
    projections: list[Any] = [None, None]
    if subspace is not None:
        projections = [(scale * subspace.axes).numpy() for scale in subspace[1:]]
    for moments, projection in zip((x, y), projections):
        moments.fit_covariance(projection)
    span = y.compute_span(y.covariance, _MIN_TARGET_ROW_COUNT)
    if span.shape[1] == 0:  # the target is one point under each condition
        P = Q = span
        unit, variances = 1.0, np.zeros(0)
    else:
        P, Q, variances = _compute_shrunk_map(x, y, span)
        unit = float(np.sqrt(variances.mean()))
        P, Q, variances = span @ P / unit, span @ Q / unit, variances / unit**2
    if subspace is not None:
        P, Q = projections[0] @ P, projections[1] @ Q

    if previous is not None and previous.source.basis.shape == P.shape and P.size:
        # Any rotation of the latent space would do. Take the one that the network knows.
        rotation, _ = polar(Q.T @ previous.source.basis.numpy())
        P, Q, variances = P @ rotation, Q @ rotation, variances @ rotation**2

    std = np.sqrt(variances)
    x.fit_log_scale(P / std)
    y.fit_log_scale(Q / std)
    if encoder.category_count < 2:
        return LatentTransform(
            x.make_affine_transform(P),
            y.make_affine_transform(Q),
            as_tensor([unit**2]),
            as_tensor(std),
            subspace,
        )
    spreads = x.estimate_category_covariances(P / std), y.estimate_category_covariances(Q / std)
    source_part, target_part, category_scale = compute_category_transforms(
        spreads, (x.shift, y.shift), std
    )
    units = as_tensor((unit / category_scale) ** 2)
    return LatentTransform(
        x.make_affine_transform(P, source_part),
        y.make_affine_transform(Q, target_part),
        units,
        as_tensor(std),
        subspace,
    )


def _fit_subspace(x: _Moments, y: _Moments, previous: LatentTransform | None) -> Subspace | None:
    """Return the subspace of wide samples, and give each one its factor model."""
    row_count, feature_count = min(x.sample.size, y.sample.size), x.sample.values.shape[1]
    if previous is not None and len(previous.source.basis) == feature_count:
        if previous.subspace is None:
            return None
    elif not is_wide(row_count, feature_count):
        return None
    rows = [select_row_subset(len(item.sample.weight), _MAX_SUBSPACE_ROWS) for item in (x, y)]
    residuals = [item.compute_residuals(part) for item, part in zip((x, y), rows)]
    weights = [item.sample.weight[part] for item, part in zip((x, y), rows)]
    weights = [weight / weight.sum() for weight in weights]
    sizes = [min(item.sample.size, _MAX_SUBSPACE_ROWS) for item in (x, y)]
    models = list(map(compute_factor_parameters, residuals, weights, sizes))
    earlier = None if previous is None else previous.subspace
    subspace = fit_subspace(residuals, weights, models, row_count, earlier)
    if subspace is not None:
        x.factors, y.factors = (list(map(as_tensor, model)) for model in models)
    return subspace


def _compute_shrunk_map(x: _Moments, y: _Moments, span: Array) -> _gaussian.GaussianMap:
    whole = Covariances(*(span.T @ moments.covariance @ span for moments in (x, y)))
    first, second = (Covariances(*(span.T @ m.halves[k] @ span for m in (x, y))) for k in (0, 1))
    shrinkage = _gaussian.choose_shrinkage(whole, first, second)
    covariances = _gaussian.shrink_covariances(whole, shrinkage, whole)

    # When the samples share a covariance, a shift within its own noise is worse than none.
    if shrinkage.is_total and len(x.trend) == 1 and x.factors is None:
        shift = (y.mean - x.mean) @ span
        fraction = 1 / x.sample.size + 1 / y.sample.size
        if np.mean(shift**2 / (fraction * covariances.source.diagonal())) < _MIN_SHIFT_CHI_SQUARE:
            x.mean = x.mean + span @ shift
    return _gaussian.compute_gaussian_map(
        *_gaussian.regularize_null_space(covariances, x.compute_span(whole.source))
    )
