"""The worst-case risk of a linear model.

With residuals r and s = ‖coef‖, the adversary shifts row i by t_i along coef and spends the
rest of its budget on noise of mean zero. Every mean is weighted. The risk is

    F = mean(r²) + rho·s² + 2·s·max{mean(r·t) : |t_i| ≤ epsilon, mean(t²) ≤ rho}.
"""

import numpy as np

from skot._arrays import Array
from skot.robust.adversaries.shifts import compute_worst_shifts
from skot.robust.limits import Limits


def compute_risk_and_multiplier(
    residual: Array, s: float, weight: Array, limits: Limits
) -> tuple[float, float]:
    """F and its derivative in rho."""
    rho, epsilon = limits
    weighted = weight * residual
    mse = weighted @ residual
    if epsilon == 0 or s == 0:
        return mse + rho * s * s, s * s
    if rho == 0:  # F grows like √rho from here
        return mse, np.inf if mse > 0 else s * s
    shift, multiplier = compute_worst_shifts(residual, weight, limits)
    return mse + rho * s * s + 2 * s * (weighted @ shift), s * (s + multiplier)
