"""X for solvers that only multiply by it, since no Gram matrix of it would fit."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from scipy import sparse

from skot._arrays import Array, Matrix, to_dense
from skot.robust.linear.design import Design, IterationDefaults, LinearMap
from skot.robust.linear.factorization import compute_scaled_pseudo_inverse
from skot.robust.linear.features import Features, compute_gram, compute_mean_squares
from skot.robust.linear.newton_system import Hessian, run_conjugate_gradients

_WIDE = 1.5  # columns for each row, from which most coefficients are set by the penalty alone
_N_COMMON = 100  # of wide data's columns keep their own scale: the commonest words of a text


_MAX_CG_ITERATIONS = 500


class MatrixFreeDesign(Design):
    """The features, less their least-squares fit on the free columns.

    For an intercept this is implicit centring. It makes the free coefficients independent of
    the others, so a diagonal preconditioner is enough.
    """

    # Less smoothing slows conjugate gradients. A longer memory costs as much as a product with Z.
    defaults = IterationDefaults(1e-6, 1e-4, min_smoothing=0.1, lbfgs_memory=6)

    def __init__(self, features: Features) -> None:
        self.Z, self.weight, self.movable_count = (
            features.columns,
            features.weight,
            features.movable_count,
        )
        k = self.movable_count
        self.free = self.Z[:, k:]
        if self.free.shape[1] == features.fit_intercept:  # sparse products would only add overhead
            self.free = to_dense(self.free)
        self.free_inverse = compute_scaled_pseudo_inverse(compute_gram(self.free, self.weight))
        self.cross = self.Z.T @ (self.free * self.weight[:, None])  # mean products with Z
        mean, square = features.moments
        self._column_norms = np.sqrt(np.r_[square[:k], np.zeros(self.Z.shape[1] - k)])
        self.variance = self._floor_rare_variances(
            np.maximum(square - features.fit_intercept * mean**2, 0)[:k]
        )

    @property
    def column_norms(self) -> Array:
        return self._column_norms

    def precondition(self, gradient: Array, curvature: float, shrinkage: float) -> Array:
        """Solve approximately with curvature·ZᵀWZ + shrinkage on the movable diagonal."""
        k = self.movable_count
        free = self.free_inverse @ gradient[k:]
        step = np.zeros_like(gradient)
        diagonal = curvature * self.variance + shrinkage if shrinkage > 0 else 1.0
        step[:k] = (gradient - self.cross @ free)[:k] / diagonal
        step[k:] = free / curvature - self.free_inverse @ (step @ self.cross)
        return step

    @cached_property
    def _squares(self) -> Matrix:
        return self.Z**2

    def make_weighted_preconditioner(
        self, curvature: Array, shrinkage: float
    ) -> Callable[[Array], Array]:
        """Return a diagonal preconditioner, given each row's own curvature."""
        k, weight = self.movable_count, self.weight * curvature
        free_inverse = compute_scaled_pseudo_inverse(compute_gram(self.free, weight))
        cross = to_dense(self.Z.T @ (self.free * weight[:, None]))[:k].T
        square = (
            weight @ self._squares
            if sparse.issparse(self.Z)
            else compute_mean_squares(self.Z, weight)
        )[:k]
        variance = np.maximum(square - (free_inverse.dot(cross) * cross).sum(0), 1e-12 * square)
        diagonal = self._floor_rare_variances(variance) + shrinkage
        inverse = np.divide(1, diagonal, out=np.zeros(k), where=diagonal > 0)

        def precondition(gradient: Array) -> Array:
            free = free_inverse @ gradient[k:]
            step = np.empty_like(gradient)
            movable = np.subtract(gradient[:k], free.dot(cross), out=step[:k])
            movable *= inverse
            step[k:] = free - free_inverse @ cross.dot(movable)
            return step

        return precondition

    def make_block_preconditioner(
        self, curvatures: Array, shrinkages: Array, constraints: Iterable[Array]
    ) -> LinearMap:
        blocks = list(map(self.make_weighted_preconditioner, curvatures, shrinkages))
        return lambda rows: np.array([solve(row) for solve, row in zip(blocks, rows)])

    def solve_newton_system(
        self, hessian: Hessian, right: Array, rtol: float, previous: LinearMap | None
    ) -> tuple[Array, LinearMap]:
        precondition = self.make_weighted_preconditioner(hessian.rows, hessian.shrinkage)
        system = self.Z, self.weight, self.movable_count, hessian, right
        step, _ = run_conjugate_gradients(*system, precondition, rtol, _MAX_CG_ITERATIONS)
        return step, precondition

    def _floor_rare_variances(self, variance: Array) -> Array:
        """Scaling the rare columns of wide data up would push coef out of the row space."""
        if np.count_nonzero(variance) <= _WIDE * len(self.weight):
            return variance
        n_common = min(len(self.weight), _N_COMMON)
        return np.maximum(variance, np.partition(variance, -n_common)[-n_common])
