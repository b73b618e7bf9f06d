"""Quantile regression on the rows near the fitted hyperplane, after Portnoy and Koenker (1997).

The worst-case loss is linear in the residual of a row that lies beyond the adversary's interval.
So the rows above it act as their mean, and so do those below. By convexity that problem's minimum
is never above the whole one's, so its lower bound certifies the risk on all rows.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from skot._arrays import Array, to_dense
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.scalar.newton import ScalarInitialPoint, ScalarNewtonSolver
from skot.robust.linear.solution import Solution, StoppingCriterion

_MIN_ROW_COUNT, _MIN_ROWS_PER_COLUMN = 3000, 40  # on fewer, a step's cost is mostly fixed
_ROUGH_TOLERANCE = 1e-2  # the relative gap from which the active rows are chosen
_MARGIN = 2  # the residuals may change by about their spread times the root of that gap
_MAX_ACTIVE_FRACTION, _MAX_STEP_COUNT = 0.6, 150  # beyond either, the steps go back to all rows


def solve_on_active_rows(
    solver: ScalarNewtonSolver, criterion: StoppingCriterion, certify: bool
) -> Solution:
    """Return what `solver.run` would, from steps on fewer rows."""
    design, adversary = solver.design, solver.exact
    row_count, column_count = design.Z.shape
    is_small = row_count < max(_MIN_ROW_COUNT, _MIN_ROWS_PER_COLUMN * column_count)
    is_smooth = adversary.limits.epsilon == 0  # and so needs only a few steps
    if is_small or is_smooth or not isinstance(design, GramDesign):
        return solver.run(criterion, certify)

    result = solver.run(replace(criterion, tol=max(criterion.tol, _ROUGH_TOLERANCE)), False)
    spread = design.weight @ np.abs(solver.response.z)
    margin = _MARGIN * spread * np.sqrt(result.gap / result.risk)
    is_active = np.zeros(row_count, bool)
    response, step_count = solver.response, result.n_iter
    max_steps = min(_MAX_STEP_COUNT, criterion.max_iter // 2)
    while step_count < max_steps:
        is_active |= np.abs(response.v) < response.edge + margin

        if np.count_nonzero(is_active) > _MAX_ACTIVE_FRACTION * row_count:
            break
        reduced = _merge_inactive_rows(solver, design, is_active)
        result = reduced.run(replace(criterion, max_iter=max_steps - step_count), certify)
        step_count += result.n_iter
        z = solver.offset + solver.sign * (design.Z @ result.coef)
        response = adversary.compute_best_response(z, reduced.response.s, reduced.response.beta)
        risk = adversary.compute_value(response)
        gap = max(risk - (result.risk - result.gap), 0.0)
        if gap <= criterion.compute_gap_tolerance(risk):
            return replace(result, risk=risk, gap=gap, n_iter=step_count)
        margin *= 2
    result = solver.run(
        replace(criterion, max_iter=max(criterion.max_iter - step_count, 1)), certify
    )
    return replace(result, n_iter=min(step_count + result.n_iter, criterion.max_iter))


def _merge_inactive_rows(
    solver: ScalarNewtonSolver, design: GramDesign, is_active: Array
) -> ScalarNewtonSolver:
    """Return the solver's state for the active rows, and the mean of each side's other rows."""
    response, index = solver.response, np.flatnonzero(is_active)
    is_above = response.v > 0
    sides = np.array([is_above & ~is_active, ~is_above & ~is_active])
    sides = sides[sides.any(1)] * design.weight
    mass = sides.sum(1)
    sides /= mass[:, None]

    def merge(values: Array | float) -> Array | float:
        return (
            np.concatenate([values[index], sides @ values])
            if isinstance(values, np.ndarray)
            else values
        )

    merged = copy(design)  # keeps the Gram matrix of all rows, to precondition and to damp
    merged.Z = to_dense(design.Z[np.append(index, [0] * len(mass))])  # avoids a second copy
    merged.Z[len(index) :] = sides @ design.Z
    merged.weight = np.concatenate([design.weight[index], mass])
    adversary = replace(
        solver.adversary, weight=merged.weight, prox_center=merge(solver.adversary.prox_center)
    )
    start = ScalarInitialPoint(solver.coef, response.multiplier)
    return ScalarNewtonSolver(merged, solver.sign, adversary, start, merge(solver.offset))
