"""The value that rho="auto" stands for."""

import warnings
from dataclasses import replace
from typing import Literal

import numpy as np

from skot._arrays import find_mostly_constant_columns, to_dense
from skot.robust.cost import Cost
from skot.robust.linear.solver import LinearSolver
from skot.robust.tuning.cross_validation import select_rho_by_cross_validation
from skot.robust.tuning.folds import RhoSelection
from skot.robust.tuning.leave_one_out import select_rho_by_leave_one_out

_NETWORK_FACTOR = 10  # a network overfits more than a linear model
_MAX_NOISE_RATIO = 0.05  # to the variance of any feature, so that a network can use each one
_MAX_SCORE_LOSS = 0.25  # relative; a cost from X_target that loses more gets a warning


def select_linear_rho(solver: LinearSolver, epsilon: float | Literal["auto"]) -> float:
    """Return the budget under which a linear model has the least validation loss."""
    rho, score = _validate_rho(solver, epsilon)
    problem = solver.problem
    if problem.cost.shift_cost is not None and problem.cost.shift_cost.variances.size:
        isotropic = LinearSolver(replace(problem, cost=Cost(problem.cost.movable)))
        baseline = _validate_rho(isotropic, epsilon).score
        if baseline - score > _MAX_SCORE_LOSS * max(baseline, 0.5):
            warnings.warn(
                "X_target lowers the validation score on X, the fraction of the loss "
                f"explained, from {baseline:.2f} to {score:.2f}, because X_target differs from "
                "X along directions that predict y. That is "
                "right if the measurement drifted. If y itself shifted, omit X_target.",
                stacklevel=2,
            )
    return rho


def select_network_rho(solver: LinearSolver, epsilon: float | Literal["auto"]) -> float:
    """Return a multiple of the linear model's budget, capped so that it masks no feature.

    The cap matters where a linear model finds no signal, and so selects a very large budget.
    """
    features = solver.features
    cap = features.compute_typical_rho(solver.problem.sample_size)
    movable = to_dense(features.columns[:, : features.movable_count])
    variance = features.weight @ (movable - features.weight @ movable) ** 2
    # A mostly constant column has a small variance in any units.
    spread_variances = variance[~find_mostly_constant_columns(movable, features.weight)]
    cap = min(cap, _MAX_NOISE_RATIO * spread_variances.min(initial=np.inf))
    return min(_NETWORK_FACTOR * _validate_rho(solver, epsilon).rho, cap)


def _validate_rho(solver: LinearSolver, epsilon: float | Literal["auto"]) -> RhoSelection:
    if solver.problem.loss.is_quadratic and solver.has_gram:
        return select_rho_by_leave_one_out(solver, epsilon)
    return select_rho_by_cross_validation(solver, epsilon)
