"""What "moving least" means: the working coordinates in which distances are Euclidean."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from skot._arrays import Array, compute_column_means, iter_columns, iter_row_slices
from skot._factors import is_wide
from skot._table.containers import get_column
from skot._table.sample import (
    Sample,
)
from skot._training import as_tensor
from skot.transport.columns.categories import MIN_CURVE_ROWS, Categories, iter_shrunk_columns
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.imputation import MIN_CHUNK_ROWS, draw_imputations
from skot.transport.columns.marginal import MARGINAL_ROWS, Marginal, Support
from skot.transport.columns.mixture import fit_smooth_knots
from skot.transport.columns.outliers import compress_tails, make_tail_knots
from skot.transport.conditions.encoder import Encoder
from skot.transport.settings import Metric

_MAX_IMPUTED_ENTRIES = 2**20
_MIN_RANK_ATOM = 0.05  # of the rows: a larger atom makes "rank" the default metric
_MAX_IMPUTATIONS, _MAX_IMPUTED_ROWS = 8, 40_000  # copies of a tied sample, and their rows
_SKEWED = 0.5  # beyond four standard errors too
_MIXED_SCALES = 3  # the ratio of the largest standard deviation to the smallest
_EXPECTED_CROSSINGS = 3  # rows that a normal column would have beyond zero, had it no bound


@dataclass(frozen=True)
class MetricSpaceSample:
    """A sample in working coordinates, and the curves that lead back to the user's."""

    sample: Sample  # of a large one, only its dense rows
    knots: dict[int, list[Knots]]
    maps: ColumnMaps
    training_sample: Sample  # with several imputations of each row, if it has ties
    unit: Array  # of each column, where the metric only scales it

    @property
    def imputation_gain(self) -> float:
        """How many distinct latent points a row gives: 1, up to its number of imputations."""
        values = self.training_sample.values
        count = len(values) // len(self.sample.values)
        if count == 1:
            return 1.0
        within = values.reshape(-1, count, values.shape[1]).var(1, ddof=1).mean(0)
        return float(1 + (count - 1) * np.mean(within / (values.var(0) + 1e-300)))


def choose_pair_metric(supports: list[Support], has_labels: bool) -> Metric:
    """Brenier's theorem covers no source with an atom, and no gradient reaches such a target."""
    masses = [support.atom_mass for support in supports if not support.is_constant]
    return "rank" if has_labels or max(masses, default=0) >= _MIN_RANK_ATOM else "euclidean"


def choose_density_metric(
    source: Sample, supports: list[Support], offsets: Array | float = 0.0
) -> Metric:
    """A target without units takes ranks, unless the columns less `offsets` are nearly normal."""
    varies = [not support.is_constant for support in supports]
    if not any(varies):
        return "euclidean"
    subsample = source.subsample_rows(MARGINAL_ROWS)
    residuals = subsample._replace(values=subsample.values - offsets)
    mean, std = compute_mean_and_std(residuals)
    standard = (residuals.values - mean)[:, varies] / std[varies]
    is_skewed = np.abs(subsample.weight @ standard**3) > max(
        _SKEWED, 4 * np.sqrt(6 / subsample.size)
    )
    is_tied = any(map(has_intervals, supports))
    is_mixed = std[varies].max() > _MIXED_SCALES * std[varies].min()
    lower, upper = np.array([support.domain[:2] for support in supports]).T
    is_bounded = is_near_bound(subsample, lower) | is_near_bound(subsample, upper)
    return "rank" if is_skewed.any() or is_tied or is_mixed or is_bounded.any() else "euclidean"


def compute_mean_and_std(sample: Sample) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation, which is 1 for a constant column."""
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


def scale_sample(sample: Sample, unit: Array, bulk: Array | None = None) -> MetricSpaceSample:
    """Divide each column by its `unit`, and compress any values beyond the limits `bulk`."""
    all_values, sample = sample.values, sample.select_dense_rows()
    values, knots = sample.values, dict[int, list[Knots]]()
    if (unit != 1).any():
        values = values / unit
        knots = {j: [Knots.from_slope(scale)] for j, scale in enumerate(unit)}
    for j in [] if bulk is None else np.flatnonzero(np.isfinite(bulk).any(0)).tolist():
        column = get_column(all_values, j).astype(np.float64)
        knots[j] = [make_tail_knots(column, bulk[:, j], unit[j])]  # type: ignore[index]
        values = values.astype(np.float64, copy=values is sample.values)
        values[:, j] = compress_tails(sample.values[:, j], knots[j][0])
    sample, maps = sample._replace(values=values), ColumnMaps.from_knots(knots, np.zeros(1, int))
    return MetricSpaceSample(sample, knots, maps, sample, unit)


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
    maps = ColumnMaps.from_knots(knots, metric.maps.choice.numpy())
    return replace(metric, knots=knots, maps=replace(maps, is_gaussian=metric.maps.is_gaussian))


def rank_sample(
    sample: Sample, supports: list[Support], categories: Categories, encoder: Encoder
) -> MetricSpaceSample:
    """Convert each column to its normal scores within its category."""
    knots = fit_rank_curves(sample, supports, categories)
    maps = replace(ColumnMaps.from_knots(knots, categories.choice), is_gaussian=True)
    if sample.is_large or is_wide(sample.size, len(supports)):  # the curves are quicker than ranks
        lower, upper = _locate_rows(sample := sample.select_dense_rows(), maps, encoder)
    else:
        lower, upper = compute_normal_scores(sample, supports, categories)
    first, training_sample = _impute_ties(sample, lower, upper, encoder)
    return MetricSpaceSample(first, knots, maps, training_sample, np.ones(len(supports)))


def fit_rank_curves(
    sample: Sample, supports: list[Support], categories: Categories
) -> dict[int, list[Knots]]:
    """Return each varying column's curves from normal scores back to its observed values."""
    knots = {}
    for j, (column, support) in enumerate(zip(iter_columns(sample.values), supports)):
        if support.is_constant:
            continue
        row_sets, is_own = _select_observed_rows(column, categories)
        if not support.is_discrete:  # a subsample would miss a rare value
            row_sets = Categories(row_sets, categories.choice).subsample_row_sets()
        own = [
            fit_rank_knots(Marginal.from_column(*part), support)
            for part in iter_shrunk_columns(column, sample.weight, row_sets, support)
        ]
        knots[j] = [own[k] for k in (np.cumsum(is_own) - 1) * is_own]
    return knots


def compute_normal_scores(
    sample: Sample, supports: list[Support], categories: Categories
) -> tuple[Array, Array]:
    """Return both ends of each cell's interval of normal scores: the whole line for a NaN."""
    lower, upper = np.full((2, *sample.values.shape[::-1]), np.inf) * [[[-1]], [[1]]]
    for j, (column, support) in enumerate(zip(iter_columns(sample.values), supports)):
        if support.is_constant:
            lower[j] = upper[j] = support.minimum
            continue
        # A category's own scores replace the common ones.
        for rows in _select_observed_rows(column, categories)[0]:
            lower[j, rows], upper[j, rows] = compute_score_intervals(
                column[rows], sample.weight[rows], support
            )
    return lower.T, upper.T


def _select_observed_rows(column: Array, categories: Categories) -> tuple[list[Array], list[bool]]:
    """Return the observed rows of the sets that have enough for a curve, and a mask of those."""
    is_observed, row_sets = ~np.isnan(column), categories.rows
    if not is_observed.all():
        row_sets = [rows[is_observed[rows]] for rows in row_sets]
    is_own = [k == 0 or len(rows) >= MIN_CURVE_ROWS for k, rows in enumerate(row_sets)]
    return [rows for rows, flag in zip(row_sets, is_own) if flag], is_own


def _locate_rows(sample: Sample, maps: ColumnMaps, encoder: Encoder) -> tuple[Array, Array]:
    """Return both ends of each cell's interval under the curves of `maps`."""
    if not maps.columns:
        return (values := sample.convert_to_float64().values), values
    context = encoder.make_batch(as_tensor(sample.conditions), with_features=False)
    lower, upper = np.empty(sample.values.shape), np.empty(sample.values.shape)
    for rows in iter_row_slices(len(lower), 4 * sample.values.shape[1], min_size=MIN_CHUNK_ROWS):
        points = as_tensor(sample.values[rows].T).double()
        cells = maps.locate_middles(points, context.select_points(rows), may_branch=True)
        lower[rows], upper[rows] = cells.lower.numpy().T, cells.upper.numpy().T
    return lower, upper


def fit_rank_knots(marginal: Marginal, support: Support) -> Knots:
    levels, values = marginal.select_knots(support)
    return Knots(ndtri(levels), values, levels, domain=support.atom_domain)


def compute_score_intervals(column: Array, weight: Array, support: Support) -> tuple[Array, Array]:
    """Return each value's interval of normal scores, which is a point except at an atom."""
    marginal = Marginal.from_column(column, weight)
    index = np.searchsorted(marginal.values, column)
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
            knots[j] = fit_density_knots(sample.values[:, j], sample.weight, row_sets, support)
    maps = ColumnMaps.from_knots(knots, categories.choice)
    lower, upper = _locate_rows(sample, maps, encoder)

    if unit is not None:
        is_plain = ~np.isin(np.arange(len(supports)), list(knots))
        lower, upper = (np.where(is_plain, (bound - mean) / std, bound) for bound in (lower, upper))
        shift, scale = mean / unit, std / unit
        for j in range(len(supports)):
            own = [_rescale_knots(item, shift[j], scale[j]) for item in knots.get(j, [])]
            knots[j] = own or [Knots.from_slope(unit[j])] * len(row_sets)
        maps = ColumnMaps.from_knots(knots, categories.choice)
    first, training_sample = (
        part._replace(values=shift + scale * part.values)
        for part in _impute_ties(sample, lower, upper, encoder)
    )
    maps, unit = replace(maps, is_gaussian=True), np.ones(len(supports)) if unit is None else unit
    return MetricSpaceSample(first, knots, maps, training_sample, unit)


def has_intervals(support: Support) -> bool:
    return (support.is_tied or support.domain.is_integer) and not support.is_constant


def _rescale_knots(knots: Knots, shift: float, scale: float) -> Knots:
    slope = None if knots.slope is None else knots.slope / scale
    return knots._replace(x=shift + scale * knots.x, slope=slope)


def fit_density_knots(
    column: Array, weight: Array, row_sets: list[Array], support: Support
) -> list[Knots]:
    if not support.is_discrete:
        return [
            fit_smooth_knots(*part, support)
            for part in iter_shrunk_columns(column, weight, row_sets, support)
        ]
    common, *own = (Marginal.from_column(column[rows], weight[rows]) for rows in row_sets)
    # One row's mass of the common distribution keeps every value possible in every category.
    marginals = [common, *(item.add_prior(common, 1 / (1 + item.count.sum())) for item in own)]
    return [fit_rank_knots(item, support)._replace(domain=support.domain) for item in marginals]


def _impute_ties(
    sample: Sample, lower: Array, upper: Array, encoder: Encoder
) -> tuple[Sample, Sample]:
    """Return one imputation, and several in which the copies of a row are adjacent."""
    if (lower == upper).all():
        return (sample := sample._replace(values=lower)), sample
    row_count = len(sample.weight)
    count = min(_MAX_IMPUTED_ROWS // row_count, _MAX_IMPUTED_ENTRIES // lower.size)
    count = int(np.clip(count, 1, _MAX_IMPUTATIONS))
    features = encoder.make_sparse_features(sample.conditions)
    draws = draw_imputations(lower, upper, features, sample.weight, count)
    if count == 1:
        return (sample := sample._replace(values=draws[0])), sample
    copies = sample.take(np.repeat(np.arange(row_count), count)).normalize_weights()
    return sample._replace(values=draws[0]), copies._replace(
        values=np.stack(draws, 1).reshape(copies.values.shape)
    )
