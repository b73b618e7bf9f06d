"""Match a sample's own values: its zeros, its integers, its signs and its shape.

The true optimal map reproduces each column of the target. So ∇g is followed, in the columns that
need it, by the monotone map from ∇g's output onto the target's column. Where ∇g is right that
map is the identity, so it refines the same estimate and does not change the problem.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from skot._arrays import Array
from skot._table.sample import Sample, group_row_indices
from skot.transport.columns.categories import Categories
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.equalities import find_equalities
from skot.transport.columns.histograms import ScoreHistograms
from skot.transport.columns.marginal import MARGINAL_ROWS, Marginal, Support
from skot.transport.columns.metric import MetricSpaceSample, compute_mean_and_std
from skot.transport.conditions.encoder import Encoder

_ROUNDING = 1e-10  # of the range: the images of equal rows differ by less
_MIN_CATEGORY_ROWS = 50  # for its own quantiles to be more accurate than ∇g is
_SIGNIFICANCE, _MIN_KS_DISTANCE = 0.05, 0.02  # the first is shared by all columns and categories
_TIE_WIDTH = 1e-3  # of the range: enough to order tied rows, and too little to move them
_ATOM_MARGIN = 0.05  # of the gap to the next value, within which an atom maps to itself


class Matching(NamedTuple):
    maps: ColumnMaps
    columns: list[int]  # that are matched, and not only scaled or held to a sign


@dataclass(frozen=True)
class MarginalMatchingProblem:
    """Where a map sends one sample's rows, and the sample that they should resemble."""

    moved: Sample
    moved_rows: list[Array]  # those of all categories, and then of each large one
    reference: Sample
    reference_rows: list[Array]
    choice: Array
    supports: list[Support]  # the reference's

    def estimate_marginals(self, j: int, tolerance: float = 0.0) -> list[tuple[Marginal, Marginal]]:
        """`tolerance` is the reference's rounding, if it is latent too."""
        moved, reference = self.moved, self.reference
        return [
            (
                Marginal.from_column(moved.values[own, j], moved.weight[own], _ROUNDING),
                Marginal.from_column(
                    reference.values[other, j], reference.weight[other], tolerance
                ),
            )
            for own, other in zip(self.moved_rows, self.reference_rows)
        ]


def make_matching_problem(
    moved: Sample, reference: Sample, encoder: Encoder, supports: list[Support]
) -> MarginalMatchingProblem:
    reference = reference.select_dense_rows()
    categories = Categories.from_sample(moved, encoder, _MIN_CATEGORY_ROWS)
    groups = group_row_indices(
        encoder.find_categories(reference.conditions), len(categories.choice)
    )
    all_rows = np.arange(len(reference.weight))
    row_sets = [
        groups[k] if len(groups[k]) else all_rows for k in np.flatnonzero(categories.choice)
    ]
    reference_rows = Categories([all_rows, *row_sets], categories.choice).subsample_row_sets()
    return MarginalMatchingProblem(
        moved,
        categories.subsample_row_sets(),
        reference,
        reference_rows,
        categories.choice,
        supports,
    )


def has_missed_column(working: MarginalMatchingProblem, size: float) -> bool:
    """Return whether a KS test rejects some column of ∇g's output, in some large category."""
    test_count = len(working.supports) * len(working.moved_rows)
    critical_value = np.sqrt(np.log(2 * test_count / _SIGNIFICANCE) / 2)
    for j in np.flatnonzero(find_matchable_columns(working)).tolist():
        for actual, expected in working.estimate_marginals(j):
            row_count = min(size, actual.count.sum(), expected.count.sum())
            allowed = max(critical_value * np.sqrt(2 / row_count), _MIN_KS_DISTANCE)
            if actual.compute_ks_distance(expected) > allowed:
                return True
    return False


def find_matchable_columns(working: MarginalMatchingProblem) -> Array:
    """No curve can give a flat source the spread that it lacks."""
    std = working.reference.values[working.reference_rows[0]].std(0, np.float64)
    return (std > 0) & (working.moved.values[working.moved_rows[0]].std(0) > std / 2)


def find_crossed_columns(sample: Sample, supports: list[Support]) -> Array:
    """Return a mask of the columns that have values beyond the bounds of their support."""
    lower, upper = np.array([support.domain[:2] for support in supports]).T
    return (sample.values.min(0) < lower) | (sample.values.max(0) > upper)


def compute_unreachable_distance(problem: MarginalMatchingProblem) -> float:
    """Return the largest KS distance that ties in the moved rows leave to any monotone map."""
    distance = 0.0
    values = np.sort(problem.moved.values[problem.moved_rows[0]], 0)
    is_tied = np.diff(values, axis=0) <= _ROUNDING * np.ptp(values, axis=0)
    # Ties in under one row of a hundred leave no distance that matters.
    for j in np.flatnonzero(100 * is_tied.sum(0) > len(values) / len(problem.moved_rows)).tolist():
        for moved, reference in problem.estimate_marginals(j):
            reachable = Marginal.from_column(reference.quantile(moved.middles), moved.mass)
            noise = np.sqrt(1 / moved.count.sum() + 1 / reference.count.sum())
            distance = max(distance, reachable.compute_ks_distance(reference) - noise)
    return distance


def match_ranks(
    latent: MarginalMatchingProblem,
    is_missed: Array,
    metric: MetricSpaceSample,
    target: Sample,
    histograms: ScoreHistograms | None,
) -> Matching:
    """Return the target's own curves, moved from its latent quantiles to those of ∇g's output.

    If `latent` holds a subset of a large source, `histograms` count that output on many more.
    """
    # A category gets its own set of curves if it has one on either side.
    choices = np.c_[latent.choice, metric.maps.choice.numpy()]
    sets, choice = np.unique(choices, axis=0, return_inverse=True)
    knots = {}
    for j, curves in metric.knots.items():
        knots[j] = [curves[k]._replace(domain=latent.supports[j].domain) for k in sets[:, 1]]
        if is_missed[j] and histograms is not None:
            pairs = zip(knots[j], sets[:, 0])
            knots[j] = [item._replace(x=histograms.move_scores(item.x, k, j)) for item, k in pairs]
        elif is_missed[j]:
            marginals = latent.estimate_marginals(j, _ROUNDING)
            knots[j] = [_move_knots(item, *marginals[k]) for item, k in zip(knots[j], sets[:, 0])]
    maps = _make_constrained_maps(knots, choice.ravel(), target, metric.sample)
    matched = [j for j in knots if is_missed[j] or latent.supports[j].domain.is_integer]
    return Matching(replace(maps, is_gaussian=bool(metric.maps.tied_columns)), matched)


def _move_knots(knots: Knots, moved: Marginal, reference: Marginal) -> Knots:
    """Beyond the reference's range, a knot moves as far as the outermost row does."""
    inside = np.clip(knots.x, reference.values[0], reference.values[-1])
    levels = np.interp(inside, reference.values, reference.middles)
    x = np.interp(levels, moved.middles, moved.values) + (knots.x - inside)
    # A trace of the old positions keeps the curve strictly increasing.
    return knots._replace(x=x + 1e-6 * (knots.x - x))


def match_target(
    problem: MarginalMatchingProblem, is_missed: Array, is_crossed: Array, metric: MetricSpaceSample
) -> Matching:
    """Return the curves from ∇g's output to the target's units, where the metric only scales.

    A missed column is matched throughout. One that only crossed a bound is corrected where it is
    wrong, which avoids the noise of the other quantiles.
    """
    knots: dict[int, list[Knots]] = {}
    matched = []
    for j, support in enumerate(problem.supports):
        unit = float(metric.unit[j])
        if (is_missed[j] or is_crossed[j]) and not support.is_constant:
            fit_knots = (
                _fit_quantile_map if is_missed[j] else partial(_fit_round_trip_map, unit=unit)
            )
            # Beyond the fitted rows, nothing shows that ∇g stretches too little.
            knots[j] = [
                fit_knots(*marginals, support)._replace(max_tail_slope=unit)
                for marginals in problem.estimate_marginals(j)
            ]
        elif j in metric.knots or support.is_restricted:
            # The source's own rows must not reach the bend.
            moved = unit * problem.moved.values[:, j]
            reached = support._replace(
                minimum=min(support.minimum, moved.min()), maximum=max(support.maximum, moved.max())
            )
            knots[j] = [_restrict_line(unit, reached)] * len(problem.moved_rows)
        if (is_missed[j] or is_crossed[j] or support.domain.is_integer) and not support.is_constant:
            matched.append(j)
    maps = _make_constrained_maps(knots, problem.choice, problem.reference, metric.sample)
    return Matching(maps, matched)


def match_source(
    problem: MarginalMatchingProblem | None,
    column_mask: Array,
    supports: list[Support],
    source: Sample,
) -> ColumnMaps:
    """Return the curves that bring the inverse's output onto the source's values, in its units."""
    set_count = 1 if problem is None else len(problem.moved_rows)
    knots: dict[int, list[Knots]] = {}
    for j, support in enumerate(supports):
        if problem is not None and column_mask[j]:
            knots[j] = [
                _fit_round_trip_map(*marginals, support)
                for marginals in problem.estimate_marginals(j)
            ]
        elif support.is_restricted:
            knots[j] = [_restrict_line(1.0, support)] * set_count
    return _make_constrained_maps(
        knots, np.zeros(1, int) if problem is None else problem.choice, source, source
    )


def _make_constrained_maps(
    knots: dict[int, list[Knots]], choice: Array, sample: Sample, latent: Sample
) -> ColumnMaps:
    """∇g keeps to the affine span of `sample`, but curves leave it unless they are shifted."""
    equalities = (
        [item for item in find_equalities(sample) if knots.keys() & item.columns] if knots else []
    )
    for j in (j for item in equalities for j in item.columns):
        knots.setdefault(j, [Knots.from_slope(1.0)] * len(next(iter(knots.values()))))
    maps = ColumnMaps.from_knots(knots, choice)
    return maps.add_equalities(equalities, compute_mean_and_std(latent)[1]) if equalities else maps


def _fit_quantile_map(moved: Marginal, reference: Marginal, support: Support) -> Knots:
    levels, values = reference.select_knots(support, moved.count.sum())
    if len(moved.values) == 1:
        middle = reference.quantile(np.full(2, 0.5))
        return Knots(moved.values + [-1, 1], middle, np.array([0.0, 1.0]), domain=support.domain)
    # Beyond the middle of an outer tie go on straight, so that the tie keeps that middle.
    x, middles = moved.values, moved.middles
    x = np.r_[1.5 * x[0] - 0.5 * x[1], x, 1.5 * x[-1] - 0.5 * x[-2]]
    return Knots(np.interp(levels, np.r_[0, middles, 1], x), values, levels, domain=support.domain)


def _fit_round_trip_map(
    moved: Marginal, reference: Marginal, support: Support, unit: float = 1.0
) -> Knots:
    """A quantile map that leaves the reference's own values where they are, wherever it can."""
    moved = replace(moved, values=unit * moved.values)
    knots = _fit_quantile_map(moved, reference, support)
    y = knots.y
    as_previous, as_next = np.r_[False, y[1:] == y[:-1]], np.r_[y[1:] == y[:-1], False]
    is_atom = as_previous | as_next
    is_pinned = ~is_atom & (np.abs(moved.cdf(y) - knots.level) < _MIN_KS_DISTANCE)
    # The outermost rows must stay within the outermost knots, or a bound would merge them.
    is_pinned[[0, -1]] &= [
        moved.values[0] >= support.domain.lower,
        moved.values[-1] <= support.domain.upper,
    ]

    index, gaps = np.searchsorted(reference.values, y), np.r_[0, np.diff(reference.values), 0]
    minimum = np.where(is_atom & ~as_next, y + _ATOM_MARGIN * gaps[index + 1], -np.inf)
    maximum = np.where(is_atom & ~as_previous, y - _ATOM_MARGIN * gaps[index], np.inf)
    minimum = np.maximum.accumulate(np.where(is_pinned, y, minimum))
    maximum = np.minimum.accumulate(np.where(is_pinned, y, maximum)[::-1])[::-1]
    return knots._replace(x=np.clip(knots.x, minimum, maximum) / unit)


def _restrict_line(slope: float, support: Support) -> Knots:
    """Return a line within the support's domain, which bends half way to a bound at zero."""
    lower, upper = support.domain[:2]
    bend = support.minimum / 2 if lower == 0 else support.maximum / 2 if upper == 0 else 0.0
    return Knots.from_slope(slope, bend)._replace(domain=support.domain)


def make_tie_splitting_maps(
    sample: Sample, supports: list[Support], metric: MetricSpaceSample
) -> ColumnMaps:
    """Return the metric's lines with a narrow flat piece at each atom, and knots for the hash."""
    sample, knots = sample.subsample_rows(MARGINAL_ROWS), dict[int, list[Knots]]()
    for j, support in enumerate(supports):
        unit, own = float(metric.unit[j]), metric.knots.get(j, [])
        if support.is_constant or (own and len(own[0].x) > 1):  # or its tails are compressed
            knots |= {j: own} if own else {}
            continue
        marginal = Marginal.from_column(sample.values[:, j], sample.weight)
        levels, values = marginal.select_knots(support)
        index = np.searchsorted(marginal.values, values)
        width = np.diff(np.unique(values)).min(initial=_TIE_WIDTH * np.ptp(values)) / 2
        offset = width * np.clip(
            (levels - marginal.middles[index]) / marginal.mass[index], -0.5, 0.5
        )
        knots[j] = [Knots((values + offset) / unit, values, levels, np.full(len(values), unit))]
    return ColumnMaps.from_knots(knots, np.zeros(len(metric.maps.choice), int))


def recalibrate_knots(knots: Knots, drawn: Marginal, expected: Marginal) -> Knots:
    """Move the knots from the quantiles of the training latents to those of the drawn ones."""
    levels = ndtr(np.linspace(-2.5, 2.5, 11))
    old, new = expected.quantile(levels), drawn.quantile(levels)

    def move_points(x: Array) -> Array:
        return x + np.interp(x, old, new - old)

    step = np.ptp(old) / 20
    stretch = (move_points(knots.x + step) - move_points(knots.x - step)) / (2 * step)
    return knots._replace(
        x=move_points(knots.x), slope=None if knots.slope is None else knots.slope / stretch
    )
