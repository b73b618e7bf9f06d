"""The default model of the mean: a non-negative blend of four learners, fitted out of fold."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, RidgeCV

from skot._arrays import Array
from skot._outliers import find_tail_edge
from skot.regression.cross_fit import CrossFitOptions, Folds, cross_fit, predict_mean
from skot.regression.network import FoldNetworks, fit_fold_networks

_TREE_COUNT, _BOOSTING_ROUNDS = 100, 150  # the first is shared among the folds
_MAX_ISOLATED_ROWS = 3
_MAX_LEAF_COUNT = 3000  # about, in a tree of the forest, which bounds its memory


class MeanPrediction(NamedTuple):
    mean: Array
    disagreement: Array  # between the learners, which predicts the size of the error


class BlendedMean(NamedTuple):
    """Each learner's prediction is the mean over its models, one for each fold."""

    linear: list[BaseEstimator]
    forests: list[BaseEstimator]
    boosters: list[list[BaseEstimator]]  # by output
    networks: FoldNetworks
    coef: Array  # for each output: the learners' weights, and then a constant
    center: Array
    scale: Array

    def predict(self, features: Array) -> MeanPrediction:
        shape = len(features), len(self.center)
        predictions = [
            predict_mean(self.linear, features).reshape(shape),
            predict_mean(self.forests, features).reshape(shape),
            np.column_stack([predict_mean(models, features) for models in self.boosters]),
            self.networks.predict(features).mean(1),
        ]
        return self.combine(np.stack(predictions, -1))

    def combine(self, predictions: Array) -> MeanPrediction:
        mean = (predictions * self.coef[:, :-1]).sum(-1) + self.coef[:, -1]
        return MeanPrediction(self.center + self.scale * mean, predictions[..., 1:].std(-1))


def fit_blended_mean(
    features: Array, Y: Array, folds: Folds, options: CrossFitOptions
) -> tuple[BlendedMean, MeanPrediction]:
    """Return the model, and its out-of-fold predictions."""
    Y = np.column_stack([_clip_isolated_values(column) for column in Y.T])
    center, scale, row_count = Y.mean(0), np.where(Y.std(0) > 0, Y.std(0), 1), len(Y)
    Y = (Y - center) / scale
    target = Y[:, 0] if Y.shape[1] == 1 else Y
    has_rows = min(len(train) for train, _ in folds) > 1
    ridge = RidgeCV(np.geomspace(1e-3, 1e4, 15)) if has_rows else Ridge()
    forest = ExtraTreesRegressor(
        int(np.clip(row_count // 5, 1, -(-_TREE_COUNT // len(folds)))),
        min_samples_leaf=max(2, row_count // _MAX_LEAF_COUNT),
    )
    booster = HistGradientBoostingRegressor(
        max_iter=min(_BOOSTING_ROUNDS, row_count // 3 + 1),
        max_leaf_nodes=int(np.clip(row_count**0.4, 4, 63)),
        min_samples_leaf=10,
        max_features=0.7,
        early_stopping=False,
    )
    linear, by_linear = cross_fit(ridge, features, target, folds, options, is_seeded=False)
    forests, by_forest = cross_fit(forest, features, target, folds, options)
    boosters, by_booster = zip(
        *(cross_fit(booster, features, column, folds, options) for column in Y.T)
    )
    networks, by_network = fit_fold_networks(features, Y, folds, options)
    predictions = np.stack(
        [
            by_linear.reshape(Y.shape),
            by_forest.reshape(Y.shape),
            np.transpose(by_booster),
            by_network,
        ],
        -1,
    )

    is_tested, coef = np.isfinite(by_network[:, 0]), []
    for block, column in zip(predictions[is_tested].transpose(1, 0, 2), Y[is_tested].T):
        weight = nnls(block - block.mean(0), column - column.mean())[0]
        coef.append([*weight, column.mean() - block.mean(0) @ weight])
    model = BlendedMean(linear, forests, list(boosters), networks, np.array(coef), center, scale)
    return model, model.combine(predictions)


def _clip_isolated_values(y: Array) -> Array:
    """Clip distant values that are too few to be learned, and would only shift every prediction."""
    median = np.median(y)
    for sign in 1, -1:
        edge, size = find_tail_edge(sign * (y - median))
        if 0 < size <= max(_MAX_ISOLATED_ROWS, len(y) // 1000):
            y = np.where(sign * (y - median) > edge, median + sign * edge, y)
    return y
