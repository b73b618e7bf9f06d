"""The smoothed risk that both iterative solvers descend.

F has kinks where a residual is zero. Subtracting mu·mean((t − prox center)²) inside its max rounds
them off (Nesterov's smoothing), and leaves the maximiser a clipped multiple of s·r + mu·prox
center.
"""

from dataclasses import dataclass
from typing import NamedTuple

from skot._arrays import TINY_NORM, Array, compute_norm
from skot.robust.adversaries.shifts import compute_worst_shifts
from skot.robust.limits import Limits
from skot.robust.linear import line_search


class SmoothedIterate(NamedTuple):
    """Coefficients, with the adversary's best response."""

    coef: Array
    s: float  # the norm of the penalised coefficients
    residual: Array
    shift: Array  # t
    weighted_shift: Array
    multiplier: float  # of the adversary's budget; equal to mu while the budget is slack
    gain: float  # mean(r·t)


class SearchDirection(NamedTuple):
    """A step in the coefficients, and what it does to the residuals."""

    step: Array
    change: Array  # Z·step, by which they fall
    mse_slope: float  # the first derivative of mean(r²)/2 along the step,
    mse_curvature: float  # and the second


@dataclass(frozen=True)
class SmoothedRisk:
    weight: Array
    limits: Limits
    movable_count: int
    mu: float
    prox_center: Array | None = None

    def evaluate_iterate(
        self, coef: Array, residual: Array, multiplier_guess: float = 0.0
    ) -> SmoothedIterate:
        s = max(compute_norm(coef[: self.movable_count]), TINY_NORM)
        floor = self.mu / s
        linear_coef = residual if self.prox_center is None else residual + floor * self.prox_center
        shift, multiplier = compute_worst_shifts(
            linear_coef, self.weight, self.limits, floor, multiplier_guess / s
        )
        weighted = self.weight * shift
        multiplier = self.mu if multiplier == floor else s * multiplier
        return SmoothedIterate(coef, s, residual, shift, weighted, multiplier, weighted @ residual)

    def compute_shrinkage(self, point: SmoothedIterate) -> float:
        """The strength of the ridge penalty that has the adversary's gradient here."""
        return self.limits.rho + point.gain / point.s

    def compute_gradient(self, point: SmoothedIterate, correlation: Array) -> Array:
        """Half the gradient, given the columns' mean products with r + s·t."""
        k = self.movable_count
        gradient = -correlation
        gradient[:k] += self.compute_shrinkage(point) * point.coef[:k]
        return gradient

    def search_step_length(
        self, start: SmoothedIterate, direction: SearchDirection, slope: float
    ) -> tuple[SmoothedIterate, float]:
        """The line search, from a start at which half the smoothed risk has this slope."""
        step, change, mse_slope, mse_curvature = direction
        k = self.movable_count

        def evaluate_trial(length: float) -> tuple[SmoothedIterate, float]:
            residual = start.residual - (change if length == 1 else length * change)
            point = self.evaluate_iterate(start.coef + length * step, residual, start.multiplier)
            from_error = mse_slope + length * mse_curvature
            from_shifts = point.s * (point.weighted_shift @ change)
            from_norm = self.compute_shrinkage(point) * (point.coef[:k] @ step[:k])
            return point, from_error - from_shifts + from_norm

        return line_search.search_step_length(evaluate_trial, slope)
