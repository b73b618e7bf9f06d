"""A linear solver's answer, in the coordinates of its columns."""

from dataclasses import dataclass, replace

from skot._arrays import Array


@dataclass(frozen=True)
class Solution:
    coef: Array  # a vector, or a column for each of several classes
    risk: float
    gap: float
    multiplier: float  # the dual's λ = dF/drho
    n_iter: int = 1
    converged: bool = True

    def scale_risk(self, factor: float) -> "Solution":
        """Return the solution for a multiple of the loss."""
        return replace(
            self,
            risk=factor * self.risk,
            gap=factor * self.gap,
            multiplier=factor * self.multiplier,
        )


@dataclass(frozen=True)
class StoppingCriterion:
    """When to stop iterating."""

    tol: float
    floor: float  # a gap that is lost in the rounding of the data
    max_iter: int

    def compute_gap_tolerance(self, risk: float) -> float:
        """The duality gap that certifies this risk."""
        return self.tol * risk + self.floor
