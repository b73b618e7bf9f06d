"""The distribution of y given x: latent = location(x) + scale(x)·e, with a transport density of e.

The density of e is conditional on the locations, so its shape may change along the outputs' range.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logsumexp, ndtr, ndtri
from scipy.stats import qmc
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesRegressor

from skot._arrays import Array
from skot._outliers import find_tail_edge
from skot._training import as_tensor
from skot.regression.cross_fit import CrossFitOptions, TrainingSet, cross_fit, make_folds
from skot.regression.forest import Forest
from skot.regression.outputs import OutputCells, OutputModel, draw_equal_rows
from skot.transport.columns.imputation import (
    compute_truncated_log_density,
    draw_imputations,
    draw_truncated_normal,
)
from skot.transport.estimator import ICNNTransport
from skot.transport.inputs import TargetArguments

_TREE_COUNT, _LEAF_ROWS, _MAX_LEAF_COUNT = 150, 10, 500  # of the scale's forest
_MIN_SCALE = 0.02  # of the mean absolute residual
_PROPOSAL_STD, _TIE_DRAW_COUNT = 1.5, 12  # of e within a tied cell; its mean absolute value is 1
_PROBIT_DRAW_COUNT = 10
_MAX_OFFSET = 0.25  # of a probit output's location, in normal scores
_NORMAL_SCORES = np.linspace(-3, 3, 25)  # at which quantiles are tabulated
_LOCATION_KNOT_COUNT, _QUANTILE_DRAW_COUNT = 7, 1024


class LocationScale(NamedTuple):
    """The parameters of some rows, with a column for each output."""

    location: Array
    scale: Array

    def take(self, rows: Array | slice) -> "LocationScale":
        return LocationScale(self.location[rows], self.scale[rows])


class ScaleModel(NamedTuple):
    """Predicts each latent output's location and mean absolute error."""

    line: Array  # the location's slope and constant in the warped mean
    forests: list[Forest]  # by output
    power: Array  # of the forests' prediction; 0 if the errors have one size
    unit: Array

    def predict(self, features: Array, warped_mean: Array, disagreement: Array) -> LocationScale:
        sizes = [
            forest.predict(_stack_inputs(features, warped_mean, disagreement, j))[:, 0]
            for j, forest in enumerate(self.forests)
        ]
        return self.combine(warped_mean, np.transpose(sizes))

    def combine(self, warped_mean: Array, sizes: Array) -> LocationScale:
        return LocationScale(
            self.line[0] * warped_mean + self.line[1],
            self.unit * (sizes + _MIN_SCALE) ** self.power,
        )


def impute_scores(
    outputs: OutputModel, cells: OutputCells, mean: Array, weight: Array
) -> OutputCells:
    """Draw each normal score within its cell, given a smooth function of all outputs' means."""
    own = [j for j, quantiles in enumerate(outputs.mean_quantiles) if quantiles is not None]
    if not own:
        return cells
    standard = (mean - mean.mean(0)) / (mean.std(0) + 1e-300)
    features = np.c_[np.ones(len(mean)), standard, standard[:, own] ** 2 / 4]
    point, lower, upper = (part.copy() for part in cells[:3])
    # Most cells may be censored, so the chain needs the sweeps of several draws.
    low, high = (part[:, own] * outputs.unit[own] for part in (lower, upper))
    scores = draw_imputations(low, high, csr_array(features), weight, _PROBIT_DRAW_COUNT)
    point[:, own] = lower[:, own] = upper[:, own] = scores[-1] / outputs.unit[own]
    return cells._replace(point=point, lower=lower, upper=upper)


def fit_scale_model(
    data: TrainingSet,
    outputs: OutputModel,
    warped_mean: Array,
    disagreement: Array,
    cells: OutputCells,
    options: CrossFitOptions,
) -> tuple[ScaleModel, LocationScale]:
    """Return the model, and its out-of-fold parameters. `data` has the features, and weights."""
    features, Y, weight, groups = data
    assert weight is not None
    is_probit = np.array([quantiles is not None for quantiles in outputs.mean_quantiles])
    is_linear = np.isinf(outputs.mean_bounds).all(0) & ~is_probit
    centered = warped_mean - weight @ warped_mean
    slope = weight @ (centered * cells.point) / (weight @ centered**2 + 1e-300)
    # A nearly constant mean leaves the slope to rounding.
    slope = np.clip(np.where(is_linear, 1, slope), 1e-3 * is_probit, 2)
    constant = weight @ (cells.point - slope * warped_mean)
    width = np.nan_to_num(cells.upper - cells.lower, posinf=0)
    errors = np.abs(cells.point - slope * warped_mean - constant) + width / 4
    errors = np.minimum(errors, [find_tail_edge(column)[0] for column in errors.T])
    unit = weight @ errors + 1e-12 * np.abs(cells.point).max(0) + 1e-100
    errors, row_count = errors / unit, len(errors)
    group_count = row_count if groups is None else len(np.unique(groups))
    folds = make_folds(min(5, group_count), features, Y, groups, options.seed)

    def make_forest(fit_index: int) -> BaseEstimator:
        return ExtraTreesRegressor(
            int(np.clip(row_count // 5, 1, _TREE_COUNT // len(folds))),
            min_samples_leaf=max(_LEAF_ROWS, row_count // _MAX_LEAF_COUNT),
            max_features=0.5,
            random_state=options.get_seed(fit_index),
        )

    forests, sizes = [], np.empty_like(errors)
    for j, column in enumerate(errors.T):
        inputs = _stack_inputs(features, warped_mean, disagreement, j)
        rows = TrainingSet(inputs, column, weight * row_count)
        models, sizes[:, j] = cross_fit(make_forest, rows, inputs, folds, options, refit=False)
        forests.append(Forest.from_ensembles(models))
    # The power and the factor maximize a Laplace likelihood.
    powers, log_size = np.linspace(0, 1.5, 13), np.log(sizes + _MIN_SCALE)
    factors = np.array([weight @ (errors * np.exp(-power * log_size)) + 1e-9 for power in powers])
    best = (np.log(factors) + powers[:, None] * (weight @ log_size)).argmin(0)
    unit = unit * factors[best, np.arange(len(unit))]
    model = ScaleModel(np.array([slope, constant]), forests, powers[best], unit)
    return model, model.combine(warped_mean, sizes)


def _stack_inputs(features: Array, warped_mean: Array, disagreement: Array, j: int) -> Array:
    # Trees merge values that are closer than 1e-7, so the nearly linear scale is expanded.
    return np.c_[features, 1e9 * warped_mean, disagreement[:, j : j + 1]]


class ResidualDistribution(NamedTuple):
    outputs: OutputModel
    density: ICNNTransport
    knots: Array  # quantiles of each output's location, from its least to its greatest
    quantiles: Array  # of e, by output, knot and normal score

    def compute_log_density(self, rows: LocationScale, Y: Array) -> Array:
        cells = self.outputs.locate_cells(Y)
        is_tied = cells.upper > cells.lower
        log_density = cells.log_jacobian - np.where(is_tied, 0, np.log(rows.scale)).sum(1)
        has_ties = np.asarray(is_tied.any(1))
        for mask, draw_count in (~has_ties, 1), (has_ties, _TIE_DRAW_COUNT):
            if mask.any():
                part, terms = OutputCells(*(array[mask] for array in cells)), []
                for position in qmc.LatinHypercube(Y.shape[1], scramble=False, seed=0).random(
                    draw_count
                ):
                    residuals, log_proposal = draw_residuals(part, rows.take(mask), position)
                    terms.append(
                        self.density.score_samples(
                            self.add_conditions(residuals, rows.location[mask])
                        )
                        - log_proposal
                    )
                log_density[mask] += logsumexp(terms, 0) - np.log(draw_count)
        return log_density

    def compute_region_scores(self, rows: LocationScale, Y: Array) -> Array:
        """Return the log-density, in units of each row's own scale, so that rows are comparable."""
        scores = self.compute_log_density(rows, Y) + self.compute_log_unit(rows)
        return np.where(self.outputs.locate_cells(Y).is_possible.all(1), scores, -np.inf)

    def compute_log_unit(self, rows: LocationScale) -> Array:
        return np.log(rows.scale * self.outputs.unit * np.cosh(rows.location)).sum(1)

    def compute_interval_scores(self, rows: LocationScale, Y: Array) -> Array:
        """Return the least normal score t for which the quantiles at ±t enclose each output."""
        cells, table = self.outputs.locate_cells(Y), self._interpolate_quantiles(rows)
        lower, upper = (_find_normal_scores(end, rows, table) for end in (cells.lower, cells.upper))
        return np.where(cells.is_possible, np.maximum(lower, -upper).clip(0) + 1e-9, np.inf)

    def compute_cdf(self, rows: LocationScale, Y: Array) -> Array:
        """Return the probability that each output is at most its value in Y."""
        lower, upper, is_integer, _ = self.outputs.maps.domain.numpy()[:, :, 0]
        end = self.outputs.locate_cells(np.where(is_integer, np.floor(Y), Y)).upper
        levels = ndtr(_find_normal_scores(end, rows, self._interpolate_quantiles(rows)))
        return np.where(upper <= Y, 1.0, levels * (lower <= Y))

    def compute_quantiles(self, rows: LocationScale, scores: Array) -> Array:
        """Return the quantiles at normal `scores`, of shape (outputs, levels), for each row."""
        table = self._interpolate_quantiles(rows)
        position = ((np.clip(scores, -1e6, 1e6) - _NORMAL_SCORES[0]) / np.diff(_NORMAL_SCORES)[0])[
            None
        ]
        index = np.clip(np.floor(position).astype(int), 0, len(_NORMAL_SCORES) - 2)
        low, high = (np.take_along_axis(table, index + step, -1) for step in (0, 1))
        latent = rows.location[..., None] + rows.scale[..., None] * (
            low + (position - index) * (high - low)
        )
        return self.outputs.observe(latent.swapaxes(1, 2)).swapaxes(1, 2)

    def draw_latent(self, rows: LocationScale, normal: Array) -> Array:
        """Map normal points, of shape (rows, draws, outputs), to latent outputs."""
        return rows.location[:, None] + rows.scale[:, None] * self.invert_normal(
            rows.location.repeat(normal.shape[1], 0), normal.reshape(-1, normal.shape[2])
        ).reshape(normal.shape)

    def invert_normal(self, location: Array, normal: Array) -> Array:
        conditions = self.add_conditions(normal, location)[:, normal.shape[1] :]
        return self.density._invert_draws(np.array(normal), conditions)

    def add_conditions(self, values: Array, location: Array) -> Array:
        return np.c_[values, np.clip(location, self.knots[0], self.knots[-1])]

    def _interpolate_quantiles(self, rows: LocationScale) -> Array:
        tables = []
        for column, knots, table in zip(rows.location.T, self.knots.T, self.quantiles):
            position = np.interp(column, knots, np.arange(len(knots)))[:, None]
            tables.append(np.maximum(1 - np.abs(position - np.arange(len(knots))), 0) @ table)
        return np.stack(tables, 1)


def _find_normal_scores(latent: Array, rows: LocationScale, table: Array) -> Array:
    """Invert each row's table of quantiles."""
    residuals = ((latent - rows.location) / rows.scale)[..., None]
    index = np.clip((table <= residuals).sum(-1, keepdims=True), 1, len(_NORMAL_SCORES) - 1)
    low, high = (np.take_along_axis(table, index + step, -1) for step in (-1, 0))
    fraction = (residuals - low) / (high - low)
    return (_NORMAL_SCORES[index - 1] + fraction * np.diff(_NORMAL_SCORES)[0])[..., 0]


def draw_residuals(cells: OutputCells, rows: LocationScale, position: Array) -> tuple[Array, Array]:
    """Return e, at `position` within each tied cell, and the log-density of those positions."""
    point, lower, upper = ((latent - rows.location) / rows.scale for latent in cells[:3])
    is_tied = upper > lower
    if not is_tied.any():
        return point, np.zeros(len(point))
    # The proposal is centred within the interval, so that it has mass there.
    center = np.clip(0, lower, upper)
    low, high = (as_tensor((bound - center) / _PROPOSAL_STD) for bound in (lower, upper))
    score = draw_truncated_normal(low, high, as_tensor(position))
    log_density = compute_truncated_log_density(score, low, high).numpy() - np.log(_PROPOSAL_STD)
    drawn = center + _PROPOSAL_STD * score.numpy()
    return np.where(is_tied, drawn, point), np.where(is_tied, log_density, 0).sum(1)


def draw_normal_points(count: int, dimension: int) -> Array:
    """Return the same quasi-random normal points on every call."""
    return ndtri(qmc.Sobol(dimension, seed=0).random(count) + 2.0**-31)


def fit_residual_distribution(
    outputs: OutputModel,
    cells: OutputCells,
    rows: LocationScale,
    weight: Array,
    groups: Array | None,
    density: ICNNTransport,
    seed: int,
) -> ResidualDistribution:
    """Fit `density`, and tabulate each output's own quantiles along its location."""
    row_count, output_count = rows.location.shape
    residuals, _ = draw_residuals(
        cells, rows, np.random.default_rng(seed).random((row_count, output_count))
    )
    density.set_params(conditions=list(range(output_count, 2 * output_count)), target="normal")
    if density.metric == "auto":  # distant residuals are part of the distribution
        density.set_params(metric="rank")
    density.set_output(transform="default")
    density._fit(np.c_[residuals, rows.location], TargetArguments(), weight, groups)
    rows = rows.take(draw_equal_rows(weight))
    levels = np.linspace(0, 1, _LOCATION_KNOT_COUNT)
    distribution = ResidualDistribution(
        outputs, density, np.quantile(rows.location, levels, 0), np.empty(0)
    )

    normal, tables = draw_normal_points(_QUANTILE_DRAW_COUNT, output_count), []
    offsets = np.linspace(-0.5, 0.5, _QUANTILE_DRAW_COUNT) / _LOCATION_KNOT_COUNT
    for j, column in enumerate(rows.location.T):
        # The other outputs' locations are those of the rows around each knot.
        rank = (np.clip(levels[:, None] + offsets, 0, 1) * (row_count - 1)).round().astype(int)
        draws = distribution.invert_normal(
            rows.location[np.argsort(column)[rank.ravel()]], np.tile(normal, (len(levels), 1))
        )
        table = np.quantile(
            draws[:, j].reshape(rank.shape), ndtr(_NORMAL_SCORES), 1, method="hazen"
        ).T
        tables.append(table + 1e-9 * _NORMAL_SCORES)
    return distribution._replace(quantiles=np.array(tables))


def compute_probit_offsets(
    distribution: ResidualDistribution, rows: LocationScale, Y: Array
) -> Array:
    """Return the shift of each probit output's location that balances draws as Y is balanced.

    Imputed scores determine the density, so their noise leaves a rare value's frequency off. The
    balance is the mean sign of the difference from Y's median, which no heavy tail affects.
    """
    is_probit = np.array([item is not None for item in distribution.outputs.mean_quantiles])
    offset = np.zeros(len(is_probit))
    if not is_probit.any():
        return offset
    row_count = len(rows.location)
    # Sobol points are balanced in powers of two.
    index = np.resize(np.arange(row_count), 4 << row_count.bit_length())
    normal = np.random.default_rng(0).permutation(draw_normal_points(len(index), len(offset)))
    latent = distribution.draw_latent(rows.take(index), normal[:, None])[:, 0]
    median = np.quantile(Y, 0.5, 0, method="lower")
    expected = np.sign(Y - median).mean(0)
    for step in _MAX_OFFSET / 2.0 ** np.arange(1, 9):  # bisection
        actual = np.sign(distribution.outputs.observe(latent + offset) - median).mean(0)
        offset += step * np.sign(expected - actual) * is_probit / distribution.outputs.unit
    return offset
