"""The adversary's constraints, and the solvers' stopping options."""

from typing import Literal, NamedTuple

from skot._validation import resolve_auto


class Limits(NamedTuple):
    """The adversary's limits: on the mean squared move, and on each row's mean move."""

    rho: float
    epsilon: float

    @classmethod
    def resolve_epsilon(cls, rho: float, epsilon: float | Literal["auto"]) -> "Limits":
        """The default epsilon lets mean moves use a quarter of rho."""
        return cls(float(rho), float(resolve_auto(epsilon, rho**0.5 / 2)))


class SolverOptions(NamedTuple):
    """The relative duality gap to reach, and the most iterations to spend on it."""

    tol: float | Literal["auto"] = "auto"
    max_iter: int | Literal["auto"] = "auto"
    certify: bool = True  # or else a classifier's gap is only estimated, which is quicker
