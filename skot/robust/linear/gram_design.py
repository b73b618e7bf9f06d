"""The features in a small, well-conditioned basis, with their Gram matrix.

A design depends on X and the weights alone, so outputs and grid points share it.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from skot._arrays import Array, Matrix, compute_triangular_factor, to_dense
from skot.robust.linear.design import Design, IterationDefaults, LinearMap
from skot.robust.linear.factorization import (
    compute_graded_svd,
    compute_gram_root,
    make_cholesky_solver,
)
from skot.robust.linear.features import Features, compute_gram
from skot.robust.linear.newton_system import Hessian, run_conjugate_gradients

# A column is nearly collinear when the others leave less than this fraction of its square.
_COLLINEAR = 1e-7

_COLUMNS_PER_PRODUCT = 25  # a Gram matrix costs one pair of products with Z per 25 columns
_MIN_CG_ITERATIONS = 4  # conjugate gradients do not converge in fewer
_PRECONDITIONER_ROWS_PER_COLUMN = 30
_ACCURATE_KERNEL = 1e-3  # XXᵀ squares the condition number, so its pivots must stay above this


def _compute_kernel_root(X: Matrix) -> tuple[Array, Array, float]:
    """The root of XXᵀ, and the least fraction of a row's square that the others leave."""
    kernel = to_dense(X @ X.T)
    root, rows = compute_gram_root(kernel)
    return root, rows, np.min(root[:, rows].diagonal() ** 2 / kernel.diagonal()[rows], initial=1)


class GramDesign(Design):
    """Columns Z that fit exactly as the features do, for any rho ≥ `min_rho`.

    The optimal coef lies in the row space of the movable features, and an orthonormal basis
    of that space keeps its norm. So wide or collinear features shrink to such a basis.
    """

    defaults = IterationDefaults(1e-8, 1e-5, min_smoothing=1e-5, lbfgs_memory=20)
    gram: Array

    def __init__(self, features: Features, min_rho: float) -> None:
        self.weight, self.Z, self.movable_count = (
            features.weight,
            features.columns,
            features.movable_count,
        )
        self.min_rho = min_rho
        self._n_features = features.movable_count
        self._from_basis: Callable[[Array], Array] = np.asarray
        self._to_basis: Callable[[Array], Array] = np.asarray
        self._ridges: dict[float, Callable[[Array], Array]] = {}
        self._correlations: dict[int, tuple[Array, Array]] = {}
        if self.movable_count >= len(self.weight):
            self._use_row_basis(features.fit_intercept)
        self._update_gram(features)
        if not self._is_well_posed(min_rho):
            if not sparse.issparse(self.Z) and self.movable_count:
                self._use_singular_basis()
                self._update_gram(features)
            self.regularized_gram = self.gram + self._compute_null_penalty()

    @property
    def column_norms(self) -> Array:
        return np.sqrt(self.gram.diagonal())

    def _update_gram(self, features: Features) -> None:
        unchanged = self.Z is features.columns
        self.gram = self.regularized_gram = (
            features.gram if unchanged else compute_gram(self.Z, self.weight)
        )
        self.penalized = (np.arange(len(self.gram)) < self.movable_count).astype(float)

    def _is_well_posed(self, rho: float) -> bool:
        matrix = self.gram + np.diag(rho * self.penalized)
        if len(matrix) == 0:
            return False
        try:
            factor = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return False
        if (factor.diagonal() ** 2 < _COLLINEAR * matrix.diagonal()).any():
            return False
        self._ridges[rho] = lambda right: lapack.dpotrs(factor.T, right)[0]
        return True

    def is_well_conditioned(self, rho: float) -> bool:
        """Whether these columns are well conditioned under this rho."""
        if rho < self.min_rho and self.regularized_gram is self.gram and self._is_well_posed(rho):
            self.min_rho = rho
        return rho >= self.min_rho

    def _replace_movable(self, columns: Array) -> None:
        free = self.Z[:, self.movable_count :]
        self.Z = np.hstack([columns, to_dense(free)])
        self.movable_count = columns.shape[1]

    def _use_row_basis(self, centered: bool) -> None:
        """For wide X: with XXᵀ = RᵀR, the columns Rᵀ have the same inner products as X."""
        X = self.Z[:, : self.movable_count]
        root, rows, min_pivot = _compute_kernel_root(X)
        accurate, apart = min_pivot > _ACCURATE_KERNEL, np.empty(0, int)
        if isinstance(X, np.ndarray):
            if not accurate or len(rows) < max(1, len(X) - centered):
                return self._use_singular_basis()  # XXᵀ may have rounded small directions away
            columns = root.T
        elif accurate and not _has_dominant_column(X):
            columns = root.T
        else:  # keep the largest columns out of XXᵀ, where they would round the others away
            apart = np.argsort(-X.power(2).sum(0))[: X.shape[0]]
            largest = X[:, apart].toarray()
            X = sparse.csr_array(X * ~np.isin(range(X.shape[1]), apart))
            root, rows, _ = _compute_kernel_root(X)
            columns = np.hstack([root.T, largest])
        solve = partial(solve_triangular, root[:, rows], check_finite=False)

        def from_basis(coef: Array) -> Array:
            full = np.bincount(rows, solve(coef[: len(rows)]), X.shape[0]).astype(float) @ X
            full[apart] = coef[len(rows) :]
            return full

        self._from_basis = from_basis
        self._to_basis = lambda coef: np.r_[solve((X @ coef)[rows], trans=1), coef[apart]]
        self._replace_movable(columns)
        if len(apart):
            self._use_singular_basis()

    def _use_singular_basis(self) -> None:
        X = self.Z[:, : self.movable_count]
        _, basis = compute_graded_svd(compute_triangular_factor(X, self.weight))
        from_basis, to_basis = self._from_basis, self._to_basis
        self._from_basis = lambda coef: from_basis(coef @ basis)
        self._to_basis = lambda coef: basis @ to_basis(coef)
        self._replace_movable(X @ basis.T)

    def _compute_null_penalty(self) -> Array:
        """A quadratic that is zero at the optimum, and curved wherever the Gram matrix is flat.

        Along a direction that changes no prediction, the optimum has the least norm.
        """
        root, independent = compute_gram_root(self.gram)
        dependent = np.setdiff1d(np.arange(len(self.gram)), independent)
        null = np.eye(len(self.gram))[:, dependent]
        if len(independent):
            null[independent] = -solve_triangular(root[:, independent], root[:, dependent])
        k = self.movable_count
        _, free = compute_gram_root(self.gram[k:, k:])
        redundant = np.setdiff1d(np.arange(k, len(self.gram)), k + free)
        size = np.where(self.gram.diagonal() > 0, self.gram.diagonal(), 1)
        penalty = np.zeros_like(self.gram)
        penalty[redundant, redundant] = size[redundant]
        if k and len(dependent) > len(redundant):
            basis = np.linalg.svd(null[:k], full_matrices=False)[0]
            basis = basis[:, : len(dependent) - len(redundant)]
            penalty[:k, :k] = basis / (1 / size[:k] @ basis**2) @ basis.T
        return penalty

    def get_correlation(self, y: Array) -> Array:
        """Return the columns' mean products with a target, which the points of a grid share."""
        if id(y) not in self._correlations:  # the entry keeps y, so that its id is not reused
            self._correlations[id(y)] = y, self.weight * y @ self.Z
        return self._correlations[id(y)][1]

    def get_ridge_solver(self, rho: float) -> Callable[[Array], Array]:
        """Solve with the Gram matrix plus rho on the penalised part of its diagonal."""
        if rho not in self._ridges:
            self._ridges[rho] = make_cholesky_solver(
                self.regularized_gram + np.diag(rho * self.penalized)
            )
        return self._ridges[rho]

    def precondition(self, gradient: Array, curvature: float, shrinkage: float) -> Array:
        return self.get_ridge_solver(shrinkage / curvature)(gradient) / curvature

    def make_block_preconditioner(
        self, curvatures: Array, shrinkages: Array, constraints: Iterable[Array]
    ) -> LinearMap:
        Z, weight, k = self.Z, self.weight, self.movable_count
        stride = max(1, len(weight) // (_PRECONDITIONER_ROWS_PER_COLUMN * max(Z.shape[1], 100)))
        # The unweighted Gram matrix covers the directions that the sampled rows miss.
        floor = self.regularized_gram - self.gram * (1 if stride == 1 else 0.9)
        sampled, inverses = Z[::stride], []
        for curvature, shrinkage, rows in zip(curvatures, shrinkages, constraints):
            block = stride * compute_gram(sampled, (weight * curvature)[::stride])
            block += (weight @ curvature) * floor + np.diag(shrinkage * self.penalized)
            block[:k, :k] += rows.T @ rows
            inverses.append(make_cholesky_solver(block)(np.eye(len(block))))
        stacked = np.array(inverses)
        return lambda rows: (stacked @ rows[:, :, None])[:, :, 0]

    def solve_newton_system(
        self, hessian: Hessian, right: Array, rtol: float, previous: LinearMap | None
    ) -> tuple[Array, LinearMap]:
        max_iter = len(right) // _COLUMNS_PER_PRODUCT
        # Try conjugate gradients first, for as long as they cost less than forming the Hessian.
        if max_iter >= _MIN_CG_ITERATIONS and (previous or hessian.shrinkage > 0):
            curvature = float(self.weight @ hessian.rows)
            previous = previous or partial(
                self.precondition, curvature=curvature, shrinkage=hessian.shrinkage
            )
            system = self.Z, self.weight, self.movable_count, hessian, right
            step, converged = run_conjugate_gradients(*system, previous, rtol, max_iter)
            if converged:
                return step, previous
        matrix = self._compute_weighted_gram(hessian.rows)
        matrix += hessian.vectors.T @ hessian.mixing @ hessian.vectors
        matrix.flat[:: len(matrix) + 1] += hessian.shrinkage * self.penalized
        if self.regularized_gram is not self.gram:
            matrix += (self.weight @ hessian.rows) * (self.regularized_gram - self.gram)
        solve = make_cholesky_solver(matrix)
        return solve(right), solve

    def _compute_weighted_gram(self, curvature: Array) -> Array:
        """Read only the rows above the least curvature if they are few, as for a pinball loss."""
        floor = curvature.min()
        index = (curvature > floor).nonzero()[0]
        if len(index) > len(curvature) / 2:
            return compute_gram(self.Z, self.weight * curvature)
        excess = self.weight[index] * (curvature[index] - floor)
        return floor * self.gram + compute_gram(self.Z[index], excess)

    def to_features(self, coef: Array) -> Array:
        k = self.movable_count
        return np.concatenate([self._from_basis(coef[:k]), coef[k:]])

    def from_features(self, coef: Array) -> Array:
        k = self._n_features
        return np.concatenate([self._to_basis(coef[:k]), coef[k:]])


def _has_dominant_column(X: sparse.csr_array) -> bool:
    """Return whether one column could round the others out of XXᵀ, which then seems of low rank."""
    squares = X.power(2).sum(0)
    return bool(
        squares.any() and _ACCURATE_KERNEL * squares.max() > np.median(squares[squares > 0])
    )
