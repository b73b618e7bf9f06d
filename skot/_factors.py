"""The low-rank structure of wide data, without any d × d matrix."""

from collections.abc import Callable

import numpy as np
from sklearn.utils.extmath import randomized_svd

from skot._arrays import Array

_MAX_FULL_RANK = 128  # columns, up to which a full covariance is always affordable
_ROWS_PER_COMPONENT, _MIN_COMPONENT_COUNT, _MAX_COMPONENT_COUNT = 20, 10, 256
_MAX_FULL_WIDTH = 2048  # columns, beyond which no number of rows gives a full covariance
_MAX_FACTOR_COUNT, _MIN_NOISE_FRACTION = 50, 0.1


def is_wide(row_count: float, column_count: int) -> bool:
    """Return whether the rows are too few to estimate every direction."""
    has_rows = 2 * row_count > _ROWS_PER_COMPONENT * column_count  # for half of the components
    return column_count > (_MAX_FULL_WIDTH if has_rows else _MAX_FULL_RANK)


def compute_principal_axes(rows: Array) -> tuple[Array, Callable[[int], Array]]:
    """Return the nonzero singular values, and a function that gives the leading axes as columns."""
    is_tall = len(rows) > rows.shape[1]
    values, vectors = np.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
    rank = np.count_nonzero(values > 1e-10 * values[-1])
    singular_values, vectors = np.sqrt(values[::-1][:rank]), vectors[:, ::-1]

    def get_axes(count: int) -> Array:
        leading = vectors[:, :count]
        return leading if is_tall else rows.T @ (leading / singular_values[:count])

    return singular_values, get_axes


def count_components(singular_values: Array, shape: tuple[int, ...], row_count: float) -> int:
    """Count the singular values above the noise, or as many as `row_count` rows support."""
    if len(singular_values) == 0:
        return 0
    # The threshold of Gavish and Donoho (2014), for noise of unknown variance.
    aspect = min(shape) / max(shape)
    threshold = np.polyval([0.56, -0.95, 1.82, 1.43], aspect) * np.median(singular_values)
    count = max(int((singular_values > threshold).sum()), int(row_count / _ROWS_PER_COMPONENT))
    count = min(max(count, _MIN_COMPONENT_COUNT), _MAX_COMPONENT_COUNT)
    return min(count, len(singular_values))


def compute_factor_parameters(residuals: Array, weight: Array, row_count: float) -> list[Array]:
    """Fit a factor model. Returns its loadings, the factors' regression on a row, and the noise.

    A sample's leading eigenvalues are too large, and their axes partly noise. The spiked covariance
    model (Paul, 2007) gives each one's signal, and its axis's alignment with the true one.
    """
    variance = np.einsum("i,ij,ij->j", weight, residuals, residuals)
    std, aspect = np.sqrt(np.where(variance > 0, variance, 1)), residuals.shape[1] / row_count
    standard = (residuals * np.sqrt(weight[:, None]) / std).astype(np.float32)
    count = min(_MAX_FACTOR_COUNT, *residuals.shape)
    _, singular_values, axes = randomized_svd(standard, count, n_iter=3, random_state=0)
    excess = singular_values.astype(np.float64) ** 2 - 1 - aspect
    count = max(1, int((excess > 2 * aspect**0.5).sum()))
    excess = np.maximum(excess[:count], 2 * aspect**0.5)
    spike = (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect, 0))) / 2
    alignment = np.maximum(1 - aspect / spike**2, 0) / (1 + aspect / spike)
    loadings = axes[:count].T * np.sqrt(spike * alignment)
    noise_variance = np.maximum(1 - (loadings**2).sum(1), _MIN_NOISE_FRACTION) * std**2
    loadings = loadings * std[:, None]
    scaled = loadings.T / noise_variance
    readout = np.linalg.solve(np.eye(count) + scaled @ loadings, scaled)
    return [loadings, readout, np.sqrt(noise_variance)[:, None]]
