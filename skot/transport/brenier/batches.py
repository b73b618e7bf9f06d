"""Stratified batches, with the noise that regularises training.

The semi-dual's gradient is a difference of two batch means, and their sampling noise sets the
error. So each sample is cut into as many cells of equal weight as a batch has points, and a
batch takes one point from each.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot import _training
from skot._training import as_tensor, draw_systematic_sample
from skot.transport.brenier.problem import LatentSample

_MIN_VARIANCE = 0.8  # of any direction, as a fraction of the latent transform's
_MAX_CELL = 512  # points; a larger sample is stratified a part at a time
_STEPS_PER_TREE = 400  # fixed cells would leave the same errors in every batch
_DIRECTION_ROWS = 64  # of a cell estimate its leading direction well enough to cut it
_N_POWER_ITERATIONS = 3
_CONDITION_FEATURES = 16  # random projections keep hundreds of categories apart


class Batch(NamedTuple):
    """Points as columns, with weights that sum to 1."""

    rows: Tensor
    latent: Tensor
    conditions: Tensor
    weight: Tensor


def iter_noisy_batches(
    points: LatentSample, size: int, std: Tensor, noise_std_ratio: float, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield, without end, points with added noise that is this fraction of their standard
    deviation.
    """
    like, kept = points.latent, math.sqrt(1 - noise_std_ratio**2)
    root = _compute_noise_root(points, std, noise_std_ratio)
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    for rows, weight in iter_stratified_rows(points, size, rng):
        latent = like.index_select(0, rows).T.contiguous()
        if root is not None:
            noise = torch.randn(latent.shape, generator=generator, device="cpu", dtype=like.dtype)
            latent.addmm_(root, noise.to(like.device, non_blocking=True), beta=kept)
        yield Batch(rows, latent, points.get_conditions(rows), weight)


def iter_stratified_rows(
    points: LatentSample, size: int, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield row indices and their weights. A sample that fits in one batch comes whole."""
    like, weight = points.latent, points.weight
    row_count = len(weight)
    if row_count <= size:
        yield from _training.iter_batches(weight, size, rng, like)

    equal = like.new_full((size,), 1 / size)
    per_cell = min(math.ceil(row_count / size), _MAX_CELL)
    part_count = math.ceil(row_count / (size * per_cell))
    while True:
        # Drawing rows in proportion to their weights makes cells of equal count weigh the same.
        # Consecutive draws go to different parts, starting from a random one.
        offset, first_part = rng.uniform(0.01, 0.99), rng.integers(part_count, size=size * per_cell)
        for k in range(part_count):
            offsets = ((first_part + k) % part_count + offset) / part_count
            part = rng.permutation(draw_systematic_sample(weight, size * per_cell, offsets))
            cells = (
                _partition_into_cells(points, as_tensor(part).to(like.device), size, rng)
                .cpu()
                .numpy()
            )
            for _ in range(1 if part_count > 1 else math.ceil(_STEPS_PER_TREE / per_cell)):
                for rows in as_tensor(rng.permuted(cells, axis=1).T).to(like.device):
                    yield rows, equal


def _partition_into_cells(
    points: LatentSample, rows: Tensor, cell_count: int, rng: np.random.Generator
) -> Tensor:
    """Bisect each cell recursively across its leading direction. Returns one row per cell."""
    conditions = points.features
    if (n_features := conditions.shape[1]) > _CONDITION_FEATURES:
        projection = rng.normal(0, _CONDITION_FEATURES**-0.5, (n_features, _CONDITION_FEATURES))
        conditions = conditions @ as_tensor(projection, conditions)
    features = points.latent.index_select(0, rows)
    if n_features:
        features = torch.cat([features, conditions.index_select(0, points.cell[rows])], 1)
    order, buffer = torch.arange(len(rows), device=rows.device)[None], torch.empty_like(features)
    while len(order) < cell_count:
        torch.index_select(features, 0, order.flatten(), out=buffer)
        members = buffer.unflatten(0, order.shape)
        stride = max(1, order.shape[1] // _DIRECTION_ROWS)
        subsample = members[:, ::stride] - members[:, ::stride].mean(1, keepdim=True)
        direction = as_tensor(
            rng.standard_normal((len(subsample), subsample.shape[2], 1)), subsample
        )
        for _ in range(_N_POWER_ITERATIONS):
            direction = torch.nn.functional.normalize(subsample.mT @ (subsample @ direction), dim=1)
        order = order.gather(1, (members @ direction)[..., 0].argsort(dim=1, stable=True))
        remaining = cell_count // len(order)
        order = order.reshape(2 * len(order) if remaining % 2 == 0 else cell_count, -1)
    return rows[order]


def _compute_noise_root(points: LatentSample, std: Tensor, noise_std_ratio: float) -> Tensor | None:
    """R such that R·noise is the added noise, plus what the points lack of the latent transform's
    variance.

    The latent transform shrinks a small sample's covariance, and inflates a flat source's. On the
    bare points the network would undo both, and extrapolate badly on any new row that lay in a
    thin direction.
    """
    latent, *_, weight = points.select_moment_rows()
    scaled = (latent / std).cpu().double().numpy()
    variances, axes = np.linalg.eigh(scaled.T * weight @ scaled)
    missing = (1 - noise_std_ratio**2) * np.maximum(_MIN_VARIANCE - variances, 0)
    if noise_std_ratio == 0 and not missing.any():
        return None
    return std[:, None] * as_tensor(axes * np.sqrt(noise_std_ratio**2 + missing) @ axes.T, std)
