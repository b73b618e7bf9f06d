"""Iterations for data so large that no Gram matrix fits: they only multiply by Z and Zᵀ."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from skot._arrays import Array, compute_norm
from skot.robust.adversaries.shifts import compute_worst_shifts
from skot.robust.adversaries.squared import compute_risk_and_multiplier
from skot.robust.limits import Limits
from skot.robust.linear.lbfgs import LBFGSMemory
from skot.robust.linear.matrix_free_design import MatrixFreeDesign
from skot.robust.linear.solution import Solution, StoppingCriterion
from skot.robust.linear.squared.bound import DualProjection, compute_lower_bound
from skot.robust.linear.squared.initialization import LeastSquaresInitialPoint
from skot.robust.linear.squared.smoothing import SearchDirection, SmoothedIterate, SmoothedRisk

_MEMORY = 5  # on text, a longer history costs as much as a product with Z
_FINEST_RESIDUAL = 1e-15  # relative; float64 resolves no smaller
# mu is s² times a smoothing factor, which falls slowly from 1: less smoothing slows L-BFGS.
_SMOOTHING_DECAY, _MIN_SMOOTHING = 0.8, 1e-4


def solve_ridge(
    design: MatrixFreeDesign, y: Array, rho: float, criterion: StoppingCriterion
) -> Solution:
    """Ridge by conjugate gradients. At rho = 0 they reach the solution of least norm."""
    Z, weight, k = design.Z, design.weight, design.movable_count
    penalty = rho * (np.arange(Z.shape[1]) < k)
    shape = (Z.shape[1],) * 2
    normal = LinearOperator(shape, lambda b: weight * (Z @ b) @ Z + penalty * b, dtype=float)
    inverse = LinearOperator(shape, lambda g: design.precondition(g, 1.0, rho), dtype=float)
    right, steps = weight * y @ Z, list[None]()
    coef, accuracy = np.zeros_like(right), criterion.tol
    while True:  # a small residual is a small gap only if rho is not small too
        coef, status = cg(
            normal, right, coef, rtol=accuracy, maxiter=criterion.max_iter - len(steps), M=inverse,
            callback=lambda _: steps.append(None),
        )  # fmt: skip
        residual = y - Z @ coef
        gradient = penalty * coef - weight * residual @ Z
        free = design.free_inverse @ gradient[k:]
        left = (gradient - design.cross @ free)[:k]
        risk, multiplier = compute_risk_and_multiplier(
            residual, compute_norm(coef[:k]), weight, Limits(rho, 0.0)
        )
        # F is rho-strongly convex in the movable coefficients, and never negative.
        gap = min(risk, left @ left / rho + free @ gradient[k:]) if rho > 0 else risk
        converged = gap <= criterion.compute_gap_tolerance(risk) if rho > 0 else status == 0
        if converged or len(steps) >= criterion.max_iter or accuracy < _FINEST_RESIDUAL:
            return Solution(coef, risk, gap, multiplier, max(len(steps), 1), bool(converged))
        accuracy *= min(0.1, (criterion.compute_gap_tolerance(risk) / gap) ** 0.5 / 2)


def solve_by_multipliers(
    design: MatrixFreeDesign,
    limits: Limits,
    start: LeastSquaresInitialPoint,
    criterion: StoppingCriterion,
) -> Solution:
    """The method of multipliers (Hestenes and Powell's), with L-BFGS inside.

    Driving mu to zero would make the smoothed risk too ill-conditioned for a first-order method.
    So mu stays large, and after each round the smoothing is centred anew on the adversary's best
    response.
    """
    Z, weight, k = design.Z, design.weight, design.movable_count
    s = compute_norm(start.coef[:k])
    risk = SmoothedRisk(
        weight, limits, k, s * s, compute_worst_shifts(start.residual, weight, limits)[0]
    )
    point, history = risk.evaluate_iterate(start.coef, start.residual), LBFGSMemory(_MEMORY)
    last_step: Array | None = None
    last_gradient = np.zeros_like(start.coef)
    best, lower, smoothing = Solution(start.coef, np.inf, np.inf, np.nan), 0.0, 1.0

    for n_iter in range(1, criterion.max_iter + 1):
        # 1. Keep the best risk and the best bound so far, and stop when they meet.
        weighted = weight * point.residual
        correlation = (weighted + point.s * point.weighted_shift) @ Z
        lower = max(lower, _compute_dual_bound(design, point, weighted, correlation, limits.rho))
        value, multiplier = compute_risk_and_multiplier(point.residual, point.s, weight, limits)
        if value < best.risk:
            best = Solution(point.coef, value, np.inf, multiplier)
        best = replace(best, gap=max(best.risk - lower, 0.0), n_iter=n_iter)
        if best.gap <= criterion.compute_gap_tolerance(best.risk):
            break

        gradient = risk.compute_gradient(point, correlation)
        if last_step is not None:
            history.add(last_step, gradient - last_gradient)

        # 2. End the round once its error is below what moving the prox center will change.
        shrinkage = limits.rho + abs(point.gain) / point.s
        prox_center_error = risk.mu * (weight @ (point.shift - risk.prox_center) ** 2)
        if gradient @ gradient < shrinkage * prox_center_error:
            smoothing = max(_SMOOTHING_DECAY * smoothing, _MIN_SMOOTHING)
            risk = replace(risk, mu=smoothing * point.s**2, prox_center=point.shift)
            point, last_step = (
                risk.evaluate_iterate(point.coef, point.residual, point.multiplier),
                None,
            )
            continue

        # 3. Otherwise take a quasi-Newton step.
        in_band = weight @ (np.abs(point.shift) < limits.epsilon)
        curvature = 1 + point.s**2 / point.multiplier * in_band
        precondition = partial(design.precondition, curvature=curvature, shrinkage=shrinkage)
        step = -history.solve(gradient, precondition)
        change = Z @ step
        direction = SearchDirection(step, change, -weighted @ change, weight * change @ change)
        point, length = risk.search_step_length(point, direction, float(gradient @ step))
        last_step, last_gradient = length * step, gradient
    return best


def _compute_dual_bound(
    design: MatrixFreeDesign,
    point: SmoothedIterate,
    weighted_residual: Array,
    correlation: Array,
    rho: float,
) -> float:
    """The dual bound, after projecting the free columns out of r + s·t."""
    k = design.movable_count
    delta = np.zeros_like(point.coef)
    delta[k:] = design.free_inverse @ correlation[k:]
    removed = design.free @ delta[k:]
    correction = DualProjection(
        delta,
        times_columns=design.cross @ delta[k:],
        times_residual=weighted_residual @ removed,
        times_shift=point.weighted_shift @ removed,
    )
    return compute_lower_bound(
        point, float(weighted_residual @ point.residual), correlation, correction, design, rho
    )
