"""A smooth curve from normal scores to one column, for densities.

Empirical quantiles have noisy slopes, and a log-density is the sum of their logarithms. So the
column is described by a mixture of a few Gaussians, fitted by EM and chosen by BIC. A column of
one sign may be described on a nearly logarithmic scale instead. The mixture is reflected at the
column's bounds, and each atom adds a step to its distribution function.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from skot._arrays import Array
from skot._table.sample import compute_effective_size
from skot.transport.columns.curves import Knots
from skot.transport.columns.marginal import Support

_MAX_PARTS = 5
_N_BINS = 200  # of equal spacing in normal scores stand in for the rows
_N_ITERATIONS = 40
_KNOT_SCORES = np.linspace(-4.5, 4.5, 19)  # around each part
_BACKGROUND_WIDTH = (
    2.0  # standard deviations; this part weighs as much as one row, and fills the gaps
)


class _Mixtures(NamedTuple):
    """Each array has the shape (candidates, parts, 1)."""

    weight: Array
    mean: Array
    variance: Array


class _Bins(NamedTuple):
    mass: Array
    mean: Array
    variance: Array


def fit_smooth_knots(column: Array, weight: Array, support: Support) -> Knots:
    """Return the curve from normal scores to a column that is not discrete."""
    is_atom, weight = np.isin(column, support.atoms), weight / weight.sum()
    atoms, index = np.unique(column[is_atom], return_inverse=True)
    atom_mass, row_count = np.bincount(index, weight[is_atom]), compute_effective_size(weight)
    if np.unique(column[~is_atom]).size < 2:  # a category with atoms alone takes the common spread
        column, weight = np.array([support.minimum, support.maximum]), np.full(2, 0.5 / row_count)
    else:
        column, weight = column[~is_atom], weight[~is_atom]
    atom_mass = atom_mass / (atom_mass.sum() + weight.sum())
    half_step = support.domain.is_integer / 2
    column = column + half_step * np.random.default_rng(0).uniform(-1, 1, len(column))
    bounds = np.array(support.domain[:2]) + [-half_step, half_step]

    order = np.argsort(column)
    column, weight = column[order], weight[order] / weight.sum()
    row_count, center = compute_effective_size(weight), weight @ column
    std = np.sqrt(weight @ (column - center) ** 2)

    # arcsinh((x − origin)/unit) is straight for a large unit, and a logarithm for a small one.
    scales = [(center, 1e4 * std)]
    if column[0] > 0 or column[-1] < 0:
        scales.append((0.0, np.abs(column).min()))
    candidates = []
    for origin, unit in scales:
        warped = np.arcsinh((column - origin) / unit)
        shift = weight @ warped
        spread = np.sqrt(weight @ (warped - shift) ** 2)
        mixture, criterion = _fit_best_mixture(
            _bin_column((warped - shift) / spread, weight), row_count
        )
        log_jacobian = weight @ np.log(spread * unit * np.cosh(warped))
        candidates.append(
            (criterion + row_count * log_jacobian, mixture, origin, unit, shift, spread)
        )
    _, mixture, origin, unit, shift, spread = min(candidates, key=lambda result: result[0])

    def warp_values(values: Array) -> Array:
        return (np.arcsinh((values - origin) / unit) - shift) / spread

    # The next row falls beyond an observed edge by about one spacing.
    limits = warp_values(bounds) + np.array([-3, 3]) / row_count * (bounds != 0)
    grid = np.r_[
        (mixture.mean + np.sqrt(mixture.variance) * _KNOT_SCORES).ravel(),
        _BACKGROUND_WIDTH * _KNOT_SCORES,
        limits[np.isfinite(limits)],
    ]
    y = origin + unit * np.sinh(np.clip(shift + spread * grid, -100, 100))
    y = np.sort(np.r_[np.setdiff1d(y, atoms), atoms, atoms])
    below, above, density = _evaluate_mixture(mixture, warp_values(y), limits, row_count)

    is_repeat = np.r_[False, np.diff(y) == 0]
    steps = np.zeros(len(y))
    steps[is_repeat] = atom_mass
    smooth_mass = 1 - atom_mass.sum()
    below = smooth_mass * below + np.cumsum(steps)
    above = smooth_mass * above + np.r_[np.cumsum(steps[::-1])[-2::-1], 0]
    x = np.where(
        below < above, ndtri(np.clip(below, 1e-300, 0.6)), -ndtri(np.clip(above, 1e-300, 0.6))
    )
    density = smooth_mass * density / (spread * np.hypot(unit, y - origin))
    slope = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi) / np.maximum(density, 1e-300)
    x = np.maximum.accumulate(x)
    kept = (np.r_[True, np.diff(x) > 1e-9] & (np.abs(x) < 8)) | np.isin(y, atoms)
    return Knots(x[kept], y[kept], np.maximum(below, 1e-15)[kept], slope[kept], support.domain)


def _bin_column(column: Array, weight: Array) -> _Bins:
    """The moments of a sorted column in bins, which are narrow in the tails."""
    levels = np.clip(np.cumsum(weight) - weight / 2, 1e-9, 1 - 1e-9)
    scores = ndtri(levels)
    bin_index = np.floor(scores / max(np.ptp(scores), 1) * _N_BINS)
    _, index = np.unique(bin_index, return_inverse=True)
    mass = np.bincount(index, weight)
    mean = np.bincount(index, weight * column) / mass
    return _Bins(mass, mean, np.bincount(index, weight * (column - mean[index]) ** 2) / mass)


def _fit_best_mixture(bins: _Bins, row_count: float) -> tuple[_Mixtures, float]:
    """Fit every number of parts at once. Returns the best, and half its BIC."""
    part_count = np.arange(1, _MAX_PARTS + 1)
    levels = np.cumsum(bins.mass) - bins.mass / 2
    start = np.floor(levels * part_count[:, None])  # parts of equal weight, side by side
    responsibilities = 1.0 * (start[:, None] == np.arange(_MAX_PARTS)[:, None])
    for _ in range(_N_ITERATIONS):
        mass = responsibilities * bins.mass
        weight = mass.sum(2, keepdims=True) + 1e-300
        mean = mass @ bins.mean[:, None] / weight
        squares = (bins.mean - mean) ** 2 + bins.variance
        # Floor the variance, so that a few close rows do not collapse a component.
        floor = np.maximum(1 / np.maximum(weight * row_count, 1) ** 4, 1e-14)
        variance = (mass * squares).sum(2, keepdims=True) / weight + floor
        log_density = np.log(weight / np.sqrt(variance)) - squares / (2 * variance)
        peak = log_density.max(1, keepdims=True)
        responsibilities = np.exp(np.maximum(log_density - peak, -300))
        total = responsibilities.sum(1, keepdims=True)
        responsibilities /= total
    likelihood = (peak + np.log(total))[:, 0] @ bins.mass
    criteria = 1.5 * part_count * np.log(max(row_count, 2)) - row_count * likelihood
    best = int(criteria.argmin())
    return _Mixtures(*(part[best, : best + 1] for part in (weight, mean, variance))), criteria[best]


def _evaluate_mixture(
    mixture: _Mixtures, y: Array, limits: Array, row_count: float
) -> tuple[Array, Array, Array]:
    """Return the distribution function, its complement and the density at `y`."""
    images = [mixture.mean, *(2 * limit - mixture.mean for limit in limits if np.isfinite(limit))]
    mean = np.vstack(images)
    weight, variance = (
        np.tile(part, (len(images), 1)) for part in (mixture.weight, mixture.variance)
    )
    std = np.sqrt(variance)
    standard, (low, high) = (
        (np.clip(y, *limits) - mean) / std,
        ((limit - mean) / std for limit in limits),
    )
    weight = weight * row_count / (weight * (ndtr(high) - ndtr(low))).sum()
    background, is_inside = y / _BACKGROUND_WIDTH, np.abs(np.clip(y, *limits) - y) < 1e-9
    below = (weight * (ndtr(standard) - ndtr(low))).sum(0) + ndtr(background)
    above = (weight * (ndtr(-standard) - ndtr(-high))).sum(0) + ndtr(-background)
    density = (weight / std * np.exp(-(standard**2) / 2)).sum(0) * is_inside
    density = (density + np.exp(-(background**2) / 2) / _BACKGROUND_WIDTH) / np.sqrt(2 * np.pi)
    return below / (row_count + 1), above / (row_count + 1), density / (row_count + 1)
