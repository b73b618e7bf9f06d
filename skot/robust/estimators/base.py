"""What the DRO estimators share: they hold a model, and show its report as attributes."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from skot._arrays import Array, Matrix, UserData
from skot._base import Estimator
from skot._validation import (
    Seed,
    check_column_order,
    check_unmasked,
    check_weights,
    get_column_labels,
    match_labels,
)
from skot.robust.cost import Cost, LowRankCostFactor
from skot.robust.fitting import fit_model
from skot.robust.losses import Loss
from skot.robust.models import LinearModel, Model, RobustFitResult, SolverReport
from skot.robust.problem import RobustProblem
from skot.robust.settings import RobustSettings
from skot.robust.tuning.shift_cost import estimate_shift_cost, warn_if_unscaled

if TYPE_CHECKING:
    from torch import nn


class Target(NamedTuple):
    y: Array
    loss: Loss
    n_outputs: int


class RobustEstimator(Estimator):
    """A subclass reads its kind of target, and turns the outputs into predictions."""

    cost_matrix: UserData
    fit_intercept: bool
    _model_: Model
    _threat_: LowRankCostFactor | None

    def _validate_input(
        self, X: UserData, y: UserData, sample_weight: UserData, X_target: UserData
    ) -> RobustProblem:
        """Check the user's data. Rows of weight zero stay, so that folds can index them."""
        check_unmasked(X, "X")
        check_unmasked(y, "y")
        self._labels_ = get_column_labels(X)
        X, target = self._validate_target(X, y)
        weight = check_weights(sample_weight, X)
        cost = Cost.from_matrix(self.cost_matrix, X.shape[1], self._labels_)
        if X_target is not None:
            Z = self._validate_unlabeled_rows(X_target, X)
            warn_if_unscaled(X, Z)
            cost = Cost(cost.movable, estimate_shift_cost(X, weight, Z))
        self._threat_ = cost.shift_cost
        sample_size = float(max(weight.sum(), np.count_nonzero(weight)))
        return RobustProblem(
            X,
            target.y,
            weight,
            target.loss,
            target.n_outputs,
            cost,
            bool(self.fit_intercept),
            sample_size,
        )

    def _validate_target(self, X: UserData, y: UserData) -> tuple[Matrix, Target]:
        raise NotImplementedError

    def _validate_unlabeled_rows(self, X_target: UserData, X: Matrix) -> Array:
        if self.cost_matrix is not None:
            raise ValueError(
                "cost_matrix must be None when X_target is given, which determines it; got "
                f"{self.cost_matrix!r}."
            )
        if sparse.issparse(X) or sparse.issparse(X_target):
            raise ValueError(
                f"X_target needs dense data; got X as {type(X).__name__} and X_target as "
                f"{type(X_target).__name__}. "
                "Pass toarray(), or reduce the features first, for example with TruncatedSVD."
            )
        check_unmasked(X_target, "X_target")
        where = match_labels(self._labels_, get_column_labels(X_target), "X_target")
        Z = check_array(X_target, dtype=np.float64, input_name="X_target")
        if Z.shape[1] != X.shape[1]:
            raise ValueError(
                f"X_target has {Z.shape[1]} features, but X has {X.shape[1]}: they must match."
            )
        return Z if where is None else Z[:, list(where.values())]

    def _apply_weights(self, problem: RobustProblem) -> RobustProblem:
        """Drop the rows of weight zero, and normalize the weights."""
        return problem.drop_zero_weights()

    def _solve_problem(
        self, problem: RobustProblem, settings: RobustSettings, previous: Self | None, seed: Seed
    ) -> None:
        start = None if previous is None else previous._model_
        fit = fit_model(self._apply_weights(problem), settings, start, seed)
        if settings.solver == "cvxpy":
            warn_unless_converged([fit.report], "CVXPY is inaccurate here: use solver='exact'.")
        else:
            warn_unless_converged([fit.report])
        self._set_fitted_attributes(fit)

    def _set_fitted_attributes(self, fit: RobustFitResult) -> None:
        self._model_, report = fit
        self.rho_, self.epsilon_ = report.limits
        self.objective_, self.n_iter_ = report.objective, report.n_iter
        if report.dual_gap is not None:
            self.dual_gap_ = report.dual_gap
        if report.multiplier is not None:
            self.lambda_ = report.multiplier
        if report.loss_curve is not None:
            self.loss_curve_ = report.loss_curve

    @property
    def cost_matrix_(self) -> UserData:
        """The cost matrix in force: the one learned from `X_target`, or else `cost_matrix`."""
        check_is_fitted(self)
        return self.cost_matrix if self._threat_ is None else self._threat_.matrix

    @property
    def _linear_model(self) -> LinearModel:
        check_is_fitted(self)
        if not isinstance(self._model_, LinearModel):
            raise AttributeError(
                "coef_ and intercept_ require a linear model; this one is a network of sizes "
                f"{self._model_.layer_sizes}."
            )
        return self._model_

    @property
    def coef_(self) -> Array:
        """The coefficients of a linear model."""
        return self._reshape_coef(self._linear_model.coef)

    @coef_.setter
    def coef_(self, coef: Array) -> None:
        self._model_ = replace(self._linear_model, coef=np.atleast_2d(coef))

    @property
    def intercept_(self) -> Array:
        """The intercept of a linear model."""
        return self._reshape_intercept(self._linear_model.intercept)

    @intercept_.setter
    def intercept_(self, intercept: Array) -> None:
        model = self._linear_model
        self._model_ = replace(model, intercept=intercept + np.zeros(len(model.coef)))

    def _reshape_coef(self, coef: Array) -> Array:
        return coef

    def _reshape_intercept(self, intercept: Array) -> Array:
        return intercept

    def _compute_outputs(self, X: UserData) -> Array:
        check_is_fitted(self)
        check_unmasked(X, "X")
        formats = ("csr", "csc") if isinstance(self._model_, LinearModel) else False
        rows = validate_data(self, X, reset=False, dtype=np.float64, accept_sparse=formats)
        check_column_order(self._labels_, X)
        return self._model_.compute_outputs(rows)

    def to_torch(self) -> "nn.Module":
        """Return a copy of the fitted model as a torch module.

        Returns
        -------
        module : torch.nn.Module
            Maps rows in the units of X to a column for each output: predictions in the units
            of y, or logits. A binary linear classifier has one logit, the second class's. The
            module is in evaluation mode and computes in float64, whatever its input's dtype; a
            module of yours that only runs in float32 stays so.
        """
        check_is_fitted(self)
        from skot.robust.neural.modules import copy_as_module

        return copy_as_module(self._model_)


def warn_unless_converged(
    reports: Iterable[SolverReport], advice: str = "Raise max_iter or tol."
) -> None:
    failed = next((report for report in reports if not report.converged), None)
    if failed is not None:
        warnings.warn(
            f"The solver stopped after {failed.n_iter} iterations with a duality gap of "
            f"{failed.dual_gap:.3g}, at a risk of {failed.objective:.3g}. {advice}",
            ConvergenceWarning,
            stacklevel=3,
        )
