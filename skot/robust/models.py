"""A solver's result: the model, and a convergence report."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from skot._arrays import Array, Matrix
from skot.robust.limits import Limits


@dataclass(frozen=True)
class LinearModel:
    """A row of coefficients for each output. Two classes share one: the second's log-odds."""

    coef: Array
    intercept: Array

    @property
    def layer_sizes(self) -> list[int]:
        return list(self.coef.shape[::-1])

    def compute_outputs(self, X: Matrix) -> Array:
        return X @ self.coef.T + self.intercept


class Model(Protocol):
    @property
    def layer_sizes(self) -> list[int]:
        """The number of features, then the width of each layer that skot created."""

    def compute_outputs(self, X: Array) -> Array:
        """Return a column for each output: predictions, or logits."""


@dataclass(frozen=True)
class SolverReport:
    """None stands for a figure that the solver does not have."""

    limits: Limits
    objective: float
    n_iter: int
    dual_gap: float | None = None
    multiplier: float | None = None  # the Lagrange multiplier λ of the budget
    loss_curve: list[float] | None = None
    converged: bool = True


class RobustFitResult(NamedTuple):
    model: Model
    report: SolverReport
