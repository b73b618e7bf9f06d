"""Draw latent variables within their intervals, given the rest of their rows.

Under a Gaussian model each cell is normal given the others, so a sweep of Gibbs sampling draws one
truncated normal for each column (Hoff, Annals of Applied Statistics, 2007). The same sweep, with
fixed uniform variables, resolves ties in `transform` and is the proposal that integrates a density.
"""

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
_BURN_IN, _THINNING, FACTOR_SWEEP_COUNT = 10, 3, 5  # sweeps; the last is part of the saved format
MIN_CHUNK_ROWS = 12  # so that a sweep over thousands of columns stays in the cache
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


def sweep_cells(cells: Cells, gaussian: AnyGaussian, columns: list[int]) -> tuple[Tensor, Tensor]:
    """Move each cell of `columns` in turn to its conditional quantile at `cells.position`.

    Returns the points, and their log-density if the positions are uniform.
    """
    mean = gaussian.mean
    residual, lower, upper = cells.point.detach() - mean, cells.lower - mean, cells.upper - mean

    def draw_cells(rows: int | slice, center: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        low, high = lower[rows], upper[rows]
        score, log_term = draw_truncated_normal(
            (low - center) * scale, (high - center) * scale, cells.position[rows]
        )
        drawn = torch.minimum(torch.maximum(center + score / scale, low), high)
        return drawn, torch.where(high > low, log_term + scale.log(), 0.0)

    if isinstance(gaussian, FactorGaussian):
        center = gaussian.loadings @ (gaussian.readout @ residual)
        residual, log_terms = draw_cells(slice(None), center, 1 / gaussian.noise_std)
        log_density = log_terms.sum(0)
    else:
        precision, log_density = gaussian.precision, torch.zeros_like(residual[0])
        for j in columns:
            center = residual[j] - precision[j] @ residual / precision[j, j]
            residual[j], log_term = draw_cells(j, center, precision[j, j].sqrt())
            log_density = log_density + log_term
    # A cell stays strictly inside its interval, so that it maps back to its value.
    margin = torch.minimum(cells.upper - cells.lower, torch.ones_like(residual)) * 1e-6
    drawn = torch.minimum(
        torch.maximum(residual + mean, cells.lower + margin), cells.upper - margin
    )
    return torch.where(cells.upper > cells.lower, drawn, cells.point), log_density


def draw_truncated_normal(lower: Tensor, upper: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quantile at `position` of the normal on an interval, and its log-density."""

    def compute_odds(score: Tensor) -> Tensor:
        score = score.clamp(-_MAX_SCORE, _MAX_SCORE)
        return ((_LINEAR + _CUBIC * score * score) * score).exp()

    low, high = compute_odds(lower), compute_odds(upper)
    left, right = (1 - position) / (1 + low), position / (1 + high)
    odds = (low * left + high * right) / (left + right)
    # Cardano's formula, in its hyperbolic form.
    unit = (_LINEAR / (3 * _CUBIC)) ** 0.5
    argument = odds.log() * (1.5 / (_LINEAR * unit))
    root = ((argument.abs() + (argument * argument + 1).sqrt()).log() / 3).exp()
    score = unit * (root - 1 / root) * argument.sign()
    mass = (high - low + 1e-12 * high) / ((1 + low) * (1 + high))
    return score, ((_LINEAR + 3 * _CUBIC * score * score) * odds / (1 + odds) ** 2 / mass).log()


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
    identity = [
        np.zeros((column_count, 1)),
        np.zeros((1, column_count)),
        np.ones((column_count, 1)),
    ]
    mean, parameters = np.zeros((row_count, 1)), identity
    for sweep in range(int(burn_in) + _THINNING * (count - 1) + 1):
        kind = FactorGaussian if len(parameters) > 1 else Gaussian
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
