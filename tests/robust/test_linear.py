from functools import cache

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge

from skot import MartingaleDRORegressor, PerturbedMartingaleDRO, worst_case_risk
from skot.robust.linear import solver as linear_solver
from skot.robust.linear.squared import newton, working_set
from tests.robust.problems import (
    REGIMES,
    SOLVERS,
    make_hard_problem,
    make_regression_data,
    solve_dual_program,
)

ACCURACY = {"exact": 1e-6, "cvxpy": 1e-6, "torch": 1e-3}
FULL_COST = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 0.5]])
WEIGHT = np.random.default_rng(1).uniform(0.1, 3, 25)


@cache
def get_dual_optimum(rho, epsilon, general):
    return solve_dual_program(
        *make_regression_data(), rho, epsilon, *((WEIGHT, FULL_COST) if general else ())
    )


@pytest.mark.parametrize("general", [False, True], ids=["plain", "weights and cost"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
@pytest.mark.slow
def test_reaches_the_optimum_of_the_dual(rho, epsilon, solver, general):
    X, y = make_regression_data()
    weight, M = (WEIGHT, FULL_COST) if general else (None, None)
    model = PerturbedMartingaleDRO(rho, epsilon, solver=solver, cost_matrix=M, random_state=0)
    model.fit(X, y, weight)
    limits = {"rho": rho, "epsilon": epsilon, "cost_matrix": M, "sample_weight": weight}
    risk = worst_case_risk(model, X, y, **limits)
    assert risk == pytest.approx(get_dual_optimum(rho, epsilon, general), rel=ACCURACY[solver])
    assert model.objective_ == pytest.approx(risk, rel=1e-10)


@pytest.mark.parametrize("solver", ["cvxpy", "torch"])
@pytest.mark.parametrize("ratio", [0, 0.5, 1.5, np.inf])
@pytest.mark.parametrize("data", ["diabetes", "mixed scales", "wide", "quiet"])
@pytest.mark.slow
def test_solvers_agree_on_ill_conditioned_data(data, ratio, solver):
    X, y = make_regression_data(*{"wide": (20, 50)}.get(data, (60, 5)))
    rho = 0.05
    if data == "diabetes":
        (X, y), rho = load_diabetes(return_X_y=True, scaled=False), 1.0
    elif data == "mixed scales":
        X, rho = X * np.logspace(-4, 4, 5), 1e-9
    elif data == "quiet":
        y, rho = X.sum(1) + 1e-4 * y, 1e-7
    model = PerturbedMartingaleDRO(rho, ratio * rho**0.5, random_state=0)
    best = model.fit(X, y).objective_
    actual = model.set_params(solver=solver).fit(X, y).objective_
    assert actual == pytest.approx(best, rel=ACCURACY[solver])


@pytest.mark.parametrize("shape", [(50, 4), (10, 30)])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_martingale_model_is_ridge(shape, fit_intercept, weighted):
    X, y = make_regression_data(*shape)
    weight = np.arange(len(y)) % 4 + 0.5 if weighted else np.ones(len(y))
    actual = MartingaleDRORegressor(0.3, fit_intercept=fit_intercept).fit(X, y, weight)
    ridge = Ridge(0.3 * weight.sum(), fit_intercept=fit_intercept).fit(X, y, weight)
    assert_allclose(actual.coef_, ridge.coef_, rtol=1e-10)
    assert_allclose(actual.intercept_, ridge.intercept_, rtol=1e-10)


def test_small_epsilon_is_jacobian_regularisation():
    X, y = make_regression_data()
    model = PerturbedMartingaleDRO(0.2, 0.3).fit(X, y)

    def compute_regularized_loss(theta):
        residual, coef = y - X @ theta[:-1] - theta[-1], theta[:-1]
        input_gradients = -2 * residual[:, None] * coef
        penalty = np.linalg.norm(input_gradients, axis=1).mean()
        return np.mean(residual**2) + 0.2 * coef @ coef + 0.3 * penalty

    actual = np.r_[model.coef_, model.intercept_]
    assert compute_regularized_loss(actual) == pytest.approx(model.objective_, rel=1e-12)
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxfev": 10_000}
    searched = minimize(
        compute_regularized_loss, actual + 0.1, method="Nelder-Mead", options=options
    )
    assert model.objective_ - 1e-9 <= searched.fun <= model.objective_ + 1e-4


def test_large_epsilon_is_square_root_ridge():
    X, y = make_regression_data()
    coef, intercept = cp.Variable(3), cp.Variable()
    loss = cp.norm(y - X @ coef - intercept) / 5 + np.sqrt(0.2) * cp.norm(coef)
    root = cp.Problem(cp.Minimize(loss)).solve(solver=cp.CLARABEL)
    model = PerturbedMartingaleDRO(0.2, np.sqrt(25 * 0.2)).fit(X, y)
    assert model.objective_ == pytest.approx(root**2, rel=1e-7)
    assert_allclose(model.coef_, coef.value, atol=1e-3)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.slow
def test_hard_problems_are_certified(container):
    for seed in range(200):
        X, y, weight, rho, epsilon = make_hard_problem(seed)
        model = PerturbedMartingaleDRO(rho, epsilon).fit(container(X), y, weight)
        risk = worst_case_risk(model, X, y, rho=rho, epsilon=epsilon, sample_weight=weight)
        allowed = 1e-9 * risk + 1e-14 * np.cov(y, aweights=weight, ddof=0)
        assert 0 <= model.dual_gap_ <= allowed, seed
        assert abs(risk - model.objective_) <= allowed, seed


@pytest.mark.parametrize(("rho", "epsilon"), [*REGIMES[1:3], (0.2, 1.5)])
def test_working_set_shrinking_preserves_coef(rho, epsilon, monkeypatch):
    X, y = make_regression_data(20_000, 5)
    sizes, collapse = [], working_set.WorkingSet.shrink_rows

    def record_call(*arguments):
        rows, residual = collapse(*arguments)
        sizes.append(len(residual))
        return rows, residual

    monkeypatch.setattr(working_set.WorkingSet, "shrink_rows", record_call)
    quick = PerturbedMartingaleDRO(rho, epsilon).fit(X, y)
    assert min(sizes) < len(X) / 4
    monkeypatch.setattr(newton, "select_active_rows", lambda *args: None)
    assert_allclose(quick.coef_, PerturbedMartingaleDRO(rho, epsilon).fit(X, y).coef_, rtol=1e-7)


@pytest.mark.parametrize("solver", ["exact", "cvxpy"])
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_lambda_equals_objective_derivative_in_rho(rho, epsilon, solver):
    X, y = make_regression_data()
    above, below = (PerturbedMartingaleDRO(rho + h, epsilon).fit(X, y) for h in (1e-4, -1e-4))
    model = PerturbedMartingaleDRO(rho, epsilon, solver=solver).fit(X, y)
    assert model.lambda_ == pytest.approx((above.objective_ - below.objective_) / 2e-4, rel=1e-4)


@pytest.mark.parametrize("shape", [(300, 80), (60, 400)])
@pytest.mark.parametrize("pinned", [0, 2])
@pytest.mark.parametrize("ratio", [0, 0.5, 1.5, np.inf])
def test_matrix_free_solver_brackets_the_optimum(shape, pinned, ratio, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.random(shape) * (rng.random(shape) < 0.1)
    y, weight = X @ rng.normal(size=shape[1]) + rng.normal(size=len(X)), rng.uniform(1, 3, len(X))
    cost = np.where(np.arange(shape[1]) < pinned, np.inf, 1.5)
    model = PerturbedMartingaleDRO(0.005, ratio * 0.005**0.5, cost_matrix=cost)
    best = model.fit(X, y, weight).objective_
    monkeypatch.setattr(linear_solver, "MAX_GRAM_SPARSE", 0)
    model.fit(sparse.csr_array(X), y, weight)
    assert model.n_iter_ > 1
    assert model.dual_gap_ <= 1e-6 * model.objective_
    assert model.objective_ - model.dual_gap_ - 1e-9 <= best <= model.objective_ + 1e-9


@pytest.mark.parametrize("solver", SOLVERS)
def test_pinned_features_are_not_shrunk(solver):
    X, y = make_regression_data()
    model = PerturbedMartingaleDRO(1e6, np.inf, cost_matrix=[1, np.inf, 1], solver=solver)
    plain = LinearRegression().fit(X[:, [1]], y)
    expected = np.mean((y - plain.predict(X[:, [1]])) ** 2)
    assert model.fit(X, y).objective_ == pytest.approx(expected, rel=ACCURACY[solver])


def test_each_output_has_its_own_adversary():
    X, y = make_regression_data()
    Y = np.column_stack([y, 100 * X[:, 0] - y])
    both = PerturbedMartingaleDRO(0.2, 0.6).fit(X, Y)
    item = [PerturbedMartingaleDRO(0.2, 0.6).fit(X, column) for column in Y.T]
    assert_allclose(both.coef_, [model.coef_ for model in item])
    assert both.objective_ == pytest.approx(np.mean([model.objective_ for model in item]))
    trained = PerturbedMartingaleDRO(0.2, 0.6, solver="torch", random_state=0).fit(X, Y)
    assert trained.objective_ == pytest.approx(both.objective_, rel=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_auto_limits(solver):
    X, y = make_regression_data(40, 4)
    X[:, 3] = 1.7e9
    model = PerturbedMartingaleDRO(solver=solver, cost_matrix=[4, 4, np.inf, 4]).fit(X, y)
    bare = PerturbedMartingaleDRO(cost_matrix=[1, 1, np.inf]).fit(X[:, :3], y)
    assert model.rho_ == pytest.approx(4 * bare.rho_)
    assert model.epsilon_ == pytest.approx(np.sqrt(model.rho_) / 2)


@pytest.mark.parametrize("shape", [(200, 5), (20, 50)])
def test_warm_start_saves_iterations(shape):
    X, y = make_regression_data(*shape)
    model = PerturbedMartingaleDRO(0.2, 0.6, warm_start=True)
    cold, coef = model.fit(X, y).n_iter_, model.coef_
    assert model.fit(X, y).n_iter_ < cold
    assert_allclose(model.coef_, coef, atol=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_reaching_max_iter_warns(solver):
    X, y = make_regression_data(200)
    with pytest.warns(ConvergenceWarning):
        model = PerturbedMartingaleDRO(0.2, 0.3, solver=solver, max_iter=1).fit(X, y)
    if solver != "torch":
        best = PerturbedMartingaleDRO(0.2, 0.3).fit(X, y).objective_
        assert model.objective_ - model.dual_gap_ <= best < model.objective_
