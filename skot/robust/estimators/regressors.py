"""The martingale DRO regressors."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import d2_absolute_error_score, d2_pinball_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from skot._arrays import Array, Matrix, UserData
from skot._validation import Seed
from skot.robust.estimators._docs import fill_shared_docs
from skot.robust.estimators.base import RobustEstimator, Target
from skot.robust.losses import make_loss
from skot.robust.settings import RobustSettings, Solver, UserModule, accepts_sparse

if TYPE_CHECKING:
    import torch

_SOLVERS = ("auto", "exact", "cvxpy", "torch")

RegressionLossName: TypeAlias = Literal["squared_error", "absolute_error", "quantile"]


class RobustRegressor(MultiOutputMixin, RegressorMixin, RobustEstimator):
    """A regressor's input checks and predictions. Its attributes are shaped as Ridge's."""

    loss: RegressionLossName
    quantile: float

    def _validate_target(self, X: UserData, y: UserData) -> tuple[Matrix, Target]:
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=np.float64, y_numeric=True, multi_output=True
        )
        if sparse.issparse(y) or y.dtype.kind not in "biuf":
            raise ValueError(
                f"y must be a dense array of numbers; got {type(y).__name__} of dtype {y.dtype}."
            )
        if self.loss != "quantile" and self.quantile != 0.5:
            warnings.warn(
                f"quantile={self.quantile} is ignored under loss={self.loss!r}. Set "
                "loss='quantile' to predict that quantile.",
                stacklevel=4,
            )
        self._scalar_intercept_ = y.ndim == 1
        columns = y.astype(np.float64, copy=False).reshape(len(y), -1)
        return X, Target(columns, make_loss(self.loss, self.quantile), columns.shape[1])

    def _reshape_coef(self, coef: Array) -> Array:
        return coef[0] if len(coef) == 1 else coef

    def _reshape_intercept(self, intercept: Array) -> Array:
        return intercept[0] if self._scalar_intercept_ else intercept

    def predict(self, X: UserData) -> Array:
        """Predict the target.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows. A linear model also takes a sparse matrix.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions.
        """
        output = self._compute_outputs(X)
        return output[:, 0] if output.shape[1] == 1 else output

    def score(self, X: UserData, y: UserData, sample_weight: UserData = None) -> float:
        """Return the fraction of the best constant's loss that the model explains.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.

        Returns
        -------
        score : float
            R² under the squared error, and otherwise the D² of `loss`.
        """
        metric = {
            "squared_error": r2_score,
            "absolute_error": d2_absolute_error_score,
            "quantile": partial(d2_pinball_score, alpha=self.quantile),
        }[self.loss]
        return float(metric(y, self.predict(X), sample_weight=sample_weight))


@fill_shared_docs
class MartingaleDRORegressor(RobustRegressor):
    """Regression against the worst noise of mean zero in the features.

    Minimises the worst expected loss when each row moves by a random Δ with
    E[Δ | row] = 0 and E‖Δ‖² ≤ rho. A linear model of squared error is ``Ridge(alpha=N * rho)``.

    Parameters
    ----------
    %(rho)s
    %(loss)s
    %(solver)s
    %(model)s
    %(cost)s
    %(intercept)s
    %(tol)s
    %(training)s

    Attributes
    ----------
    %(linear)s
    %(fitted)s

    See Also
    --------
    PerturbedMartingaleDRO : Also lets each row's mean move.

    Examples
    --------
    >>> from skot import MartingaleDRORegressor
    >>> MartingaleDRORegressor(rho=0.25).fit([[0], [1]], [0, 1]).coef_.round(3)
    array([0.5])
    """

    __module__ = "skot"
    epsilon: float | Literal["auto"] = 0.0
    transport_penalty: float | None = None

    def __init__(
        self,
        rho: float | Literal["auto"] = "auto",
        *,
        loss: RegressionLossName = "squared_error",
        quantile: float = 0.5,
        solver: Solver | Literal["auto"] = "auto",
        hidden_layer_sizes: UserData = (),
        module: "UserModule | None" = None,
        cost_matrix: UserData = None,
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
        self.loss = loss
        self.quantile = quantile
        self.solver = solver
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.cost_matrix = cost_matrix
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
        """Fit against the worst noise in X.

        Parameters
        ----------
        %(regression_data)s
        %(X_target)s

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with self._fit_atomically(_SOLVERS, self.warm_start) as previous:
            settings = RobustSettings.from_estimator(self)
            self._solve_problem(
                self._validate_input(X, y, sample_weight, X_target),
                settings,
                previous,
                self.random_state,
            )
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = accepts_sparse(self)
        return tags


@fill_shared_docs
class PerturbedMartingaleDRO(RobustRegressor):
    """Regression against the worst perturbation of the features, under two limits.

    Minimises the worst expected loss when each row moves by a random Δ with
    E‖Δ‖² ≤ rho over the sample and ‖E[Δ | row]‖ ≤ epsilon for every row. As epsilon grows,
    a linear model goes from ridge through Jacobian regularisation to square-root ridge.

    Parameters
    ----------
    %(rho)s
    %(epsilon)s
    %(loss)s
    %(solver)s
    %(model)s
    %(cost)s
    %(penalty)s
    %(intercept)s
    %(tol)s
    %(training)s

    Attributes
    ----------
    %(linear)s
    %(fitted)s

    See Also
    --------
    PerturbedMartingaleDROCV : Chooses rho and epsilon by cross-validation.
    worst_case_risk : The same risk, for a fitted model on any data.

    References
    ----------
    Li, Lin, Blanchet and Nguyen, "Tikhonov Regularization is Optimal Transport Robust under
    Martingale Constraints", NeurIPS 2022.

    Examples
    --------
    >>> from skot import PerturbedMartingaleDRO
    >>> PerturbedMartingaleDRO(rho=0.25, epsilon=0.1).fit([[0], [1]], [0, 1]).coef_.round(3)
    array([0.5])
    """

    __module__ = "skot"

    def __init__(
        self,
        rho: float | Literal["auto"] = "auto",
        epsilon: float | Literal["auto"] = "auto",
        *,
        loss: RegressionLossName = "squared_error",
        quantile: float = 0.5,
        solver: Solver | Literal["auto"] = "auto",
        hidden_layer_sizes: UserData = (),
        module: "UserModule | None" = None,
        cost_matrix: UserData = None,
        transport_penalty: float | None = None,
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
        self.loss = loss
        self.quantile = quantile
        self.solver = solver
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.cost_matrix = cost_matrix
        self.transport_penalty = transport_penalty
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
        %(regression_data)s
        %(X_target)s

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with self._fit_atomically(_SOLVERS, self.warm_start) as previous:
            settings = RobustSettings.from_estimator(self)
            self._solve_problem(
                self._validate_input(X, y, sample_weight, X_target),
                settings,
                previous,
                self.random_state,
            )
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = accepts_sparse(self)
        return tags
