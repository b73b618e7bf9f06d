"""The two exact solvers: on a Gram matrix, and by products with X alone.

Each uses ridge's linear system where that is the answer, and else iterates to a certified gap.
Starts and answers are in the coordinates of the features.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from skot._arrays import Array, compute_norm
from skot._validation import resolve_auto
from skot.robust.adversaries.squared import compute_risk_and_multiplier
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.factorization import make_cholesky_solver
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.matrix_free_design import MatrixFreeDesign
from skot.robust.linear.solution import Solution, StoppingCriterion
from skot.robust.linear.squared import matrix_free, newton
from skot.robust.linear.squared.initialization import (
    LeastSquaresInitialPoint,
    approximate_square_root_ridge,
    choose_ridge_start,
    find_least_squares_start,
)

_GAP_FLOOR = 1e-15  # of the target's variance: float64 resolves no smaller gap
_STALL_SLACK = 10  # rounding can stop an iteration this far short of a tolerance near float64's


@dataclass(frozen=True)
class GramSolver:
    design: GramDesign
    stopping: SolverOptions

    def solve(self, y: Array, limits: Limits, start: Array | None = None) -> Solution:
        design = self.design
        if 0 in limits or design.movable_count == 0:
            result = self._solve_ridge(y, limits)
        else:
            result = self._solve_by_newton(
                y, limits, None if start is None else design.from_features(start)
            )
        return replace(result, coef=design.to_features(result.coef))

    def _solve_ridge(self, y: Array, limits: Limits) -> Solution:
        design = self.design
        coef = design.get_ridge_solver(limits.rho)(design.get_correlation(y))
        s = compute_norm(coef[: design.movable_count])
        risk, multiplier = compute_risk_and_multiplier(
            y - design.Z @ coef, s, design.weight, limits
        )
        return Solution(coef, risk, 0.0, multiplier)

    def _solve_by_newton(self, y: Array, limits: Limits, guess: Array | None) -> Solution:
        design, k = self.design, self.design.movable_count
        correlation, variance = design.get_correlation(y), design.weight * y @ y
        level = np.zeros_like(correlation)
        if len(level) > k:
            level[k:] = make_cholesky_solver(design.regularized_gram[k:, k:])(correlation[k:])
        unexplained = design.penalized * (correlation - design.gram @ level)

        if guess is None:
            guess = choose_ridge_start(design, correlation, variance, limits)
        if limits.epsilon == np.inf:
            guess = approximate_square_root_ridge(design, correlation, variance, limits.rho, guess)
        tol, max_iter = (
            resolve_auto(self.stopping.tol, 1e-10),
            resolve_auto(self.stopping.max_iter, 500),
        )
        return _run_descent(
            partial(newton.solve_by_newton, design, limits),
            find_least_squares_start(design, y, limits, level, unexplained, guess),
            StoppingCriterion(tol, _GAP_FLOOR * variance, max_iter),
        )


@dataclass(frozen=True)
class MatrixFreeSolver:
    design: MatrixFreeDesign
    stopping: SolverOptions

    def solve(self, y: Array, limits: Limits, start: Array | None = None) -> Solution:
        design, k = self.design, self.design.movable_count
        correlation, variance = design.weight * y @ design.Z, design.weight * y @ y
        tol, max_iter = (
            resolve_auto(self.stopping.tol, 1e-6),
            resolve_auto(self.stopping.max_iter, 20_000),
        )
        criterion = StoppingCriterion(tol, _GAP_FLOOR * variance, max_iter)
        if 0 in limits:
            result = matrix_free.solve_ridge(design, y, limits.rho, criterion)
            return replace(result, multiplier=np.inf) if limits.epsilon > 0 else result

        level = np.zeros_like(correlation)
        level[k:] = design.free_inverse @ correlation[k:]
        unexplained = correlation - design.cross @ level[k:]
        unexplained[k:], guess = 0, level if start is None else start
        return _run_descent(
            partial(matrix_free.solve_by_multipliers, design, limits),
            find_least_squares_start(design, y, limits, level, unexplained, guess),
            criterion,
        )


def _run_descent(
    method: Callable[[LeastSquaresInitialPoint, StoppingCriterion], Solution],
    start: LeastSquaresInitialPoint | Solution,
    criterion: StoppingCriterion,
) -> Solution:
    if isinstance(start, Solution):
        return start
    result = method(start, criterion)
    slack = _STALL_SLACK if result.n_iter < criterion.max_iter else 1
    return replace(
        result, converged=bool(result.gap <= slack * criterion.compute_gap_tolerance(result.risk))
    )
