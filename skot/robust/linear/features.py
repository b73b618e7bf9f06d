"""X as the linear solvers see it: centred, in the cost's units, with the intercept as a column."""

from functools import cached_property

import numpy as np
from scipy import sparse

from skot._arrays import Array, Matrix, compute_column_means, iter_row_slices
from skot.robust.cost import Cost, DiagonalCostFactor
from skot.robust.linear.centered_matrix import CenteredMatrix

_MIN_IMPLICIT_ENTRIES = 2**19  # a smaller X is quicker to copy than to center in every product
_MAX_IMPLICIT_OFFSET = 4  # standard deviations: implicit centering then loses about one digit


def compute_gram(Z: Matrix, weight: Array) -> Array:
    """Return ZᵀWZ."""
    if isinstance(Z, sparse.sparray):
        return (Z.T @ sparse.csr_array(Z.multiply(weight[:, None]))).toarray()
    if isinstance(Z, np.ndarray) and (len(Z) == 0 or weight.min() == weight.max()):
        return Z.T @ Z * weight[:1].sum()
    row_count, column_count = Z.shape
    total = np.zeros((column_count, column_count))
    for rows in iter_row_slices(row_count, 8 * column_count, min_size=4 * column_count):
        scaled = Z[rows] * np.sqrt(weight[rows, None])
        total += scaled.T @ scaled
    return total


class Features:
    """The columns [movable, pinned, intercept], and weights that are positive and sum to 1.

    The risk penalises the norm of the first `movable_count` coefficients; the rest are free.
    """

    columns: Matrix

    def __init__(self, X: Matrix, weight: Array, cost: Cost, fit_intercept: bool) -> None:
        self.weight = weight / weight.sum()
        self.cost, self.fit_intercept = cost, fit_intercept
        self.movable_count = int(cost.movable.sum())
        stack = self._stack_sparse if sparse.issparse(X) else self._stack_dense
        self.columns, self.center = stack(X)

    def _stack_dense(self, X: Array) -> tuple[Matrix, Array]:
        row_count, feature_count = X.shape
        center = (
            compute_column_means(X, self.weight) if self.fit_intercept else np.zeros(feature_count)
        )
        if self.fit_intercept and self.cost.root is None and _can_center_implicitly(X, center):
            return CenteredMatrix(X, center), center
        columns = np.empty((row_count, feature_count + self.fit_intercept))
        centered = columns[:, :feature_count]
        for rows in iter_row_slices(
            row_count, 16 * feature_count
        ):  # each block is finished while it is in the cache
            columns[rows, feature_count:] = 1
            np.subtract(X[rows], center, out=centered[rows])
        if self.cost.root is not None:
            centered[:, : self.movable_count], centered[:, self.movable_count :] = self.cost.split(
                centered
            )
        return columns, center

    def _stack_sparse(self, X: sparse.csr_array) -> tuple[Matrix, Array]:
        X = sparse.csr_array(X, dtype=np.float64)
        row_count, feature_count = X.shape
        center, ones = np.zeros(feature_count), sparse.csr_array(np.ones((row_count, 1)))
        if self.fit_intercept:
            # Only a mostly filled column can have a mean far above its standard deviation, and
            # centring such a column adds few entries.
            filled = np.flatnonzero(np.bincount(X.indices, minlength=feature_count) > row_count / 2)
            if len(filled):
                center[filled] = compute_column_means(X[:, filled].toarray(), self.weight)
                X = X - ones @ sparse.csr_array(center[None])
        parts = [X] if self.cost.root is None else list(map(sparse.csr_array, self.cost.split(X)))
        return sparse.hstack(parts + [ones] * self.fit_intercept, format="csr"), center

    @cached_property
    def gram(self) -> Array:
        if isinstance(self.columns, CenteredMatrix) and np.ptp(self.weight) == 0:
            return self.columns.compute_uniform_gram()
        return compute_gram(self.columns, self.weight)

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """Each column's mean and mean square."""
        Z, weight = self.columns, self.weight
        if isinstance(Z, sparse.sparray):
            return weight @ Z, weight @ Z.power(2)
        if self.fit_intercept and Z.shape[1] <= min(Z.shape[0], 256):  # the solver needs it anyway
            return self.gram[-1], self.gram.diagonal()
        return weight @ Z, compute_mean_squares(Z, weight)

    @cached_property
    def variances(self) -> Array:
        """The nonzero variances of the movable features."""
        mean, square = (moment[: self.movable_count] for moment in self.moments)
        variance = square - mean**2
        return variance[variance > 1e-13 * square]

    def compute_typical_rho(self, sample_size: float) -> float:
        """d·(median variance)/N: the squared error of the features' mean, if their scales agree."""
        variances = self.variances
        return float(len(variances) * np.median(variances) / sample_size) if len(variances) else 0.0

    def select_free_columns(self) -> "Features":
        """The pinned features and the intercept alone."""
        columns = self.columns[:, self.movable_count :]
        pinned = Cost(np.zeros(columns.shape[1], bool), DiagonalCostFactor(np.zeros(0)))
        return Features(columns, self.weight, pinned, fit_intercept=False)

    def center_target(self, y: Array) -> tuple[Array, float]:
        offset = compute_column_means(y[:, None], self.weight)[0] if self.fit_intercept else 0.0
        return y - offset, offset

    def to_user(self, coef: Array, offset: float) -> tuple[Array, float]:
        """The coefficients and intercept that predict the same from the user's X."""
        feature_count = len(self.center)
        slopes = self.cost.join(
            coef[: self.movable_count], coef[self.movable_count : feature_count]
        )
        return slopes, offset + coef[feature_count:].sum() - self.center @ slopes

    def from_user(self, slopes: Array, intercept: float, offset: float) -> Array:
        """The inverse of `to_user`."""
        level = [intercept + self.center @ slopes - offset] * self.fit_intercept
        return np.concatenate([self.cost.scale_gradient(slopes), slopes[~self.cost.movable], level])


def compute_mean_squares(Z: Matrix, weight: Array) -> Array:
    """Return the weighted sum of squares of each column of a dense Z."""
    slices = iter_row_slices(Z.shape[0], 16 * Z.shape[1])
    return np.sum([weight[rows] @ np.square(Z[rows]) for rows in slices], axis=0)


def _can_center_implicitly(X: Array, center: Array) -> bool:
    if X.size < _MIN_IMPLICIT_ENTRIES or len(X) <= X.shape[1] or not X.flags.forc:
        return False
    return bool((np.abs(center) <= _MAX_IMPLICIT_OFFSET * X[:: -(-len(X) // 256)].std(0)).all())
