"""A potential on a subspace, for data with few rows for each column.

Let D hold each column's ratio of standard deviations, target over source. Then u = √D·(x − m_x) and
v = (y − m_y)/√D have the inner products of x and y, and equal variances. For k orthonormal axes W,

    g(u) = G(Wᵀu) + ½‖u − WWᵀu‖²

is convex, and its gradient moves u only within their span. So the network, the Gaussian map and the
conjugate are k-dimensional, and each column keeps its own mean and scale. With k = d the second
term vanishes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array
from skot._factors import compute_principal_axes, scale_rows
from skot._training import as_tensor


class Subspace(NamedTuple):
    axes: Tensor  # W
    source_scale: Tensor  # √D, as a column; 0 where the target is constant
    target_scale: Tensor  # 1/√D, or 0 there too

    def get_scale(self, is_target: bool) -> Tensor:
        return self.target_scale if is_target else self.source_scale

    def compute_remainder(self, residuals: Tensor, scale: Tensor) -> Tensor:
        """Return u − WWᵀu, for the side whose `scale` this is."""
        points = scale * residuals
        return torch.addmm(points, self.axes, self.axes.T @ points, alpha=-1)

    def compute_value(self, residuals: Tensor, scale: Tensor) -> Tensor:
        """Return the quadratic term of g, or of its conjugate."""
        return self.compute_remainder(residuals, scale).square().sum(0) / 2

    def compute_gradient(self, residuals: Tensor, scale: Tensor) -> Tensor:
        return scale * self.compute_remainder(residuals, scale)

    def compute_hessian(self) -> Tensor:
        scaled = self.source_scale * self.axes
        return self.source_scale[:, 0].square().diag() - scaled @ scaled.T


def fit_subspace(
    residuals: list[Array],
    weights: list[Array],
    factor_models: list[list[Array]],
    row_count: float,
    previous: Subspace | None,
) -> Subspace | None:
    """Return the leading axes of two centered samples, or those of `previous`; None for all.

    The scales leave out each sample's factors, whose variance the map on the subspace changes.
    """
    loadings, _, noise_stds = zip(*factor_models)
    source, target = (std[:, 0] * rows.any(0) for std, rows in zip(noise_stds, residuals))
    varies = (source > 1e-12 * target) & (target > 0)
    log_ratio = np.log(np.where(varies, target, 1) / np.where(varies, source, 1))
    # Sampling noise adds about 1/rows to the ratios' variance.
    if varies.sum() > 1:
        center, variance = log_ratio[varies].mean(), log_ratio[varies].var()
        log_ratio += (center - log_ratio) * varies / max(variance * row_count, 1)
    scales = [np.exp(sign * log_ratio / 2) * (target > 0) for sign in (1, -1)]
    if previous is not None and len(previous.axes) == len(target):
        axes = previous.axes.numpy() * (target > 0)[:, None]
        axes = np.linalg.qr(axes)[0] if (target == 0).any() else axes
    else:
        # A common factor keeps the entries within the range of float32.
        unit = np.sqrt(np.mean(source * target)) or target.max() or 1.0
        pooled = np.vstack(list(map(scale_rows, residuals, weights, np.divide(scales, unit))))
        axes = compute_principal_axes(pooled, max(item.shape[1] for item in loadings), row_count)
        if 2 * axes.shape[1] > len(target):
            return None
    return Subspace(as_tensor(axes), *(as_tensor(scale[:, None]) for scale in scales))
