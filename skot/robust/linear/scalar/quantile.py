"""Quantile regression against the adversary: the null model, a starting point, and the descent."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import linprog

from skot._arrays import Array, Matrix, compute_weighted_quantile, to_dense
from skot._validation import resolve_auto
from skot.robust.adversaries.pinball import PinballAdversary
from skot.robust.adversaries.shifts import compute_max_gain
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.design import Design
from skot.robust.linear.scalar.newton import ScalarInitialPoint, ScalarNewtonSolver
from skot.robust.linear.scalar.working_set import solve_on_active_rows
from skot.robust.linear.solution import Solution, StoppingCriterion
from skot.robust.linear.start import NullModel, find_start
from skot.robust.losses import PinballLoss

_GAP_FLOOR = 1e-13  # of the null model's risk
_MAX_START_RESIDUAL = 4  # mean absolute residuals, so that outliers do not determine the start


@dataclass(frozen=True)
class QuantileSolver:
    """Starts and solutions are in the coordinates of the features."""

    design: Design
    stopping: SolverOptions
    loss: PinballLoss

    def solve(self, y: Array, limits: Limits, start: Array | None = None) -> Solution:
        design = self.design
        if limits.rho == 0 or design.movable_count == 0:
            coef, _ = _solve_linear_program(design.Z[:, :], y, design.weight, self.loss.quantile)
            risk = design.weight @ PinballLoss(self.loss.quantile).compute_residual_losses(
                y - design.Z @ coef
            )
            result = Solution(coef, risk, 0.0, np.inf if design.movable_count else 0.0)
        else:
            result = self._descend(
                y, limits, None if start is None else design.from_features(start)
            )
        return replace(result, coef=design.to_features(result.coef)).scale_risk(self.loss.scale)

    def _descend(self, y: Array, limits: Limits, start: Array | None) -> Solution:
        design, weight, k = self.design, self.design.weight, self.design.movable_count
        adversary = PinballAdversary(weight, limits, quantile=self.loss.quantile)
        free = design.Z[:, k:]
        level, p = _fit_null_model(to_dense(free), y, weight, self.loss.quantile)
        null_coef, residual = np.r_[np.zeros(k), level], y - free @ level
        null = Solution(null_coef, float(weight @ adversary.compute_losses(residual)), 0.0, 0.0)

        if null.risk <= _GAP_FLOOR * (weight @ np.abs(y)):
            return null

        def evaluate(coef: Array) -> tuple[ScalarNewtonSolver, float]:
            solver = ScalarNewtonSolver(design, -1.0, adversary, ScalarInitialPoint(coef), y)
            return solver, solver.compute_risk()

        lower, upper = adversary.slope_range
        noise_coef = math.sqrt(abs(weight @ ((p - lower) * (upper - p))))
        compute_gain = partial(compute_max_gain, p, weight, limits, noise_coef)
        descent, spread = weight * p @ design.Z, float(weight @ np.abs(residual))
        descent[k:] = 0
        apex = NullModel(null_coef, null.risk, descent, compute_gain, curvature=0.1 / spread)
        guesses = self._iter_guesses(y, limits.rho, residual, start)
        if (solver := find_start(design, limits.rho, apex, guesses, evaluate)) is None:
            return null
        criterion = StoppingCriterion(
            resolve_auto(self.stopping.tol, design.defaults.binary_tol),
            _GAP_FLOOR * null.risk,
            resolve_auto(self.stopping.max_iter, 1000),
        )
        result = solve_on_active_rows(solver, criterion, self.stopping.certify)
        if result.risk < null.risk:
            return result
        gap = max(null.risk - (result.risk - result.gap), 0.0)
        return replace(
            null,
            gap=gap,
            n_iter=result.n_iter,
            converged=gap <= criterion.compute_gap_tolerance(null.risk),
        )

    def _iter_guesses(
        self, y: Array, rho: float, residual: Array, start: Array | None
    ) -> Iterator[Array]:
        """Yield any warm start, and a ridge fit to the null model's `residual`."""
        design, weight, k = self.design, self.design.weight, self.design.movable_count
        if start is not None:
            yield start
        spread = float(weight @ np.abs(residual))
        clipped = np.clip(residual, -_MAX_START_RESIDUAL * spread, _MAX_START_RESIDUAL * spread)
        correlation = weight * (clipped - weight @ clipped) @ design.Z
        correlation[k:] = 0
        coef = design.precondition(correlation, 1.0, rho)
        free, unexplained = to_dense(design.Z[:, k:]), y - design.Z @ coef
        coef[k:] += _fit_null_model(free, unexplained, weight, self.loss.quantile)[0]
        yield coef


def _fit_null_model(free: Array, y: Array, weight: Array, quantile: float) -> tuple[Array, Array]:
    """Return the quantile regression on the free columns, and slopes p that are orthogonal to
    them.
    """
    if free.shape[1] > 1 or (free != 1).any():
        return _solve_linear_program(free, y, weight, quantile)
    level = compute_weighted_quantile(y, weight, quantile) if free.size else 0.0
    p, is_tied = quantile - (y < level), y == level
    p[is_tied] = 0.0
    if free.size:
        p[is_tied] = -(weight @ p) / (weight @ is_tied)
    return np.full(free.shape[1], level), p


def _solve_linear_program(
    Z: Matrix, y: Array, weight: Array, quantile: float
) -> tuple[Array, Array]:
    """Maximize mean(p·y) over τ − 1 ≤ p ≤ τ with mean(p·z) = 0. Its multipliers are the
    coefficients.
    """
    y_unit = float(weight @ np.abs(y)) or 1.0
    column_unit = np.sqrt(weight @ Z**2)
    column_unit[column_unit == 0] = 1
    relative = weight / weight.mean()
    result = linprog(
        -y / y_unit,
        A_eq=(Z / column_unit).T,
        b_eq=np.zeros(Z.shape[1]),
        bounds=np.outer(relative, [quantile - 1, quantile]),
        method="highs-ipm",
    )
    if not result.success:
        raise ValueError(
            f"The linear program of quantile={quantile} with no adversary failed: {result.message}"
        )
    return -result.eqlin.marginals * y_unit / column_unit, result.x / relative
