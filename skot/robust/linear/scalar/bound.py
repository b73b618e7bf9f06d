"""A lower bound on the least worst-case risk of a scalar loss, by Fenchel duality.

For any slope p in the range of ℓ′, ℓ(v) ≥ p·v + H(p). H = −ℓ* is the binary entropy for the
logistic loss, and 0 for the pinball loss. Give each row a random p with mean p̄, such that ±p̄ is
orthogonal to the free columns, and let the adversary move the row in proportion to p. For
z = offset ± x·coef, and any coefficients of norm s,

    F ≥ mean[H(p) + p̄·offset] + s·(R − ‖g‖),

where g is the mean of ±p̄·x and R is the maximum of mean(p·t) within the limits. So if ‖g‖ ≤ R,
the first term is a bound. Otherwise it is one for limits that are k = ‖g‖/R times wider. An
adversary who uses those with probability 1/k² satisfies the original limits, so divide it by k².
"""

import math
from typing import NamedTuple

import numpy as np

from skot._arrays import Array, compute_norm
from skot.robust.adversaries.scalar import ScalarAdversary
from skot.robust.adversaries.shifts import compute_max_gain

_PROBE = 1e-7  # a relative change of the coefficients, far above rounding and far below curvature


class DualCandidate(NamedTuple):
    """Mean slopes that are orthogonal to the free columns, or a change of them."""

    p: Array
    correlation: Array  # g


def compute_lower_bound(
    adversary: ScalarAdversary,
    edge: float,
    offset: Array | float,
    current: DualCandidate,
    along: DualCandidate,
    slack: float,
) -> float:
    """Move `along` a line, to where ‖g‖ is below R by `slack`, and return the bound there."""
    weight, (lower, upper) = adversary.weight, adversary.slope_range
    margin = adversary.compute_edge_margin(edge)

    def evaluate_at(distance: float) -> tuple[Array, float, float]:
        p = np.clip(current.p + distance * along.p, lower, upper)
        # A row whose p̄ lies between ℓ′(−v₀) and ℓ′(v₀) draws one of those two.
        variance = weight @ np.maximum((p - lower) * (upper - p) - margin * (1 - margin), 0)
        gain = compute_max_gain(p, weight, adversary.limits, math.sqrt(variance))
        return p, gain, compute_norm(current.correlation + distance * along.correlation)

    p, gain, size = evaluate_at(0.0)
    excess = size - gain + slack
    if not 0 <= excess <= slack:
        _, probed_gain, probed_size = evaluate_at(_PROBE)
        rate = (probed_size - probed_gain - (size - gain)) / _PROBE
        distance = -excess / rate if rate else np.inf
        moved = current.p + distance * along.p if abs(distance) < 1 else p - 2
        if moved.min() >= lower - 1e-15 and moved.max() <= upper:
            p, gain, size = evaluate_at(distance)
    value = adversary.compute_entropy(p, edge) + weight @ (p * offset)
    return float(value * (1 if size <= gain else (gain / size) ** 2))
