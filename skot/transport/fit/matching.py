"""From a learned ∇g to the fitted map: split the source's ties, and match the columns."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from skot._arrays import Array
from skot._table.sample import Sample
from skot.transport.columns import matching
from skot.transport.columns import metric as metrics
from skot.transport.columns.column_maps import ROW_HASH, ROW_ORDER, ColumnMaps
from skot.transport.columns.equalities import find_equalities
from skot.transport.columns.histograms import ScoreHistograms
from skot.transport.columns.marginal import MARGINAL_ROWS, Domain, Marginal, Support
from skot.transport.columns.metric import compute_mean_and_std, is_near_bound
from skot.transport.context import ConditionBatch
from skot.transport.fit.stages import MapTrainingResult, PreprocessedSample
from skot.transport.model import TransportMap

_INVERTED_ROWS, _INVERSE_TOLERANCE = 16_384, 1e-3  # enough to locate the source's atoms
_MAX_TIE_DISTANCE = 0.04  # the KS distance, beyond sampling noise, that unsplit ties may leave


def map_source_rows(model: TransportMap, source: Sample) -> Sample:
    """Return ∇g's output on a subsample of the source."""
    source = _subsample(model, source)
    bare = replace(model, matching=ColumnMaps.make_identity())
    return source._replace(values=bare.forward(source.values, source.conditions))


def split_source_ties(
    result: MapTrainingResult, may_match: bool
) -> tuple[MapTrainingResult, Sample]:
    """Split equal rows by their position in the call, if the target's marginals need that.

    Returns the result with its tie rule, and ∇g's output on the source.
    """
    if may_match and any(item.is_constant for item in result.source.supports):
        working = metrics.ignore_constant_columns(result.source.working, result.source.supports)
        result = replace(
            result,
            source=result.source._replace(working=working),
            model=replace(result.model, source=working.maps),
        )
    source, maps = result.source, result.model.source
    if maps.is_gaussian:  # normal scores were trained on whole intervals
        maps = replace(maps, tie_rule=ROW_HASH)
    model = replace(result.model, source=maps)
    moved = map_source_rows(model, source.sample)
    is_tied = [item.is_tied and not item.is_constant for item in source.supports]
    if any(is_tied) and (may_match or maps.is_gaussian):
        problem = matching.make_matching_problem(
            moved, result.target.sample, model.encoder, result.target.supports
        )
        if matching.compute_unreachable_distance(problem) > _MAX_TIE_DISTANCE:
            if not maps.is_gaussian:
                maps = matching.make_tie_splitting_maps(
                    source.sample, source.supports, source.working
                )
            model = replace(model, source=replace(maps, tie_rule=ROW_ORDER))
            moved = map_source_rows(model, source.sample)
            if all(item.is_tied or item.is_constant for item in source.supports):
                warnings.warn(
                    "X has equal rows that must go to different values of the target, so "
                    "transform splits them by their position in the call. Transform rows in large "
                    "batches, not one at a time.",
                    stacklevel=5,
                )
    return replace(result, model=model), moved


def match_target(result: MapTrainingResult, moved: Sample, is_forced: bool) -> matching.Matching:
    """Match every column if one is tied or clearly missed, and else those that cross a bound."""
    model, target = result.model, result.target
    supports = _drop_spurious_sign_constraints(target, result.source)
    is_tied = np.array([support.is_tied and not support.is_constant for support in supports])
    latent = target.working.sample
    if target.working.maps.is_gaussian:
        # Resolve the target's ties as the source's are, so that equal samples give the identity.
        maps, latent = replace(model.target, tie_rule=ROW_ORDER), _subsample(model, target.sample)
        resolve = partial(model.to_target_space, maps)
        latent = latent._replace(values=model.apply_to_rows(resolve, *latent[:2]))
    working = matching.make_matching_problem(moved, latent, model.encoder, supports)
    is_missed = is_tied | is_forced
    if is_missed.any() or matching.has_missed_column(working, result.pair.size):
        is_missed |= matching.find_matchable_columns(working)
    if target.working.maps.is_gaussian:
        source = result.source.sample
        histograms = _count_moved_scores(model, source, working.choice) if source.is_large else None
        maps, matched = matching.match_ranks(
            working, is_missed, target.working, target.sample, histograms
        )
        return matching.Matching(replace(maps, tie_rule=ROW_HASH), matched)
    in_units = moved._replace(values=moved.values * target.working.unit)
    problem = matching.make_matching_problem(moved, target.sample, model.encoder, supports)
    is_crossed = matching.find_crossed_columns(in_units, supports) & (result.metric != "rank")
    return matching.match_target(problem, is_missed, is_crossed, target.working)


def _count_moved_scores(model: TransportMap, source: Sample, choice: Array) -> ScoreHistograms:
    """Apply ∇g to a large source in chunks. `choice` has the set of each category."""
    source = source.select_streamed_rows()
    histograms = ScoreHistograms(choice.max() + 1, source.values.shape[1])

    def count_chunk(x: Tensor, context: ConditionBatch) -> Tensor:
        moved = model.gradient.forward(model.to_source_space(x, context), context)
        weight = source.weight[context.row_index.numpy()]
        histograms.add_rows(moved.numpy().T, weight, choice[context.category.numpy()])
        return moved[0]

    model.apply_to_rows(count_chunk, source.values, source.conditions)
    return histograms


def _subsample(model: TransportMap, sample: Sample) -> Sample:
    return sample.subsample_rows(MARGINAL_ROWS * (2 if model.encoder.category_count else 1))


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
        problem = matching.make_matching_problem(back, source.sample, model.encoder, supports)
    return replace(
        model, source_matching=matching.match_source(problem, column_mask, supports, subsample)
    )


def match_density_marginals(result: MapTrainingResult, model: TransportMap) -> TransportMap:
    """Make the draws keep the source's values, with the source's frequency of each tie."""
    working, maps = result.source.working, model.source
    is_gaussian = result.trained.networks is None and model.gradient.coordinates.subspace is None
    if maps.tied_columns and not is_gaussian:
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
