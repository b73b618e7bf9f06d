"""rho for a regression, from the ridge strength with the least leave-one-out error.

One eigendecomposition gives ridge's residuals r and leverages h at every strength, and the error
of a validation unit when it is left out is r/(1 − h).
"""

from typing import Literal

import numpy as np
from scipy.optimize import brentq

from skot._arrays import Array, iter_row_slices, to_dense
from skot.robust.adversaries.shifts import compute_max_gain
from skot.robust.limits import Limits
from skot.robust.linear.factorization import compute_scaled_pseudo_inverse
from skot.robust.linear.features import compute_gram
from skot.robust.linear.solver import LinearSolver
from skot.robust.tuning.folds import RhoSelection, ValidationUnits
from skot.robust.tuning.shift_cost import SHIFT_FRACTION
from skot.robust.tuning.spectrum import compute_spectrum, list_log_candidates

_DECADES_ABOVE, _DECADES_BELOW = 2, 4  # the range of the strengths around each eigenvalue
_SPACING, _MAX_STRENGTH_COUNT = 0.25, 48


def select_rho_by_leave_one_out(
    solver: LinearSolver, epsilon: float | Literal["auto"]
) -> RhoSelection:
    problem, features, weight = solver.problem, solver.features, solver.features.weight
    Z, k = features.columns, features.movable_count
    free = to_dense(Z[:, k:])
    to_free = compute_scaled_pseudo_inverse(compute_gram(free, weight))
    Y = np.column_stack([y for y, _ in solver.targets])
    Y = Y - free @ (to_free @ (free.T * weight @ Y))

    variances, axes, is_wide = compute_spectrum(features)
    if len(variances) == 0 or not Y.any():
        return RhoSelection(features.compute_typical_rho(problem.sample_size), 0.0)
    # The principal components of the rows are Z·projection, unless X is wide.
    projection = axes if is_wide else np.vstack([axes, -to_free @ features.gram[k:, :k] @ axes])
    weighted = Y * weight[:, None]
    correlation = axes.T @ (weighted if is_wide else (Z.T @ weighted)[:k])
    logs = list_log_candidates(variances, _DECADES_ABOVE, _DECADES_BELOW, _SPACING)
    strengths = 10 ** logs[:: -(-len(logs) // _MAX_STRENGTH_COUNT)]
    inverse = 1 / (variances[:, None] + strengths)
    coefs = inverse[:, :, None] * correlation[:, None]  # (components, strengths, outputs)
    flat_coefs = coefs.reshape(len(coefs), -1)

    units = ValidationUnits.from_problem(problem)
    left_out, validation_weight = (
        units.unit_weight[units.group],
        units.compute_validation_weights(weight),
    )
    null, caps = problem.loss.compute_loss_caps(Y, validation_weight, problem.n_outputs)
    errors = np.zeros(len(strengths))
    for rows in iter_row_slices(len(weight), 4 * max(len(variances), coefs[0].size)):
        components = axes[rows] if is_wide else Z[rows] @ projection
        residual = (components @ flat_coefs).reshape(-1, *coefs.shape[1:]) - Y[rows, None]
        leverage = components**2 @ inverse + (free[rows] @ to_free * free[rows]).sum(1)[:, None]
        squares = np.einsum("iak,iak->ia", residual, residual) / Y.shape[1]
        squares /= np.maximum(1 - left_out[rows, None] * leverage, 1e-12) ** 2
        errors += validation_weight[rows] @ np.minimum(squares, caps[rows, None])

    criterion = errors
    if (shift_cost := problem.cost.shift_cost) is not None:
        coef = (
            (Z.T @ (axes * weight[:, None] @ (flat_coefs / variances[:, None])))[:k]
            if is_wide
            else axes @ flat_coefs
        )
        penalty = shift_cost.compute_shift_penalty(coef.T).reshape(len(strengths), -1)
        criterion = errors + SHIFT_FRACTION * penalty.mean(1)
    best = int(np.argmax(criterion <= criterion.min() * (1 + 1e-9)))
    coef = coefs[:, best]
    fitted = axes @ coef if is_wide else Z @ (projection @ coef)
    norms = np.linalg.norm(coef, axis=0)
    rho = _convert_strength_to_rho(strengths[best], Y - fitted, norms, weight, epsilon)
    return RhoSelection(rho, 1 - errors[best] / (validation_weight @ null))


def _convert_strength_to_rho(
    strength: float, residual: Array, norms: Array, weight: Array, epsilon: float | Literal["auto"]
) -> float:
    """The rho whose fit has this ridge strength.

    With gain = mean(r·t), the adversary adds rho + gain/s to the penalty, and multiplies the
    residuals by about 1 + s·gain/mean(r²). The strength is the ratio of the two.
    """
    s, mse = norms.mean(), (weight @ residual**2).mean()
    if epsilon == 0 or s == 0 or mse == 0:
        return float(strength)
    per_gain = 1 / s - strength * s / mse

    def solve_for_gain(gain_per_root: float) -> float:
        """Solve for rho where the gain is this multiple of √rho."""
        half = gain_per_root * per_gain / 2
        larger = abs(half) + np.sqrt(half**2 + strength)
        return float(larger if half < 0 else strength / larger) ** 2

    if isinstance(epsilon, str):  # every shift is √rho/2
        return solve_for_gain((weight @ np.abs(residual)).mean() / 2)

    def compute_excess(log_rho: float) -> float:
        limits = Limits(np.exp(log_rho), float(epsilon))
        return (
            limits.rho
            + per_gain * np.mean([compute_max_gain(r, weight, limits) for r in residual.T])
            - strength
        )

    low, high = sorted(
        [strength, solve_for_gain(np.sqrt(mse))]
    )  # with no shifts, and with none capped
    return float(np.exp(brentq(compute_excess, np.log(low / 2), np.log(2 * high), xtol=1e-10)))
