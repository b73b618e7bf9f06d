"""The exact linear classifier."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split

from skot import PerturbedMartingaleDROClassifier as Classifier
from skot import PerturbedMartingaleDROClassifierCV, worst_case_risk
from skot.robust.linear.solver import LinearSolver
from tests.robust.problems import REGIMES, make_regression_data, solve_move_program


def make_classification_data(row_count=30, feature_count=3, class_count=2, seed=0):
    X, y = make_regression_data(row_count, feature_count, seed)
    return X, np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))


def solve_risk_program(margins, s, rho, epsilon):
    return solve_move_program(
        lambda moves: np.logaddexp(0, s * moves - margins[:, None]), rho, epsilon
    )


@pytest.mark.parametrize(("rho", "epsilon"), [*REGIMES, (0.04, 0.2), (0.003, 0.03)])
@pytest.mark.slow
def test_risk_is_the_linear_programs_and_the_fit_minimises_it(rho, epsilon):
    X, y = make_classification_data(16)
    model = Classifier(rho, epsilon).fit(X, y)
    margins, s = model.decision_function(X) * (2 * y - 1), np.linalg.norm(model.coef_)
    assert model.objective_ == pytest.approx(solve_risk_program(margins, s, rho, epsilon), abs=1e-4)
    more = Classifier(rho * 1.0001, epsilon).fit(X, y).objective_
    assert model.lambda_ == pytest.approx((more - model.objective_) / (1e-4 * rho), rel=0.01)

    best, coef, intercept = model.objective_, model.coef_, model.intercept_
    for step in np.random.default_rng(0).normal(0, 0.01, (20, 4)):
        model.coef_, model.intercept_ = coef + step[:3], intercept + step[3]
        assert worst_case_risk(model, X, y, rho=rho, epsilon=epsilon) > best


def make_hard_problem(seed):
    """Separable, collinear, wide, unscaled, heavy-tailed or imbalanced."""
    rng = np.random.default_rng(seed)
    row_count, feature_count = [(40, 3), (300, 10), (30, 80), (3000, 8), (12, 11), (800, 120)][
        seed % 6
    ]
    X = rng.normal(size=(row_count, feature_count))
    collinear = np.c_[X[:, :-2], X[:, 0], np.full(row_count, 3.0)]
    X = [
        X,
        collinear,
        X * np.logspace(-2, 2, feature_count),
        rng.standard_t(2, X.shape),
        X.round(),
    ][seed % 5]
    signal = X @ (rng.normal(size=feature_count) / (X.std(0) + (X.std(0) == 0)))
    signal += rng.choice([0, 1, 10]) * rng.normal(size=row_count)
    weight = [np.ones(row_count), 10 ** rng.uniform(0, 4, row_count)][rng.integers(2)]
    rho = 10 ** rng.uniform(-5, 0.5)
    epsilon = rho**0.5 * rng.choice([0, 0.01, 0.5, 1, 1.001, 1.3, 3, np.inf])
    return X, signal > np.quantile(signal, rng.choice([0.5, 0.5, 0.999])), weight, rho, epsilon


@pytest.mark.parametrize("seed", [*range(60), 164, 182])
def test_gap_is_certified(seed):
    X, y, weight, rho, epsilon = make_hard_problem(seed)
    model = Classifier(rho, epsilon).fit(X, y, weight)
    assert model.dual_gap_ <= 1e-8 * model.objective_ + 1e-13
    risk = worst_case_risk(model, X, y, rho=rho, epsilon=epsilon, sample_weight=weight)
    assert risk == pytest.approx(model.objective_, rel=1e-7)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_truncated_fit_warns_and_has_valid_bound(rho, epsilon, class_count):
    X, y = make_classification_data(60, 5, class_count)
    best = Classifier(rho / 10, epsilon / 3).fit(X, y).objective_
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        early = Classifier(rho / 10, epsilon / 3, max_iter=2).fit(X, y)
    assert early.objective_ - early.dual_gap_ <= best < early.objective_


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("kind", ["one far value", "log-normal", "rare class"])
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # the peer's, from scikit-learn 1.10
def test_zero_rho_equals_logistic_regression(kind, class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 3))
    logits = X[:, :class_count] + rng.gumbel(size=(5000, class_count))
    y = (logits - 7 * (kind == "rare class") * (np.arange(class_count) == 1)).argmax(1)
    X = np.exp(2 * X) if kind == "log-normal" else X
    X[0, 0] += 9999 * (kind == "one far value")
    peer = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-10, max_iter=500).fit(X, y)
    actual = Classifier(0).fit(X, y)
    assert actual.objective_ == pytest.approx(
        worst_case_risk(peer, X, y, rho=0, epsilon=0), rel=1e-6
    )
    assert_allclose(actual.predict_proba(X), peer.predict_proba(X), atol=2e-3)


def test_several_classes_minimise_the_convex_bound():
    X, y = make_classification_data(60, 3, 4)
    W, b, multiplier = cp.Variable((3, 4)), cp.Variable((1, 4)), cp.Variable()
    logits = X @ W + np.ones((60, 1)) @ b
    loss = (cp.sum(cp.log_sum_exp(logits, axis=1)) - cp.sum(cp.multiply(logits, np.eye(4)[y]))) / 60
    pairs = [
        cp.sum_squares(W[:, j] - W[:, k]) <= 8 * multiplier for j in range(4) for k in range(j)
    ]
    expected = cp.Problem(cp.Minimize(loss + 0.05 * multiplier), pairs).solve(
        solver=cp.SCS, eps=1e-8
    )
    model = Classifier(0.05, 0).fit(X, y)
    assert model.objective_ == pytest.approx(expected, rel=2e-5)
    assert model.lambda_ == pytest.approx(multiplier.value, rel=0.01)


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_bound_is_the_dual_value_and_above_the_line_adversary(rho, epsilon):
    X, y = make_classification_data(20, 2, 3)
    model = Classifier(rho / 4, epsilon / 2).fit(X, y)

    def compute_row_value(x, label):
        def compute_cost(move):
            logits = model.coef_ @ (x + move) + model.intercept_
            return model.lambda_ * move @ move - logsumexp(logits) + logits[label]

        inside = {"type": "ineq", "fun": lambda move: min(epsilon / 2, 99) ** 2 - move @ move}
        return -(
            minimize(compute_cost, [0, 0], constraints=inside, tol=1e-12).fun
            if epsilon
            else compute_cost(np.zeros(2))
        )

    dual = model.lambda_ * rho / 4 + np.mean([compute_row_value(*pair) for pair in zip(X, y)])
    assert model.objective_ == pytest.approx(dual, rel=1e-5)
    assert (
        0.7 * dual
        < worst_case_risk(model, X, y, rho=rho / 4, epsilon=epsilon / 2)
        <= model.objective_
    )


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_wide_sparse_matches_dense(rho, epsilon, class_count):
    X = sparse.random_array((300, 400), density=0.03, random_state=0, format="csr")
    y = (X @ np.random.default_rng(0).normal(size=(400, class_count))).argmax(1)
    actual, dense = (
        Classifier(rho / 400, epsilon / 20).fit(rows, y, 1 + y) for rows in (X, X.toarray())
    )
    assert actual.dual_gap_ <= (1e-6 if class_count == 2 else 1e-4) * actual.objective_
    assert abs(actual.objective_ - dense.objective_) <= actual.dual_gap_ + dense.dual_gap_ + 1e-12
    assert_allclose(actual.predict_proba(X), dense.predict_proba(X), atol=0.01)


@pytest.mark.slow
def test_sparse_is_never_densified():
    X = sparse.random_array((4000, 20_000), density=5e-4, random_state=0, format="csr")
    y = X @ np.random.default_rng(0).normal(size=20_000) > 0
    tracemalloc.start()
    Classifier().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # X alone would take 640 MB


@pytest.mark.parametrize("class_count", [2, 3])
def test_costs_class_weights_and_warm_starts(class_count):
    X, y = make_classification_data(80, 3, class_count)
    root = np.array([[2.0, 0, 0], [1, 1, 0], [0, -1, 3]])
    model = Classifier(
        0.05, 0.2, cost_matrix=root @ root.T, class_weight={0: 3}, warm_start=True
    ).fit(X, y)
    expected = Classifier(0.05, 0.2).fit(X @ root, y, 1 + 2 * (y == 0))
    assert_allclose(model.predict_proba(X), expected.predict_proba(X @ root), atol=2e-3)
    assert model.n_iter_ > model.fit(X, y).n_iter_

    pinned = Classifier(1e4, np.inf, cost_matrix=[1, np.inf, 1]).fit(X, y)
    alone = Classifier(0).fit(X[:, 1:2], y)
    assert_allclose(pinned.predict_proba(X), alone.predict_proba(X[:, 1:2]), atol=1e-3)


def test_pilot_fit_runs_on_many_rows_and_preserves_the_optimum(monkeypatch):
    X, y = make_classification_data(100)
    pilots, fit_pilot = [], LinearSolver._fit_pilot

    def record_pilot(*arguments):
        pilots.append(fit_pilot(*arguments))
        return pilots[-1]

    monkeypatch.setattr(LinearSolver, "_fit_pilot", record_pilot)
    many = Classifier(0.01, 0.05).fit(np.tile(X, (500, 1)), np.tile(y, 500))
    assert_allclose(pilots[-1].model.coef, many.coef_, rtol=0.2, atol=0.1)
    assert many.objective_ == pytest.approx(Classifier(0.01, 0.05).fit(X, y).objective_, rel=2e-8)


@pytest.mark.parametrize(
    ("class_count", "scoring"), [(2, None), (2, "neg_log_loss"), (3, "neg_log_loss")]
)
def test_cv_is_a_stratified_grid_search(class_count, scoring):
    X, y = make_classification_data(90, 5, class_count)
    X, y = X[np.argsort(y)], np.array(list("abc"))[np.sort(y)]
    grid, options = {"rho": [1e-3, 0.1], "epsilon": [0, 0.1, np.inf]}, {"class_weight": "balanced"}
    search = GridSearchCV(Classifier(**options), grid, scoring=scoring, cv=3).fit(X, y)
    actual = PerturbedMartingaleDROClassifierCV(
        *grid.values(), scoring=scoring, cv=3, **options
    ).fit(X, y)
    assert_allclose(
        actual.cv_results_["mean_test_score"], search.cv_results_["mean_test_score"], 5e-3
    )
    assert {"rho": actual.rho_, "epsilon": actual.epsilon_} == search.best_params_
    assert_allclose(actual.predict_proba(X), search.predict_proba(X))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("epsilon", [0, 0.01, np.inf])
def test_warm_start_recovers_small_scale_column(epsilon, class_count):
    X, y = make_classification_data(200, 2, class_count)
    X[:, 0] *= 1e9
    warm = Classifier(1e8, 1e3, warm_start=True).fit(X, y).set_params(rho=1e-3, epsilon=epsilon)
    pinned = Classifier(1e-3, epsilon, cost_matrix=[np.inf, 1]).fit(X, y)
    assert warm.fit(X, y).objective_ == pytest.approx(pinned.objective_, rel=1e-4)


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_every_warm_started_grid_point_converges(seed, recwarn):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 8))
    PerturbedMartingaleDROClassifierCV().fit(X, X[:, :3].sum(1) + 2 * rng.normal(size=200) > 1)
    assert not recwarn.list


def test_search_converges_when_the_null_model_is_optimal_to_rounding():
    X, y = make_blobs(centers=2, cluster_std=20, random_state=0)
    X, _, y, _ = train_test_split(X, y, test_size=0.5, random_state=0)
    search = PerturbedMartingaleDROClassifierCV(epsilons=[0.1], class_weight={0: 1000, 1: 1e-4})
    assert not search.fit(X, y).predict(X).any()
