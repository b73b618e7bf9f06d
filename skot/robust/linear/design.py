"""The interface through which the iterative solvers use X, with or without a Gram matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from skot._arrays import Array, Matrix
from skot.robust.linear.newton_system import Hessian

LinearMap: TypeAlias = Callable[[Array], Array]


_ROUNDING = 1e-14


class IterationDefaults(NamedTuple):
    """Solver constants that depend on whether linear systems can be solved exactly."""

    binary_tol: float
    multiclass_tol: float
    min_smoothing: float
    lbfgs_memory: int


class Design(ABC):
    """Columns Z with row weights. The first `movable_count` coefficients are penalized."""

    defaults: ClassVar[IterationDefaults]
    Z: Matrix
    weight: Array
    movable_count: int

    def to_features(self, coef: Array) -> Array:
        """Convert coefficients of Z to coefficients of the features."""
        return coef

    def from_features(self, coef: Array) -> Array:
        """Convert coefficients of the features to coefficients of Z."""
        return coef

    @property
    @abstractmethod
    def column_norms(self) -> Array:
        """The root mean square of each column of Z."""

    def discard_rounding(self, products: Array, magnitude: float) -> Array:
        """Zero the mean products of Z's columns with a vector of this size that are only rounding.

        In a dual bound, the rounding of a column in huge units would outweigh all other columns.
        """
        return products * (np.abs(products) > _ROUNDING * magnitude * self.column_norms)

    @abstractmethod
    def precondition(self, gradient: Array, curvature: float, shrinkage: float) -> Array:
        """Solve approximately with curvature·ZᵀWZ + shrinkage on the movable diagonal."""

    @abstractmethod
    def make_block_preconditioner(
        self, curvatures: Array, shrinkages: Array, constraints: Iterable[Array]
    ) -> LinearMap:
        """Return such a solver for each row of a matrix, with a separate curvature in each row of
        Z.

        A block may also include CᵀC on the movable columns, for its matrix C of `constraints`.
        """

    @abstractmethod
    def solve_newton_system(
        self, hessian: Hessian, right: Array, rtol: float, previous: LinearMap | None
    ) -> tuple[Array, LinearMap]:
        """Return the solution, and a preconditioner to pass as `previous` in the next step."""
