"""Measure a fitted map: its costs, its score's terms, and whether it reaches the target."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from skot._arrays import Array
from skot._gaussian import compute_affine_span
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot.transport import scoring
from skot.transport.columns.marginal import Marginal
from skot.transport.columns.metric import compute_mean_and_std
from skot.transport.context import ConditionBatch
from skot.transport.fit.stages import MapTrainingResult
from skot.transport.inputs import FitInput
from skot.transport.model import TransportMap
from skot.transport.sampling import RowPatterns
from skot.transport.settings import TransportSettings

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
    patterns: RowPatterns | None = None  # of a density


def measure_map(
    result: MapTrainingResult,
    model: TransportMap,
    matched: list[int],
    moved: Sample,
    data: FitInput,
    settings: TransportSettings,
) -> TransportFitResult:
    """`model` has its columns matched, and `moved` is ∇g's output on the source."""
    if not result.trained.report.is_truncated:  # or else training has warned already
        _warn_if_still_different(model, moved, result)
    dual_cost, term = scoring.measure_dual(result, settings.training.device)
    state = scoring.ScoringState(
        result.pair.pairing, scoring.compact_target_term(term), result.proportions
    )
    evaluated = model.select_device(settings.training.device, len(data.source.weight))
    cost = _compute_cost(evaluated, result, data.source, data.layout)
    return TransportFitResult(result, model, matched, cost, dual_cost, state)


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
    basis = model.gradient.coordinates.target.basis.numpy()
    if n_dimensions == 0 or _compute_rank(source, basis) < n_dimensions:  # a flat source stays flat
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
            f"The moved rows still clearly differ from the target (KS distance {distance:.2f}) "
            f"under metric={training_result.metric!r}. If columns have heavy tails or mixed units, "
            'set metric="rank"; else check learning_rate and max_iter.',
            ConvergenceWarning,
            stacklevel=4,
        )


def _compute_rank(sample: Sample, basis: Array) -> int:
    centered = (sample.values - compute_mean_and_std(sample)[0]) @ basis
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
    source = source.subsample_rows(scoring.count_report_rows(source))

    def compute_squared_moves(x: Tensor, context: ConditionBatch) -> Tensor:
        return (model.map_points(x, context) - x).square().sum(0)

    return float(
        source.weight @ model.apply_to_rows(compute_squared_moves, source.values, source.conditions)
    )
