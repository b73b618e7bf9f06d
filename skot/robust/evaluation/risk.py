"""The worst case of a fitted model on any data."""

from typing import Literal

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch

from skot._arrays import UserData
from skot._base import Scorer
from skot._validation import check_limits, check_risk_options
from skot.robust.evaluation.extraction import RiskOptions, prepare_attack
from skot.robust.evaluation.worst_case import compute_worst_distribution, compute_worst_risk
from skot.robust.limits import Limits

MAX_DENSIFIED_ENTRIES = 100_000_000


def worst_case_risk(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData,
    *,
    rho: float,
    epsilon: float,
    cost_matrix: UserData = None,
    sample_weight: UserData = None,
    loss: str | None = None,
    quantile: float | None = None,
    space: Literal["features", "input"] = "features",
) -> float:
    """Compute the worst expected loss of a fitted model when an adversary moves the rows.

    The result is exact for a linear regressor and for a linear classifier of two classes. For
    any other model it is a lower bound: the best attack along a few directions from each row.

    Parameters
    ----------
    estimator : estimator or torch.nn.Module
        Any fitted regressor or classifier, a Pipeline or a search, or a module that returns
        predictions or logits. A module's rows may have any shape.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows. Categories never move: strings, categorical dtypes, and the codes that an
        encoder or `categorical_features` reads.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Their targets.
    rho : float
        The limit on the mean squared move.
    epsilon : float
        The limit on the length of each row's mean move.
    cost_matrix : array-like of shape (n_features,) or (n_features, n_features), default=None
        M in ‖Δ‖² = ΔᵀMΔ, as in :class:`PerturbedMartingaleDRO`. Neither this nor the limits
        are ever read from the estimator.
    sample_weight : array-like of shape (n_samples,), default=None
        The rows' weights.
    loss : str, default=None
        "squared_error", "absolute_error" or "quantile", averaged over outputs; or "log_loss" or
        "zero_one". None is the model's own absolute or quantile loss if it has one, else the
        squared error, or the log-loss for a classifier and for a module with several logits.
    quantile : float, default=None
        The quantile of the pinball loss. None is the model's own, or else 0.5.
    space : {"features", "input"}, default="features"
        Perturb the input of a Pipeline's last step, or the Pipeline's own input. Only risks
        in the same space compare.

    Returns
    -------
    risk : float
        The worst-case risk.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skot import worst_case_risk
    >>> X, y = [[0], [1]], [0, 2]
    >>> round(worst_case_risk(LinearRegression().fit(X, y), X, y, rho=0.25, epsilon=0), 6)
    1.0
    """
    limits = Limits(*check_limits("worst_case_risk", rho, epsilon))
    check_risk_options("worst_case_risk", loss, quantile, space)
    model, problem, *_ = prepare_attack(
        estimator, X, y, sample_weight, RiskOptions(cost_matrix, loss, quantile, space)
    )
    return compute_worst_risk(model, problem.drop_zero_weights(), limits)


def worst_case_distribution(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData,
    *,
    rho: float,
    epsilon: float,
    cost_matrix: UserData = None,
    sample_weight: UserData = None,
    loss: str | None = None,
    quantile: float | None = None,
    space: Literal["features", "input"] = "features",
) -> Bunch:
    """Find the perturbed sample that attains :func:`worst_case_risk`.

    Each row of positive weight goes to a few points, usually two, which need not be equally
    likely. The target must have one output, since each output would have its own adversary.

    Parameters
    ----------
    estimator, X, y, rho, epsilon, cost_matrix, sample_weight, loss, quantile, space
        As in :func:`worst_case_risk`.

    Returns
    -------
    distribution : sklearn.utils.Bunch
        `X`, the dense points, in the `space` that was perturbed; `y`, their targets;
        `weight`, their probabilities; and `row`, the index of the row that each came from.
    """
    limits = Limits(*check_limits("worst_case_distribution", rho, epsilon))
    check_risk_options("worst_case_distribution", loss, quantile, space)
    options = RiskOptions(cost_matrix, loss, quantile, space)
    model, problem, classes, restore_rows = prepare_attack(estimator, X, y, sample_weight, options)
    if len(problem.loss.split_targets(problem.y)) > 1:
        raise ValueError(
            f"worst_case_distribution takes one output, and y has {problem.n_outputs}: each output "
            "has its own adversary."
        )
    if sparse.issparse(problem.X) and np.prod(problem.X.shape) > MAX_DENSIFIED_ENTRIES:
        raise ValueError(
            f"The worst distribution is dense, and sparse X of shape {problem.X.shape} is over "
            f"the limit of {MAX_DENSIFIED_ENTRIES:,} entries. Pass fewer rows, or use "
            "worst_case_risk."
        )
    points, row, probability = compute_worst_distribution(
        model, problem.drop_zero_weights(), limits
    )
    row = np.flatnonzero(problem.weight)[row]
    target = problem.y[:, 0] if classes is None else classes[problem.y]
    weight = probability * problem.weight[row] / problem.weight.sum()
    return Bunch(X=restore_rows(points), y=target[row], weight=weight, row=row)


def make_robust_scorer(
    *,
    rho: float,
    epsilon: float,
    cost_matrix: UserData = None,
    loss: str | None = None,
    quantile: float | None = None,
    space: Literal["features", "input"] = "features",
) -> Scorer:
    """Make a scorer, for ``GridSearchCV`` and its kin, from minus the worst-case risk.

    Parameters
    ----------
    rho, epsilon, cost_matrix, loss, quantile, space
        The threat model to score against, as in :func:`worst_case_risk`. It stays the same for
        every candidate, whatever limits that was trained with.

    Returns
    -------
    scorer : callable
        ``scorer(estimator, X, y, sample_weight=None)``. Higher is better.
    """
    check_risk_options("make_robust_scorer", loss, quantile, space)
    return _RobustScorer(
        *check_limits("make_robust_scorer", rho, epsilon), cost_matrix, loss, quantile, space
    )


class _RobustScorer(Scorer):
    _factory = "make_robust_scorer"

    def __init__(
        self,
        rho: float,
        epsilon: float,
        cost_matrix: UserData,
        loss: str | None,
        quantile: float | None,
        space: str,
    ) -> None:
        self.rho = rho
        self.epsilon = epsilon
        self.cost_matrix = cost_matrix
        self.loss = loss
        self.quantile = quantile
        self.space = space

    def score(
        self, estimator: BaseEstimator, X: UserData, y: UserData, sample_weight: UserData = None
    ) -> float:
        limit_arguments = self.get_params(deep=False)
        return -worst_case_risk(estimator, X, y, sample_weight=sample_weight, **limit_arguments)


make_robust_scorer.__module__ = "skot"
