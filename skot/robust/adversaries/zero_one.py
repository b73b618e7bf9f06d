"""The worst-case error rate of a binary linear classifier.

To misclassify a row at distance d from the boundary with probability q, move it to the boundary
with that probability. If q·d > epsilon, it must otherwise move back to keep its mean move within
epsilon. The cost q·d² + (q·d − epsilon)₊²/(1 − q) is convex in q. So at a marginal cost of L², the
rows with d < L get q = 1 − (d − epsilon)₊/L, and bisection finds the L that uses the budget.
"""

import math

import numpy as np

from skot._arrays import Array
from skot.robust.adversaries.shifts import TwoPointDistribution
from skot.robust.limits import Limits

_OVERSHOOT = 1e-9  # of the distance, so that a moved row is strictly misclassified
_BISECTION_COUNT = 80


def compute_worst_error_rate(
    distance: Array, is_wrong: Array, weight: Array, limits: Limits
) -> TwoPointDistribution:
    """Return the worst case, with moves towards the boundary."""
    rho, epsilon = limits
    is_reachable = ~is_wrong & np.isfinite(distance) & (rho > 0)
    d = np.where(is_reachable, distance, 0)
    d = is_reachable * (d + _OVERSHOOT * max(d.max(), math.sqrt(rho)))

    def compute_back_moves(q: Array) -> Array:
        return np.maximum(q * d - epsilon, 0) / np.maximum(1 - q, 1e-300)

    def compute_budget_used(q: Array) -> float:
        return float(weight @ (q * d**2 + (1 - q) * compute_back_moves(q) ** 2))

    def solve_probabilities(log_reach: float) -> Array:
        reach = math.exp(log_reach)
        return np.where(is_reachable & (d < reach), 1 - np.maximum(d - epsilon, 0) / reach, 0)

    q = np.zeros(len(d))
    if is_reachable.any():
        low, high = math.log(d[is_reachable].min()) - 1, math.log(d.max()) + 25
        for _ in range(_BISECTION_COUNT):
            middle = (low + high) / 2
            low, high = (
                (middle, high)
                if compute_budget_used(solve_probabilities(middle)) <= rho
                else (low, middle)
            )
        # The rows at d = L have a linear cost, and share what is left.
        q, upper = solve_probabilities(low), solve_probabilities(high)
        used, upper_used = compute_budget_used(q), compute_budget_used(upper)
        if upper_used > max(used, rho):
            q += (upper - q) * (rho - used) / (upper_used - used)
    return TwoPointDistribution(
        float(weight @ (q + is_wrong)), np.array([d, -compute_back_moves(q)]), np.array([q, 1 - q])
    )
