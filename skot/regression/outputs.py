"""Each output as a function of a latent variable: y = observe(unit · sinh(latent)).

The hyperbolic sine is nearly straight for a large unit, and an exponential for a small one, which
suits a skewed output. `observe` rounds a count, and clips at a bound.

A residual says little of an output that is mostly one value. Its latent variable is then its normal
score, and `observe` is the column's own curve: an ordered probit model.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from skot._arrays import Array
from skot._table.duplicates import canonicalize_sample
from skot._table.sample import Sample
from skot._training import as_tensor, draw_systematic_sample
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.marginal import Domain, Support, estimate_supports
from skot.transport.columns.metric import fit_density_knots
from skot.transport.context import ConditionBatch

_LINEAR_UNIT = 1e6  # times the largest absolute value
_MAX_LEVEL_COUNT = 20  # an output with more values would too often take a new one
_MIN_PROBIT_ATOM, _MEAN_SCORES = 0.25, np.linspace(-3, 3, 25)
_UNIT_FACTORS = 1, 1 / 4, 1 / 16  # times the median absolute value
_MIN_LOG_LIKELIHOOD_GAIN, _ROWS_PER_BIN, _MAX_BIN_COUNT = 4, 40, 10


class OutputCells(NamedTuple):
    """Observed outputs as intervals of their latent variables."""

    point: Array
    lower: Array
    upper: Array
    log_jacobian: Array  # from the latent density or probability to y's, for each row
    is_possible: Array  # for each cell


class OutputModel(NamedTuple):
    maps: ColumnMaps
    unit: Array
    bounds: Array  # the lower ones, and then the upper ones
    is_censored: Array  # whether each bound is an atom, which takes all the mass beyond it
    mean_bounds: Array  # within which a predicted mean is kept before its logarithm is taken
    mean_quantiles: list[Array | None]  # of the means, for each output that has its own curve

    def warp(self, Y: Array) -> Array:
        return np.arcsinh(Y / self.unit)

    def locate_mean(self, mean: Array) -> Array:
        """Return each mean on the scale of its latent variable, up to a line."""
        mean = np.clip(mean, *self.mean_bounds)
        for j, quantiles in enumerate(self.mean_quantiles):
            if quantiles is not None:
                mean[:, j] = np.interp(mean[:, j], *quantiles)
        return self.warp(mean)

    def observe(self, latent: Array) -> Array:
        """Return the outputs of latent values, whose last axis is the outputs'."""
        values = (self.unit * np.sinh(np.clip(latent, -300, 300))).reshape(-1, len(self.unit))
        category = as_tensor(np.zeros(len(values), int))
        return self.maps.forward(as_tensor(values.T), category).numpy().T.reshape(latent.shape)

    def locate_cells(self, Y: Array) -> OutputCells:
        y, index = as_tensor(Y.T), as_tensor(np.zeros(len(Y), int))
        cells = self.maps.locate_cells(y, ConditionBatch(y[:0], index, index))
        log_units, is_impossible = (
            tensor.numpy().T for tensor in self.maps.compute_log_units(y, cells, index)
        )
        point, lower, upper = (self.warp(tensor.numpy().T) for tensor in cells[:3])
        lower[np.equal(Y, self.bounds[0]) & self.is_censored[0]] = -np.inf
        upper[np.equal(Y, self.bounds[1]) & self.is_censored[1]] = np.inf
        log_slope = np.where(upper > lower, 0, -np.log(self.unit * np.cosh(point)))
        is_inside = np.equal(Y, np.clip(Y, *self.bounds))
        return OutputCells(
            point, lower, upper, (log_units + log_slope).sum(1), is_inside & ~is_impossible
        )


def fit_output_model(sample: Sample, mean: Array) -> OutputModel:
    """`sample` holds the outputs, and `mean` out-of-fold predictions of them."""
    rows = draw_equal_rows(sample.weight)
    Y, mean, sample = sample.values[rows], mean[rows], canonicalize_sample(sample)
    supports = estimate_supports(sample)
    knots, units, bounds, mean_bounds = {}, [], [], []
    mean_quantiles: list[Array | None] = []
    for j, support in enumerate(supports):
        # The edge of y's own range is no bound, since it may follow the edge of X's.
        lower, upper = support.atom_domain[:2] if not support.is_constant else (-np.inf, np.inf)
        lower = max(lower, 0) if support.minimum >= 0 else lower
        upper = min(upper, 0) if support.maximum <= 0 else upper
        bounds.append([lower, upper])
        # A draw of a positive output stays positive.
        is_integer = support.domain.is_integer
        lower = lower or (min(support.minimum, 1) if is_integer else support.minimum / 100)
        upper = upper or (max(support.maximum, -1) if is_integer else support.maximum / 100)
        if _needs_own_curve(support):
            column = sample.values[:, j], sample.weight, [np.arange(len(sample.weight))]
            curve, unit = fit_density_knots(*column, support)[0], _LINEAR_UNIT
            values, index = np.unique(
                np.quantile(mean[:, j], ndtr(_MEAN_SCORES)), return_inverse=True
            )
            scores = np.bincount(index, _MEAN_SCORES) / np.bincount(index)
            mean_quantiles.append(np.array([values, scores]))
            mean_bounds.append([-np.inf, np.inf])
        else:
            curve, unit = Knots.from_slope(1.0), _choose_unit(Y[:, j], mean[:, j], support)
            floor = min(np.quantile(np.abs(Y[:, j]), 0.02), unit)
            signed = [floor, np.inf] if support.minimum >= 0 else [-np.inf, -floor]
            mean_quantiles.append(None)
            mean_bounds.append([-np.inf, np.inf] if unit > np.abs(Y[:, j]).max() else signed)
        resolution = support.domain.resolution if len(curve.x) > 1 else 1.0
        knots[j] = [curve._replace(domain=Domain(lower, upper, is_integer, resolution))]
        units.append(unit)
    is_censored = [np.isin(pair, support.atoms) for pair, support in zip(bounds, supports)]
    return OutputModel(
        ColumnMaps.from_knots(knots, np.zeros(1, int)),
        np.array(units),
        np.transpose(bounds),
        np.transpose(is_censored),
        np.transpose(mean_bounds),
        mean_quantiles,
    )


def draw_equal_rows(weight: Array, max_count: int | None = None) -> Array:
    """Return the indices of equally weighted rows that represent the weighted ones."""
    return draw_systematic_sample(weight, min(len(weight), max_count or len(weight)))


def _needs_own_curve(support: Support) -> bool:
    has_levels = support.is_discrete and len(support.atoms) <= _MAX_LEVEL_COUNT
    return (has_levels or support.atom_mass >= _MIN_PROBIT_ATOM) and not support.is_constant


def _choose_unit(y: Array, mean: Array, support: Support) -> float:
    """Return the unit under which residuals are most nearly normal, in bins of the mean."""
    linear_unit = _LINEAR_UNIT * (np.abs(y).max() or 1)
    is_kept = y != 0
    if (
        support.minimum < 0 < support.maximum
        or is_kept.sum() < _ROWS_PER_BIN
        or support.is_constant
    ):
        return linear_unit
    y, mean = np.abs(y[is_kept]), np.abs(mean[is_kept])
    y = y + support.domain.is_integer * np.random.default_rng(0).uniform(-0.5, 0.5, len(y))
    bins = np.array_split(np.argsort(mean), min(len(y) // _ROWS_PER_BIN, _MAX_BIN_COUNT))

    def compute_log_likelihood(unit: float) -> float:
        residuals = np.arcsinh(y / unit) - np.arcsinh(np.maximum(mean, np.quantile(y, 0.02)) / unit)
        spread = sum(len(rows) * np.log(residuals[rows].std() + 1e-300) for rows in bins)
        return (
            -spread
            - np.log(np.hypot(unit, y)).sum()
            + _MIN_LOG_LIKELIHOOD_GAIN * (unit == linear_unit)
        )

    return max(
        [linear_unit, *(factor * np.median(y) for factor in _UNIT_FACTORS)],
        key=compute_log_likelihood,
    )
