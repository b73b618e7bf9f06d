"""The fitted regressor: its stages in order, and the scores that set its thresholds."""

from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.multioutput import MultiOutputRegressor
from sklearn.utils import get_tags

from skot._arrays import Array, UserData
from skot._table.sample import Sample, renumber_groups
from skot.regression.cross_fit import CrossFitOptions, TrainingSet, cross_fit, make_folds
from skot.regression.distribution import (
    LocationScale,
    ResidualDistribution,
    ScaleModel,
    compute_probit_offsets,
    fit_residual_distribution,
    fit_scale_model,
    impute_scores,
)
from skot.regression.features import FeatureEncoder, fit_feature_encoder
from skot.regression.mean import BlendedMean, fit_blended_mean
from skot.regression.outputs import OutputCells, draw_equal_rows, fit_output_model
from skot.regression.region import ConformalScores
from skot.transport.estimator import ICNNTransport

_SCORE_FOLD_COUNT = 4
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
        features = self.encoder.encode(self.encoder.read_values(X))
        return np.clip(self.blend.predict(features).mean, *self.distribution.outputs.bounds)

    def predict_rows(self, X: UserData) -> LocationScale:
        features = self.encoder.encode(self.encoder.read_values(X))
        mean, disagreement = (
            (self.predict_mean(X), features[:, :0])
            if self.blend is None
            else self.blend.predict(features)
        )
        return self.scale_model.predict(
            features, self.distribution.outputs.locate_mean(mean), disagreement
        )


def fit_regression_model(
    data: TrainingSet,
    estimator: BaseEstimator | None,
    density: ICNNTransport,
    cv: UserData,
    options: CrossFitOptions,
) -> tuple[RegressionModel, ConformalScores]:
    # 1. Predict the mean out of fold, and fit it to all rows.
    X, Y, sample_weight, groups = data
    weight = np.ones(len(Y)) if sample_weight is None else sample_weight
    folds = make_folds(cv, X, Y, groups, options.seed)
    folds = [(train[weight[train] > 0], test[weight[test] > 0]) for train, test in folds]
    folds, blend = [fold for fold in folds if len(fold[0]) and len(fold[1])], None
    if not folds:
        raise ValueError("cv gives no fold with rows of positive sample_weight on both sides.")
    encoder, features = fit_feature_encoder(X, Y, weight, folds, estimator is not None)
    if estimator is None:
        blend, (mean, disagreement) = fit_blended_mean(features, Y, weight, folds, options)
    else:
        learner = estimator
        if Y.shape[1] > 1 and not get_tags(estimator).target_tags.multi_output:
            learner = MultiOutputRegressor(estimator)
        data = data._replace(y=Y[:, 0] if Y.shape[1] == 1 else Y)
        (estimator,), mean = cross_fit(lambda fit_index: learner, data, X, folds, options)
        mean, disagreement = mean.reshape(Y.shape), Y[:, :0]

    # 2. Fit the latent variables' locations and scales to those predictions.
    tested = np.flatnonzero(np.isfinite(mean).all(1))
    features, Y, mean, disagreement = (part[tested] for part in (features, Y, mean, disagreement))
    weight, groups = (
        weight[tested] / weight[tested].sum(),
        None if groups is None else groups[tested],
    )
    outputs = fit_output_model(Sample.from_arrays(Y, Y[:, :0], weight), mean)
    warped_mean = outputs.locate_mean(mean)
    cells = impute_scores(outputs, outputs.locate_cells(Y), warped_mean, weight)
    scale_model, rows = fit_scale_model(
        TrainingSet(features, Y, weight, groups), outputs, warped_mean, disagreement, cells, options
    )

    # 3. Fit the density of the scaled residuals, and score the rows under it.
    def fit_density(density: ICNNTransport, index: Array) -> ResidualDistribution:
        part = OutputCells(*(array[index] for array in cells)), rows.take(index), weight[index]
        group = None if groups is None else renumber_groups(groups[index])
        return fit_residual_distribution(outputs, *part, group, density, options.seed)

    subset = draw_equal_rows(weight, _MAX_SCORE_COUNT)
    distribution = fit_density(density, np.arange(len(Y)))
    offset = compute_probit_offsets(distribution, rows.take(subset), Y[subset])
    scale_model.line[1] += offset
    parts = [(distribution, subset)]
    if groups is not None:  # a density fits its own few groups too well to score them
        folds = make_folds(
            min(_SCORE_FOLD_COUNT, len(np.unique(groups))), Y, Y, groups, options.seed
        )
        parts = [(fit_density(clone(density), a), subset[np.isin(subset, b)]) for a, b in folds]
    rows = rows._replace(location=rows.location + offset)
    scores = compute_conformal_scores(
        [(item, rows.take(index), Y[index]) for item, index in parts if len(index)]
    )
    return RegressionModel(encoder, blend, estimator, scale_model, distribution), scores


def compute_conformal_scores(
    parts: list[tuple[ResidualDistribution, LocationScale, Array]],
) -> ConformalScores:
    """Each part has some rows and their outputs, and the distribution to score them under."""
    region = np.concatenate([-item.compute_region_scores(rows, Y) for item, rows, Y in parts])
    interval = np.vstack([item.compute_interval_scores(rows, Y) for item, rows, Y in parts])
    return ConformalScores(np.sort(region), np.sort(interval, 0))
