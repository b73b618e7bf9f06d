"""The transport cost ‖Δ‖² = ΔᵀMΔ, as a change of coordinates that makes it Euclidean."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from sklearn.utils import check_array

from skot._arrays import Array, Matrix, UserData
from skot._validation import check_unmasked, get_column_labels, match_labels

_SINGULAR = 1e-12  # of the largest eigenvalue, with the diagonal scaled to 1

# Three kinds of R with M = R·Rᵀ. Each multiplies rows by R or Rᵀ, or divides them by one.


class DiagonalCostFactor(NamedTuple):
    root: Array

    def multiply(self, rows: Array, transpose: bool = False) -> Array:
        return rows * self.root

    def divide(self, rows: Array, transpose: bool = False) -> Array:
        return rows / self.root

    @property
    def cost_diagonal(self) -> Array:
        return self.root**2


class CholeskyCostFactor(NamedTuple):
    root: Array

    def multiply(self, rows: Array, transpose: bool = False) -> Array:
        return rows @ (self.root.T if transpose else self.root)

    def divide(self, rows: Array, transpose: bool = False) -> Array:
        columns = rows.reshape(-1, rows.shape[-1]).T
        return solve_triangular(self.root, columns, lower=True, trans=int(not transpose)).T.reshape(
            rows.shape
        )

    @property
    def cost_diagonal(self) -> Array:
        return (self.root**2).sum(1)


class LowRankCostFactor(NamedTuple):
    """M = (S + floor·I)⁻¹, for moves whose second moment S has a few orthonormal axes."""

    axes: Array
    variances: Array
    floor: float

    def _apply_power(self, rows: Array, exponent: float) -> Array:
        change = (self.variances + self.floor) ** -exponent - self.floor**-exponent
        return rows * self.floor**-exponent + (rows @ self.axes * change) @ self.axes.T

    def multiply(self, rows: Array, transpose: bool = False) -> Array:
        return self._apply_power(rows, 0.5)

    def divide(self, rows: Array, transpose: bool = False) -> Array:
        return self._apply_power(rows, -0.5)

    @property
    def cost_diagonal(self) -> Array:
        return 1 / self.floor + self.axes**2 @ (1 / (self.variances + self.floor) - 1 / self.floor)

    @property
    def matrix(self) -> Array:
        return self._apply_power(np.eye(len(self.axes)), 1.0)

    def compute_shift_penalty(self, slopes: Array) -> Array:
        """coefᵀ·S·coef, for each row of slopes in the cost's units."""
        return (slopes @ self.axes) ** 2 @ (self.variances / (self.variances + self.floor))


@dataclass(frozen=True)
class Cost:
    """M on the movable features; the others are pinned."""

    movable: Array
    root: DiagonalCostFactor | CholeskyCostFactor | LowRankCostFactor | None = (
        None  # None for the identity
    )

    @classmethod
    def from_matrix(
        cls,
        cost_matrix: UserData,
        n_features: int,
        names: list[Hashable] | None,
        is_pinned: Array | None = None,
    ) -> Self:
        """Check the user's `cost_matrix`: None, a weight for each feature, or a matrix."""
        if cost_matrix is None and is_pinned is None:
            return cls(np.ones(n_features, bool))
        M = (
            np.ones(n_features)
            if cost_matrix is None
            else _read_matrix(cost_matrix, n_features, names)
        )
        diagonal = M if M.ndim == 1 else M.diagonal()
        if is_pinned is not None:
            diagonal = np.where(is_pinned, np.inf, diagonal)
        if not (diagonal > 0).all() or np.isnan(M).any():
            raise _make_cost_error(f"the diagonal entry {diagonal.min()} or a NaN")
        movable = np.isfinite(diagonal)
        scale = np.sqrt(diagonal[movable])
        if M.ndim == 1 or np.count_nonzero(M) == n_features or not movable.any():
            return cls(movable, DiagonalCostFactor(scale))

        unit = M[np.ix_(movable, movable)] / np.outer(scale, scale)
        if not (np.isfinite(unit).all() and np.allclose(unit, unit.T, atol=1e-6)):
            raise _make_cost_error(f"a relative asymmetry of {np.abs(unit - unit.T).max():.3g}")
        unit = (unit + unit.T) / 2
        values = np.linalg.eigvalsh(unit)
        if values[0] <= _SINGULAR * values[-1]:
            raise _make_cost_error(
                f"the eigenvalue {values[0]:.3g} after scaling its diagonal to 1"
            )
        return cls(movable, CholeskyCostFactor(scale[:, None] * np.linalg.cholesky(unit)))

    @property
    def shift_cost(self) -> LowRankCostFactor | None:
        return self.root if isinstance(self.root, LowRankCostFactor) else None

    @property
    def mixes_features(self) -> bool:
        return isinstance(self.root, CholeskyCostFactor | LowRankCostFactor)

    def split(self, X: Matrix) -> tuple[Matrix, Matrix]:
        """The movable features in the cost's units, and the pinned ones as they are."""
        pinned = X[:, np.flatnonzero(~self.movable)]
        if self.root is None:
            return X, pinned
        if sparse.issparse(X) and self.mixes_features:
            raise ValueError(
                f"cost_matrix must be diagonal for sparse X of shape {X.shape}; got a full "
                "matrix. Pass a weight for each feature, or X.toarray()."
            )
        return self.root.multiply(X[:, np.flatnonzero(self.movable)]), pinned

    def join(self, movable: Array, pinned: Array) -> Array:
        """Coefficients of the original features, from those of the two parts of `split`."""
        coef = np.empty(len(self.movable))
        coef[self.movable] = (
            movable if self.root is None else self.root.multiply(movable, transpose=True)
        )
        coef[~self.movable] = pinned
        return coef

    def scale_gradient(self, gradient: Array) -> Array:
        """A gradient, per unit of cost. Its norm is the dual norm √(gᵀM⁻¹g)."""
        movable = gradient[..., self.movable]
        return movable if self.root is None else self.root.divide(movable, transpose=True)

    def compute_displacements(self, move: Array) -> Array:
        """Moves in the cost's units, as changes of the original features."""
        if self.root is None:
            return move
        change = np.zeros((*move.shape[:-1], len(self.movable)))
        change[..., self.movable] = self.root.divide(move)
        return change

    def compute_squared_unit_moves(self) -> Array:
        """The square of how far a cost of 1 moves each feature alone."""
        moves = np.zeros(len(self.movable))
        moves[self.movable] = 1.0 if self.root is None else 1 / self.root.cost_diagonal
        return moves


def _read_matrix(cost_matrix: UserData, n_features: int, names: list[Hashable] | None) -> Array:
    """Return the matrix in the order of X's columns, if both have labels."""
    check_unmasked(cost_matrix, "cost_matrix")
    M = check_array(
        cost_matrix,
        ensure_2d=False,
        ensure_all_finite=False,
        dtype=np.float64,
        input_name="cost_matrix",
    )
    if M.shape not in {(n_features,), (n_features, n_features)}:
        raise ValueError(
            f"cost_matrix has shape {M.shape}, but X has {n_features} features: "
            f"pass shape ({n_features},) or ({n_features}, {n_features})."
        )
    row_labels = list(cost_matrix.index) if hasattr(cost_matrix, "iloc") else None
    labels = row_labels or get_column_labels(cost_matrix)
    if names is None and labels is not None and labels != list(range(len(labels))):
        raise ValueError(
            f"cost_matrix has the labels {labels}, but X has no column names to match them with. "
            "In a Pipeline, call set_output(transform='pandas'). To match by index, pass an array."
        )
    by_row = match_labels(names, row_labels, "cost_matrix")
    by_column = match_labels(names, get_column_labels(cost_matrix), "cost_matrix")
    # An axis without labels follows the other.
    rows, columns = by_row or by_column, by_column or by_row
    if rows is None or columns is None:
        return M
    M = M[list(rows.values())]
    return M if M.ndim == 1 else M[:, list(columns.values())]


def _make_cost_error(received: str) -> ValueError:
    return ValueError(
        "cost_matrix must be symmetric and positive definite, or hold a positive weight for each "
        f"feature, where inf pins a feature; got {received}."
    )
