"""The low-rank structure of wide data, without any d × d matrix."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from skot._arrays import Array

MAX_FULL_RANK = 128  # columns, up to which a full covariance is always affordable
_ROWS_PER_COMPONENT, _MIN_COMPONENT_COUNT, _MAX_COMPONENT_COUNT = 20, 10, 256
MAX_FULL_WIDTH = 2048  # columns, beyond which no number of rows gives a full covariance
_MAX_FACTOR_COUNT, _MIN_NOISE_FRACTION = 50, 0.1


def is_wide(row_count: float, column_count: int) -> bool:
    """Return whether the rows are too few to estimate every direction."""
    has_rows = 2 * row_count > _ROWS_PER_COMPONENT * column_count  # for half of the components
    return column_count > (MAX_FULL_WIDTH if has_rows else MAX_FULL_RANK)


def scale_rows(rows: Array, weight: Array, scale: Array) -> Array:
    """Return √weight·rows·scale in float32, without a temporary of their size."""
    result = np.multiply(rows, scale, out=np.empty(rows.shape, np.float32), casting="same_kind")
    result *= np.sqrt(weight[:, None], dtype=np.float32)
    return result


def compute_principal_axes(rows: Array, signal_count: int, row_count: float) -> Array:
    """Return as columns the `signal_count` leading axes, or as many as `row_count` rows support."""
    count = max(signal_count, int(row_count / _ROWS_PER_COMPONENT), _MIN_COMPONENT_COUNT)
    _, singular_values, axes = randomized_svd(
        rows, min(count, _MAX_COMPONENT_COUNT, *rows.shape), n_iter=4, random_state=0
    )
    axes = axes[singular_values > 1e-5 * singular_values[0]]
    return np.linalg.qr(axes.T.astype(np.float64))[0]


def compute_factor_parameters(residuals: Array, weight: Array, row_count: float) -> list[Array]:
    """Fit a factor model. Returns its loadings, the factors' regression on a row, and the noise.

    A sample's leading eigenvalues are too large, and their axes partly noise. The spiked covariance
    model (Paul, 2007) gives each one's signal, and its axis's alignment with the true one.
    """
    variance = np.einsum("i,ij,ij->j", weight, residuals, residuals)
    std, aspect = np.sqrt(np.where(variance > 0, variance, 1)), residuals.shape[1] / row_count
    standard = scale_rows(residuals, weight, 1 / std)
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
