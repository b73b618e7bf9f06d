"""The martingale DRO classifier."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from skot._arrays import Array, Matrix, UserData
from skot._validation import Seed, check_weights
from skot.robust.estimators._docs import fill_shared_docs
from skot.robust.estimators.base import RobustEstimator, Target
from skot.robust.losses import LogLoss
from skot.robust.problem import RobustProblem
from skot.robust.settings import RobustSettings, Solver, UserModule, accepts_sparse

if TYPE_CHECKING:
    import torch


class RobustClassifier(ClassifierMixin, RobustEstimator):
    """A classifier's input checks and predictions."""

    class_weight: UserData

    def _validate_target(self, X: UserData, y: UserData) -> tuple[Matrix, Target]:
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        classes = np.unique(y) if y.dtype.kind in "biu" else None
        if classes is None or len(classes) > 2:  # two distinct integers are always labels
            check_classification_targets(y)
        self.classes_ = np.unique(y) if classes is None else classes
        return X, Target(
            np.searchsorted(self.classes_, np.asarray(y)), LogLoss(), len(self.classes_)
        )

    def _apply_weights(self, problem: RobustProblem) -> RobustProblem:
        problem = problem.drop_zero_weights()
        present = np.flatnonzero(np.bincount(problem.y))
        by_class, weight = np.ones(problem.n_outputs), problem.weight
        if self.class_weight is not None:
            by_class[present] = compute_class_weight(
                self.class_weight,
                classes=self.classes_[present],
                y=self.classes_[problem.y],
                sample_weight=problem.weight,
            )
            weight = check_weights(weight * by_class[problem.y], problem.X, "class_weight")
        if np.count_nonzero(by_class[present]) < 2:
            raise ValueError(
                "y must have at least two classes of positive weight; got 1 class, "
                f"{self.classes_[present[by_class[present] > 0]].tolist()}."
            )
        return replace(problem, weight=weight).drop_zero_weights()

    def _compute_logits(self, X: UserData) -> Array:
        output = self._compute_outputs(X)
        return np.hstack([np.zeros_like(output), output]) if output.shape[1] == 1 else output

    def decision_function(self, X: UserData) -> Array:
        """Compute the logits.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows. A linear model also takes a sparse matrix.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            A logit for each class; with two classes, the log-odds of the second.
        """
        logits = self._compute_logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: UserData) -> Array:
        """Estimate the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows. A linear model also takes a sparse matrix.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        return softmax(self._compute_logits(X), axis=1)

    def predict_log_proba(self, X: UserData) -> Array:
        """Estimate the logarithm of the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows. A linear model also takes a sparse matrix.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        return log_softmax(self._compute_logits(X), axis=1)

    def predict(self, X: UserData) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows. A linear model also takes a sparse matrix.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            One of `classes_` for each row.
        """
        best = self._compute_logits(X).argmax(1)
        return self.classes_[best]


@fill_shared_docs
class PerturbedMartingaleDROClassifier(RobustClassifier):
    """Classification against the worst perturbation of the features, under two limits.

    Minimises the worst expected log-loss when each row moves by a random Δ with E‖Δ‖² ≤ rho
    over the sample and ‖E[Δ | row]‖ ≤ epsilon for every row. A linear model of two classes is
    solved exactly. With more classes it minimises a convex upper bound on that risk.

    Parameters
    ----------
    %(rho)s
    %(epsilon)s
    solver : {"auto", "exact", "torch"}, default="auto"
        "exact" fits a linear model to a certified gap. "torch" trains any model against a
        gradient adversary. "auto" is "exact" where it applies, else "torch".
    %(model)s
    %(cost)s
    %(penalty)s
    %(class_weight)s
    %(intercept)s
    %(classifier_tol)s
    %(training)s

    Attributes
    ----------
    %(classifier)s
    %(fitted)s

    Examples
    --------
    >>> from skot import PerturbedMartingaleDROClassifier
    >>> model = PerturbedMartingaleDROClassifier(rho=0.1, epsilon=0.2)
    >>> model.fit([[0], [1], [4], [5]], ["a", "a", "b", "b"]).predict([[2], [3]]).tolist()
    ['a', 'b']
    """

    __module__ = "skot"

    def __init__(
        self,
        rho: float | Literal["auto"] = "auto",
        epsilon: float | Literal["auto"] = "auto",
        *,
        solver: Solver | Literal["auto"] = "auto",
        hidden_layer_sizes: UserData = (),
        module: "UserModule | None" = None,
        cost_matrix: UserData = None,
        transport_penalty: float | None = None,
        class_weight: UserData = None,
        fit_intercept: bool = True,
        tol: float | Literal["auto"] = "auto",
        max_iter: int | Literal["auto"] = "auto",
        warm_start: bool = False,
        batch_size: int | Literal["auto"] = "auto",
        learning_rate: float | Literal["auto"] = "auto",
        random_state: Seed = None,
        device: "str | torch.device" = "cpu",
        verbose: bool = False,
    ) -> None:
        self.rho = rho
        self.epsilon = epsilon
        self.solver = solver
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.cost_matrix = cost_matrix
        self.transport_penalty = transport_penalty
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    @fill_shared_docs
    def fit(
        self, X: UserData, y: UserData, sample_weight: UserData = None, *, X_target: UserData = None
    ) -> Self:
        """Fit against the worst perturbation of X.

        Parameters
        ----------
        %(classification_data)s
        %(X_target)s

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with self._fit_atomically(("auto", "exact", "torch"), self.warm_start) as previous:
            settings, problem = (
                RobustSettings.from_estimator(self),
                self._validate_input(X, y, sample_weight, X_target),
            )
            if previous is not None and not np.array_equal(previous.classes_, self.classes_):
                raise ValueError(
                    "warm_start=True requires the classes of the previous fit, "
                    f"{previous.classes_.tolist()}; y has classes {self.classes_.tolist()}. Set "
                    "warm_start=False to refit."
                )
            self._solve_problem(problem, settings, previous, self.random_state)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = accepts_sparse(self)
        return tags
