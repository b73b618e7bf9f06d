"""Draw latent variables within their intervals, given the rest of their rows.

Under a Gaussian model each cell is normal given the others, so a sweep of Gibbs sampling draws one
truncated normal for each column (Hoff, Annals of Applied Statistics, 2007). The same sweep, with
fixed uniform variables, resolves ties in `transform` and is the proposal that integrates a density.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array, Matrix, to_dense
from skot._table.sample import compute_effective_size
from skot._training import as_tensor
from skot.transport.columns.column_maps import Cells

# Φ(t) is within 1.4e-4 of the logistic function of this cubic, which has an elementary inverse and
# so exports to ONNX (Page, Applied Statistics, 1977).
_LINEAR, _CUBIC, _MAX_SCORE = 1.5976, 0.070566, 12.0
_BURN_IN, _THINNING = 10, 3  # sweeps
_MIN_SHRINKAGE = 0.01  # of the correlations, which keeps the chain mixing
_MAX_SWEEP_FLOPS = 2e9  # in the whole burn-in


class Gaussian(NamedTuple):
    mean: Tensor  # a column for each point, or one for all
    precision: Tensor


def sweep_cells(cells: Cells, gaussian: Gaussian, columns: list[int]) -> tuple[Tensor, Tensor]:
    """Move each cell of `columns` in turn to its conditional quantile at `cells.position`.

    Returns the points, and their log-density if the positions are uniform.
    """
    mean, precision = gaussian
    residual = cells.point.detach() - mean
    lower, upper = cells.lower - mean, cells.upper - mean
    log_density = torch.zeros_like(residual[0])
    for j in columns:
        center = residual[j] - precision[j] @ residual / precision[j, j]
        scale = precision[j, j].sqrt()
        score, log_term = draw_truncated_normal(
            (lower[j] - center) * scale, (upper[j] - center) * scale, cells.position[j]
        )
        residual[j] = torch.minimum(torch.maximum(center + score / scale, lower[j]), upper[j])
        log_density = log_density + torch.where(upper[j] > lower[j], log_term + scale.log(), 0.0)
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
    root = (argument.abs() + (argument * argument + 1).sqrt()) ** (1 / 3)
    score = unit * (root - 1 / root) * argument.sign()
    mass = (high - low + 1e-12 * high) / ((1 + low) * (1 + high))
    return score, ((_LINEAR + 3 * _CUBIC * score * score) * odds / (1 + odds) ** 2 / mass).log()


def draw_imputations(
    lower: Array, upper: Array, features: Matrix, weight: Array, count: int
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
    shrinkage = max(_MIN_SHRINKAGE, column_count / (column_count + size))
    sweep_cost = len(columns) * column_count * row_count
    burn_in = int(np.clip(_MAX_SWEEP_FLOPS / sweep_cost, 3, _BURN_IN))

    bounds = as_tensor(lower.T), as_tensor(upper.T)
    scores, draws = np.clip(0, lower, upper), []
    mean, precision = np.zeros_like(scores), np.eye(column_count)
    for sweep in range(burn_in + _THINNING * (count - 1) + 1):
        cells = Cells(
            as_tensor(scores.T), *bounds, as_tensor(rng.random((column_count, row_count)))
        )
        gaussian = Gaussian(as_tensor(mean.T), as_tensor(precision))
        scores = sweep_cells(cells, gaussian, columns)[0].numpy().T
        mean = features @ (inverse_gram @ (features.T @ (scores * weight[:, None])))
        covariance = (scores - mean).T * weight @ (scores - mean)
        diagonal = np.diag(covariance.diagonal() + 1e-6)
        precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * diagonal)
        if sweep >= burn_in and (sweep - burn_in) % _THINNING == 0:
            draws.append(scores)
    return draws
