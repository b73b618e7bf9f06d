"""Where an iteration under the squared error starts."""

from typing import NamedTuple

import numpy as np

from skot._arrays import Array, compute_norm
from skot.robust.adversaries.shifts import compute_worst_shifts
from skot.robust.adversaries.squared import compute_risk_and_multiplier
from skot.robust.limits import Limits
from skot.robust.linear.design import Design
from skot.robust.linear.factorization import make_cholesky_solver
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.solution import Solution
from skot.robust.linear.start import NullModel, find_start

_EXACT_FIT = 1e-28  # of the variance: residuals of 1e-14 are rounding
_N_SECANTS = 8  # superlinear steps reach float64's precision within these

_MIN_ROWS_PER_COLUMN = 100  # with fewer, one more factorization is not negligible
_GRAM_RESOLUTION = 1e-6  # of the variance; a smaller error cancels away in the Gram matrix's terms


class LeastSquaresInitialPoint(NamedTuple):
    coef: Array
    residual: Array
    correlation: Array | None = None  # of the residual with the columns, if it is known


def find_least_squares_start(
    design: Design, y: Array, limits: Limits, level: Array, correlation: Array, guess: Array
) -> LeastSquaresInitialPoint | Solution:
    """Return a point below the null model's risk, or that model if it is the optimum.

    That model has the coefficients `level`, and its residuals this `correlation` with the columns.
    """
    Z, weight, k = design.Z, design.weight, design.movable_count
    null_residual = y - Z[:, k:] @ level[k:]
    weighted = weight * null_residual
    null = NullModel(
        level,
        weighted @ null_residual,
        2 * correlation,
        lambda: 2 * weighted @ compute_worst_shifts(null_residual, weight, limits)[0],
        curvature=2.0,
    )

    def evaluate(coef: Array) -> tuple[LeastSquaresInitialPoint, float]:
        residual, s, known = y - Z @ coef, compute_norm(coef[:k]), None
        # The Cauchy–Schwarz bound is cheaper than the risk, and usually low enough.
        mse, rms_shift = weight * residual @ residual, min(limits.epsilon, np.sqrt(limits.rho))
        risk = mse + limits.rho * s * s + 2 * s * rms_shift * np.sqrt(mse)
        if risk > 0.99 * null.risk:
            risk = compute_risk_and_multiplier(residual, s, weight, limits)[0]
        if isinstance(design, GramDesign) and mse > _GRAM_RESOLUTION * null.risk:
            known = correlation - design.gram @ (coef - level)
        return LeastSquaresInitialPoint(coef, residual, known), risk

    is_exact_fit = null.risk <= _EXACT_FIT * (weight * y @ y)
    start = None if is_exact_fit else find_start(design, limits.rho, null, [guess], evaluate)
    return start or Solution(level, null.risk, 0.0, 0.0)


def choose_ridge_start(
    design: GramDesign, correlation: Array, variance: float, limits: Limits
) -> Array:
    """Return the ridge solution, or the interpolant of noise-free data if its risk is lower."""
    ridge = design.get_ridge_solver(limits.rho)(correlation)
    if len(design.weight) < _MIN_ROWS_PER_COLUMN * len(correlation):
        return ridge
    interpolant = design.get_ridge_solver(0.0)(correlation)
    if abs(variance - interpolant @ correlation) > _GRAM_RESOLUTION**2 * variance:
        return ridge
    s, s_interpolant = (compute_norm(coef[: design.movable_count]) for coef in (ridge, interpolant))
    mse = max(variance - ridge @ (2 * correlation - design.gram @ ridge), 0.0)
    risk = mse + limits.rho * s**2 + s * min(limits.epsilon, np.sqrt(limits.rho)) * np.sqrt(mse)
    return interpolant if limits.rho * s_interpolant**2 < risk else ridge


def approximate_square_root_ridge(
    design: GramDesign, correlation: Array, variance: float, rho: float, coef: Array
) -> Array:
    """Approach the optimum at epsilon = inf from `coef`, without a pass over the rows.

    It is the ridge solution whose penalty equals √rho·RMSE/s. Secant steps seek that penalty's
    logarithm. This is only a start: Newton's method certifies it, or continues from it.
    """
    tried: list[float] = []
    missed: list[float] = []
    for _ in range(_N_SECANTS):
        mse = variance - coef @ (2 * correlation - design.gram @ coef)
        s = compute_norm(coef[: design.movable_count])
        if mse <= _GRAM_RESOLUTION * variance or s <= 1e-100:  # or the penalty would overflow
            break
        next_log_value = np.log(np.sqrt(rho * mse) / s)
        if tried:
            missed.append(next_log_value - tried[-1])
            if abs(missed[-1]) < 1e-10:
                break
        if len(missed) > 1 and abs(missed[-1]) < 0.9 * abs(missed[-2]):  # a valid secant
            rate = (missed[-1] - missed[-2]) / (tried[-1] - tried[-2])
            next_log_value = tried[-1] - missed[-1] / rate
        tried.append(next_log_value)
        penalty = np.diag(np.exp(min(next_log_value, 300)) * design.penalized)
        coef = make_cholesky_solver(design.regularized_gram + penalty)(correlation)
    return coef
