"""Operations on weighted rows that keep their accuracy in any units, in bounded memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

_T = TypeVar("_T")
Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Array | csr_array
UserData: TypeAlias = Any  # an array, a list, a DataFrame, a sparse matrix or None, not yet checked

TINY_NORM = 1e-150  # about the least length whose square does not underflow
_CHUNK_ENTRIES = 2**19  # temporaries of this size stay in the processor's cache


class Split(NamedTuple, Generic[_T]):
    """A sample's rows: all of them, those to train on, and those to select a network by."""

    all_rows: _T
    training: _T
    validation: _T
    validation_fraction: float


def compute_norm(vector: Array) -> float:
    """The Euclidean norm, without the overhead of `np.linalg.norm`."""
    return math.sqrt(vector @ vector)


def has_nan(X: Matrix) -> bool:
    return bool(np.isnan(X.min() if isinstance(X, np.ndarray) else X.data.min(initial=0)))


def to_dense(X: Matrix) -> Array:
    return X if isinstance(X, np.ndarray) else X.toarray()


def iter_columns(X: Matrix) -> Iterator[Array]:
    """Yield each column as a contiguous dense array."""
    by_column = X.T if isinstance(X, np.ndarray) else X.tocsc().T
    for columns in iter_row_slices(*by_column.shape, min_size=1):
        yield from np.ascontiguousarray(to_dense(by_column[columns]))


def iter_row_slices(row_count: int, feature_count: int, *, min_size: int = 64) -> Iterator[slice]:
    """Slices that cover the rows, for work that holds `feature_count` numbers a row."""
    size = max(min_size, _CHUNK_ENTRIES // max(feature_count, 1))
    return (slice(start, start + size) for start in range(0, row_count, size))


def map_rows(
    function: Callable[[slice], Array], row_count: int, feature_count: int, min_size: int = 64
) -> Array:
    """Stack `function(rows)` over the chunks, without a second copy of the result."""
    first, *others = iter_row_slices(row_count, feature_count, min_size=min_size)
    head = function(first)
    result = np.empty((row_count, *head.shape[1:]), head.dtype)
    result[first] = head
    for rows in others:
        result[rows] = function(rows)
    return result


def compute_column_means(X: Array, weight: Array) -> Array:
    """Means under weights that sum to 1. A constant column's mean is exactly its value."""
    slices = [slice(None)] if X.dtype == weight.dtype else list(iter_row_slices(*X.shape))
    mean = np.sum([weight[rows] @ X[rows] for rows in slices], 0)  # a product copies float32
    # Summing rounds most where a column's offset dwarfs its spread: sum differences there.
    offset = np.abs(mean - X[0]) <= 1e-6 * np.abs(mean)
    if offset.any():
        first = X[0, offset].astype(np.float64)
        parts = (weight[rows] @ (X[rows, offset] - first) for rows in iter_row_slices(*X.shape))
        mean[offset] = first + sum(parts)
    return mean


def compute_triangular_factor(X: Array, weight: Array, center: Array | float = 0.0) -> Array:
    """R such that RᵀR is the weighted second moment about `center`.

    QR keeps the small directions that forming the moment matrix would round away.
    """
    row_count, feature_count = X.shape
    factor: Array = np.empty((0, feature_count))
    for rows in iter_row_slices(row_count, 8 * feature_count, min_size=8 * feature_count):
        block = (X[rows] - center) * np.sqrt(weight[rows, None])
        factor = np.asarray(np.linalg.qr(np.vstack([factor, block]), mode="r"))
    return factor


def find_mostly_constant_columns(X: Array, weight: Array) -> Array:
    """Return a mask of the columns whose interquartile range is zero."""
    rows = slice(None, None, -(-len(X) // 10_000))
    lower, upper = np.quantile(
        X[rows], [0.25, 0.75], 0, weights=weight[rows], method="inverted_cdf"
    )
    return lower == upper


def compute_weighted_quantile(values: Array, weight: Array, quantile: float) -> float:
    """Return a minimizer of the pinball loss that is one of the values."""
    weights = None if weight.min() == weight.max() else weight
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))
