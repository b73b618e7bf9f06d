import tracemalloc

import cvxpy
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import StandardScaler
from torch import nn

from skot import (
    PerturbedMartingaleDRO,
    PerturbedMartingaleDROClassifier,
    PerturbedMartingaleDROCV,
    worst_case_risk,
)
from tests.containers import CONTAINERS
from tests.robust.problems import REGIMES, SOLVERS, make_regression_data

TOLERANCES = {"exact": 1e-6, "cvxpy": 1e-4, "torch": 1e-2}


def make_model(solver, rho=0.2, epsilon=0.6, **options):
    return PerturbedMartingaleDRO(rho, epsilon, solver=solver, random_state=0, **options)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("x_scale", "x_offset", "y_scale"),
    [(1, 0, 1e-9), (1, 0, 1e9), (1, 1.7e9, 1), (1e6, 0, 1), (1e-6, 0, 1)],
)
@pytest.mark.slow
def test_predictions_are_equivariant_to_scale_and_offset(solver, x_scale, x_offset, y_scale):
    X, y = make_regression_data()
    expected, Z = make_model(solver).fit(X, y).predict(X), x_scale * X + x_offset
    moved = make_model(solver, 0.2 * x_scale**2, 0.6 * x_scale).fit(Z, y_scale * y)
    assert_allclose(moved.predict(Z) / y_scale, expected, atol=TOLERANCES[solver])


@pytest.mark.parametrize("solver", SOLVERS)
def test_booleans_are_zeros_and_ones(solver):
    X, y = (part > np.median(part, axis=0) for part in make_regression_data())
    expected = make_model(solver, 0.01).fit(1.0 * X, 1.0 * y).predict(1.0 * X)
    assert_allclose(make_model(solver, 0.01).fit(X, y).predict(X), expected, atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.slow
def test_output_is_invariant_to_container(solver, container):
    X, y = make_regression_data(12)
    X = np.round(20 * X + 150).clip(0, 255)
    held = CONTAINERS[container](X)
    expected = make_model(solver).fit(X, y).predict(X)
    assert_allclose(make_model(solver).fit(held, y).predict(held), expected, atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
def test_fit_is_invariant_to_weight_scale_and_zero_weights(solver):
    X, y = make_regression_data()
    weight = np.logspace(5, 11, 25).astype(np.float32)
    expected = make_model(solver).fit(X, y, weight / weight.astype(float).sum()).predict(X)
    far = np.vstack([X, X + 1e12]), np.r_[y, y * 1e12], np.r_[weight, 0 * weight]
    assert_allclose(make_model(solver).fit(*far).predict(X), expected, atol=TOLERANCES[solver])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(25,), (25, 1), (25, 2)])
def test_shapes_follow_ridge(solver, shape):
    X, y = make_regression_data()
    y = np.column_stack([y, y**2])[:, : np.prod(shape) // 25].reshape(shape)
    robust, ridge = make_model(solver, epsilon=0).fit(X, y), Ridge(5.0).fit(X, y)
    for actual, expected in [
        (robust.coef_, ridge.coef_),
        (robust.intercept_, ridge.intercept_),
        (robust.predict(X), ridge.predict(X)),
    ]:
        assert np.shape(actual) == np.shape(expected)
        assert_allclose(actual, expected, atol=10 * TOLERANCES[solver])


def test_inside_meta_estimators():
    X, y = make_regression_data()
    expected = make_model("exact").fit(X, y).predict(X)
    wrapped = TransformedTargetRegressor(make_model("exact"), transformer=StandardScaler())
    assert_allclose(wrapped.fit(X, y).predict(X), expected)
    bagged = BaggingRegressor(make_model("exact"), n_estimators=2, bootstrap=False)
    assert_allclose(bagged.fit(X, y).predict(X), expected)


@pytest.mark.parametrize(
    "options", [{"solver": s} for s in SOLVERS] + [{"hidden_layer_sizes": (4,)}]
)
def test_constant_target_is_predicted_exactly(options):
    X, _ = make_regression_data(10)
    fitted = PerturbedMartingaleDRO(**options).fit(X, np.full(10, 0.1))
    assert_allclose(fitted.predict(X + 1), 0.1, rtol=1e-14)


@pytest.mark.parametrize("solver", SOLVERS)
def test_constant_features_predict_the_mean(solver):
    y = np.arange(10.0)
    fitted = PerturbedMartingaleDRO(solver=solver).fit(np.full((10, 2), 0.1), y)
    assert_allclose(fitted.predict([[5, 5]]), 4.5, atol=TOLERANCES[solver])


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(40, 3), (8, 20)])
@pytest.mark.parametrize(("rho", "epsilon"), [(0, 0), (0, 1), (1e-15, 0), (1e-15, np.inf)])
def test_zero_rho_gives_minimum_norm_least_squares(shape, rho, epsilon, container):
    X, y = make_regression_data(*shape)
    X = np.column_stack([X, X[:, 0], np.ones(len(X)), np.eye(3)[np.arange(len(X)) % 3]])
    fitted = make_model("exact", rho, epsilon).fit(container(X), y)
    assert_allclose(fitted.coef_, LinearRegression(tol=1e-10).fit(X, y).coef_, atol=1e-6)


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
@pytest.mark.parametrize("shape", [(60, 8), (15, 40)])
def test_sparse_matches_dense(rho, epsilon, shape):
    X, y = make_regression_data(*shape)
    X[np.abs(X) < 1] = 0
    X[:, 0] += 1.7e9
    weight = np.arange(len(y)) % 4
    dense = make_model("exact", rho, epsilon).fit(X, y, weight)
    fitted = make_model("exact", rho, epsilon).fit(sparse.csc_matrix(X), y, weight)
    assert_allclose(fitted.coef_, dense.coef_, atol=1e-7)


@pytest.mark.slow
def test_sparse_is_never_densified():
    rng = np.random.default_rng(0)
    index = np.repeat(np.arange(5000), 10), rng.integers(20_000, size=50_000)
    X = sparse.csr_array((rng.random(50_000), index))
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=5000)
    tracemalloc.start()
    fitted = PerturbedMartingaleDRO().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # X alone would take 800 MB
    assert fitted.dual_gap_ <= 1e-6 * fitted.objective_


def test_sparse_ridge_reaches_its_gap_under_a_tiny_rho():
    X = sparse.random_array((1600, 4000), density=0.005, random_state=0, format="csr")
    fitted = PerturbedMartingaleDRO(1e-8, 0).fit(X, np.random.default_rng(0).normal(size=1600))
    assert fitted.dual_gap_ <= 1e-6 * fitted.objective_


@pytest.mark.parametrize("solver", SOLVERS)
def test_zero_features_with_no_intercept_give_zero_coefficients(solver):
    fitted = PerturbedMartingaleDRO(solver=solver, fit_intercept=False).fit(
        np.zeros((6, 2)), np.arange(6)
    )
    assert_allclose(fitted.coef_, 0)


def test_cvxpy_failure_raises_value_error(monkeypatch):
    def fail(*args, **options):
        raise cvxpy.SolverError

    monkeypatch.setattr(cvxpy.Problem, "solve", fail)
    with pytest.raises(ValueError, match="solver='exact'"):
        make_model("cvxpy").fit(*make_regression_data())


@pytest.mark.parametrize(
    "M", [np.array([1.0, 5, 9]), np.array([[2.0, 1, 0], [1, 5, 2], [0, 2, 9]])]
)
def test_cost_matrix_matches_by_name(M):
    X, y = make_regression_data()
    X, names, order = pd.DataFrame(X, columns=list("abc")), list("abc"), list("cab")
    labeled = (
        pd.Series(M, names)[order]
        if M.ndim == 1
        else pd.DataFrame(M, names, names).loc[order, order[::-1]]
    )
    expected = make_model("exact", cost_matrix=M).fit(X, y)
    assert_allclose(make_model("exact", cost_matrix=labeled).fit(X, y).coef_, expected.coef_)
    risk = worst_case_risk(expected, X, y, rho=0.2, epsilon=0.6, cost_matrix=labeled)
    assert risk == pytest.approx(expected.objective_)
    with pytest.raises(ValueError, match="lacks \\['a'\\]"):
        make_model("exact", cost_matrix=labeled.rename({"a": "z"})).fit(X, y)


class NotANumber(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.nan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho": -1}, "rho"),
        ({"rho": np.nan}, "rho"),
        ({"epsilon": -1}, "epsilon"),
        ({"epsilon": np.nan}, "epsilon"),
        ({"solver": "newton"}, "solver"),
        ({"solver": "exact", "hidden_layer_sizes": (4,)}, "solver='exact' fits only a linear"),
        ({"solver": "cvxpy", "module": nn.Linear}, "solver='cvxpy' fits only a linear"),
        ({"module": nn.Linear, "hidden_layer_sizes": (4,)}, "not both"),
        ({"hidden_layer_sizes": (0,)}, "hidden_layer_sizes"),
        ({"transport_penalty": 1.0}, "explicit epsilon"),
        ({"transport_penalty": 1.0, "rho": 1, "epsilon": 1}, "rho would be ignored"),
        ({"cost_matrix": [1, 0, 1]}, "positive definite"),
        ({"cost_matrix": np.ones((3, 3)) - np.eye(3) / 2}, "positive definite"),
        ({"cost_matrix": np.triu(np.ones((3, 3)))}, "symmetric"),
        (
            {"cost_matrix": np.linalg.pinv(np.cov(make_regression_data(3)[0].T))},
            "positive definite",
        ),
        ({"cost_matrix": [1, 1]}, "cost_matrix has shape"),
        ({"module": nn.Linear(3, 2)}, "wrong output shape"),
        ({"module": nn.Linear(4, 1)}, "3 features"),
        ({"module": NotANumber}, "NaN"),
        ({"solver": "torch", "device": "cuda:99"}, "cuda"),
    ],
)
def test_invalid_parameters_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        PerturbedMartingaleDRO(**options).fit(*make_regression_data())


@pytest.mark.parametrize(
    "estimator",
    [PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier, PerturbedMartingaleDROCV],
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.full((10, 2), np.nan)}, "X contains NaN"),
        ({"y": np.full(10, np.inf)}, "y contains inf"),
        ({"X": np.empty((0, 2)), "y": []}, "0 sample"),
        ({"X": np.ma.masked_greater(np.eye(10, 2), 0)}, "X has masked"),
        ({"X_target": np.ones((5, 3))}, "X_target has 3 features"),
        ({"X_target": np.full((5, 2), np.nan)}, "X_target contains NaN"),
        ({"X_target": sparse.eye(2)}, "needs dense"),
        ({"y": np.ones(9)}, "inconsistent numbers"),
        ({"X": pd.DataFrame({"a": ["text"] * 10})}, "text"),
        ({"sample_weight": -np.ones(10)}, "Negative.*sample_weight"),
        ({"sample_weight": np.zeros(10)}, "sample_weight.*zero"),
        ({"sample_weight": np.ones(9)}, "sample_weight.shape"),
    ],
)
def test_invalid_data_raises_value_error(estimator, change, message):
    with pytest.raises(ValueError, match=message):
        estimator().fit(**{"X": make_regression_data(10, 2)[0], "y": np.arange(10) % 2} | change)


@pytest.mark.parametrize(("rho", "epsilon"), [(-1, 1), (1, np.nan), ("auto", 1)])
def test_invalid_limits_raise_value_error(rho, epsilon):
    X, y = make_regression_data()
    with pytest.raises(ValueError, match="rho|epsilon"):
        worst_case_risk(Ridge().fit(X, y), X, y, rho=rho, epsilon=epsilon)
    with pytest.raises(ValueError, match="rho|epsilon"):
        PerturbedMartingaleDROCV([rho], [epsilon]).fit(X, y)


def test_labeled_cost_matrix_without_column_names_raises_value_error():
    with pytest.raises(ValueError, match="set_output"):
        make_model("exact", cost_matrix=pd.Series([1.0, 2, 3], list("abc"))).fit(
            *make_regression_data()
        )


def test_subclass_may_add_a_parameter():
    class ClippedRegressor(PerturbedMartingaleDRO):
        def __init__(self, rho=0.2, clip=3):
            super().__init__(rho)
            self.clip = clip

    X, y = make_regression_data()
    assert_allclose(ClippedRegressor().fit(X, y).coef_, PerturbedMartingaleDRO(0.2).fit(X, y).coef_)


@pytest.mark.parametrize("estimator", [PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_large_x_is_centered_without_a_copy(estimator, is_weighted):
    X, y = make_regression_data(20_000, 60)
    y, weight = y > np.median(y), 1 + is_weighted * (np.arange(len(y)) % 3)
    tracemalloc.start()
    implicit = estimator(0.01, 0.05).fit(X, y, weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * X.nbytes
    assert_allclose(implicit.coef_, estimator(0.01, 0.05).fit(X + 1e3, y, weight).coef_, atol=1e-4)
