"""Newton's method on the smoothed risk, with mu driven down until a duality gap certifies it.

This is Nesterov's smoothing with continuation, followed by predictor and corrector steps as an
interior-point method follows its central path.
"""

from dataclasses import replace

import numpy as np

from skot._arrays import Array, compute_norm
from skot.robust.adversaries.shifts import compute_worst_shifts
from skot.robust.limits import Limits
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.solution import Solution, StoppingCriterion
from skot.robust.linear.squared.bound import DualProjection, compute_lower_bound
from skot.robust.linear.squared.hessian import NewtonSystem, build_newton_system
from skot.robust.linear.squared.initialization import LeastSquaresInitialPoint
from skot.robust.linear.squared.smoothing import SearchDirection, SmoothedIterate, SmoothedRisk
from skot.robust.linear.squared.working_set import (
    WorkingSet,
    select_active_rows,
    should_shrink_working_set,
)

_MARGIN_GROWTH = 8  # after a row that was inactive has changed side
_BAND_ROWS_PER_COLUMN = 10  # at the start, so that the band's Gram matrix has full rank
_MIN_FIRST_MU = 1e-8  # of s²: √(float64's precision), for data without noise
_MU_CUT, _DEEPEST_MU_CUT = 0.1, 1e-4  # the usual factor of a continuation, and its limit
_TARGET_BIAS_RATIO = (
    0.2  # of the gap tolerance: a smaller mu would only worsen the Hessian's conditioning
)
_NEGLIGIBLE = 1e-7  # a decrement this far below the gap tolerance is rounding
_MAX_STALLS = 3


def solve_by_newton(
    design: GramDesign,
    limits: Limits,
    start: LeastSquaresInitialPoint,
    criterion: StoppingCriterion,
) -> Solution:
    """Descend until the stopping criterion is met.

    Each round may shrink the working set. The final gap is measured on all rows.
    """
    all_rows = WorkingSet(design.Z, design.weight, np.ones(len(design.weight), bool), design.gram)
    n_iter, margin = 0, 1.0
    best: Solution | None = None
    while True:
        descent = SmoothedNewtonSolver(design, all_rows, start, limits, margin)
        n_iter += descent.run(replace(criterion, max_iter=criterion.max_iter - n_iter))
        collapsed = descent.rows is not all_rows
        if collapsed:
            descent.restore_rows(all_rows)
        result = descent.make_solution()
        if best is None or result.risk <= best.risk or result.gap <= best.gap:
            best, start = (
                result,
                LeastSquaresInitialPoint(descent.point.coef, descent.point.residual),
            )
        if (
            best.gap <= criterion.compute_gap_tolerance(best.risk)
            or n_iter >= criterion.max_iter
            or not collapsed
        ):
            return replace(best, n_iter=max(n_iter, 1))
        margin *= _MARGIN_GROWTH


def _choose_initial_mu(
    design: GramDesign, start: LeastSquaresInitialPoint, limits: Limits
) -> float:
    """A smoothing whose band holds enough rows to show the curvature."""
    row_count, feature_count = design.Z.shape
    s = compute_norm(start.coef[: design.movable_count])
    weighted = design.weight * start.residual
    band_rows = max(_BAND_ROWS_PER_COLUMN * feature_count, np.sqrt(row_count * feature_count))
    band_width = min(1.0, band_rows / row_count) * np.abs(weighted).sum()
    mu = s * band_width / min(limits.epsilon, np.sqrt(limits.rho))
    if limits.epsilon**2 > limits.rho:  # the budget's multiplier may smooth enough already
        uncapped_multiplier = s * np.sqrt(weighted @ start.residual / limits.rho)
        mu = min(mu, uncapped_multiplier / 2)
    return max(mu, _MIN_FIRST_MU * s * s)


class SmoothedNewtonSolver:
    """The iterate of one round.

    Residuals are updated, never recomputed: y − Z·coef would round the smallest of them away,
    and with them the shifts that the bound needs.
    """

    point: SmoothedIterate

    def __init__(
        self,
        design: GramDesign,
        rows: WorkingSet,
        start: LeastSquaresInitialPoint,
        limits: Limits,
        margin: float,
    ) -> None:
        self.design, self.rows, self.limits, self.margin = design, rows, limits, margin
        weighted = design.weight * start.residual
        self.mse = weighted @ start.residual
        known = start.correlation
        self.residual_correlation = weighted @ design.Z if known is None else known
        mu = _choose_initial_mu(design, start, limits)
        self.risk = SmoothedRisk(rows.weight, limits, design.movable_count, mu)
        self._set_iterate(self.risk.evaluate_iterate(start.coef, start.residual))
        # All rows' residuals when some were first inactive, and the steps taken since.
        self.full_residual, self.total_step = start.residual, np.zeros_like(start.coef)
        self.mu_cut, self.last_n_band = _MU_CUT, -1
        self.n_certified = self.stall_count = 0

    def run(self, criterion: StoppingCriterion) -> int:
        """Take Newton steps until the gap is met or rounding ends all progress."""
        for n_iter in range(criterion.max_iter):
            gap_tolerance = criterion.compute_gap_tolerance(self.value)
            system = build_newton_system(
                self.design, self.rows, self.risk, self.point, self.shift_correlation
            )
            step = system.solve(-self.gradient)
            decrement = -float(self.gradient @ step)
            if self._has_converged(decrement, gap_tolerance):
                return n_iter
            if self.bias > gap_tolerance / 2 and decrement <= self.bias:
                self._decrease_mu(system, step, gap_tolerance)
            else:
                self._take_step(self.point, step, -decrement)
        return criterion.max_iter

    def _has_converged(self, decrement: float, gap_tolerance: float) -> bool:
        if self.bias > gap_tolerance or decrement > gap_tolerance:
            return False
        negligible = decrement <= _NEGLIGIBLE * gap_tolerance
        if self.compute_gap() <= gap_tolerance:
            # The gap bounds the coefficients only to its square root, so step once more.
            self.n_certified += 1
            return negligible or self.n_certified > 1
        self.stall_count += negligible
        return self.stall_count > _MAX_STALLS

    def _decrease_mu(self, system: NewtonSystem, step: Array, gap_tolerance: float) -> None:
        """Follow the tangent of the path of optima, which is exact once the band stops changing."""
        settled = system.band_count == self.last_n_band
        cut = max(self.mu_cut**2, _DEEPEST_MU_CUT) if settled else _MU_CUT
        sufficient = min(_MU_CUT, _TARGET_BIAS_RATIO * gap_tolerance / self.bias)
        self.mu_cut, self.last_n_band = max(cut, sufficient), system.band_count

        step = step - (1 - self.mu_cut) * system.solve(system.drift)
        self.risk = replace(self.risk, mu=self.mu_cut * self.risk.mu)
        start = self.risk.evaluate_iterate(self.point.coef, self.point.residual)
        correlation = self.residual_correlation + start.s * self.rows.sum(start.weighted_shift)
        self._take_step(start, step, float(self.risk.compute_gradient(start, correlation) @ step))

    def _take_step(self, start: SmoothedIterate, step: Array, slope: float) -> None:
        """Search along the step, then remove the inactive rows from the working set."""
        gram_step = self.design.gram @ step
        mse_slope, mse_curvature = -float(self.residual_correlation @ step), step @ gram_step
        direction = SearchDirection(step, self.rows.Z @ step, mse_slope, mse_curvature)
        point, length = self.risk.search_step_length(start, direction, slope)

        self.residual_correlation = self.residual_correlation - length * gram_step
        if self.rows.Z is self.design.Z:
            self.mse = self.rows.weight * point.residual @ point.residual
            self.full_residual = point.residual
        else:
            self.mse = max(0.0, self.mse + length * (2 * mse_slope + length * mse_curvature))
            self.total_step = self.total_step + length * step

        keep = None
        if (
            should_shrink_working_set(self.rows) and length > 0.5
        ):  # a shortened step does not predict the next
            keep = select_active_rows(self.point, point, self.risk, self.margin)
        if keep is None:
            self._set_iterate(point)
        else:
            self.point = point
            self._use_rows(*self.rows.shrink_rows(point, keep, self.limits.epsilon))

    def _set_iterate(self, point: SmoothedIterate) -> None:
        self.point = point
        self.shift_correlation = self.rows.sum(point.weighted_shift)
        self.correlation = self.residual_correlation + point.s * self.shift_correlation
        self.gradient = self.risk.compute_gradient(point, self.correlation)
        # While the budget binds, the best response is the same without smoothing.
        gain, self.multiplier = point.gain, point.multiplier
        if point.multiplier == self.risk.mu:
            shift, multiplier = compute_worst_shifts(point.residual, self.rows.weight, self.limits)
            gain, self.multiplier = self.rows.weight * shift @ point.residual, point.s * multiplier
        self.bias = 2 * point.s * (gain - point.gain)  # the smoothing's bias in the risk
        self.value = self.mse + self.limits.rho * point.s**2 + 2 * point.s * gain

    def _use_rows(self, rows: WorkingSet, residual: Array) -> None:
        self.rows, self.risk = rows, replace(self.risk, weight=rows.weight)
        self._set_iterate(
            self.risk.evaluate_iterate(self.point.coef, residual, self.point.multiplier)
        )

    def restore_rows(self, all_rows: WorkingSet) -> None:
        """Bring back the rows that were inactive."""
        residual = self.full_residual - all_rows.Z @ self.total_step
        self.mse = all_rows.weight * residual @ residual
        self._use_rows(all_rows, residual)

    def compute_gap(self) -> float:
        # Removing the ridge fit of the leftover gradient keeps the bound tight at tiny rho.
        design, rho = self.design, self.limits.rho
        delta = design.get_ridge_solver(rho)(-self.gradient)
        correction = DualProjection(
            delta,
            times_columns=design.gram @ delta,
            times_residual=float(delta @ self.residual_correlation),
            times_shift=float(delta @ self.shift_correlation),
        )
        lower = compute_lower_bound(self.point, self.mse, self.correlation, correction, design, rho)
        return max(0.0, self.value - lower)

    def make_solution(self) -> Solution:
        return Solution(
            self.point.coef, self.value, self.compute_gap(), self.point.s**2 + self.multiplier
        )
