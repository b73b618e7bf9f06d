"""The strong dual of the pinball loss as a second-order cone program, solved by CVXPY.

The loss is the larger of p·r for the slopes p = τ and τ − 1, so each inner supremum is a maximum
of two concave quadratics. With a multiplier α_i for each row's mean move, the dual is

    minimize   λ·rho + mean(epsilon·|α| + q)
    such that  ‖coef‖ ≤ s,   (p·s − α_i)² ≤ 4λ·(q_i − p·r_i)   for both slopes p.
"""

import cvxpy as cp
import numpy as np

from skot._arrays import Array, compute_norm
from skot._validation import resolve_auto
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.cone_solver import build_rotated_cone, run_cone_solver
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.scalar.quantile import QuantileSolver
from skot.robust.linear.solution import Solution
from skot.robust.losses import PinballLoss


def solve_quantile_program(
    design: GramDesign, y: Array, limits: Limits, stopping: SolverOptions, loss: PinballLoss
) -> Solution:
    """Solve the cone program, and measure its gap against the exact solver's lower bound."""
    Z, weight, k, ones = design.Z, design.weight, design.movable_count, np.ones(len(y))
    # Interior-point tolerances are absolute, so use units in which y and the columns have size 1.
    y_unit, root_rho = float(weight @ np.abs(y)) or 1.0, np.sqrt(limits.rho)
    curvature = design.regularized_gram + np.diag(limits.rho * design.penalized)
    basis = np.linalg.inv(np.linalg.cholesky(curvature)).T
    step, bound = cp.Variable(len(basis)), cp.Variable(len(y))
    residual = y / y_unit - (Z @ basis) @ step
    slopes = loss.quantile, loss.quantile - 1
    objective, constraints = weight @ bound, [bound >= p * residual for p in slopes]
    s, multiplier = cp.Variable(), cp.Variable()  # s·√rho and λ·rho; alpha is α·√rho
    if limits.rho > 0 and k:
        alpha = cp.Variable(len(y)) if limits.epsilon < np.inf else 0 * ones
        constraints = [cp.norm(root_rho * basis[:k] @ step) <= s]
        constraints += [
            build_rotated_cone(p * s - alpha, 4 * multiplier * ones, bound - p * residual)
            for p in slopes
        ]
        objective += multiplier
        if 0 < limits.epsilon < np.inf:
            objective += limits.epsilon / root_rho * weight @ cp.abs(alpha)
    n_iter = run_cone_solver(cp.Problem(cp.Minimize(objective), constraints), limits, stopping)

    coef = y_unit * basis @ step.value
    risk = loss.compute_worst_risk(Z @ coef, y, compute_norm(coef[:k]), weight, limits)
    reference = QuantileSolver(design, SolverOptions(), loss).solve(y, limits)
    gap = max(risk - (reference.risk - reference.gap), 0.0)
    converged = gap <= resolve_auto(stopping.tol, 1e-6) * risk + 1e-9 * y_unit
    if multiplier.value is None:  # no adversary
        slope = np.inf if k else 0.0
    else:
        slope = loss.scale * y_unit * float(multiplier.value) / limits.rho
    return Solution(design.to_features(coef), risk, gap, slope, n_iter, bool(converged))
