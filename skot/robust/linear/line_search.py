"""The line search of every iterative linear solver: the strong Wolfe curvature condition.

It reads slopes alone, which keep their sign long after differences of the risk are lost in
rounding. Along a convex function, that is enough to bracket the minimum.
"""

from collections.abc import Callable
from typing import TypeVar

_Point = TypeVar("_Point")

_WOLFE_C2 = 0.3  # of the first slope; Wolfe's c₂, tighter than usual so as to stop at a kink
_N_SECANTS = 2  # past a kink the slope is flat, and further secant steps converge slowly
_SECANT_MARGIN = 0.1  # of the bracket, so that each trial shrinks it
_CUT = 0.3  # where to cut the bracket after that: kinks are usually nearer its start
_MAX_TRIALS = 50  # enough cuts to reach float64's resolution


def search_step_length(
    trial: Callable[[float], tuple[_Point, float]], slope: float
) -> tuple[_Point, float]:
    """Go at most a whole step, until the slope has nearly vanished. Returns the point and length.

    `trial(length)` gives the point that far along and the slope there; `slope` is that at 0.
    """
    low, low_slope = 0.0, slope
    high, high_slope = 1.0, 0.0
    length = 1.0
    point, current = trial(length)
    if slope >= 0 or current < 0:
        return point, length

    for n_trials in range(1, _MAX_TRIALS):
        if abs(current) <= _WOLFE_C2 * -slope:
            break
        if current > 0:
            high, high_slope = length, current
        else:
            low, low_slope = length, current
        fraction = _CUT
        if n_trials <= _N_SECANTS:
            secant = low_slope / (low_slope - high_slope)
            fraction = min(max(secant, _SECANT_MARGIN), 1 - _SECANT_MARGIN)
        length = low + (high - low) * fraction
        point, current = trial(length)
    return point, length
