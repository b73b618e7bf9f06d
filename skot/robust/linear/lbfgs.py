"""L-BFGS's memory. SciPy's cannot be preconditioned, nor kept when multipliers are updated."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from skot._arrays import Array


class _Secant(NamedTuple):
    step: Array
    gradient_change: Array
    product: float


class LBFGSMemory:
    """The last few steps, and how the gradient changed along each."""

    def __init__(self, size: int) -> None:
        self._secants: deque[_Secant] = deque(maxlen=size)

    def add(self, step: Array, gradient_change: Array) -> None:
        product = float(step @ gradient_change)
        if product > 0:
            self._secants.append(_Secant(step, gradient_change, product))

    def solve(self, gradient: Array, precondition: Callable[[Array], Array]) -> Array:
        """The two-loop recursion: an estimate of the inverse Hessian, times the gradient."""
        vector, alphas = gradient.copy(), []
        for step, change, product in reversed(self._secants):
            alphas.append(step @ vector / product)
            vector -= alphas[-1] * change
        vector = precondition(vector)
        if self._secants:
            _, change, product = self._secants[-1]
            vector *= product / (change @ precondition(change))
        for (step, change, product), alpha in zip(self._secants, reversed(alphas)):
            vector += (alpha - change @ vector / product) * step
        return vector
