"""The adversary's best mean moves against a loss that is linear in them."""

import math
from typing import NamedTuple

import numpy as np

from skot._arrays import Array
from skot.robust.limits import Limits


def compute_worst_shifts(
    linear_coef: Array,
    weight: Array,
    limits: Limits,
    floor: float = 0.0,
    guess: float = 0.0,
    noise_coef: float = 0.0,
) -> tuple[Array, float]:
    """Maximise mean(2·linear_coef·t − floor·t²) within the limits.

    The maximiser is t = clip(linear_coef/multiplier, ±epsilon), at the lowest multiplier ≥ floor
    that keeps the budget. Returns t and the multiplier. A `guess` at the multiplier only saves
    time. Noise, which epsilon does not cap, may compete for the budget: it then gets
    `noise_coef`/multiplier.
    """
    rho, epsilon = limits
    multiplier = floor
    if rho > 0 and (epsilon**2 > rho or noise_coef > 0):
        multiplier = max(
            floor,
            _solve_budget_multiplier(
                linear_coef * linear_coef, noise_coef**2, weight, limits, floor, guess
            ),
        )
    cap = epsilon if rho > 0 else 0.0
    if multiplier == 0:
        return (
            np.sign(linear_coef) * cap if cap < np.inf else np.zeros_like(linear_coef)
        ), multiplier
    shift = linear_coef / multiplier
    return (np.clip(shift, -cap, cap, out=shift) if cap < np.inf else shift), multiplier


def _solve_budget_multiplier(
    size: Array, uncapped: float, weight: Array, limits: Limits, floor: float, guess: float
) -> float:
    # Any choice of capped rows gives a multiplier that is too high, and capping the rows which
    # exceed epsilon at that multiplier lowers it, until the choice repeats.
    rho, epsilon = limits
    weighted_square = weight * size
    multiplier = math.sqrt((weighted_square.sum() + uncapped) / rho)
    trial, n_capped = guess if 0 < guess < multiplier else multiplier, 0
    while multiplier > floor and epsilon < np.inf:
        capped = size > (epsilon * trial) ** 2
        count = int(np.count_nonzero(capped))
        if count == n_capped and trial == multiplier:
            break
        left = rho - epsilon**2 * (weight @ capped)
        lower = math.sqrt((weighted_square @ ~capped + uncapped) / left) if left > 0 else multiplier
        if lower < multiplier:
            multiplier, n_capped = lower, count
        elif trial == multiplier:
            break
        trial = multiplier
    return multiplier


def compute_max_gain(
    linear_coef: Array, weight: Array, limits: Limits, noise_coef: float = 0.0
) -> float:
    """Return the maximum of mean(linear_coef·t) + noise_coef·std(noise) within the limits."""
    shift, _ = compute_worst_shifts(linear_coef, weight, limits, noise_coef=noise_coef)
    weighted = weight * shift
    return float(
        weighted @ linear_coef + noise_coef * math.sqrt(max(limits.rho - weighted @ shift, 0))
    )


class TwoPointDistribution(NamedTuple):
    """The risk, and each row's two moves against its label with their probabilities."""

    risk: float
    moves: Array
    probabilities: Array
