"""A scorer of the whole predicted distribution."""

from typing import Literal

import numpy as np
from sklearn.base import BaseEstimator

from skot._arrays import UserData
from skot._base import Scorer
from skot._pipelines import apply_transformers, split_estimator
from skot._validation import check_weights
from skot.regression.region import read_outputs

_CRPS_LEVELS = (np.arange(50) + 0.5) / 50
_COVERAGE = 0.9


def make_distribution_scorer(metric: Literal["log_likelihood", "crps", "interval"]) -> Scorer:
    """Make a scorer, for ``GridSearchCV`` and its kin, of a :class:`TransportRegressor`.

    Parameters
    ----------
    metric : {"log_likelihood", "crps", "interval"}
        The mean joint log-density; minus the continuous ranked probability score; or minus the
        interval score of 90% intervals, which is their width plus 20 times any miss. The last two
        are averaged over the outputs.

    Returns
    -------
    scorer : callable
        ``scorer(estimator, X, y, sample_weight=None)``. Higher is better. The estimator may be a
        Pipeline that ends in the regressor.
    """
    if metric not in ("log_likelihood", "crps", "interval"):
        raise ValueError(f"metric must be 'log_likelihood', 'crps' or 'interval'; got {metric!r}.")
    return _DistributionScorer(metric)


make_distribution_scorer.__module__ = "skot"


class _DistributionScorer(Scorer):
    _factory = "make_distribution_scorer"

    def __init__(self, metric: str) -> None:
        self.metric = metric

    def score(
        self, estimator: BaseEstimator, X: UserData, y: UserData, sample_weight: UserData = None
    ) -> float:
        transformers, regressor = split_estimator(estimator)
        X, Y = apply_transformers(transformers, X), read_outputs(y, regressor._output_names_)
        if self.metric == "log_likelihood":
            scores = regressor.predict_log_density(X, Y)
        elif self.metric == "crps":  # twice the mean pinball loss
            errors = Y[..., None] - regressor.predict_quantiles(X, _CRPS_LEVELS).reshape(
                *Y.shape, -1
            )
            scores = -2 * (errors * (_CRPS_LEVELS - (errors < 0))).mean((1, 2))
        else:
            bounds = regressor.predict_interval(X, _COVERAGE).reshape(*Y.shape, 2)
            lower, upper = np.moveaxis(bounds, -1, 0)
            miss = np.abs(Y - np.clip(Y, lower, upper))
            scores = -(upper - lower + 2 / (1 - _COVERAGE) * miss).mean(1)
        return float(np.average(scores, weights=check_weights(sample_weight, Y)))
