"""A scorer that brings its own target."""

from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skot._arrays import UserData
from skot._base import Scorer
from skot.transport.estimator import ICNNTransport


def make_transport_scorer(
    X_target: UserData, *, target_weight: UserData = None, target_groups: UserData = None
) -> Scorer:
    """Make a scorer, for ``GridSearchCV`` and its kin, that judges maps against a target.

    Parameters
    ----------
    X_target : array-like of shape (n_target_samples, n_features)
        Target rows, best ones that no candidate was fitted on. In a Pipeline they go through
        the earlier steps only if its `transform_input` names "X_target", as in `fit`.
    target_weight : array-like of shape (n_target_samples,), default=None
        Their weights.
    target_groups : array-like of shape (n_target_samples,), default=None
        Their labels, if the maps are fitted with `target_groups`.

    Returns
    -------
    scorer : callable
        ``scorer(estimator, X, y=None, sample_weight=None)``, which gives
        :meth:`ICNNTransport.score`. The estimator may be a Pipeline with a transport step.
    """
    return _TransportScorer(X_target, target_weight, target_groups)


make_transport_scorer.__module__ = "skot"


class _TransportScorer(Scorer):
    _factory = "make_transport_scorer"

    def __init__(self, X_target: UserData, target_weight: UserData, target_groups: UserData):
        self.X_target = X_target
        self.target_weight = target_weight
        self.target_groups = target_groups

    def score(
        self,
        estimator: BaseEstimator,
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
    ) -> float:
        Z = self.X_target
        while isinstance(estimator, Pipeline):
            maps = [k for k, (_, step) in enumerate(estimator.steps) if _contains_transport(step)]
            position = maps[-1] if maps else len(estimator) - 1
            moves_target = "X_target" in (estimator.transform_input or [])
            for _, step in estimator.steps[:position]:
                if step not in (None, "passthrough"):
                    X, Z = step.transform(X), step.transform(Z) if moves_target else Z
            estimator = estimator[position]
        return estimator.score(
            X,
            X_target=Z,
            sample_weight=sample_weight,
            target_weight=self.target_weight,
            target_groups=self.target_groups,
        )


def _contains_transport(step: object) -> bool:
    if isinstance(step, FrozenEstimator):
        return _contains_transport(step.estimator)
    if isinstance(step, Pipeline):
        return any(_contains_transport(inner) for _, inner in step.steps)
    return isinstance(step, ICNNTransport)
