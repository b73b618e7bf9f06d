"""Cross-validation of rho and epsilon for the linear models."""

from copy import deepcopy
from functools import partial
from inspect import signature
from typing import Literal, NamedTuple, Self

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, _safe_indexing, indexable
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from skot._arrays import Array, UserData
from skot._validation import check_limits, resolve_auto
from skot.robust.estimators._docs import fill_shared_docs
from skot.robust.estimators.base import RobustEstimator, warn_unless_converged
from skot.robust.estimators.classifier import PerturbedMartingaleDROClassifier, RobustClassifier
from skot.robust.estimators.regressors import (
    PerturbedMartingaleDRO,
    RegressionLossName,
    RobustRegressor,
)
from skot.robust.limits import SolverOptions
from skot.robust.linear.solver import LinearSolver
from skot.robust.models import RobustFitResult
from skot.robust.problem import RobustProblem
from skot.robust.tuning.folds import Fold, ValidationUnits
from skot.robust.tuning.rho import select_linear_rho
from skot.robust.tuning.search import Search, compute_default_scores

_RHO_FACTORS = np.logspace(-1, 1, 5)
_EPSILON_FACTORS = np.array([0, 0.25, 0.5, 1])  # of √rho: from ridge to every row moving fully


class _ScoringData(NamedTuple):
    """The data as the user gave it, since a scorer may read names or labels."""

    X: UserData
    y: UserData
    is_weighted: bool


class LimitSearch(RobustEstimator):
    """What both searches share."""

    _candidate_type: type[PerturbedMartingaleDRO | PerturbedMartingaleDROClassifier]
    rhos: UserData
    epsilons: UserData
    cv: UserData
    scoring: UserData
    n_jobs: int | None
    tol: float | Literal["auto"]
    max_iter: int | Literal["auto"]

    @fill_shared_docs
    def fit(
        self,
        X: UserData,
        y: UserData,
        sample_weight: UserData = None,
        groups: UserData = None,
        *,
        X_target: UserData = None,
    ) -> Self:
        """Score every pair of limits on each fold, then fit the best pair on all rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The target or labels. All outputs share one choice.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights, for the fits and the scores.
        groups : array-like of shape (n_samples,), default=None
            Group labels, for a splitter that needs them.
        %(X_target)s

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with self._fit_atomically():
            problem, stopping = (
                self._validate_input(X, y, sample_weight, X_target),
                SolverOptions(self.tol, self.max_iter),
            )
            solver = LinearSolver(self._apply_weights(problem))
            rhos, epsilons = self._make_grid(solver)
            is_weighted = sample_weight is not None and self._scorer_takes_weights()
            folds, caps = self._make_folds(problem, X, y, groups)
            is_weighted |= caps is not None and sample_weight is None
            if self.scoring is None:
                scorer = partial(compute_default_scores, is_weighted, caps)
            else:
                is_weighted &= self._scorer_takes_weights()
                data = _ScoringData(indexable(X)[0], indexable(y)[0], is_weighted)
                scorer = partial(self._score_fits, data)
            search = Search(
                problem,
                folds,
                scorer,
                self._apply_weights,
                stopping._replace(certify=False),
                self.n_jobs,
            )
            # Held-out rows come from X, so they always favor a smaller rho under a learned cost.
            extends = isinstance(self.rhos, str) and X_target is None
            scores = (search.run_extending if extends else search.run)(rhos, epsilons)

            self.cv_results_ = scores.make_results_table()
            self.best_score_ = float(scores.by_fold[:, scores.best].mean())
            final = solver.solve(scores.grid[scores.best], stopping)
            warn_unless_converged([final.report, *scores.failures])
            self._set_fitted_attributes(final)
        return self

    def _make_folds(
        self, problem: RobustProblem, X: UserData, y: UserData, groups: UserData
    ) -> tuple[list[Fold], Array | None]:
        """Return the folds, and for an automatic search the cap on each row's loss."""
        if self.cv is None and isinstance(self.rhos, str):
            positive, rows = problem.drop_zero_weights(), np.flatnonzero(problem.weight)
            folds = [
                Fold(rows[train], rows[test], np.bincount(rows, fraction, len(problem.y)))
                for train, test, fraction in ValidationUnits.from_problem(positive).make_folds()
            ]
            weight = problem.weight / problem.weight.sum()
            if len(folds) > 1:
                _, caps = problem.loss.compute_loss_caps(problem.y, weight, problem.n_outputs)
                return folds, caps
        splitter = check_cv(self.cv, problem.y, classifier=is_classifier(self))
        indices = np.arange(len(problem.y))  # indexing converts boolean masks
        splits = splitter.split(*indexable(X, y, groups))
        return [Fold(indices[train], indices[test]) for train, test in splits], None

    def _make_grid(self, solver: LinearSolver) -> tuple[list[float], list[float]]:
        is_needed = isinstance(self.rhos, str) or isinstance(self.epsilons, str)
        rho = select_linear_rho(solver, "auto") if is_needed else 0.0
        factors = _RHO_FACTORS if self._threat_ is None else _RHO_FACTORS / _RHO_FACTORS[0]
        rhos = resolve_auto(self.rhos, rho * factors)
        epsilons = resolve_auto(self.epsilons, np.r_[np.sqrt(rho) * _EPSILON_FACTORS, np.inf])
        if not (len(rhos) and len(epsilons)):
            raise ValueError(
                f"rhos and epsilons must each hold at least one value; got {rhos!r} and "
                f"{epsilons!r}."
            )
        owner = type(self).__name__
        return [check_limits(owner, rho, 0)[0] for rho in rhos], [
            check_limits(owner, 0, e)[1] for e in epsilons
        ]

    def _scorer_takes_weights(self) -> bool:
        scorer = check_scoring(self, self.scoring)
        if get_config()["enable_metadata_routing"]:
            owner = self if self.scoring is None else scorer
            if get_routing_for_object(owner).score.requests.get("sample_weight") is False:
                return False
        if hasattr(scorer, "_accept_sample_weight"):
            return scorer._accept_sample_weight()
        return "sample_weight" in signature(scorer).parameters

    def _score_fits(
        self,
        data: _ScoringData,
        fits: list[RobustFitResult],
        validation: RobustProblem,
        rows: Array,
    ) -> list[float]:
        scorer = check_scoring(self, self.scoring)
        X, y = _safe_indexing(data.X, rows), _safe_indexing(data.y, rows)
        options = {"sample_weight": validation.weight} if data.is_weighted else {}
        if hasattr(scorer, "_score_func") and get_config()["enable_metadata_routing"]:
            scorer = deepcopy(scorer).set_score_request(sample_weight=True) if options else scorer
        return [scorer(self._make_candidate(fit), X, y, **options) for fit in fits]

    def _make_candidate(self, fit: RobustFitResult) -> RobustEstimator:
        """The estimator that ``GridSearchCV`` would hand to a scorer, from a fit on the path."""
        candidate = self._candidate_type(*fit.report.limits)
        shared = candidate.get_params().keys() & self.get_params(deep=False).keys()
        # The candidate shares this estimator's columns, classes and cost.
        for name, value in vars(self).items():
            if name in shared or name.endswith("_"):
                setattr(candidate, name, value)
        candidate._set_fitted_attributes(fit)
        return candidate

    def get_metadata_routing(self) -> MetadataRequest:
        """Ask for `groups` if the splitter does, as ``GridSearchCV`` would.

        Returns
        -------
        routing : MetadataRequest
            What each method consumes.
        """
        request = get_routing_for_object(super().get_metadata_routing())
        if hasattr(self.cv, "get_metadata_routing") and request.fit.requests.get("groups") is None:
            alias = get_routing_for_object(self.cv).split.requests.get("groups")
            request.fit.add_request(param="groups", alias=alias)
        return request

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@fill_shared_docs
class PerturbedMartingaleDROCV(RobustRegressor, LimitSearch):
    """Linear martingale DRO, with rho and epsilon chosen by cross-validation.

    It makes the choice of ``GridSearchCV`` over :class:`PerturbedMartingaleDRO`, but each fold
    factorises its data once, and each grid point starts from its neighbour's solution.

    Parameters
    ----------
    %(search)s
    %(loss)s
    %(cost)s
    %(intercept)s
    %(tol)s
    max_iter : int or "auto", default="auto"
        The most iterations of each fit.

    Attributes
    ----------
    %(linear)s
    %(searched)s

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skot import PerturbedMartingaleDROCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> round(PerturbedMartingaleDROCV().fit(X, y).best_score_, 2)
    0.46
    """

    __module__ = "skot"
    _candidate_type = PerturbedMartingaleDRO

    def __init__(
        self,
        rhos: UserData = "auto",
        epsilons: UserData = "auto",
        *,
        loss: RegressionLossName = "squared_error",
        quantile: float = 0.5,
        cv: UserData = None,
        scoring: UserData = None,
        n_jobs: int | None = None,
        cost_matrix: UserData = None,
        fit_intercept: bool = True,
        tol: float | Literal["auto"] = "auto",
        max_iter: int | Literal["auto"] = "auto",
    ) -> None:
        self.rhos = rhos
        self.epsilons = epsilons
        self.loss = loss
        self.quantile = quantile
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.cost_matrix = cost_matrix
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter


@fill_shared_docs
class PerturbedMartingaleDROClassifierCV(RobustClassifier, LimitSearch):
    """The linear DRO classifier, with rho and epsilon chosen by cross-validation.

    It makes the choice of ``GridSearchCV`` over :class:`PerturbedMartingaleDROClassifier`, but
    each grid point starts from its neighbour's solution.

    Parameters
    ----------
    %(search)s
    %(cost)s
    %(class_weight)s
    %(intercept)s
    %(classifier_tol)s
    max_iter : int or "auto", default="auto"
        The most iterations of each fit.

    Attributes
    ----------
    %(classifier)s
    %(searched)s

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skot import PerturbedMartingaleDROClassifierCV
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> PerturbedMartingaleDROClassifierCV().fit(X, y).best_score_ > 0.95
    True
    """

    __module__ = "skot"
    _candidate_type = PerturbedMartingaleDROClassifier

    def __init__(
        self,
        rhos: UserData = "auto",
        epsilons: UserData = "auto",
        *,
        cv: UserData = None,
        scoring: UserData = None,
        n_jobs: int | None = None,
        cost_matrix: UserData = None,
        class_weight: UserData = None,
        fit_intercept: bool = True,
        tol: float | Literal["auto"] = "auto",
        max_iter: int | Literal["auto"] = "auto",
    ) -> None:
        self.rhos = rhos
        self.epsilons = epsilons
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.cost_matrix = cost_matrix
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
