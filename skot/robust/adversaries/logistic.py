"""The best response to the logistic loss ℓ(z) = softplus(z), where z is minus a row's margin.

The curvature of softplus is at most ¼, so noise gains only for β < 1/8.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import entr, expit, softplus

from skot._arrays import Array
from skot.robust.adversaries.scalar import ScalarAdversary, ScalarBestResponse

CRITICAL_BETA = 1 / 8  # half of softplus's largest curvature: from this β on, noise gains nothing
_MAX_ROOT_STEPS = 60  # Newton's method is only linear at the triple root that β = 1/8 has
_ROOT_TOLERANCE = 1e-8  # of a step in v, which leaves an error of its square


_WIDE_MARGIN, _MAX_NOISE_TO_MARGIN_RATIO = 4.0, 0.01
_INITIAL_SMOOTHING = 0.3


@dataclass(frozen=True)
class LogisticAdversary(ScalarAdversary):
    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    def compute_losses(self, z: Array) -> Array:
        return softplus(z)

    def solve_edge(self, beta: float) -> float:
        """Solve tanh(v₀/2) = 4·β·v₀, where softplus has the parabola's slope, from above."""
        if beta >= CRITICAL_BETA:
            return 0.0
        v = min(1 / (4 * beta), math.sqrt(12 * (CRITICAL_BETA / beta - 1)) * CRITICAL_BETA / beta)
        for _ in range(_MAX_ROOT_STEPS):
            tanh = math.tanh(v / 2)
            slope = (1 - tanh * tanh) / 2 - 4 * beta
            step = (tanh - 4 * beta * v) / slope if slope < 0 else 0.0
            if step <= 1e-15 * v:
                break
            v -= step
        return v

    def compute_beta(self, edge: float) -> float:
        return math.tanh(edge / 2) / (4 * edge)

    def compute_edge_margin(self, edge: float) -> float:
        return float(expit(-edge))

    def compute_loss_curvature(self, p: Array) -> Array:
        return p * (1 - p)

    def compute_entropy(self, p: Array, edge: float) -> float:
        drawn = np.minimum(np.minimum(p, 1 - p), expit(-edge))
        return float(self.weight @ (entr(drawn) + entr(1 - drawn)))

    def solve_shifts(
        self, z: Array, s: float, beta: float, edge: float
    ) -> tuple[Array, Array, Array, Array]:
        epsilon, theta = self.limits.epsilon, self.smoothing

        # 1. Try the full shift. It is optimal where its marginal gain exceeds its marginal cost.
        v, shift = z + epsilon * s, np.full(len(z), epsilon)
        p = _compute_slopes(v, beta, edge)
        marginal_cost = 2 * beta * s * (epsilon + theta * (epsilon - self.prox_center))
        uncapped = np.flatnonzero(p < marginal_cost) if epsilon > 0 else np.zeros(0, int)

        # 2. The other rows shift until those two are equal.
        if len(uncapped):
            prox_offset = theta / (1 + theta) * np.broadcast_to(self.prox_center, len(z))[uncapped]
            shifted = _solve_shifted_margins(z[uncapped] + s * prox_offset, beta, theta, edge)
            p[uncapped] = _compute_slopes(shifted, beta, edge)
            free_shift = prox_offset + p[uncapped] / (2 * beta * s * (1 + theta))
            shift[uncapped] = np.minimum(free_shift, epsilon)
            v[uncapped] = z[uncapped] + s * shift[uncapped]
        return shift, v, p, uncapped

    def estimate_initial_beta(self, z: Array, s: float) -> float:
        """Estimate β from the shifts alone, if they can use the whole budget."""
        rho, epsilon = self.limits
        if epsilon**2 <= rho:
            return 0.9 * CRITICAL_BETA
        return max(math.sqrt(self.weight @ expit(z) ** 2 / rho) / (2 * s), 1e-3)

    def choose_smoothing(self, response: ScalarBestResponse, column_count: int) -> float:
        return _INITIAL_SMOOTHING

    def is_hard_margin(self, response: ScalarBestResponse) -> bool:
        """If few rows get noise, a balanced multiplier leaves only one of them in each Hessian."""
        max_noise = _MAX_NOISE_TO_MARGIN_RATIO * response.edge**2
        return response.edge > _WIDE_MARGIN and self.limits.rho * response.s**2 < max_noise


def _compute_slopes(v: Array, beta: float, edge: float) -> Array:
    """Return ψ′(v)."""
    p, split = expit(v), np.flatnonzero(np.abs(v) < edge)
    p[split] = 0.5 + 2 * beta * v[split]
    return p


def _solve_shifted_margins(z: Array, beta: float, theta: float, edge: float) -> Array:
    """Solve v = z + reach·ψ′(v), where reach is what a certain error would be shifted by."""
    reach = 1 / (2 * beta * (1 + theta))
    centered = z + reach / 2
    # The equation is odd in `centered`. Below zero it is convex, so Newton's steps never overshoot.
    lowest = -np.abs(centered) - reach / 2
    is_inside = np.abs(centered) * (1 + theta) < edge * theta
    v = lowest.copy()
    active_indices = np.flatnonzero(~is_inside)
    trial, start = lowest[active_indices], lowest[active_indices]
    for _ in range(_MAX_ROOT_STEPS):
        p = expit(trial)
        logit_shift = reach * p
        step = (start + logit_shift - trial) / np.maximum(1 - logit_shift * (1 - p), 1e-12)
        trial = np.minimum(trial + step, -edge)
        is_open = np.abs(step) > _ROOT_TOLERANCE
        active_count = np.count_nonzero(is_open)
        if active_count == 0:
            break
        if len(active_indices) > 1000 + 2 * active_count:
            v[active_indices] = trial
            active_indices, trial, start = active_indices[is_open], trial[is_open], start[is_open]
    v[active_indices] = trial
    v = np.where(centered > 0, -v, v)
    if theta > 0:
        v[is_inside] = centered[is_inside] * (1 + theta) / theta
    return v
