"""A hierarchical regression on the conditions: main effects, and then each combination's own.

Each block of features, such as one condition's categories or its bumps, has a normal prior whose
variance maximises the evidence (MacKay, 1992). So has the remaining effect of each combination of
categories. Residuals are those of a fit without the row's own group.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from skot._arrays import Array, compute_column_means
from skot._table.folds import assign_folds
from skot._table.layout import MAX_CATEGORIES
from skot._table.sample import Sample
from skot.transport.conditions.encoder import EncodedConditions, Encoder

_EVIDENCE_ITERATIONS = 10
_MIN_PENALTY, _MAX_PENALTY = 1e-6, 1e6  # in rows
_MAX_LEVERAGE = 0.9
_FOLD_COUNT, _ROWS_PER_CONDITION, _MAX_VARIANCE_RATIO = 8, 50, 2
_KNOT_COUNTS, _SELECTION_ROWS = (12, 24, 48, 96), 20_000
_MIN_KNOT_GAIN = 0.01  # in the sum of the columns' log residual variances
# Categories are taken to differ by at least this variance. A few real differences can hide in the
# noise of many entries, and are just what would tell the corrected groups apart.
MIN_SIGNAL = 0.07**2


class ConditionalMean(NamedTuple):
    mean: Array
    slopes: Array  # of the features; the last row is the constant
    shift: Array  # of each combination of categories; the last row, for an unseen one, is 0
    residuals: Array | None  # out of sample; None if the mean is constant


class MainEffects:
    """Ridge regression of a sample's columns on its features, with a penalty for each block."""

    def __init__(self, sample: Sample, encoded: EncodedConditions, blocks: Array) -> None:
        self.sample, self.cell, self.size = sample, encoded.cell, sample.size
        self.block = np.unique(blocks, return_inverse=True)[1]
        self.by_cell = csr_array(
            (self.size * sample.weight, (self.cell, np.arange(len(self.cell))))
        )
        mass = self.by_cell.sum(1)
        self.center = mass @ encoded.features / self.size
        self.features = encoded.features - self.center
        self.gram = self.features.T * mass @ self.features

    def fit_slopes(
        self, centered: Array, max_penalty: Array | float = _MAX_PENALTY, sparsity: float = 0.5
    ) -> tuple[Array, Array]:
        """Return the slopes of the centred features, and the inverse penalised Gram matrix."""
        moment = self.features.T @ (self.by_cell @ centered)
        total = self.size * (self.sample.weight @ centered**2) + 1e-300
        penalty, members = (
            np.ones(len(self.block)),
            self.block == np.arange(self.block.max() + 1)[:, None],
        )
        for _ in range(_EVIDENCE_ITERATIONS):
            inverse = np.linalg.inv(self.gram + np.diag(penalty))
            slopes = inverse @ moment
            freedom = members @ np.maximum(1 - penalty * inverse.diagonal(), 1e-9)
            unexplained = np.maximum(
                total - (slopes * (2 * moment - self.gram @ slopes)).sum(0), 1e-14 * total
            )
            energy = members @ slopes**2 / unexplained * max(self.size - 1 - freedom.sum(), 1)
            # An effect on one column of many counts once it exceeds their maximum by chance.
            energy = np.maximum(energy.mean(1), energy.max(1) / (1 + 2 * np.log(energy.shape[1])))
            # Among many blocks, some would seem to have an effect by chance.
            energy /= max(1, sparsity * np.log(len(members)))
            penalty = np.clip((freedom / (energy + 1e-30))[self.block], _MIN_PENALTY, max_penalty)
        return slopes, inverse

    def predict_rows(self, slopes: Array) -> Array:
        return (self.features @ slopes)[self.cell]

    def add_constant(self, slopes: Array) -> Array:
        """Return the slopes of the raw features, with the constant as the last row."""
        return np.vstack([slopes, -self.center @ slopes])

    def compute_residual_inflation(self, residuals: Array, inverse: Array) -> Array:
        """Return what each residual gains when its group is left out of the fit."""
        leverage = (1 + self.size * ((self.features @ inverse) * self.features).sum(1))[
            self.cell, None
        ]
        mass, sums = _sum_by_group(self.sample, residuals)
        leverage = np.minimum(leverage, _MAX_LEVERAGE / mass)
        return leverage * sums / (1 - leverage * mass)


def fit_conditional_mean(
    sample: Sample, encoded: EncodedConditions, encoder: Encoder
) -> ConditionalMean:
    mean = compute_column_means(sample.values, sample.weight)
    centered = sample.values - mean
    regression = MainEffects(sample, encoded, encoder.feature_blocks)
    # Together, the categorical conditions are expected to explain as much as the noise does.
    category_penalty = 4.0 * sum(isinstance(knots, int) for knots in encoder.columns)
    max_penalty = np.where(encoder.feature_blocks < 0, category_penalty, _MAX_PENALTY)
    slopes, inverse = regression.fit_slopes(centered, max_penalty)
    residuals = centered - regression.predict_rows(slopes)
    inflation = regression.compute_residual_inflation(residuals, inverse)
    if _FOLD_COUNT < sample.size < _ROWS_PER_CONDITION * (len(encoder.columns) - 1):
        # Leaving a row out at fixed penalties misses what choosing so many of them has overfitted.
        errors = _cross_validate(sample._replace(values=centered), encoded, encoder, max_penalty)
        held_out = residuals + inflation
        ratio = errors / (sample.weight @ held_out**2 + 1e-300)
        inflation += held_out * (np.sqrt(np.clip(ratio, 1, _MAX_VARIANCE_RATIO)) - 1)
    shift = np.zeros((1, len(mean)))
    if encoder.category_count:
        category = encoded.category[encoded.cell]
        shift, residuals = shrink_category_means(
            sample._replace(values=residuals), category, encoder.category_count
        )
    return ConditionalMean(mean, regression.add_constant(slopes), shift, residuals + inflation)


def _cross_validate(
    sample: Sample, encoded: EncodedConditions, encoder: Encoder, max_penalty: Array
) -> Array:
    """Return each column's mean squared error when the penalties too are fitted out of fold."""
    errors, fold = np.zeros(sample.values.shape[1]), assign_folds(sample.group, _FOLD_COUNT)
    for k in range(_FOLD_COUNT):
        weight = sample.weight * (fold != k) / sample.weight[fold != k].sum()
        regression = MainEffects(sample._replace(weight=weight), encoded, encoder.feature_blocks)
        centered = sample.values - weight @ sample.values
        residuals = centered - regression.predict_rows(
            regression.fit_slopes(centered, max_penalty)[0]
        )
        errors += (sample.weight * (fold == k)) @ residuals**2
    return errors


def shrink_category_means(
    sample: Sample, category: Array, category_count: int
) -> tuple[Array, Array]:
    """Return each category's mean, shrunk towards zero, and the out-of-group residuals."""
    values, weight = sample.values, sample.weight
    by_category = csr_array(
        (weight, (category, np.arange(len(weight)))), (category_count + 1, len(weight))
    )
    group_mass, group_sums = _sum_by_group(sample, values, category)
    mass, sums = by_category.sum(1)[:, None], by_category @ values
    means = sums / np.maximum(mass, 1e-300)
    size = mass**2 / np.maximum(by_category @ group_mass, 1e-300)
    is_shared = size[category, 0] > 1.5
    # The spread within categories, from those with several groups if there are any.
    within = (values - means[category]) ** 2 * (size / np.maximum(size - 1, 0.5))[category]
    variance = weight @ values**2
    if weight[is_shared].sum() > 0.1:
        variance = np.average(within[is_shared], 0, weight[is_shared])
    scores = means**2 / np.maximum(variance, 1e-300)
    with np.errstate(divide="ignore"):
        reliability = np.transpose(
            [
                compute_reliability(column, 1 / size[:, 0], 1)
                for column in np.minimum(scores, 1e100).T
            ]
        )
    denominator = mass / np.maximum(reliability, 1e-12) + 1e-300
    held_out = (sums[category] - group_sums) / np.maximum(
        denominator[category] - group_mass, 1e-9 * group_mass
    )
    return sums / denominator, values - held_out


def fit_log_scale(
    sample: Sample, encoded: EncodedConditions, encoder: Encoder, squares: Array
) -> Array:
    """Return the main effects on the logarithm of the factor that equalises the rows' `squares`."""
    regression, weight = MainEffects(sample, encoded, encoder.feature_blocks), sample.weight
    squares = squares[:, None] / (weight @ squares + 1e-300) + 1e-12
    log_variance = np.zeros_like(squares)
    for _ in range(3):  # Newton steps on a score that is logarithmic, and so resists heavy tails
        ratio = squares / np.exp(log_variance)
        ratio /= weight @ ratio
        response = log_variance + np.log(ratio + 0.5) / (weight @ (ratio / (ratio + 0.5)))
        slopes, _ = regression.fit_slopes(response - weight @ response, sparsity=1.0)
        log_variance = regression.predict_rows(slopes)
    slopes = regression.add_constant(slopes)
    slopes[-1] += np.log(weight @ (squares / np.exp(log_variance)) / (weight @ squares))
    return -slopes.T / 2


def compute_reliability(squared_distance: Array, noise: Array, entry_count: int) -> Array:
    """Return the fraction of each category's distance from the common value that is not noise."""
    measured = np.isfinite(noise)
    if not measured.any():
        return np.zeros(len(noise))
    excess = np.average(
        (squared_distance - noise)[measured],
        weights=1 / (noise[measured] + np.median(noise[measured])) ** 2,
    )
    # One odd category among many alike is trusted once it is three standard errors out.
    signal = np.maximum(max(excess, MIN_SIGNAL * entry_count), squared_distance - 9 * noise)
    return signal / (signal + noise)


def _sum_by_group(
    sample: Sample, values: Array, category: Array | None = None
) -> tuple[Array, Array]:
    """Return, for each row, the weight of its group within its category, and its weighted sum."""
    key = (
        sample.group
        if category is None
        else category * (int(sample.group.max()) + 1) + sample.group
    )
    group = np.unique(key, return_inverse=True)[1]
    by_group = csr_array((sample.weight, (group, np.arange(len(group)))))
    return by_group.sum(1)[group, None], (by_group @ values)[group]


def refine_knots(encoder: Encoder, samples: list[Sample]) -> Encoder:
    """Give each numeric condition as many knots as predict best: enough for a cycle, or codes."""
    samples = [sample.subsample_rows(_SELECTION_ROWS) for sample in samples]
    value_counts = [len(np.unique(column)) for column in samples[0].conditions.T]
    columns = [
        k
        for k, knots in enumerate(encoder.columns)
        if not isinstance(knots, int) and len(knots) < value_counts[k]
    ]
    if not columns:
        return encoder
    samples = [sample._replace(values=_compute_residuals(sample, encoder)) for sample in samples]
    size = min(sample.size for sample in samples)

    def compute_error(k: int, single: Encoder | None) -> float:
        parts = (sample._replace(conditions=sample.conditions[:, [k]]) for sample in samples)
        return sum(
            np.log(
                part.weight
                @ (part.values if single is None else _compute_residuals(part, single)) ** 2
                + 1e-300
            ).sum()
            for part in parts
        )

    for k in columns:
        counts = [count for count in _KNOT_COUNTS if count < value_counts[k]] + [
            value_counts[k]
        ] * (value_counts[k] <= MAX_CATEGORIES)
        minimum = compute_error(k, None)
        for count in counts:
            if count > size / 3 or not any(
                _has_binned_effect(sample, k, count) for sample in samples
            ):
                continue
            finer = encoder.replace_knots(k, samples[0], count)
            error = compute_error(k, Encoder([finer.columns[k]], encoder.combinations[:0]))
            if error < minimum - _MIN_KNOT_GAIN - count**0.5 / size:
                encoder, minimum = finer, error
    return encoder


def _compute_residuals(sample: Sample, encoder: Encoder) -> Array:
    residuals = fit_conditional_mean(sample, encoder.encode(sample), encoder).residuals
    assert residuals is not None
    return residuals


def _has_binned_effect(sample: Sample, k: int, bin_count: int) -> bool:
    """Return whether some column's means differ beyond chance between bins of one condition."""
    rank = np.unique(sample.conditions[:, k], return_inverse=True)[1]
    by_bin = csr_array(
        (sample.weight, (rank * bin_count // (rank.max() + 1), np.arange(len(rank))))
    )
    explained = 1 / (by_bin.sum(1) + 1e-300) @ (by_bin @ sample.values) ** 2
    threshold = (bin_count + 3 * np.sqrt(2 * bin_count)) / sample.size
    return bool((explained > threshold * (sample.weight @ sample.values**2)).any())
