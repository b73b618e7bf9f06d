"""Where a descent starts.

The risk has a cone's apex at zero slopes, which no step may approach. So a descent starts below the
null model's risk, unless that model is the optimum.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from skot._arrays import Array, compute_norm
from skot.robust.linear.design import Design

_State = TypeVar("_State")

_ROUNDING = 1e-9  # relative differences below this may be noise from the Gram matrix
_BACKTRACK_COUNT, _BACKTRACK_FACTOR = 12, 0.25


class NullModel(NamedTuple):
    """The fit on the free columns alone."""

    coef: Array
    risk: float
    descent: Array  # the negative gradient of its loss, in the movable coefficients
    compute_gain: Callable[[], float]  # the slope in ‖coef‖ that the adversary adds to that loss
    curvature: float  # of the loss in the prediction: its maximum, or at a kink an estimate


def find_start(
    design: Design,
    rho: float,
    null: NullModel,
    guesses: Iterable[Array],
    evaluate: Callable[[Array], tuple[_State, float]],
) -> _State | None:
    """Return a solver's state below the null model's risk, or None if that model is optimal.

    `evaluate` returns the state at some coefficients, and an upper bound on their risk.
    """
    for coef in guesses:
        if coef[: design.movable_count].any():
            state, risk = evaluate(coef)
            if risk < null.risk * (1 - _ROUNDING):
                return state

    # The null model is optimal when the adversary's gain outweighs every feature.
    norm, gain = compute_norm(null.descent), null.compute_gain()
    if norm <= gain * (1 + _ROUNDING) + 1e-300:
        return None

    # Otherwise descend to the minimum of a quadratic that lies above the risk along this ray.
    direction = null.descent / norm
    spread = math.sqrt(design.weight @ (design.Z @ direction) ** 2) + math.sqrt(rho)
    step = (norm - gain) / (null.curvature * spread**2) * direction
    for count in range(_BACKTRACK_COUNT):
        state, risk = evaluate(null.coef + _BACKTRACK_FACTOR**count * step)
        if risk < null.risk:
            return state
    # Rounding hides the decrease, or tied targets give the null model other subgradients.
    return evaluate(null.coef + step)[0]
