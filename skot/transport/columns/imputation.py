"""Draw latent variables within their intervals, given the rest of their rows.

Under a Gaussian model each cell is normal given the others, so a sweep of Gibbs sampling draws one
truncated normal for each column (Hoff, Annals of Applied Statistics, 2007). The same sweep, with
fixed uniform variables, resolves ties in `transform` and is the proposal that integrates a density.
"""

from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from skot._arrays import Array, iter_row_slices, to_dense
from skot._factors import compute_factor_parameters, is_wide
from skot._table.sample import compute_effective_size
from skot._training import as_tensor
from skot.transport.columns.column_maps import Cells

# Φ(t) is within 1.4e-4 of the logistic function of this cubic, which has an elementary inverse and
# so exports to ONNX (Page, Applied Statistics, 1977).
_LINEAR, _CUBIC, _MAX_SCORE = 1.5976, 0.070566, 12.0
_BURN_IN, _THINNING, FACTOR_SWEEP_COUNT = 10, 3, 3  # sweeps; the last is part of the saved format
MIN_CHUNK_ROWS = 24  # so that a sweep over thousands of columns stays in the cache
_MIN_SHRINKAGE = 0.01  # of the correlations, which keeps the chain mixing
_MAX_SWEEP_FLOPS = 2e9  # in the whole burn-in


class Gaussian(NamedTuple):
    mean: Tensor  # a column for each point, or one for all
    precision: Tensor


class FactorGaussian(NamedTuple):
    """Given its factors, a row's cells are independent. It needs no d × d matrix."""

    mean: Tensor
    loadings: Tensor
    readout: Tensor  # from a row's residuals to its factors' mean
    noise_std: Tensor  # as a column


AnyGaussian: TypeAlias = Gaussian | FactorGaussian


def sweep_cells(
    cells: Cells, gaussian: AnyGaussian, columns: list[int], with_density: bool = False
) -> tuple[Tensor, Tensor]:
    """Move each cell of `columns` in turn to its conditional quantile at `cells.position`.

    Returns the points, and `with_density` their log-density if the positions are uniform.
    """
    mean = gaussian.mean
    residual = cells.point.detach() - mean
    log_terms = [torch.zeros_like(residual[0])]

    def draw_cells(rows: int | slice, center: Tensor, scale: Tensor) -> Tensor:
        offset = center + mean[rows]
        low, high = ((end[rows] - offset) * scale for end in (cells.lower, cells.upper))
        score = draw_truncated_normal(low, high, cells.position[rows])
        if with_density:
            terms = compute_truncated_log_density(score, low, high) + scale.log()
            log_terms.append(torch.atleast_2d(torch.where(high > low, terms, 0.0)).sum(0))
        return center + score.clamp(low, high) / scale

    if isinstance(gaussian, FactorGaussian):
        center = gaussian.loadings @ (gaussian.readout @ residual)
        residual = draw_cells(slice(None), center, 1 / gaussian.noise_std)
    else:
        precision = gaussian.precision
        for j in columns:
            center = residual[j] - precision[j] @ residual / precision[j, j]
            residual[j] = draw_cells(j, center, precision[j, j].sqrt())
    # A cell stays strictly inside its interval, so that it maps back to its value.
    margin = (cells.upper - cells.lower).clamp(max=1) * 1e-6
    drawn = (residual + mean).clamp(cells.lower + margin, cells.upper - margin)
    return torch.where(margin > 0, drawn, cells.point), reduce(torch.add, log_terms)


def draw_truncated_normal(lower: Tensor, upper: Tensor, position: Tensor) -> Tensor:
    """Return the quantile at `position` of the standard normal on an interval."""
    low, high = _compute_odds(lower), _compute_odds(upper)
    left, right = (1 - position) / (1 + low), position / (1 + high)
    odds = (low * left + high * right) / (left + right)
    # Cardano's formula, in its hyperbolic form.
    unit = (_LINEAR / (3 * _CUBIC)) ** 0.5
    argument = odds.log() * (1.5 / (_LINEAR * unit))
    root = ((argument.abs() + (argument * argument + 1).sqrt()).log() / 3).exp()
    return unit * (root - 1 / root) * argument.sign()


def compute_truncated_log_density(score: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Return the log-density of a `score` from `draw_truncated_normal`."""
    odds, low, high = map(_compute_odds, (score, lower, upper))
    mass = (high - low + 1e-12 * high) / ((1 + low) * (1 + high))
    return ((_LINEAR + 3 * _CUBIC * score * score) * odds / (1 + odds) ** 2 / mass).log()


def _compute_odds(score: Tensor) -> Tensor:
    score = score.clamp(-_MAX_SCORE, _MAX_SCORE)
    return ((_LINEAR + _CUBIC * score * score) * score).exp()


def draw_imputations(
    lower: Array, upper: Array, features: csr_array, weight: Array, count: int
) -> list[Array]:
    """Return `count` draws of the normal scores within their intervals, given the `features`."""
    rng, (row_count, column_count) = np.random.default_rng(0), lower.shape
    columns = np.flatnonzero((upper > lower).any(0)).tolist()
    if not columns:
        return [lower]
    weight = weight / weight.sum()
    size = compute_effective_size(weight)
    gram = to_dense(features.T @ (features * weight[:, None]))
    inverse_gram = np.linalg.inv(gram + np.eye(len(gram)) / size)
    sweep_cost = len(columns) * column_count * row_count
    has_factors = is_wide(size, column_count)
    burn_in = (
        FACTOR_SWEEP_COUNT if has_factors else np.clip(_MAX_SWEEP_FLOPS // sweep_cost, 3, _BURN_IN)
    )

    scores, draws = np.clip(0, lower, upper), list[Array]()
    # The first sweep draws each cell on its own.
    loadings = np.zeros((column_count, 1))
    mean, parameters = np.zeros((row_count, 1)), [loadings, loadings.T, loadings + 1]
    for sweep in range(int(burn_in) + _THINNING * (count - 1) + 1):
        kind = FactorGaussian if has_factors or sweep == 0 else Gaussian
        tensors = list(map(as_tensor, parameters))
        width = 4 * column_count if has_factors else 0
        for rows in iter_row_slices(row_count, width, min_size=MIN_CHUNK_ROWS):
            parts = scores[rows], lower[rows], upper[rows], rng.random(scores[rows].shape)
            cells = Cells(*(as_tensor(part.T) for part in parts))
            gaussian = kind(as_tensor(mean[rows].T), *tensors)
            scores[rows] = sweep_cells(cells, gaussian, columns)[0].numpy().T
        if sweep >= burn_in and (sweep - burn_in) % _THINNING == 0:
            draws.append(scores if len(draws) == count - 1 else scores.copy())
            if len(draws) == count:
                break
        mean = features @ (inverse_gram @ (features.T.multiply(weight) @ scores))
        fit_model = compute_factor_parameters if has_factors else _compute_precision
        parameters = fit_model(scores - mean, weight, size)
    return draws


def _compute_precision(residuals: Array, weight: Array, row_count: float) -> list[Array]:
    covariance, column_count = residuals.T * weight @ residuals, residuals.shape[1]
    shrinkage = max(_MIN_SHRINKAGE, column_count / (column_count + row_count))
    diagonal = np.diag(covariance.diagonal() + 1e-6)
    return [np.linalg.inv((1 - shrinkage) * covariance + shrinkage * diagonal)]
