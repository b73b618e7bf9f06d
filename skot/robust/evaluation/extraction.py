"""Read a fitted estimator or a torch module as a model, with the problem on which to attack it."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.linear_model import QuantileRegressor
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from skot._arrays import Array, Matrix, UserData
from skot._base import Estimator
from skot._pipelines import apply_transformers, split_estimator
from skot._validation import check_unmasked, check_weights, get_column_labels
from skot.robust.cost import Cost
from skot.robust.evaluation.black_box import BlackBoxModel
from skot.robust.evaluation.categories import RowCodec, find_encoded_columns
from skot.robust.losses import Loss, ZeroOneLoss, make_loss
from skot.robust.models import LinearModel, Model
from skot.robust.problem import RobustProblem

_ROUNDING = 1e3  # times the precision of the estimator's own predictions


class RiskOptions(NamedTuple):
    """The arguments of `worst_case_risk` that define the loss and the distances."""

    cost_matrix: UserData
    loss: str | None
    quantile: float | None
    space: str


class AttackSetup(NamedTuple):
    model: Model
    problem: RobustProblem  # with the rows of weight zero
    classes: Array | None
    restore_rows: Callable[[Array], UserData]  # to the shape and the labels of X


def check_common_features(estimators: Mapping[str, BaseEstimator], X: UserData) -> None:
    """Raise unless the same rows reach each last step, so that distances there compare."""
    features = {
        name: apply_transformers(split_estimator(estimator)[0], X)
        for name, estimator in estimators.items()
    }
    for (name, first), (other_name, second) in pairwise(features.items()):
        if first is second:
            continue
        first, second = (
            check_array(rows, "csr", ensure_all_finite=False) for rows in (first, second)
        )
        if first.shape != second.shape or abs(first - second).max() > 1e-9 * abs(first).max():
            raise ValueError(
                f"space='features' needs one preprocessing, but estimators {name!r} and "
                f"{other_name!r} transform X differently. Pass space='input'."
            )


def prepare_attack(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData,
    sample_weight: UserData,
    options: RiskOptions,
) -> AttackSetup:
    check_unmasked(X, "X")
    check_unmasked(y, "y")
    if "torch" in sys.modules and isinstance(estimator, sys.modules["torch"].nn.Module):
        return _prepare_module_attack(estimator, X, y, sample_weight, options)
    check_is_fitted(estimator)
    transformers, last_step = split_estimator(estimator)
    loss = _choose_loss(last_step, options)
    if options.space == "features" or not transformers:
        estimator, X, transformers = last_step, apply_transformers(transformers, X), []

    codec = RowCodec.from_table(X)
    rows, black_box = codec.encode(), _make_black_box(estimator, loss, codec)
    classes = estimator.classes_ if loss.is_classification else None
    # This call also checks the columns and their names.
    outputs = _predict_scores(estimator, loss, X)
    problem = _make_problem(
        rows, y, sample_weight, loss, outputs.shape[1], classes, options, get_column_labels(X)
    )
    is_category = codec.is_label | _find_category_codes(transformers, last_step, codec, rows)
    if is_category.any():
        cost = Cost.from_matrix(
            options.cost_matrix, rows.shape[1], get_column_labels(X), is_category
        )
        problem = replace(problem, cost=cost)
    model: Model | None = (
        getattr(estimator, "_model_", None) if isinstance(estimator, Estimator) else None
    )
    if not hasattr(model, "compute_outputs"):
        model = _extract_linear_model(estimator, problem, outputs, rows.dtype)
    restore = codec.decode if codec.is_label.any() else np.asarray
    return AttackSetup(model or black_box, problem, classes, restore)


def _find_category_codes(
    transformers: list[BaseEstimator], last_step: BaseEstimator, codec: RowCodec, rows: Matrix
) -> Array:
    """Return a mask of the numeric columns that the model reads as categories."""
    declared = getattr(getattr(last_step, "regressor_", last_step), "is_categorical_", None)
    indices = np.flatnonzero([] if declared is None else declared)
    if not transformers or sparse.issparse(rows):
        return np.isin(np.arange(rows.shape[1]), [] if transformers else indices)
    return find_encoded_columns(
        rows, codec.is_label, lambda X: apply_transformers(transformers, codec.decode(X)), indices
    )


def _prepare_module_attack(
    module: UserData, X: UserData, y: UserData, sample_weight: UserData, options: RiskOptions
) -> AttackSetup:
    from skot.robust.neural.modules import wrap_module

    X, y, sample_weight = (
        array.detach().cpu().numpy() if hasattr(array, "detach") else array
        for array in (X, y, sample_weight)
    )
    X, names = check_array(X, dtype=np.float64, allow_nd=True, input_name="X"), get_column_labels(X)
    network, rows = wrap_module(module, X.shape[1:]), X.reshape(len(X), -1)
    output_count = network.compute_outputs(rows[:2]).shape[1]
    default = "log_loss" if output_count > 1 and np.ndim(y) == 1 else "squared_error"
    loss = make_loss(options.loss or default, options.quantile or 0.5)
    classes = np.arange(max(output_count, 2)) if loss.is_classification else None
    output_count = output_count if classes is None else len(classes)
    problem = _make_problem(rows, y, sample_weight, loss, output_count, classes, options, names)
    black_box = BlackBoxModel(network.compute_outputs, network.compute_outputs, [])
    model = network if network.has_gradient(rows[:2]) else black_box
    return AttackSetup(model, problem, classes, lambda points: points.reshape(-1, *X.shape[1:]))


def _make_problem(
    X: Matrix,
    y: UserData,
    sample_weight: UserData,
    loss: Loss,
    output_count: int,
    classes: Array | None,
    options: RiskOptions,
    names: list[Hashable] | None,
) -> RobustProblem:
    check_consistent_length(X, y)
    if classes is not None:
        y = column_or_1d(y)
        if unknown := set(np.unique(y).tolist()) - set(classes.tolist()):
            raise ValueError(
                f"y holds the labels {unknown}, expected only the classifier's {classes.tolist()}."
            )
        order = np.argsort(classes)
        y = order[np.searchsorted(classes, y, sorter=order)]
    else:
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y").reshape(
            X.shape[0], -1
        )
        if y.shape[1] != output_count:
            raise ValueError(f"y has {y.shape[1]} outputs, expected the model's {output_count}.")
    weight, cost = (
        check_weights(sample_weight, X),
        Cost.from_matrix(options.cost_matrix, X.shape[1], names),
    )
    return RobustProblem(
        X.astype(np.float64, copy=False), y, weight, loss, output_count, cost, True, len(y)
    )


def _choose_loss(estimator: BaseEstimator, options: RiskOptions) -> Loss:
    """Return the loss that `options` names, or else the estimator's own."""
    owner = type(estimator).__name__
    if not (is_classifier(estimator) or is_regressor(estimator)):
        raise ValueError(
            f"estimator must be a regressor, a classifier or a torch module; got {owner}."
        )
    own = "log_loss" if is_classifier(estimator) else "squared_error"
    trained = getattr(estimator, "regressor_", estimator)
    declared = (
        "quantile" if isinstance(trained, QuantileRegressor) else getattr(trained, "loss", None)
    )
    own_quantile = 0.5
    if declared in ("absolute_error", "quantile"):
        own = declared
    if declared == "quantile":  # GradientBoostingRegressor calls it alpha
        own_quantile = trained.quantile if hasattr(trained, "quantile") else trained.alpha
    name = options.loss or own
    if options.quantile is not None and name != "quantile":
        raise ValueError(
            f"quantile={options.quantile} requires loss='quantile'; the loss is {name!r}."
        )
    loss = make_loss(name, options.quantile or own_quantile)
    if loss.is_classification != is_classifier(estimator):
        raise ValueError(
            f"loss={name!r} does not apply to {owner}; expected a loss such as {own!r}."
        )
    if name == "log_loss" and not hasattr(estimator, "predict_proba"):
        raise ValueError(
            f"loss='log_loss' needs probabilities, and {owner} has no predict_proba. Pass "
            "loss='zero_one'."
        )
    return loss


def _predict_scores(
    estimator: BaseEstimator, loss: Loss, X: UserData, is_graded: bool = True
) -> Array:
    """Return predictions, or a logit for each class. Unless `is_graded`, labels may give those."""
    if not loss.is_classification:
        predictions = np.asarray(estimator.predict(X), np.float64)
        return predictions.reshape(len(predictions), -1)
    is_error_rate = isinstance(loss, ZeroOneLoss)
    if is_error_rate and is_graded and hasattr(estimator, "decision_function"):
        scores = estimator.decision_function(X)
        return np.c_[0 * scores, scores] if scores.ndim == 1 else scores
    if not is_error_rate or (is_graded and hasattr(estimator, "predict_proba")):
        probabilities = estimator.predict_proba(X)
        return np.log(
            np.maximum(probabilities, np.finfo(probabilities.dtype).eps), dtype=np.float64
        )
    return 1.0 * (np.asarray(estimator.predict(X))[:, None] == estimator.classes_)


def _make_black_box(estimator: BaseEstimator, loss: Loss, codec: RowCodec) -> BlackBoxModel:
    def predict_scores(X: Array, is_graded: bool) -> Array:
        return _predict_scores(estimator, loss, codec.decode(X), is_graded)

    return BlackBoxModel(
        partial(predict_scores, is_graded=False), partial(predict_scores, is_graded=True), []
    )


def _extract_linear_model(
    estimator: BaseEstimator, problem: RobustProblem, scores: Array, dtype: np.dtype
) -> LinearModel | None:
    """Return the model that `coef_` and `intercept_` describe, if it gives these scores."""
    if not hasattr(estimator, "coef_"):
        return None
    X, stored = (
        problem.X,
        estimator.coef_.toarray() if sparse.issparse(estimator.coef_) else estimator.coef_,
    )
    coef = np.atleast_2d(np.asarray(stored, np.float64))
    if coef.shape != (problem.linear_output_count, X.shape[1]):
        return None
    product = X @ coef.T
    intercept = np.ravel(getattr(estimator, "intercept_", 0.0)) + np.zeros(len(coef))
    if hasattr(estimator, "x_rotations_"):  # partial least squares centers X as it predicts
        intercept = (scores - product).mean(0)

    outputs = product + intercept
    size = (
        np.abs(product).max(0) + np.abs(intercept) + np.abs(coef) @ np.abs(np.ravel(X[:1].sum(0)))
    )
    if problem.loss.is_classification:
        outputs = softmax(np.c_[0 * outputs, outputs] if len(coef) == 1 else outputs, axis=1)
        scores, size = softmax(scores, axis=1), 1 + size.max()
    precision = max(
        np.finfo(np.result_type(item, np.float32)).eps for item in (stored.dtype, dtype)
    )
    return (
        LinearModel(coef, intercept)
        if (np.abs(outputs - scores) <= _ROUNDING * precision * size).all()
        else None
    )
