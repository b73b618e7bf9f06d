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
from skot._table.sample import Sample, compute_effective_size
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.equalities import find_equalities
from skot.transport.columns.marginal import MARGINAL_ROWS, Marginal, Support
from skot.transport.columns.metric import Categories, MetricSpaceSample, compute_mean_and_std

_ROUNDING = 1e-10  # of the range: the images of equal rows differ by less
_PRIOR_ROWS = 20  # of all categories are added to each, which shrinks a small one's curve
# A column is missed if its KS distance exceeds a critical value, in standard errors, and a minimum.
# The critical value is lower for a column in small units, which the loss hardly sees, and beside a
# tied column, which distorts the others.
_CRITICAL_VALUE, _SUSPECT_CRITICAL_VALUE, _MIN_KS_DISTANCE = 2.3, 1.0, 0.02
_TIE_WIDTH = 1e-3  # of the range: enough to order tied rows, and too little to move them
_LOW_VARIANCE = 0.3  # of the largest standard deviation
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

    def estimate_marginals(self, j: int) -> list[tuple[Marginal, Marginal]]:
        moved = _estimate_marginals(self.moved, self.moved_rows, j, _ROUNDING)
        return list(zip(moved, _estimate_marginals(self.reference, self.reference_rows, j, 0.0)))


def make_matching_problem(
    moved: Sample,
    reference: Sample,
    category: list[Array],
    category_count: int,
    supports: list[Support],
) -> MarginalMatchingProblem:
    """`category` has that of each moved row, and of each of the reference's."""
    categories = Categories.from_rows(category[0], moved.weight, category_count)
    own = np.flatnonzero(categories.choice)
    row_sets = [
        np.arange(len(reference.weight)),
        *(np.flatnonzero(category[1] == k) for k in own),
    ]
    reference_rows = Categories(
        [rows if len(rows) else row_sets[0] for rows in row_sets], categories.choice
    )
    return MarginalMatchingProblem(
        moved,
        categories.subsample_row_sets(),
        reference,
        reference_rows.subsample_row_sets(),
        categories.choice,
        supports,
    )


def add_mismatched_columns(chosen: Array, working: MarginalMatchingProblem, size: float) -> Array:
    """Add the columns that ∇g clearly misses, in working coordinates, in any large category."""
    moved, reference = working.moved, working.reference
    std = reference.values[working.reference_rows[0]].std(0, np.float64)
    is_suspect = chosen.any() | (std < _LOW_VARIANCE * std.max())
    errors = np.where(is_suspect, _SUSPECT_CRITICAL_VALUE, _CRITICAL_VALUE)
    # No column map can give a flat source the spread that it lacks.
    can_match = moved.values[working.moved_rows[0]].std(0) > std / 2
    missed = chosen.copy()
    for k, (moved_rows, reference_rows) in enumerate(
        zip(working.moved_rows, working.reference_rows)
    ):
        sizes = (
            compute_effective_size(moved.weight[moved_rows]),
            compute_effective_size(reference.weight[reference_rows]),
            size,
        )
        # Among many categories, some will look bad by chance.
        needed = errors if k == 0 else np.full_like(errors, _CRITICAL_VALUE)
        allowed = np.maximum(needed * np.sqrt(2 / min(sizes)), _MIN_KS_DISTANCE)
        for j in np.flatnonzero(~missed & can_match & (std > 0)):
            actual = Marginal.from_column(moved.values[moved_rows, j], moved.weight[moved_rows])
            expected = Marginal.from_column(
                reference.values[reference_rows, j], reference.weight[reference_rows]
            )
            missed[j] = actual.compute_ks_distance(expected) > allowed[j]
    return missed


def find_crossed_columns(sample: Sample, supports: list[Support]) -> Array:
    """Return a mask of the columns that have values beyond the bounds of their support."""
    lower, upper = np.array([support.domain[:2] for support in supports]).T
    return (sample.values.min(0) < lower) | (sample.values.max(0) > upper)


def compute_unreachable_distance(problem: MarginalMatchingProblem) -> float:
    """Return the largest KS distance that ties in the moved rows leave to any monotone map."""
    distance = 0.0
    for j in range(len(problem.supports)):
        for moved, reference in problem.estimate_marginals(j):
            reachable = Marginal.from_column(reference.quantile(moved.middles), moved.mass)
            noise = np.sqrt(1 / moved.count.sum() + 1 / reference.count.sum())
            distance = max(distance, reachable.compute_ks_distance(reference) - noise)
    return distance


def match_target(
    problem: MarginalMatchingProblem, is_missed: Array, is_crossed: Array, metric: MetricSpaceSample
) -> Matching:
    """Return the curves from ∇g's output to the target's units.

    A missed column is matched throughout. One that only crossed a bound is corrected where it is
    wrong, which avoids the noise of the other quantiles.
    """
    # Each set of curves serves a category that has its own on either side.
    metric_choice = np.broadcast_to(metric.maps.choice.numpy(), len(problem.choice))
    sets, choice = np.unique(np.c_[problem.choice, metric_choice], axis=0, return_inverse=True)

    knots: dict[int, list[Knots]] = {}
    matched = []
    for j, support in enumerate(problem.supports):
        unit = _get_working_unit(metric, j)
        if (is_missed[j] or is_crossed[j]) and not support.is_constant:
            fit_knots = (
                _fit_quantile_map if is_missed[j] else partial(_fit_round_trip_map, unit=unit)
            )
            own = [fit_knots(*marginals, support) for marginals in problem.estimate_marginals(j)]
            # Beyond the fitted rows, nothing shows that ∇g stretches too little.
            limit = np.inf if metric.maps.is_gaussian else unit
            knots[j] = [own[k]._replace(max_tail_slope=limit) for k in sets[:, 0]]
        elif j in metric.knots or support.is_restricted:
            # The source's own rows must not reach the bend.
            moved = unit * problem.moved.values[:, j]
            reached = support._replace(
                minimum=min(support.minimum, moved.min()), maximum=max(support.maximum, moved.max())
            )
            own = [
                _restrict_curve(item, reached)
                for item in metric.knots.get(j, [Knots.from_slope(1.0)])
            ]
            knots[j] = [own[min(k, len(own) - 1)] for k in sets[:, 1]]
        if (is_missed[j] or is_crossed[j] or support.domain.is_integer) and not support.is_constant:
            matched.append(j)
    maps = _make_constrained_maps(knots, choice.ravel(), problem.reference, metric.sample)
    has_ranked_ties = metric.maps.is_gaussian and bool(metric.maps.tied_columns)
    return Matching(
        replace(maps, is_gaussian=has_ranked_ties, tie_rule=metric.maps.tie_rule), matched
    )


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
            knots[j] = [_restrict_curve(Knots.from_slope(1.0), support)] * set_count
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
    maps = ColumnMaps.from_knots(dict(sorted(knots.items())), choice)
    return maps.add_equalities(equalities, compute_mean_and_std(latent)[1]) if equalities else maps


def _get_working_unit(metric: MetricSpaceSample, j: int) -> float:
    """The size of a working unit, where the metric only scales a column."""
    slope = metric.knots[j][0].slope if j in metric.knots else None
    return 1.0 if slope is None else float(slope[0])


def _estimate_marginals(
    sample: Sample, row_sets: list[Array], j: int, tolerance: float
) -> list[Marginal]:
    column, all_rows = sample.values[:, j], row_sets[0]
    marginals = [Marginal.from_column(column[all_rows], sample.weight[all_rows], tolerance)]
    prior = marginals[0].quantile((np.arange(_PRIOR_ROWS) + 0.5) / _PRIOR_ROWS)
    for rows in row_sets[1:]:
        own = (
            sample.weight[rows]
            * compute_effective_size(sample.weight[rows])
            / sample.weight[rows].sum()
        )
        marginals.append(
            Marginal.from_column(
                np.r_[column[rows], prior], np.r_[own, np.ones(_PRIOR_ROWS)], tolerance
            )
        )
    return marginals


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


def _restrict_curve(knots: Knots, support: Support) -> Knots:
    """Give a curve the support's domain. A line bends half way from the data to a bound at zero."""
    lower, upper = support.domain[:2]
    if knots.slope is not None and len(knots.x) == 1 and 0 in (lower, upper):
        knots = Knots.from_slope(
            knots.slope[0], (support.minimum if lower == 0 else support.maximum) / 2
        )
    return knots._replace(domain=support.domain)


def make_tie_splitting_maps(
    sample: Sample, supports: list[Support], metric: MetricSpaceSample
) -> ColumnMaps:
    """Return the metric's lines with a narrow flat piece at each atom, and knots for the hash."""
    sample, knots = sample.subsample_rows(MARGINAL_ROWS), {}
    for j, support in enumerate(supports):
        unit = _get_working_unit(metric, j)
        if support.is_constant:
            if j in metric.knots:
                knots[j] = metric.knots[j]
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
