"""The matrix [X − center, 1], for a dense X that is too large to copy."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from skot._arrays import Array, to_dense


@dataclass(frozen=True)
class CenteredMatrix:
    """Supports products and indexing as an array does. Indexing returns an array."""

    X: Array
    center: Array
    __array_ufunc__ = None  # makes `array @ self` call `__rmatmul__`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X), self.X.shape[1] + 1

    @property
    def T(self) -> "_TransposedMatrix":
        return _TransposedMatrix(self)

    def __matmul__(self, coef: Array) -> Array:
        product = self.X @ coef[:-1]
        product += coef[-1] - self.center @ coef[:-1]
        return product

    def __rmatmul__(self, rows: Array) -> Array:
        total = rows.sum(-1, keepdims=True)
        return np.concatenate([rows @ self.X - total * self.center, total], axis=-1)

    def __getitem__(self, index: Array | slice | tuple[slice, slice]) -> Array:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        block, width = self.X[rows][:, columns], len(range(self.shape[1])[columns])
        result = np.empty((len(block), width))
        result[:, block.shape[1] :] = 1
        np.subtract(block, self.center[columns], out=result[:, : block.shape[1]])
        return result

    def compute_uniform_gram(self) -> Array:
        """Return ZᵀZ / N, given that `center` is the unweighted mean."""
        covariance = self.X.T @ self.X / len(self.X) - np.outer(self.center, self.center)
        return block_diag(covariance, 1.0)


@dataclass(frozen=True)
class _TransposedMatrix:
    matrix: CenteredMatrix
    __array_ufunc__ = None

    def __matmul__(self, columns: Array) -> Array:
        return (to_dense(columns).T @ self.matrix).T

    def __rmatmul__(self, coef: Array) -> Array:
        return (self.matrix @ coef.T).T
