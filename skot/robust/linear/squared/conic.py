"""The strong dual as a second-order cone program, solved by CVXPY.

The dual of the inner maximisation has a Lagrange multiplier λ for the budget and a multiplier for
each row's mean. By the S-lemma it collapses to

    minimise   λ·rho + mean(q + epsilon²·ν)
    such that  ‖coef‖ ≤ s,   s² ≤ λ,   s² ≤ w_i·(λ + ν_i),   r_i² ≤ (1 − w_i)·q_i,   ν ≥ 0.

Its infimum is not attained at rho = 0, epsilon = 0 or epsilon = inf: those are posed directly.
"""

import cvxpy as cp
import numpy as np

from skot._arrays import Array, compute_norm
from skot._validation import resolve_auto
from skot.robust.adversaries.squared import compute_risk_and_multiplier
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.cone_solver import build_rotated_cone, run_cone_solver
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.solution import Solution
from skot.robust.linear.squared.solvers import GramSolver


def solve_cone_program(
    design: GramDesign, y: Array, limits: Limits, stopping: SolverOptions
) -> Solution:
    """Solve the conic program, and measure its gap against the exact solver's lower bound."""
    Z, weight, k = design.Z, design.weight, design.movable_count

    # Interior-point tolerances are absolute, so the program is posed in units where the ridge
    # solution is the origin and the risk, the norm of coef and the columns are all of size 1.
    ridge = design.get_ridge_solver(limits.rho)(weight * y @ Z)
    residual, slope_unit = y - Z @ ridge, compute_norm(ridge[:k])
    risk_unit, multiplier = compute_risk_and_multiplier(residual, slope_unit, weight, limits)
    coef, n_iter = ridge, 1
    if risk_unit > 0 and slope_unit > 0:
        y_unit = np.sqrt(risk_unit)
        curvature = design.regularized_gram + np.diag(limits.rho * design.penalized)
        basis = y_unit * np.linalg.inv(np.linalg.cholesky(curvature)).T
        step = cp.Variable(len(ridge))
        x_unit = y_unit / slope_unit
        problem, scaled_multiplier = _build_program(
            residual / y_unit - (Z @ basis / y_unit) @ step,
            ridge[:k] / slope_unit + (basis[:k] / slope_unit) @ step,
            weight,
            Limits(limits.rho / x_unit**2, limits.epsilon / x_unit),
        )
        n_iter = run_cone_solver(problem, limits, stopping)
        coef = ridge + basis @ step.value
        if limits.rho > 0:
            multiplier = slope_unit**2 * float(scaled_multiplier.value)

    risk, _ = compute_risk_and_multiplier(y - Z @ coef, compute_norm(coef[:k]), weight, limits)
    coef = design.to_features(coef)
    reference = GramSolver(design, SolverOptions()).solve(y, limits, start=coef)
    gap = max(risk - (reference.risk - reference.gap), 0.0)
    converged = gap <= resolve_auto(stopping.tol, 1e-6) * risk + 1e-14 * (weight @ y**2)
    return Solution(coef, risk, gap, multiplier, n_iter, bool(converged))


def _build_program(
    residual: cp.Expression, slopes: cp.Expression, weight: Array, limits: Limits
) -> tuple[cp.Problem, cp.Expression]:
    """Return the program, and λ as an expression of its variables."""
    rho, epsilon = limits
    scaled = cp.multiply(np.sqrt(weight), residual)
    if 0 in limits:
        multiplier = cp.sum_squares(slopes)
        return cp.Problem(cp.Minimize(cp.sum_squares(scaled) + rho * multiplier)), multiplier
    if epsilon**2 * weight.min() >= rho:  # even the whole budget on one row respects epsilon
        root = cp.norm(scaled) + np.sqrt(rho) * cp.norm(slopes)
        return cp.Problem(cp.Minimize(root)), root * cp.norm(slopes) / np.sqrt(rho)

    # The variables are λ·rho and ν·epsilon², which keeps them of the size of the risk.
    s, budget = cp.Variable(), cp.Variable()
    fraction, loss = cp.Variable(len(weight)), cp.Variable(len(weight))
    cap = cp.Variable(len(weight), nonneg=True)
    rms_shift = min(epsilon, np.sqrt(rho))
    multipliers = rms_shift / rho * budget + rms_shift / epsilon**2 * cap
    constraints = [
        cp.norm(slopes) <= s,
        rho * cp.square(s) <= budget,
        build_rotated_cone(s * np.ones(len(weight)), fraction, multipliers),
        build_rotated_cone(residual, 1 - rms_shift * fraction, loss),
    ]
    return cp.Problem(cp.Minimize(budget + weight @ (loss + cap)), constraints), budget / rho
