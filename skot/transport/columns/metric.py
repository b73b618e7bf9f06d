"""What "moving least" means: the working coordinates in which distances are Euclidean."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from skot._arrays import Array, compute_column_means, iter_row_slices
from skot._table.sample import (
    Sample,
    compute_effective_size,
    group_row_indices,
    select_row_subset,
)
from skot._training import as_tensor
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.imputation import draw_imputations
from skot.transport.columns.marginal import MARGINAL_ROWS, Marginal, Support
from skot.transport.columns.mixture import fit_smooth_knots
from skot.transport.conditions.encoder import Encoder
from skot.transport.settings import Metric

_OWN_CURVE_ROWS = 50  # a smaller category uses the common curves
_MAX_IMPUTATIONS, _MAX_IMPUTED_ROWS = 8, 40_000  # copies of a tied sample, and their rows
_SKEWED = 0.5  # beyond four standard errors too
_MIXED_SCALES = 3  # the ratio of the largest standard deviation to the smallest
_EXPECTED_CROSSINGS = 3  # rows that a normal column would have beyond zero, had it no bound


class Categories(NamedTuple):
    """Which rows make each set of curves: all rows, and then those of each large category."""

    rows: list[Array]
    choice: Array  # each category's index among those; the last is for one that was never seen

    @classmethod
    def from_rows(cls, category: Array, weight: Array, category_count: int) -> "Categories":
        rows, choice = [np.arange(len(weight))], np.zeros(category_count + 1, int)
        if category_count > 1:
            for k, own in enumerate(group_row_indices(category, category_count)):
                if len(own) and compute_effective_size(weight[own]) >= _OWN_CURVE_ROWS:
                    choice[k] = len(rows)
                    rows.append(own)
        return cls(rows, choice)

    def subsample_row_sets(self) -> list[Array]:
        """Enough of each set's rows for its quantiles."""
        return [rows[select_row_subset(len(rows), MARGINAL_ROWS)] for rows in self.rows]


@dataclass(frozen=True)
class MetricSpaceSample:
    """A sample in working coordinates, and the curves that lead back to the user's."""

    sample: Sample
    knots: dict[int, list[Knots]]
    maps: ColumnMaps
    training_sample: Sample  # with several imputations of each row, if it has ties

    @property
    def imputation_gain(self) -> float:
        """How many distinct latent points a row gives: 1, up to its number of imputations."""
        values = self.training_sample.values
        count = len(values) // len(self.sample.values)
        if count == 1:
            return 1.0
        within = values.reshape(-1, count, values.shape[1]).var(1, ddof=1).mean(0)
        return float(1 + (count - 1) * np.mean(within / (values.var(0) + 1e-300)))


def choose_density_metric(source: Sample, supports: list[Support]) -> Metric:
    """The normal's units are arbitrary, so use ranks unless the columns already resemble it."""
    varies = [not support.is_constant for support in supports]
    if not any(varies):
        return "euclidean"
    subsample = source.subsample_rows(MARGINAL_ROWS)
    mean, std = compute_mean_and_std(subsample)
    standard = (subsample.values - mean)[:, varies] / std[varies]
    is_skewed = np.abs(subsample.weight @ standard**3) > max(
        _SKEWED, 4 * np.sqrt(6 / subsample.size)
    )
    is_tied = any(map(has_intervals, supports))
    is_mixed = std[varies].max() > _MIXED_SCALES * std[varies].min()
    lower, upper = np.array([support.domain[:2] for support in supports]).T
    is_bounded = is_near_bound(subsample, lower) | is_near_bound(subsample, upper)
    return "rank" if is_skewed.any() or is_tied or is_mixed or is_bounded.any() else "euclidean"


def compute_mean_and_std(sample: Sample) -> tuple[Array, Array]:
    """Each column's mean and standard deviation. A constant column's standard deviation is taken
    as 1.
    """
    mean = compute_column_means(sample.values, sample.weight)
    parts = (
        sample.weight[rows] @ (sample.values[rows] - mean) ** 2
        for rows in iter_row_slices(*sample.values.shape)
    )
    std = np.sqrt(sum(parts))
    return mean, np.where(std > 0, std, 1)


def is_near_bound(sample: Sample, bound: Array | float) -> Array:
    """Return whether a normal column with each column's moments would have rows beyond `bound`."""
    mean, std = compute_mean_and_std(sample)
    varies = np.ptp(sample.values, axis=0) > 0
    return varies & (sample.size * ndtr(-np.abs(mean - bound) / std) > _EXPECTED_CROSSINGS)


def compute_pooled_std(*samples: Sample) -> Array:
    variances = []
    for sample in samples:
        subsample = sample.subsample_rows(MARGINAL_ROWS)
        variances.append(
            compute_mean_and_std(subsample)[1] ** 2 * (np.ptp(subsample.values, axis=0) > 0)
        )
    variance = np.mean(variances, axis=0)
    return np.sqrt(np.where(variance > 0, variance, 1))


def keep_coordinates(sample: Sample) -> MetricSpaceSample:
    return MetricSpaceSample(sample, {}, ColumnMaps.make_identity(), sample)


def standardize_sample(sample: Sample, std: Array) -> MetricSpaceSample:
    knots = {j: [Knots.from_slope(scale)] for j, scale in enumerate(std)}
    sample = sample._replace(values=sample.values / std)
    return MetricSpaceSample(sample, knots, ColumnMaps.from_knots(knots, np.zeros(1, int)), sample)


def ignore_constant_columns(
    metric: MetricSpaceSample, supports: list[Support]
) -> MetricSpaceSample:
    """Send every value of a constant column to one latent point: no row shows another's image."""
    knots, set_count = dict(metric.knots), int(metric.maps.choice.max()) + 1
    for j, support in enumerate(supports):
        if support.is_constant:
            latent = metric.sample.values[:1, j].astype(np.float64)
            point = latent, np.array([support.minimum]), np.array([0.5])
            knots[j] = [Knots(*point, np.zeros(1), support.atom_domain)] * set_count
    maps = ColumnMaps.from_knots(dict(sorted(knots.items())), metric.maps.choice.numpy())
    return replace(metric, knots=knots, maps=replace(maps, is_gaussian=metric.maps.is_gaussian))


def rank_sample(
    sample: Sample, supports: list[Support], categories: Categories, encoder: Encoder, seed: int
) -> MetricSpaceSample:
    """Convert each column to its normal scores within its category."""
    lower, upper, knots = sample.values.astype(np.float64), sample.values.astype(np.float64), {}
    for j, support in enumerate(supports):
        if support.is_constant:
            continue
        column = sample.values[:, j]
        knots[j] = [
            fit_rank_knots(Marginal.from_column(column[rows], sample.weight[rows]), support)
            for rows in categories.subsample_row_sets()
        ]
        for rows in categories.rows:  # a category's own scores replace the common ones
            lower[rows, j], upper[rows, j] = compute_score_intervals(
                column[rows], sample.weight[rows], support
            )
    maps = ColumnMaps.from_knots(knots, categories.choice)
    first, training_sample = _impute_ties(sample, lower, upper, encoder, seed)
    return MetricSpaceSample(first, knots, replace(maps, is_gaussian=True), training_sample)


def fit_rank_knots(marginal: Marginal, support: Support) -> Knots:
    levels, values = marginal.select_knots(support)
    return Knots(ndtri(levels), values, levels, domain=support.atom_domain)


def compute_score_intervals(column: Array, weight: Array, support: Support) -> tuple[Array, Array]:
    """Return each value's interval of normal scores, which is a point except at an atom."""
    marginal = Marginal.from_column(column, weight)
    index = np.unique(column, return_inverse=True)[1]
    is_atom = support.is_discrete | np.isin(marginal.values, support.atoms)
    edge = max(min(0.5 / len(column), marginal.middles[0], 1 - marginal.middles[-1]), 1e-9)
    lower, upper = (
        ndtri(np.clip(np.where(is_atom, levels, marginal.middles), edge, 1 - edge))[index]
        for levels in (marginal.levels[:-1], marginal.levels[1:])
    )
    return lower, upper


def fit_density_coordinates(
    sample: Sample,
    supports: list[Support],
    categories: Categories,
    encoder: Encoder,
    unit: Array | None,
) -> MetricSpaceSample:
    """Convert columns to normal scores through smooth curves, which have a density.

    Given each column's `unit`, only tied columns get curves, and they keep their mean and spread.
    """
    sample, row_sets, knots = sample.convert_to_float64(), categories.subsample_row_sets(), {}
    shift, scale = np.zeros(len(supports)), np.ones(len(supports))
    mean, std = compute_mean_and_std(sample.subsample_rows(MARGINAL_ROWS))
    for j, support in enumerate(supports):
        if has_intervals(support) or (unit is None and not support.is_constant):
            knots[j] = _fit_density_knots(sample.values[:, j], sample.weight, row_sets, support)
    maps = ColumnMaps.from_knots(knots, categories.choice)
    context = encoder.make_batch(as_tensor(sample.conditions), with_features=False)
    lower, upper = np.empty((2, *sample.values.shape))
    for rows in iter_row_slices(*sample.values.shape):
        cells = maps.locate_cells(as_tensor(sample.values[rows].T), context.select_points(rows))
        lower[rows], upper[rows] = cells.lower.numpy().T, cells.upper.numpy().T

    if unit is not None:
        is_plain = ~np.isin(np.arange(len(supports)), list(knots))
        lower, upper = (np.where(is_plain, (bound - mean) / std, bound) for bound in (lower, upper))
        shift, scale = mean / unit, std / unit
        for j in range(len(supports)):
            own = [_rescale_knots(item, shift[j], scale[j]) for item in knots.get(j, [])]
            knots[j] = own or [Knots.from_slope(unit[j])] * len(row_sets)
        maps = ColumnMaps.from_knots(knots := dict(sorted(knots.items())), categories.choice)
    first, training_sample = (
        part._replace(values=shift + scale * part.values)
        for part in _impute_ties(sample, lower, upper, encoder, seed=0)
    )
    return MetricSpaceSample(first, knots, replace(maps, is_gaussian=True), training_sample)


def has_intervals(support: Support) -> bool:
    return (support.is_tied or support.domain.is_integer) and not support.is_constant


def _rescale_knots(knots: Knots, shift: float, scale: float) -> Knots:
    slope = None if knots.slope is None else knots.slope / scale
    return knots._replace(x=shift + scale * knots.x, slope=slope)


def _fit_density_knots(
    column: Array, weight: Array, row_sets: list[Array], support: Support
) -> list[Knots]:
    if not support.is_discrete:
        return [fit_smooth_knots(column[rows], weight[rows], support) for rows in row_sets]
    common, *own = (Marginal.from_column(column[rows], weight[rows]) for rows in row_sets)
    # One row's mass of the common distribution keeps every value possible in every category.
    marginals = [common, *(item.add_prior(common, 1 / (1 + item.count.sum())) for item in own)]
    return [fit_rank_knots(item, support)._replace(domain=support.domain) for item in marginals]


def _impute_ties(
    sample: Sample, lower: Array, upper: Array, encoder: Encoder, seed: int
) -> tuple[Sample, Sample]:
    """Return one imputation, and several in which the copies of a row are adjacent."""
    if (lower == upper).all():
        return (sample := sample._replace(values=lower)), sample
    row_count = len(sample.weight)
    count = int(np.clip(_MAX_IMPUTED_ROWS // row_count, 1, _MAX_IMPUTATIONS))
    features = encoder.make_sparse_features(sample.conditions)
    draws = draw_imputations(lower, upper, features, sample.weight, count, seed)
    copies = sample.take(np.repeat(np.arange(row_count), count)).normalize_weights()
    return sample._replace(values=draws[0]), copies._replace(
        values=np.stack(draws, 1).reshape(copies.values.shape)
    )
