"""The worst case of trees, black boxes and torch modules."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss, mean_pinball_loss, mean_squared_error, zero_one_loss
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from torch import nn

from skot import make_robust_scorer, worst_case_distribution, worst_case_risk
from skot.plot import RiskCurveDisplay
from tests.robust.problems import REGIMES, make_regression_data, solve_move_program

X, y = make_regression_data(80)
LABELS = np.where(y > np.median(y), "high", "low")


class OpaqueRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, model):
        self.model = model

    def fit(self, X, y):
        self.batch_sizes_ = []
        return self

    def predict(self, X):
        self.batch_sizes_.append(len(X))
        return self.model.predict(X)


def assert_feasible(worst, rows, rho, epsilon):
    moves = (worst.X - rows[worst.row]).reshape(len(worst.row), -1)
    assert_allclose(np.bincount(worst.row, worst.weight), 1 / len(rows))
    assert worst.weight @ (moves**2).sum(1) <= rho * (1 + 1e-8)
    means = np.zeros((len(rows), moves.shape[1]))
    np.add.at(means, worst.row, len(rows) * worst.weight[:, None] * moves)
    assert np.linalg.norm(means, axis=1).max() <= epsilon + 1e-8


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_black_box_risk_of_a_linear_model_is_near_the_closed_form(rho, epsilon, loss):
    model = Ridge().fit(X, y)
    actual, expected = (
        worst_case_risk(item, X, y, rho=rho, epsilon=epsilon, loss=loss)
        for item in (OpaqueRegressor(model).fit(X, y), model)
    )
    assert 0.98 * expected < actual <= expected * (1 + 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "target", "loss", "metric"),
    [
        (
            HistGradientBoostingRegressor(max_iter=20, loss="quantile", quantile=0.9),
            y,
            None,
            partial(mean_pinball_loss, alpha=0.9),
        ),
        (RandomForestRegressor(5, random_state=0), y, None, mean_squared_error),
        (MLPRegressor(hidden_layer_sizes=(8,), random_state=0), y, None, mean_squared_error),
        (
            TransformedTargetRegressor(Ridge(), func=np.arcsinh, inverse_func=np.sinh),
            y,
            None,
            mean_squared_error,
        ),
        (make_pipeline(StandardScaler(), PoissonRegressor()), np.abs(y), None, mean_squared_error),
        (HistGradientBoostingClassifier(max_iter=20), LABELS, None, log_loss),
        (SVC(), LABELS, "zero_one", zero_one_loss),
        (LinearSVC(), LABELS, "zero_one", zero_one_loss),
        (
            LogisticRegression(),
            np.digitize(y, np.quantile(y, [0.3, 0.6])),
            "zero_one",
            zero_one_loss,
        ),
    ],
)
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES[::2])
@pytest.mark.slow
def test_distribution_is_feasible_and_attains_the_risk(model, target, loss, metric, rho, epsilon):
    frame = pd.DataFrame(X, columns=list("abc"))
    options = {"rho": rho, "epsilon": epsilon, "loss": loss, "space": "input"}
    worst = worst_case_distribution(model.fit(frame, target), frame, target, **options)
    assert_feasible(worst, X, rho, epsilon)
    predict = model.predict_proba if metric is log_loss else model.predict
    attained = metric(
        worst.y, predict(pd.DataFrame(worst.X, columns=list("abc"))), sample_weight=worst.weight
    )
    assert attained == pytest.approx(-make_robust_scorer(**options)(model, frame, target), rel=1e-6)
    assert attained > 1.02 * metric(target, predict(frame))


@pytest.mark.parametrize(("rho", "epsilon"), [(0.02, 0), (0.02, 0.1), (0.2, 0.3), (0.02, np.inf)])
def test_error_rate_of_a_linear_classifier_equals_the_linear_program(rho, epsilon):
    model = LinearSVC().fit(X[20:], LABELS[20:])
    distance = (
        model.decision_function(X[:20])
        * np.where(LABELS[:20] == "low", 1, -1)
        / np.linalg.norm(model.coef_)
    )
    moves = np.r_[np.linspace(-4, 4, 801), distance]
    expected = solve_move_program(
        lambda moves: 1.0 * (moves >= distance[:, None]), rho, epsilon, moves
    )
    actual = worst_case_risk(model, X[:20], LABELS[:20], rho=rho, epsilon=epsilon, loss="zero_one")
    assert actual == pytest.approx(expected, abs=1e-4)


def test_evaluations_are_few_and_batches_are_bounded():
    rows, target = make_regression_data(1000, 20)
    model = OpaqueRegressor(Ridge().fit(rows, target)).fit(rows, target)
    worst_case_risk(model, rows, target, rho=0.1, epsilon=0.1)
    assert sum(model.batch_sizes_) < 2000 * len(rows)
    assert max(model.batch_sizes_) < 50_000


def test_module_with_image_input_matches_the_linear_closed_form():
    model = Ridge().fit(X, y)
    module = nn.Sequential(nn.Flatten(), nn.Linear(3, 1), nn.Dropout(0.5))
    module[1].weight.data[0], module[1].bias.data[0] = torch.tensor(model.coef_), model.intercept_
    images, limits = torch.tensor(X).reshape(-1, 1, 3), {"rho": 0.2, "epsilon": 0.3}
    actual = worst_case_risk(module, images, torch.tensor(y), **limits)
    assert actual == pytest.approx(worst_case_risk(model, X, y, **limits), rel=0.01)
    assert_feasible(worst_case_distribution(module, images, y, **limits), images.numpy(), **limits)
    assert module.training


def test_risk_curves_of_different_pipelines_need_the_input_space():
    models = {
        str(scaler): make_pipeline(scaler, LinearRegression()).fit(X, y)
        for scaler in (StandardScaler(), MinMaxScaler())
    }
    with pytest.raises(ValueError, match="space='input'"):
        RiskCurveDisplay.from_estimators(models, X, y, sizes=[0.3])
    display = RiskCurveDisplay.from_estimators(models, X, y, sizes=[0.3], space="input")
    assert_allclose(*display.risks.values())
    plt.close(display.figure_)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LinearSVC(), {}, "no predict_proba"),
        (Ridge(), {"loss": "zero_one"}, "does not apply"),
        (Ridge(), {"loss": "quantile", "quantile": 1.0}, "quantile"),
        (Ridge(), {"quantile": 0.9}, "requires loss='quantile'"),
        (Ridge(), {"space": "pixels"}, "space"),
        (StandardScaler(), {}, "regressor, a classifier"),
    ],
)
def test_invalid_options_raise_value_error(model, options, message):
    with pytest.raises(ValueError, match=message):
        worst_case_risk(model.fit(X, y > 2), X, y > 2, rho=1, epsilon=1, **options)


@pytest.mark.parametrize("handle_unknown", ["error", "ignore"])
@pytest.mark.parametrize("labels", [["a", "b"], [3, 7]])
@pytest.mark.parametrize("container", [pd.DataFrame, lambda table: np.array(table, object)])
def test_encoded_categories_never_move(container, labels, handle_unknown):
    site = np.resize(labels, 80)
    table = container(pd.DataFrame({"x": X[:, 0], "site": site}, index=np.arange(80)[::-1]))
    encoder = OneHotEncoder(handle_unknown=handle_unknown)
    columns = make_column_transformer(("passthrough", [0]), (encoder, [1]))
    target = y + 5 * (site == labels[0])
    model, limits = make_pipeline(columns, Ridge()).fit(table, target), {"rho": 0.1, "epsilon": 0.2}
    expected = worst_case_risk(model, table, target, cost_matrix=[1, np.inf, np.inf], **limits)
    worst = worst_case_distribution(model, table, target, space="input", **limits)
    assert np.array_equal(np.asarray(worst.X)[:, 1], site[worst.row])
    actual = worst_case_risk(model, table, target, space="input", **limits)
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("space", ["features", "input"])
def test_categorical_features_never_move(space):
    rows = np.c_[X[:, 0], np.arange(80) % 3]
    columns = make_column_transformer(("passthrough", [1]), (StandardScaler(), [0]))
    trees = HistGradientBoostingRegressor(max_iter=3, categorical_features=[0])
    model, target = make_pipeline(columns, trees), y + 10 * rows[:, 1]
    worst = worst_case_distribution(
        model.fit(rows, target), rows, target, rho=1, epsilon=1, space=space
    )
    assert_allclose(worst.X[:, int(space == "input")], rows[worst.row, 1])
