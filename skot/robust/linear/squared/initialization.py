"""Where an iteration starts. F has a cone's apex at zero slopes, which no step may approach."""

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

_ROUNDING = 1e-9  # relative differences below this may be noise from the Gram matrix
_EXACT_FIT = 1e-28  # of the variance: residuals of 1e-14 are rounding
_N_SECANTS = 8  # superlinear steps reach float64's precision within these

_MIN_ROWS_PER_COLUMN = 100  # with fewer, one more factorization is not negligible
_GRAM_RESOLUTION = 1e-6  # of the variance; a smaller error cancels away in the Gram matrix's terms


class NullModel(NamedTuple):
    """The least-squares fit on the free columns alone."""

    coef: Array
    risk: float
    correlation: Array  # of its residuals with the columns: the direction of steepest descent


class LeastSquaresInitialPoint(NamedTuple):
    coef: Array
    residual: Array


def find_start_below_null_model(
    design: Design, y: Array, limits: Limits, null: NullModel, guess: Array
) -> LeastSquaresInitialPoint | Solution:
    """A point whose risk is below the null model's, or that model if it is the optimum."""
    Z, weight, k = design.Z, design.weight, design.movable_count
    residual = y - Z @ guess
    if _is_risk_below(
        null.risk * (1 - _ROUNDING), compute_norm(guess[:k]), residual, weight, limits
    ):
        return LeastSquaresInitialPoint(guess, residual)

    # The null model is optimal when the adversary's gain outweighs every feature.
    residual = y - Z[:, k:] @ null.coef[k:]
    gain = weight * residual @ compute_worst_shifts(residual, weight, limits)[0]
    gradient_norm = compute_norm(null.correlation)
    if gradient_norm <= gain * (1 + _ROUNDING) or null.risk <= _EXACT_FIT * (weight * y @ y):
        return Solution(null.coef, weight @ residual**2, 0.0, 0.0)

    # Otherwise descend, as far as minimises a quadratic that lies above F along this ray.
    change = Z @ null.correlation
    curvature = (np.sqrt(weight @ change**2) / gradient_norm + np.sqrt(limits.rho)) ** 2
    length = (gradient_norm - gain) / curvature / gradient_norm
    return LeastSquaresInitialPoint(
        null.coef + length * null.correlation, residual - length * change
    )


def _is_risk_below(level: float, s: float, residual: Array, weight: Array, limits: Limits) -> bool:
    """Whether the risk is below `level`. Cauchy–Schwarz usually decides it cheaply."""
    if s == 0:
        return False
    mse = weight * residual @ residual
    rms_shift = min(limits.epsilon, np.sqrt(limits.rho))
    upper = mse + limits.rho * s * s + 2 * s * rms_shift * np.sqrt(mse)
    return upper < level or compute_risk_and_multiplier(residual, s, weight, limits)[0] < level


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
            if abs(missed[-1]) < _ROUNDING / 10:
                break
        if len(missed) > 1 and abs(missed[-1]) < 0.9 * abs(missed[-2]):  # a valid secant
            rate = (missed[-1] - missed[-2]) / (tried[-1] - tried[-2])
            next_log_value = tried[-1] - missed[-1] / rate
        tried.append(next_log_value)
        penalty = np.diag(np.exp(min(next_log_value, 300)) * design.penalized)
        coef = make_cholesky_solver(design.regularized_gram + penalty)(correlation)
    return coef
