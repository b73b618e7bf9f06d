"""The Wasserstein barycenter: the one distribution that all conditions reach with least movement.

It is the fixed point of Álvarez-Esteban, del Barrio, Cuesta-Albertos and Matrán (2016): fit the
maps onto a guess, and replace each of its rows by the weighted mean of its inverse images. The
pooled rows are no good first guess, since they keep a mode for each batch. So the first rounds
use Gaussian maps alone, and the groups that those align become the guess.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from skot._arrays import Array
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions, group_row_indices, split_rows
from skot._training import draw_systematic_sample
from skot.transport.columns.column_maps import ROW_HASH
from skot.transport.columns.marginal import MARGINAL_ROWS, Marginal, Support, estimate_supports
from skot.transport.columns.metric import (
    choose_density_metric,
    choose_pair_metric,
    compute_pooled_std,
)
from skot.transport.columns.missing import complete_sample
from skot.transport.columns.outliers import find_outliers
from skot.transport.conditions.encoder import Encoder
from skot.transport.conditions.moments import EncodedSample
from skot.transport.conditions.proportions import cluster_sample
from skot.transport.context import ConditionBatch
from skot.transport.fit.report import TransportFitResult
from skot.transport.fit.sample import finish_sample_map, learn_sample_map
from skot.transport.fit.stages import (
    MapTrainingResult,
    WarmStartState,
    mark_replicates,
)
from skot.transport.inputs import FitInput, TargetSample
from skot.transport.settings import Metric, TransportSettings

_MAX_ROWS = 50_000  # stand for the barycenter
_N_GAUSSIAN_ROUNDS, _N_NETWORK_ROUNDS = 2, 2
_ROUND_STEP_FRACTION = 0.5  # of a plain fit's steps
_MAX_CELLS = 24  # of the conditions are inverted for each row; more are sampled evenly
_MIN_CELL_ROWS = 20  # for a value of the conditions to have its own quantiles
_TOLERANCE = 1e-3


def fit_onto_barycenter(
    data: FitInput, settings: TransportSettings, start: WarmStartState | None
) -> TransportFitResult:
    layout = data.layout
    if not layout.positions:
        raise ValueError(
            'target="barycenter" needs conditions, the columns that hold each row\'s batch or '
            "group; got conditions=None."
        )
    data = data._replace(source=complete_sample(data.source, layout, "X")[0])
    source = canonicalize_sample(data.source, by_rank=settings.metric == "rank")
    supports = estimate_supports(source, layout.label_columns)
    bulk = _drop_unshared_outliers(source, layout)
    if settings.metric == "auto":
        settings = replace(settings, metric=_choose_metric(bulk, supports, layout, settings))
    result = _find_barycenter(source, bulk, supports, layout, settings, start)
    fit = finish_sample_map(result, data, settings)

    # Each candidate in a search has its own barycenter, so the score must not favor a small one.
    target, term = result.target.working.sample, fit.scoring.term
    assert term is not None
    rows = target.values[split_rows(target).validation] - fit.model.gradient.origin.numpy().T
    term = term._replace(conjugates=term.conjugates - (rows**2).sum(1, keepdims=True) / 2)
    return replace(fit, scoring=fit.scoring._replace(term=term))


def _choose_metric(
    source: Sample, supports: list[Support], layout: Layout, settings: TransportSettings
) -> Metric:
    """Choose as a density does, without the shifts between batches that the map will remove."""
    if settings.n_clusters is not None:  # clusters make any table look skewed
        return choose_pair_metric(supports, bool(layout.labels))
    sample = mark_replicates(source.subsample_rows(MARGINAL_ROWS), layout, settings)
    encoder = Encoder.from_sample(sample, layout.category_count)
    fitted = EncodedSample.from_sample(sample, encoder, is_condition_independent=False).mean
    offsets = 0.0 if fitted.residuals is None else sample.values - fitted.residuals
    return choose_density_metric(sample, supports, offsets)


def _drop_unshared_outliers(source: Sample, layout: Layout) -> Sample:
    """A distant cluster belongs to the barycenter only if several conditions have it."""
    is_kept = np.ones(len(source.weight), bool)
    for rows in find_outliers([source], layout)[0].clusters.values():
        is_kept[rows] &= len(find_unique_conditions(source.conditions[rows])[0]) > 1
    return source if is_kept.all() else canonicalize_sample(source.take(is_kept))


def _find_barycenter(
    source: Sample,
    bulk: Sample,
    supports: list[Support],
    layout: Layout,
    settings: TransportSettings,
    start: WarmStartState | None,
) -> MapTrainingResult:
    """Iterate towards the barycenter of `bulk`, and return the map from `source` onto it."""
    pooled = bulk.subsample_rows(_MAX_ROWS)
    groups = None
    if settings.n_clusters is not None:
        is_scaled = settings.metric in ("standardized", "rank")
        scale = compute_pooled_std(pooled) if is_scaled else np.ones(len(layout.movable))
        pooled, centers = cluster_sample(pooled, settings.n_clusters, scale, settings.seed)
        groups = list[object](range(len(centers)))

    def fit_onto(
        guess: Array, step_count_fraction: float, start: WarmStartState | None, rows: Sample = bulk
    ) -> MapTrainingResult:
        sample = pooled._replace(values=guess, conditions=0 * pooled.conditions)
        target = TargetSample(sample, list(range(len(layout.positions))), groups)
        training = replace(settings.training, step_count_fraction=step_count_fraction)
        # The guess keeps the source's order. Holding out the same rows on both sides cancels most
        # of the validation loss's noise.
        return learn_sample_map(
            rows,
            target,
            [supports, estimate_supports(sample, layout.label_columns)],
            layout,
            replace(settings, n_clusters=None, training=training),
            start,
        )

    training_result = fit_onto(pooled.values, 0, None)
    codes = training_result.pair.layout.recode_conditions(pooled.conditions, layout)
    guess = training_result.model.forward(pooled.values, codes)
    for _ in range(_N_GAUSSIAN_ROUNDS):
        training_result = fit_onto(_compute_mean_preimage(training_result, guess, pooled), 0, None)
        guess = training_result.model.forward(pooled.values, codes)

    guess = _compute_mean_preimage(training_result, guess, pooled)
    for _ in range(_N_NETWORK_ROUNDS):
        training_result = fit_onto(guess, _ROUND_STEP_FRACTION, start)
        # Starting from the rows' own images gives both samples the same sampling noise, which
        # cancels. It also keeps in place a group that only one condition holds.
        guess = training_result.model.forward(pooled.values, codes)
        # A round may end before its network beats the affine map. The next goes on with it.
        guess, start = _compute_mean_preimage(training_result, guess, pooled), training_result.start
    return fit_onto(guess, 1, start, source)


def _compute_mean_preimage(
    training_result: MapTrainingResult, guess: Array, pooled: Sample
) -> Array:
    """The next guess. Its rows go with the weights and labels of the pooled rows."""
    model, source = training_result.model, training_result.source.sample
    cells, cell = find_unique_conditions(source.conditions)
    mass: Array = np.bincount(cell, source.weight)
    is_sampled = len(cells) > _MAX_CELLS
    cell_rows = group_row_indices(cell, len(cells))
    if is_sampled:
        drawn, count = np.unique(draw_systematic_sample(mass, _MAX_CELLS), return_counts=True)
        cells, mass, cell_rows = cells[drawn], count / _MAX_CELLS, [cell_rows[k] for k in drawn]

    def compute_preimage(y: Tensor, context: ConditionBatch) -> Tensor:
        working = model.to_target_space(replace(model.target, tie_rule=ROW_HASH), y, context)
        return model.gradient.inverse(working, context, _TOLERANCE).result

    def convert_to_units(working: Tensor, context: ConditionBatch) -> Tensor:
        return model.source.forward(working, context.category)

    # With free proportions, weight each condition by its proportion of the row's group.
    condition_weights = np.tile(mass[:, None], len(guess))
    if training_result.proportions is not None:
        condition_weights *= (
            training_result.proportions.by_category[model.encoder.find_categories(cells)][
                :, pooled.label
            ]
            + 1e-9
        )
    condition_weights /= condition_weights.sum(0)

    mean, quantiles = np.zeros_like(guess), np.zeros_like(guess)
    levels = (np.arange(len(guess)) + 0.5) / len(guess)
    averages_quantiles = training_result.metric == "rank" and training_result.proportions is None
    supports = training_result.source.supports
    # A mean of tied values is not tied, so those columns take the mean quantile function too.
    quantile_columns = [
        j for j, support in enumerate(supports) if averages_quantiles or support.is_tied
    ]
    for conditions, fraction, weight, rows in zip(cells, condition_weights, mass, cell_rows):
        codes = np.broadcast_to(conditions, (len(guess), len(conditions)))
        working = model.apply_to_rows(compute_preimage, guess, codes)
        values = model.apply_to_rows(convert_to_units, working, codes)
        mean += fraction[:, None] * (working if averages_quantiles else values)
        for j in quantile_columns:
            if (
                supports[j].is_tied
                and len(rows) >= _MIN_CELL_ROWS
                and training_result.proportions is None
            ):
                marginal = Marginal.from_column(source.values[rows, j], source.weight[rows])
            else:
                marginal = Marginal.from_column(values[:, j], pooled.weight)
            quantiles[:, j] += weight * marginal.quantile(levels)
    if is_sampled and not averages_quantiles and training_result.proportions is None:
        mean += source.weight @ source.values - pooled.weight @ mean

    for j, support in enumerate(supports):
        if j in quantile_columns:
            observed = Marginal.from_column(pooled.values[:, j], pooled.weight)
            if j in training_result.pair.layout.label_columns:  # labels have no mean
                quantiles[:, j] = observed.quantile(levels)
            elif support.is_tied:
                quantiles[:, j] = _restore_ties(quantiles[:, j], observed, support)
            order = np.argsort(mean[:, j], kind="stable")
            level = np.cumsum(pooled.weight[order]) - pooled.weight[order] / 2
            index = np.minimum((level * len(levels)).astype(int), len(levels) - 1)
            mean[order, j] = (
                quantiles[index, j]
                if support.is_tied
                else np.interp(level, levels, quantiles[:, j])
            )
        if support.domain.is_integer:
            mean[:, j] = mean[:, j].round()
        for sign, bound, nearest in (
            (1, support.domain.lower, support.minimum),
            (-1, support.domain.upper, support.maximum),
        ):
            if np.isfinite(bound):  # spread out, so that no atom forms
                is_crossed = sign * mean[:, j] < sign * nearest
                spread = (
                    0 if support.is_tied or support.domain.is_integer else 1e-3 * mean[:, j].std()
                )
                mean[is_crossed, j] = nearest + sign * spread * levels[is_crossed]
    return mean


def _restore_ties(quantiles: Array, observed: Marginal, support: Support) -> Array:
    """Return a mean quantile function with the column's own kind of values, and the same mean."""
    levels = (np.arange(len(quantiles)) + 0.5) / len(quantiles)
    if not support.is_discrete:
        pooled = observed.quantile(levels)
        return np.sort(
            np.where(
                np.isin(pooled, support.atoms) & np.isin(pooled, support.domain[:2]),
                pooled,
                quantiles,
            )
        )
    if support.domain.is_integer and len(observed.values) > 2:
        below = np.floor(quantiles + 1e-9)
        above = below + 1
    else:
        index = np.clip(np.searchsorted(observed.values, quantiles), 1, len(observed.values) - 1)
        below, above = observed.values[index - 1], observed.values[index]
        is_in_gap = (above - below > 2 * support.domain.resolution) & (len(observed.values) > 2)
        below, above = np.where(is_in_gap, quantiles, (below, above))
    # Round up the fraction of the rows that keeps the mean.
    fraction = np.clip((quantiles - below) / np.where(above > below, above - below, 1), 0, 1)
    is_raised = np.diff(np.floor(np.cumsum(fraction) + 0.5), prepend=0) > 0
    return np.sort(np.where(is_raised, above, below))
