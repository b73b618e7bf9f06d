"""The fitted regressor: its stages in order, and the scores that set its thresholds."""

from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.multioutput import MultiOutputRegressor
from sklearn.utils import get_tags

from skot._arrays import Array, UserData
from skot._table.replicates import find_replicate_groups
from skot._table.sample import select_row_subset
from skot.regression.cross_fit import CrossFitOptions, cross_fit, make_folds
from skot.regression.distribution import (
    LocationScale,
    ResidualDistribution,
    ScaleModel,
    fit_residual_distribution,
    fit_scale_model,
)
from skot.regression.features import FeatureEncoder
from skot.regression.mean import BlendedMean, fit_blended_mean
from skot.regression.outputs import fit_output_model
from skot.regression.region import ConformalScores
from skot.transport.estimator import ICNNTransport

_MAX_SCORE_COUNT = 10_000  # out of fold, which set a coverage to a third of a point


class RegressionModel(NamedTuple):
    encoder: FeatureEncoder
    blend: BlendedMean | None
    estimator: BaseEstimator | None  # the user's model of the mean, in place of the blend
    scale_model: ScaleModel
    distribution: ResidualDistribution

    def predict_mean(self, X: UserData) -> Array:
        if self.estimator is not None:
            return np.reshape(self.estimator.predict(X), (X.shape[0], -1))
        assert self.blend is not None
        return np.clip(
            self.blend.predict(self.encoder.encode(X)).mean, *self.distribution.outputs.bounds
        )

    def predict_rows(self, X: UserData) -> LocationScale:
        features = self.encoder.encode(X)
        mean, disagreement = (
            (self.predict_mean(X), features[:, :0])
            if self.blend is None
            else self.blend.predict(features)
        )
        return self.scale_model.predict(
            features, self.distribution.outputs.locate_mean(mean), disagreement
        )


def fit_regression_model(
    X: UserData,
    Y: Array,
    groups: UserData,
    estimator: BaseEstimator | None,
    density: ICNNTransport,
    cv: UserData,
    options: CrossFitOptions,
) -> tuple[RegressionModel, ConformalScores]:
    encoder = FeatureEncoder.from_table(X)
    features = encoder.encode(X)
    group = find_replicate_groups(features, Y[:, :0]) if groups is None else groups
    group = np.arange(len(Y)) if group is None else group
    folds, blend = make_folds(cv, X, Y, group, options.seed), None
    if estimator is None:
        blend, (mean, disagreement) = fit_blended_mean(features, Y, folds, options)
    else:
        if Y.shape[1] > 1 and not get_tags(estimator).target_tags.multi_output:
            estimator = MultiOutputRegressor(estimator)
        target = Y[:, 0] if Y.shape[1] == 1 else Y
        mean = cross_fit(estimator, X, target, folds, options, is_seeded=False)[1].reshape(Y.shape)
        estimator, disagreement = clone(estimator).fit(X, target), Y[:, :0]

    is_tested = np.isfinite(mean).all(1)
    features, Y, mean, disagreement, group = (
        array[is_tested] for array in (features, Y, mean, disagreement, group)
    )
    outputs = fit_output_model(Y, mean)
    cells, is_linear = (
        outputs.locate_cells(Y),
        np.isinf(outputs.mean_bounds[0]) & np.isinf(outputs.mean_bounds[1]),
    )
    folds = make_folds(min(5, len(np.unique(group))), features, Y, group, options.seed)
    scale_model, rows = fit_scale_model(
        features, outputs.locate_mean(mean), disagreement, cells, is_linear, folds, options
    )
    distribution = fit_residual_distribution(outputs, cells, rows, density, options.seed)
    subset = select_row_subset(len(Y), _MAX_SCORE_COUNT)
    return RegressionModel(
        encoder, blend, estimator, scale_model, distribution
    ), compute_conformal_scores(distribution, rows.take(subset), Y[subset])


def compute_conformal_scores(
    distribution: ResidualDistribution, rows: LocationScale, Y: Array
) -> ConformalScores:
    region, interval = (
        -distribution.compute_region_scores(rows, Y),
        distribution.compute_interval_scores(rows, Y),
    )
    return ConformalScores(np.sort(region), np.sort(interval, 0))
