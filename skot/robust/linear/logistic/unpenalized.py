"""Logistic regression with no adversary, by Newton's method."""

import numpy as np
from scipy.special import expit, softplus

from skot._arrays import Array
from skot.robust.linear import line_search
from skot.robust.linear.design import Design
from skot.robust.linear.newton_system import Hessian
from skot.robust.linear.solution import Solution, StoppingCriterion

_CG_RTOL = 0.1


def fit_unpenalized_logistic(
    design: Design, sign: Array, coef: Array, criterion: StoppingCriterion
) -> Solution:
    """Logistic regression with no adversary. The gap is Newton's decrement."""
    Z, weight, preconditioner = design.Z, design.weight, None
    z, no_vectors = sign * (Z @ coef), np.zeros((0, len(coef)))
    for n_iter in range(1, criterion.max_iter + 1):
        p, risk = expit(z), float(weight @ softplus(z))
        gradient = (weight * sign * p) @ Z
        hessian = Hessian(p * expit(-z), 0.0, no_vectors, np.zeros((0, 0)))
        step, preconditioner = design.solve_newton_system(
            hessian, -gradient, _CG_RTOL, preconditioner
        )
        decrement, change = -float(gradient @ step), sign * (Z @ step)
        # One outlier can shorten the steps, so that the decrement underestimates the gap.
        if (
            min(risk, decrement * max(1, np.abs(change).max()) ** 2)
            <= criterion.compute_gap_tolerance(risk) / 1e3
        ):
            return Solution(coef, risk, min(risk, max(decrement, 0)), np.inf, n_iter)

        def evaluate_trial(
            length: float, z: Array = z, change: Array = change
        ) -> tuple[Array, float]:
            moved = z + length * change
            return moved, float(weight @ (expit(moved) * change))

        z, length = line_search.search_step_length(evaluate_trial, -decrement)
        coef = coef + length * step
    risk = float(weight @ softplus(z))
    return Solution(
        coef,
        risk,
        min(risk, decrement),
        np.inf,
        criterion.max_iter,
        decrement <= criterion.compute_gap_tolerance(risk),
    )
