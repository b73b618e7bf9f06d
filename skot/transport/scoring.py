"""The semi-dual, mean g(x) + mean g*(y): as a score, and as a bound on W₂².

Both are in the metric's working coordinates.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array
from skot._table.layout import Layout
from skot._table.sample import Sample, split_rows
from skot.transport.brenier.latent_transform import AffineTransform
from skot.transport.conditions.pairing import Pairing
from skot.transport.conditions.proportions import GroupProportions
from skot.transport.context import ConditionBatch
from skot.transport.fit.stages import MapTrainingResult
from skot.transport.inputs import Origin, TargetArguments, make_target_sample
from skot.transport.model import TransportMap

_MAX_REPORT_ROWS, _MAX_REPORT_ENTRIES = 200_000, 2**23  # estimate a cost to about 0.3%


class TargetTerm(NamedTuple):
    """g* on the target's held-out rows, for scoring without a target."""

    conjugates: Array  # as a column
    conditions: Array
    weight: Array


class ScoringState(NamedTuple):
    """What `score` keeps from `fit`."""

    pairing: Pairing
    term: TargetTerm | None  # None where the score is a likelihood
    proportions: GroupProportions | None


def count_report_rows(sample: Sample) -> int:
    return min(_MAX_REPORT_ROWS, _MAX_REPORT_ENTRIES // sample.values.shape[1])


def compute_score(
    model: TransportMap,
    layout: Layout,
    state: ScoringState,
    source: Sample,
    origin: Origin,
    arguments: TargetArguments,
) -> float:
    """Return the mean log-likelihood of a density, or else minus the semi-dual."""
    table = arguments.read_table(layout, origin)
    if table is None and state.term is not None:
        return -compute_semi_dual(model, layout, state, source, state.term)
    if table is None:
        source = source.normalize_weights()
        return float(source.weight @ model.compute_log_density(source.values, source.conditions))

    proportions = state.proportions
    groups = None if proportions is None or proportions.centers is not None else proportions.groups
    if (groups is None) != (arguments.groups is None):
        received, expected = ("labels", "None") if groups is None else ("None", "labels")
        raise ValueError(f"target_groups must be {expected}, as in fit; got {received}.")
    target = make_target_sample(table, layout, arguments.weight, arguments.groups, groups)
    if missing := set(target.missing) - set(state.pairing.broadcast_conditions):
        names = ", ".join(map(layout.get_label, sorted(missing)))
        raise ValueError(
            f"{origin} must have the conditions that the target had in fit; it lacks {names}."
        )
    return -compute_semi_dual(model, layout, state, source, target.sample)


def compute_semi_dual(
    model: TransportMap,
    layout: Layout,
    kept: ScoringState,
    source: Sample,
    target: Sample | TargetTerm,
) -> float:
    other = Sample.from_arrays(*target) if isinstance(target, TargetTerm) else target
    source, other = kept.pairing.match(
        source.normalize_weights(), other.normalize_weights(), layout
    )
    if isinstance(target, TargetTerm):
        conjugates = other.values[:, 0]
    else:
        if kept.proportions is not None:
            other = kept.proportions.reweight_target(
                other, model.encoder.find_categories(other.conditions)
            )
        conjugates = model.compute_conjugate(other.values, other.conditions)
    direct = model.compute_potential(source.values, source.conditions, model.gradient.origin)
    return float(source.weight @ direct + other.weight @ conjugates)


def measure_dual(
    training_result: MapTrainingResult, device: str | torch.device
) -> tuple[float, TargetTerm]:
    """The dual bound on W₂², and the target's term of the semi-dual.

    The affine map's bound comes from all rows. Held-out rows then measure only the network's
    gain over it, which is far less noisy.
    """
    gradient = training_result.model.gradient
    bare = TransportMap.from_gradient(training_result.model.encoder, gradient)
    affine = replace(bare, gradient=gradient.drop_network())
    samples = training_result.source.working.sample, training_result.target.working.sample
    source, target = (s.take(split_rows(s).validation).normalize_weights() for s in samples)
    bare = bare.select_device(device, len(target.weight))

    # The last steps saw the held-out rows. Half of what that gained was on the target's side.
    optimism = (
        float(gradient.coordinates.squared_units.median()) * training_result.trained.report.optimism
    )
    conjugates = bare.compute_conjugate(target.values, target.conditions) + optimism / 2
    term = TargetTerm(conjugates[:, None], target.conditions, target.weight)

    gain = 0.0
    if training_result.trained.networks is not None:
        rows = source.values, source.conditions, gradient.origin
        direct = affine.compute_potential(*rows) - bare.compute_potential(*rows) - optimism / 2
        dual = affine.compute_conjugate(target.values, target.conditions) - conjugates
        for sample, terms in (source, direct), (target, dual):
            gain += np.average(terms, weights=training_result.pair.get_counted_weights(sample))

    coordinates = gradient.coordinates
    samples = tuple(item.subsample_rows(count_report_rows(item)) for item in samples)  # type: ignore
    bound = sum(
        np.average(
            _compute_affine_terms(affine, sample, side, sign),
            weights=training_result.pair.get_counted_weights(sample),
        )
        for sample, side, sign in zip(samples, (coordinates.source, coordinates.target), (-1, 1))
    )
    return float(bound + 2 * gain), term


def _compute_affine_terms(
    affine: TransportMap, sample: Sample, side: AffineTransform, sign: int
) -> Array:
    """‖x‖² − 2g(x) or ‖y‖² − 2g*(y), rearranged so that no large terms cancel."""
    coordinates = affine.gradient.coordinates

    def compute_terms(points: Tensor, context: ConditionBatch) -> Tensor:
        residual = side.compute_residuals(points, context)
        shift = coordinates.target.mean - coordinates.source.mean
        shift = (
            shift
            + coordinates.target.compute_offsets(context)
            - coordinates.source.compute_offsets(context)
        )
        squares = (residual**2 + 2 * sign * shift * residual + shift**2 / 2).sum(0)
        squares -= 2 * coordinates.compute_remainder_value(points, context, side)
        return squares - coordinates.get_squared_unit(context) * (
            side.to_latent(points, context) ** 2
        ).sum(0)

    return affine.apply_to_rows(compute_terms, sample.values, sample.conditions)


def compact_target_term(term: TargetTerm) -> TargetTerm:
    """Without conditions, only the mean matters."""
    if term.conditions.shape[1]:
        return term
    return TargetTerm((term.weight @ term.conjugates)[None], np.empty((1, 0)), np.ones(1))
