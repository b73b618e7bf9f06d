"""Each output as a function of a latent variable: y = observe(unit · sinh(latent)).

The hyperbolic sine is nearly straight for a large unit, and an exponential for a small one, which
suits a skewed output. `observe` rounds a count, and clips at a bound.
"""

from typing import NamedTuple

import numpy as np

from skot._arrays import Array
from skot._table.sample import Sample
from skot._training import as_tensor
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.marginal import Domain, Support, estimate_supports
from skot.transport.context import ConditionBatch

_LINEAR_UNIT = 1e6  # times the largest absolute value
_MAX_LEVEL_COUNT = 20  # an output with more values would too often take a new one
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

    def warp(self, Y: Array) -> Array:
        return np.arcsinh(Y / self.unit)

    def locate_mean(self, mean: Array) -> Array:
        return self.warp(np.clip(mean, *self.mean_bounds))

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
        lower, upper = self.warp(cells.lower.numpy().T), self.warp(cells.upper.numpy().T)
        lower[np.equal(Y, self.bounds[0]) & self.is_censored[0]] = -np.inf
        upper[np.equal(Y, self.bounds[1]) & self.is_censored[1]] = np.inf
        log_slope = np.where(upper > lower, 0, -np.log(np.hypot(self.unit, Y)))
        is_inside = np.equal(Y, np.clip(Y, *self.bounds))
        return OutputCells(
            self.warp(Y), lower, upper, (log_units + log_slope).sum(1), is_inside & ~is_impossible
        )


def fit_output_model(Y: Array, mean: Array) -> OutputModel:
    """`mean` holds out-of-fold predictions of Y."""
    supports = estimate_supports(Sample.from_arrays(Y, Y[:, :0], np.ones(len(Y))))
    knots, units, bounds, mean_bounds = {}, [], [], []
    for j, support in enumerate(supports):
        # The edge of y's own range is no bound, since it may follow the edge of X's.
        lower, upper = support.atom_domain[:2] if not support.is_constant else (-np.inf, np.inf)
        bounds.append(
            [
                max(lower, 0) if support.minimum >= 0 else lower,
                min(upper, 0) if support.maximum <= 0 else upper,
            ]
        )
        # A draw of a positive output stays positive.
        lower = bounds[-1][0] or (
            support.minimum / 100 if not support.domain.is_integer else min(support.minimum, 1)
        )
        upper = bounds[-1][1] or (
            support.maximum / 100 if not support.domain.is_integer else max(support.maximum, -1)
        )
        curve = _make_knots(support)
        resolution = support.domain.resolution if len(curve.x) > 1 else 1.0
        knots[j] = [
            curve._replace(domain=Domain(lower, upper, support.domain.is_integer, resolution))
        ]
        units.append(unit := _choose_unit(Y[:, j], mean[:, j], support))
        floor = min(np.quantile(np.abs(Y[:, j]), 0.02), unit)
        is_linear = unit > np.abs(Y[:, j]).max()
        mean_bounds.append(
            [-np.inf, np.inf]
            if is_linear
            else [floor, np.inf]
            if support.minimum >= 0
            else [-np.inf, -floor]
        )
    is_censored = np.array(
        [np.isin(pair, support.atoms) for pair, support in zip(bounds, supports)]
    ).T
    return OutputModel(
        ColumnMaps.from_knots(knots, np.zeros(1, int)),
        np.array(units),
        np.transpose(bounds),
        is_censored,
        np.transpose(mean_bounds),
    )


def _make_knots(support: Support) -> Knots:
    """Return the identity, or for a discrete output the map to its nearest value."""
    if not (support.is_discrete and 1 < len(support.atoms) <= _MAX_LEVEL_COUNT) or (
        support.domain.is_integer and np.diff(support.atoms).min() == 1
    ):
        return Knots.from_slope(1.0)
    values = support.atoms
    edges = np.r_[
        1.5 * values[0] - values[1] / 2,
        (values[1:] + values[:-1]) / 2,
        1.5 * values[-1] - values[-2] / 2,
    ]
    levels = np.linspace(1e-6, 1, len(edges))
    return Knots(edges.repeat(2)[1:-1], values.repeat(2), levels.repeat(2)[1:-1])


def _choose_unit(y: Array, mean: Array, support: Support) -> float:
    """Return the unit under which residuals are most nearly normal, in bins of the mean."""
    linear_unit = _LINEAR_UNIT * (np.abs(y).max() or 1)
    is_kept = y != 0
    if (
        support.minimum < 0 < support.maximum
        or is_kept.sum() < _ROWS_PER_BIN
        or len(support.atoms) in (1, 2)
        and support.is_discrete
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
