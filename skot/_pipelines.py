"""Reach the last step inside Pipelines and searches."""

from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skot._arrays import UserData


def split_estimator(estimator: BaseEstimator) -> tuple[list[BaseEstimator], BaseEstimator]:
    """Return the transformers, and the last estimator inside any Pipelines and searches."""
    transformers: list[BaseEstimator] = []
    while True:
        if isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        elif isinstance(estimator, Pipeline):
            transformers += [
                step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")
            ]
            estimator = estimator[-1]
        elif hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            return transformers, estimator


def apply_transformers(transformers: list[BaseEstimator], X: UserData) -> UserData:
    for transformer in transformers:
        X = transformer.transform(X)
    return X
