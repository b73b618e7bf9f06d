"""From a learned ∇g to the fitted map: match the columns that need it, and measure the result."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from skot._gaussian import compute_affine_span
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot.transport import scoring
from skot.transport.columns import matching
from skot.transport.columns import metric as metrics
from skot.transport.columns.column_maps import ROW_HASH, ROW_ORDER, ColumnMaps
from skot.transport.columns.equalities import find_equalities
from skot.transport.columns.marginal import MARGINAL_ROWS, Domain, Marginal, Support
from skot.transport.columns.metric import compute_mean_and_std, is_near_bound
from skot.transport.context import ConditionBatch
from skot.transport.fit.stages import MapTrainingResult, PreprocessedSample
from skot.transport.inputs import FitInput
from skot.transport.model import TransportMap
from skot.transport.settings import TransportSettings

_INVERTED_ROWS, _INVERSE_TOLERANCE = 16_384, 1e-3  # enough to locate the source's atoms
_MAX_TIE_DISTANCE = 0.04  # the KS distance, beyond sampling noise, that unsplit ties may leave
# Two samples clearly differ if their KS distance along one of some random directions is both
# large, and beyond chance in standard errors.
_N_DIRECTIONS, _COMPARED_ROWS, _LARGE_DISTANCE, _CRITICAL_VALUE = 24, 4000, 0.1, 2.6


@dataclass(frozen=True)
class TransportFitResult:
    training_result: MapTrainingResult
    model: TransportMap
    matched: list[int]  # among the transported columns
    cost: float
    dual_cost: float
    scoring: scoring.ScoringState


def finalize_map(
    result: MapTrainingResult,
    moved: Sample,
    match_source: Callable[[MapTrainingResult, TransportMap], TransportMap],
    data: FitInput,
    settings: TransportSettings,
) -> TransportFitResult:
    """Match the marginals, and measure the costs. `moved` is ∇g's output on the source."""
    model, matched = result.model, list[int]()
    if settings.match_marginals is not False:
        maps, matched = _match_target(result, moved, settings.match_marginals is True)
        model = match_source(result, replace(model, matching=maps))
    if result.trained.networks is None and not result.trained.report.is_truncated:
        _warn_if_still_different(model, moved, result)

    dual_cost, term = scoring.measure_dual(result, settings.training.device)
    state = scoring.ScoringState(
        result.pair.pairing, scoring.compact_target_term(term), result.proportions
    )
    evaluated = model.select_device(settings.training.device, len(data.source.weight))
    cost = _compute_cost(evaluated, result, data.source, data.layout)
    return TransportFitResult(result, model, matched, cost, dual_cost, state)


def map_source_rows(model: TransportMap, source: Sample) -> Sample:
    """Return ∇g's output on a subsample of the source."""
    source = source.subsample_rows(MARGINAL_ROWS * (2 if model.encoder.category_count else 1))
    bare = replace(model, matching=ColumnMaps.make_identity())
    return source._replace(values=bare.forward(source.values, source.conditions))


def split_source_ties(
    result: MapTrainingResult, may_match: bool
) -> tuple[MapTrainingResult, Sample]:
    """Choose the first tie rule under which the target's marginals can be reached.

    Returns the result with that rule, and ∇g's output on the source.
    """
    if may_match and any(item.is_constant for item in result.source.supports):
        working = metrics.ignore_constant_columns(result.source.working, result.source.supports)
        result = replace(
            result,
            source=result.source._replace(working=working),
            model=replace(result.model, source=working.maps),
        )
    source, maps = result.source, result.model.source
    moved = map_source_rows(result.model, source.sample)
    if not any(item.is_tied and not item.is_constant for item in source.supports) or not (
        may_match or maps.is_gaussian
    ):
        return result, moved

    def compute_miss(moved: Sample) -> float:
        return matching.compute_unreachable_distance(
            _make_matching_problem(
                result.model, moved, result.target.sample, result.target.supports
            )
        )

    miss = compute_miss(moved)
    if miss <= _MAX_TIE_DISTANCE and not maps.is_gaussian:
        return result, moved
    if not maps.is_gaussian:
        maps = matching.make_tie_splitting_maps(source.sample, source.supports, source.working)
    for rule in ROW_HASH, ROW_ORDER:
        model = replace(result.model, source=replace(maps, tie_rule=rule))
        new_moved = map_source_rows(model, source.sample)
        new_miss = compute_miss(new_moved)
        # Normal scores were trained on whole intervals, so they take the hash unless it is worse.
        if new_miss <= max(miss, 0) - (
            0 if maps.is_gaussian and rule == ROW_HASH else _MAX_TIE_DISTANCE / 2
        ):
            result, moved, miss = replace(result, model=model), new_moved, new_miss
        if miss <= _MAX_TIE_DISTANCE:
            break
    return result, moved


def _match_target(
    result: MapTrainingResult, moved: Sample, every_column: bool
) -> matching.Matching:
    target = result.target
    supports = _drop_spurious_sign_constraints(target, result.source)
    problem = _make_matching_problem(result.model, moved, target.sample, supports)
    is_missed = np.array([every_column or support.is_tied for support in supports])
    # Ranks already pass through the target's quantiles, so matching them all adds little noise.
    is_missed |= is_missed.any() & target.working.maps.is_gaussian
    is_missed = matching.add_mismatched_columns(
        is_missed, replace(problem, reference=target.working.sample), result.pair.size
    )
    in_units = result.model.apply_to_rows(
        lambda z, context: result.model.target.forward(z, context.category),
        moved.values,
        moved.conditions,
    )
    is_crossed = matching.find_crossed_columns(moved._replace(values=in_units), supports) & (
        result.metric != "rank"
    )
    maps, matched = matching.match_target(problem, is_missed, is_crossed, target.working)
    if maps.is_gaussian:  # the inverse splits the target's ties if the map splits the source's
        has_source_ties = bool(result.model.source.tied_columns)
        rule = min(result.model.source.tie_rule, ROW_HASH) if has_source_ties else ROW_HASH
        maps = replace(maps, tie_rule=rule)
    return matching.Matching(maps, matched)


def match_source_marginals(
    result: MapTrainingResult, model: TransportMap, supports: list[Support] | None = None
) -> TransportMap:
    """Add the curves from the inverse's output onto the source's values."""
    source = result.source
    if model.source.is_gaussian:
        equalities = find_equalities(source.sample)
        model = replace(
            model,
            source=model.source.add_equalities(
                equalities, compute_mean_and_std(source.working.sample)[1]
            ),
        )
    is_ranked = supports is None and result.metric == "rank"
    if supports is None:
        supports = _drop_spurious_sign_constraints(source, result.target)
    subsample = source.sample.subsample_rows(MARGINAL_ROWS)
    is_tied = np.array([support.is_tied for support in supports])
    may_cross = [
        is_near_bound(subsample, bound)
        for bound in np.array([item.domain[:2] for item in supports]).T
    ]
    problem, column_mask = None, is_tied
    if not is_ranked and (is_tied | may_cross[0] | may_cross[1]).any():
        back = _invert_target_rows(result, model)
        back = back._replace(
            values=model.apply_to_rows(
                lambda x, context: model.source.forward(x, context.category),
                back.values,
                back.conditions,
            )
        )
        column_mask = is_tied | matching.find_crossed_columns(back, supports)
        problem = _make_matching_problem(model, back, source.sample, supports)
    return replace(
        model, source_matching=matching.match_source(problem, column_mask, supports, subsample)
    )


def match_density_marginals(result: MapTrainingResult, model: TransportMap) -> TransportMap:
    """Make the draws keep the source's values, with the source's frequency of each tie."""
    working, maps = result.source.working, model.source
    if maps.tied_columns and result.trained.networks is not None:
        back = _invert_target_rows(result, model)
        knots = dict(working.knots)
        for j in maps.tied_columns:
            drawn, expected = (
                Marginal.from_column(item.values[:, j], item.weight)
                for item in (back, working.training_sample)
            )
            knots[j] = [matching.recalibrate_knots(item, drawn, expected) for item in knots[j]]
        maps = replace(maps, curves=ColumnMaps.from_knots(knots, maps.choice.numpy()).curves)
    # A column with a curve of its own is already restricted by it.
    supports = [
        Support(np.zeros(0), False, -np.inf, np.inf, Domain())
        if j in working.knots and len(working.knots[j][0].x) > 1
        else support
        for j, support in enumerate(result.source.supports)
    ]
    return match_source_marginals(result, replace(model, source=maps), supports)


def _invert_target_rows(result: MapTrainingResult, model: TransportMap) -> Sample:
    """Return the preimages of some target rows, in the source's working coordinates."""

    def compute_preimage(z: Tensor, context: ConditionBatch) -> Tensor:
        working = model.to_target_space(model.matching, z, context)
        return model.gradient.inverse(working, context, _INVERSE_TOLERANCE).result

    target = result.target.sample.subsample_rows(_INVERTED_ROWS)
    return target._replace(
        values=model.apply_to_rows(compute_preimage, target.values, target.conditions)
    )


def _drop_spurious_sign_constraints(
    own: PreprocessedSample, other: PreprocessedSample
) -> list[Support]:
    """Zero is no bound if the other sample crosses it, and this one merely stays clear of it."""
    supports = list(own.supports)
    for j in np.flatnonzero(~is_near_bound(own.sample.subsample_rows(MARGINAL_ROWS), 0.0)):
        support, domain = supports[j], supports[j].domain
        if domain.lower == 0 < support.minimum and other.supports[j].minimum < 0:
            domain = domain._replace(lower=-np.inf)
        if domain.upper == 0 > support.maximum and other.supports[j].maximum > 0:
            domain = domain._replace(upper=np.inf)
        supports[j] = support._replace(domain=domain)
    return supports


def _make_matching_problem(
    model: TransportMap, moved: Sample, reference: Sample, supports: list[Support]
) -> matching.MarginalMatchingProblem:
    category = [model.encoder.find_categories(sample.conditions) for sample in (moved, reference)]
    return matching.make_matching_problem(
        moved, reference, category, model.encoder.category_count, supports
    )


def _warn_if_still_different(
    model: TransportMap, moved: Sample, training_result: MapTrainingResult
) -> None:
    def match_marginals(working: Tensor, context: ConditionBatch) -> Tensor:
        return model.matching.forward(working, context.category)

    source, target = (
        moved.subsample_rows(_COMPARED_ROWS),
        training_result.target.sample.subsample_rows(_COMPARED_ROWS),
    )
    n_dimensions = len(model.gradient.coordinates.std)
    if n_dimensions == 0 or _compute_rank(source) < n_dimensions:  # no map spreads a flat source
        return
    matched = model.apply_to_rows(match_marginals, source.values, source.conditions)
    mean, std = compute_mean_and_std(target)
    directions = np.random.default_rng(0).standard_normal((_N_DIRECTIONS, len(mean))) / std
    # Rounding makes values that are equal but for their last digits into one atom.
    first, second = (
        np.round(directions @ (values - mean).T, 6) for values in (matched, target.values)
    )
    distance = max(
        Marginal.from_column(a, source.weight).compute_ks_distance(
            Marginal.from_column(b, target.weight)
        )
        for a, b in zip(first, second)
    )
    size = min(training_result.pair.size, source.size, target.size)
    if distance > max(_LARGE_DISTANCE, _CRITICAL_VALUE * np.sqrt(2 / size)):
        warnings.warn(
            "No network beat the affine map on held-out rows, yet the moved rows still clearly "
            f"differ from the target (KS distance {distance:.2f}). If columns have heavy tails, "
            'ties or mixed units, set metric="rank"; else check learning_rate and max_iter.',
            ConvergenceWarning,
            stacklevel=4,
        )


def _compute_rank(sample: Sample) -> int:
    centered = sample.values - compute_mean_and_std(sample)[0]
    return compute_affine_span(centered.T @ centered).shape[1]


def _compute_cost(
    model: TransportMap, training_result: MapTrainingResult, source: Sample, layout: Layout
) -> float:
    """The mean squared displacement of the source; of controls, under the target's conditions."""
    pair = training_result.pair
    if pair.pairing.source_is_broadcast:
        source = pair.source.replace_weights(pair.get_counted_weights(pair.source))
    else:
        source = source.normalize_weights()
        source = source._replace(
            conditions=pair.layout.recode_conditions(source.conditions, layout)
        )
    source = source.subsample_rows(scoring.MAX_REPORT_ROWS)

    def compute_squared_moves(x: Tensor, context: ConditionBatch) -> Tensor:
        return (model.map_points(x, context) - x).square().sum(0)

    return float(
        source.weight @ model.apply_to_rows(compute_squared_moves, source.values, source.conditions)
    )
