"""The default model of the mean: a non-negative blend of four learners, fitted out of fold."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, RidgeCV

from skot._arrays import Array, compute_column_means
from skot._outliers import find_tail_edge
from skot._table.duplicates import find_canonical_rows
from skot._table.sample import Sample
from skot.regression.cross_fit import CrossFitOptions, Folds, TrainingSet, cross_fit
from skot.regression.forest import Forest
from skot.regression.network import FoldNetworks, fit_fold_networks

_TREE_COUNT = 40  # the folds share twice as many
_BOOSTING_ROUNDS, _BOOSTING_RATE = 80, 0.16
_MAX_ISOLATED_ROWS = 3
_MAX_LEAF_COUNT = 3000  # about, in a tree of the forest, which bounds its memory


class MeanPrediction(NamedTuple):
    mean: Array
    disagreement: Array  # between the learners, which predicts the size of the error


class BlendedMean(NamedTuple):
    linear: Array  # a column for each output; the last row is the intercept
    forest: Forest
    boosters: list[Forest]  # by output
    networks: FoldNetworks
    coef: Array  # for each output: the learners' weights, and then a constant
    center: Array
    scale: Array

    def predict(self, features: Array) -> MeanPrediction:
        predictions = [
            features @ self.linear[:-1] + self.linear[-1],
            self.forest.predict(features),
            np.hstack([booster.predict(features) for booster in self.boosters]),
            self.networks.predict(features).mean(1),
        ]
        return self.combine(np.stack(predictions, -1))

    def combine(self, predictions: Array) -> MeanPrediction:
        mean = (predictions * self.coef[:, :-1]).sum(-1) + self.coef[:, -1]
        return MeanPrediction(self.center + self.scale * mean, predictions[..., 1:].std(-1))


def fit_blended_mean(
    features: Array, Y: Array, weight: Array, folds: Folds, options: CrossFitOptions
) -> tuple[BlendedMean, MeanPrediction]:
    """Return the model of all rows, and the out-of-fold predictions."""
    # Training sees the rows in a canonical order, so that a weight acts as so many repeats.
    is_training = np.transpose([np.isin(np.arange(len(Y)), train) for train, _ in folds])
    index, row_weight = find_canonical_rows(
        Sample.from_arrays(np.c_[features, Y], is_training * 1.0, weight)
    )
    folds = [(np.flatnonzero(flags), test) for flags, (_, test) in zip(is_training[index].T, folds)]
    row_count, row_weight = len(index), row_weight * len(index)
    clipped = np.column_stack([_clip_isolated_values(column) for column in Y[index].T])
    center = compute_column_means(clipped, row_weight / row_count)
    scale = np.sqrt(row_weight @ (clipped - center) ** 2 / row_count)
    scale[scale == 0] = 1
    Y = (np.clip(Y, clipped.min(0), clipped.max(0)) - center) / scale
    data = TrainingSet(features[index], Y[index], row_weight if np.ptp(row_weight) > 0 else None)

    def make_ridge(fit_index: int) -> BaseEstimator:
        has_rows = min(len(train) for train, _ in folds) > 1
        return RidgeCV(np.geomspace(1e-3, 1e4, 15)) if has_rows else Ridge()

    def make_forest(fit_index: int) -> BaseEstimator:
        tree_count = _TREE_COUNT if fit_index == len(folds) else -(-2 * _TREE_COUNT // len(folds))
        return ExtraTreesRegressor(
            int(np.clip(row_count // 5, 1, tree_count)),
            min_samples_leaf=max(2, row_count // _MAX_LEAF_COUNT),
            random_state=options.get_seed(fit_index),
        )

    def make_booster(fit_index: int) -> BaseEstimator:
        return HistGradientBoostingRegressor(
            learning_rate=_BOOSTING_RATE,
            max_iter=min(_BOOSTING_ROUNDS, row_count // 5 + 1),
            max_leaf_nodes=int(np.clip(row_count**0.4, 4, 63)),
            min_samples_leaf=10,
            max_features=0.7,
            early_stopping=False,
            random_state=options.get_seed(fit_index),
        )

    flat = data._replace(y=data.y[:, 0]) if Y.shape[1] == 1 else data
    (ridge,), by_ridge = cross_fit(make_ridge, flat, features, folds, options)
    forests, by_forest = cross_fit(make_forest, flat, features, folds, options)
    boosters, by_booster = zip(
        *(cross_fit(make_booster, data._replace(y=y), features, folds, options) for y in data.y.T)
    )
    networks, by_network = fit_fold_networks(data, features, folds, options)
    parts = by_ridge.reshape(Y.shape), by_forest.reshape(Y.shape), np.transpose(by_booster)
    predictions = np.stack([*parts, by_network], -1)

    is_tested, coef = np.isfinite(by_network[:, 0]), []
    weight = weight[is_tested] / weight[is_tested].sum()
    for block, column in zip(predictions[is_tested].transpose(1, 0, 2), Y[is_tested].T):
        offset, level, root = weight @ block, weight @ column, np.sqrt(weight)
        blend = nnls(root[:, None] * (block - offset), root * (column - level))[0]
        coef.append([*blend, level - offset @ blend])
    model = BlendedMean(
        np.c_[np.atleast_2d(ridge.coef_), ridge.intercept_].T,
        Forest.from_ensembles(forests),
        list(map(Forest.from_ensembles, boosters)),
        networks,
        np.array(coef),
        center,
        scale,
    )
    return model, model.combine(predictions)


def _clip_isolated_values(y: Array) -> Array:
    """Clip distant values that are too few to be learned, and would only shift every prediction."""
    median = np.median(y)
    for sign in 1, -1:
        edge, size = find_tail_edge(sign * (y - median))
        if 0 < size <= max(_MAX_ISOLATED_ROWS, len(y) // 1000):
            y = np.where(sign * (y - median) > edge, median + sign * edge, y)
    return y
