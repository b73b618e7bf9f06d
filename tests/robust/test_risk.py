import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss, make_scorer, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skot import (
    PerturbedMartingaleDRO,
    PerturbedMartingaleDROClassifier,
    PerturbedMartingaleDROCV,
    make_robust_scorer,
    worst_case_distribution,
    worst_case_risk,
)
from tests.robust.problems import REGIMES, make_regression_data, solve_dual_program


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_risk_of_any_linear_model_is_the_dual_value(rho, epsilon):
    X, y = make_regression_data()
    model = LinearRegression().fit(X[:10], y[:10])
    expected = solve_dual_program(X, y, rho, epsilon, model=model)
    assert worst_case_risk(model, X, y, rho=rho, epsilon=epsilon) == pytest.approx(expected, 1e-6)


@pytest.fixture(
    scope="module", params=["linear", "network", "classifier", "binary", "network classifier"]
)
def fitted(request):
    X, y = make_regression_data(40)
    if request.param == "binary":
        return LogisticRegression().fit(X, y > np.median(y)), X, y > np.median(y)
    if "classifier" in request.param:
        y = np.array(["low", "mid", "high"])[np.digitize(y, np.quantile(y, [0.3, 0.7]))]
        hidden = (8,) if "network" in request.param else ()
        return (
            PerturbedMartingaleDROClassifier(hidden_layer_sizes=hidden, random_state=0).fit(X, y),
            X,
            y,
        )
    hidden = (8,) if request.param == "network" else ()
    return PerturbedMartingaleDRO(hidden_layer_sizes=hidden, random_state=0).fit(X, y), X, y


@pytest.mark.parametrize("M", [np.eye(3), np.array([[2, 1, 0], [1, 2, 0], [0, 0, np.inf]])])
@pytest.mark.parametrize(("rho", "epsilon"), [*REGIMES, (0.0, 1.0)])
@pytest.mark.slow
def test_worst_distribution_is_feasible_and_attains_the_risk(fitted, rho, epsilon, M):
    model, X, y = fitted
    weight = np.arange(40) % 3
    limits = {"rho": rho, "epsilon": epsilon, "cost_matrix": M, "sample_weight": weight}
    worst = worst_case_distribution(model, X, y, **limits)
    assert_allclose(np.bincount(worst.row, worst.weight, 40), weight / weight.sum())
    assert (worst.y == y[worst.row]).all()

    moves, movable = worst.X - X[worst.row], np.isfinite(np.diag(M))
    assert not moves[:, ~movable].any()
    moves = moves[:, movable] @ np.linalg.cholesky(M[np.ix_(movable, movable)])
    assert worst.weight @ (moves**2).sum(1) <= rho * (1 + 1e-9)
    for row in np.unique(worst.row):
        own = worst.row == row
        assert np.linalg.norm(np.average(moves[own], 0, worst.weight[own])) <= epsilon + 1e-9

    if hasattr(model, "classes_"):
        loss = log_loss(worst.y, model.predict_proba(worst.X), sample_weight=worst.weight)
    else:
        loss = worst.weight @ (worst.y - model.predict(worst.X)) ** 2
    assert loss == pytest.approx(worst_case_risk(model, X, y, **limits), rel=1e-7)


@pytest.mark.slow
def test_risk_never_falls_as_a_limit_grows(fitted):
    rhos, epsilons = [0, 0.01, 0.04, 0.05, 0.25, 2], [0, 0.05, 0.199, 0.2, 0.5, 0.75, np.inf]
    risks = np.array([[worst_case_risk(*fitted, rho=r, epsilon=e) for e in epsilons] for r in rhos])
    assert np.diff(risks, axis=0).min() >= 0
    assert np.diff(risks, axis=1).min() >= -1e-9 * risks.max()


@pytest.mark.parametrize("radius", [0.1, 0.5, 2])
def test_risk_is_at_least_a_gradient_attacks(fitted, radius):
    model, X, y = fitted
    if not hasattr(model, "to_torch"):
        margins = model.decision_function(X) * np.where(y, 1, -1)
        attacked = np.logaddexp(0, radius * np.linalg.norm(model.coef_) - margins).mean()
    else:
        network, rows = model.to_torch(), torch.tensor(X)

        def compute_loss(move):
            if not hasattr(model, "classes_"):
                return ((network(rows + move)[:, 0] - torch.tensor(y)) ** 2).mean()
            labels = torch.tensor(np.searchsorted(model.classes_, y))
            return torch.nn.functional.cross_entropy(network(rows + move), labels)

        move = torch.zeros_like(rows, requires_grad=True)
        for _ in range(50):
            step = torch.nn.functional.normalize(
                torch.autograd.grad(compute_loss(move), move)[0], eps=1e-99
            )
            move = (move + radius / 20 * step).renorm(2, 0, radius)
        attacked = compute_loss(move).item()
    assert worst_case_risk(model, X, y, rho=radius**2, epsilon=radius) >= attacked * (1 - 1e-9)


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
@pytest.mark.slow
def test_line_adversary_nearly_reaches_the_exact_binary_risk(rho, epsilon):
    X, y = make_regression_data(60)
    labels = y > np.median(y)
    network = PerturbedMartingaleDROClassifier(
        0.01, module=lambda d, _: torch.nn.Linear(d, 1), random_state=0
    )
    linear = PerturbedMartingaleDROClassifier(0.01).fit(X, labels)
    logits = network.fit(X, labels).decision_function(np.r_[np.zeros((1, 3)), np.eye(3)])
    linear.coef_, linear.intercept_ = logits[1:] - logits[0], logits[0]
    actual, exact = (
        worst_case_risk(m, X, labels, rho=rho, epsilon=epsilon) for m in (network, linear)
    )
    assert 0.99 * exact < actual <= exact


def test_baselines_searches_and_stateless_steps():
    X, y = make_regression_data()
    limits, pls = {"rho": 0.2, "epsilon": 0.3}, PLSRegression(3)
    expected = worst_case_risk(LinearRegression().fit(X, y), X, y, **limits)
    for model in (
        pls,
        GridSearchCV(pls, {"n_components": [3]}),
        make_pipeline(FunctionTransformer(), pls),
    ):
        assert worst_case_risk(model.fit(X, y), X, y, **limits) == pytest.approx(expected)
    labels = np.digitize(y, np.quantile(y, [0.3, 0.7]))
    model = LogisticRegression().fit(X, labels)
    clean = log_loss(labels, model.predict_proba(X))
    assert worst_case_risk(model, X, labels, rho=0, epsilon=0) == pytest.approx(clean)
    assert worst_case_risk(model, X, labels, **limits) > 1.1 * clean


def test_pipelines_are_perturbed_at_their_last_step():
    X, y = make_regression_data()
    pipeline = make_pipeline(StandardScaler(), Ridge()).fit(100 * X, y)
    inner = worst_case_risk(pipeline[-1], pipeline[0].transform(100 * X), y, rho=0.2, epsilon=0.3)
    assert worst_case_risk(pipeline, 100 * X, y, rho=0.2, epsilon=0.3) == inner


def test_several_outputs_have_no_one_worst_distribution():
    X, _ = make_regression_data()
    with pytest.raises(ValueError, match="one output"):
        worst_case_distribution(Ridge().fit(X, X), X, X, rho=1, epsilon=1)


@pytest.mark.parametrize("routing", [False, True])
def test_robust_scorer_selects_matching_rho(routing):
    X, y = make_regression_data(300)
    weight = np.where(np.arange(300) < 10, 0, 1)
    y[:10] = 1e6
    scorer = make_robust_scorer(rho=0.3, epsilon=0.3)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = PerturbedMartingaleDRO(epsilon=0.3)
        model = model.set_fit_request(sample_weight=True) if routing else model
        search = GridSearchCV(model, {"rho": [0.001, 0.3, 10]}, scoring=scorer)
        search.fit(X, y, sample_weight=weight)
    assert search.best_params_ == {"rho": 0.3}
    assert search.best_score_ > -10
    assert pickle.loads(pickle.dumps(search)).score(X, y) == search.score(X, y)


@pytest.mark.parametrize(
    "scoring", [None, "neg_mean_absolute_error", make_robust_scorer(rho=0.1, epsilon=0.2)]
)
@pytest.mark.parametrize("shape", [(90, 12), (30, 40)])
@pytest.mark.slow
def test_cv_is_a_grid_search(shape, scoring):
    X, y = make_regression_data(*shape)
    weight = np.arange(len(y)) % 3 + 0.5
    grid = {"rho": [1e-3, 0.03, 0.3], "epsilon": [0, 0.05, 0.3, np.inf]}
    search = GridSearchCV(PerturbedMartingaleDRO(), grid, scoring=scoring, cv=3)
    search.fit(X, y, sample_weight=weight)
    actual = PerturbedMartingaleDROCV(grid["rho"], grid["epsilon"], scoring=scoring, cv=3)
    actual.fit(X, y, weight)
    assert actual.cv_results_["params"] == search.cv_results_["params"]
    assert_allclose(
        actual.cv_results_["mean_test_score"], search.cv_results_["mean_test_score"], 1e-6
    )
    assert {"rho": actual.rho_, "epsilon": actual.epsilon_} == search.best_params_
    assert_allclose(actual.predict(X), search.predict(X))


def test_robust_scorer_among_several_with_weights():
    X, y = make_regression_data()
    scoring = {"r2": "r2", "robust": make_robust_scorer(rho=0.1, epsilon=0.1)}
    search = GridSearchCV(Ridge(), {"alpha": [1]}, scoring=scoring, refit=False)
    both = search.fit(X, y, sample_weight=np.arange(25.0)).cv_results_["mean_test_robust"]
    alone = search.set_params(scoring=scoring["robust"]).fit(X, y, sample_weight=np.arange(25.0))
    assert_allclose(both, alone.cv_results_["mean_test_score"])


def score_by_column_name(estimator, X, y):
    return -np.abs(estimator.predict(X) - y)[X["x0"] > X["x0"].median()].mean()


@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
@pytest.mark.parametrize("scoring", ["neg_max_error", score_by_column_name])
def test_cv_scores_as_a_grid_search_when_the_scorer_takes_no_weights(scoring):
    X, y = make_regression_data(60)
    X, weight = pd.DataFrame(X).add_prefix("x"), np.arange(60) % 3 + 0.5
    search = GridSearchCV(
        PerturbedMartingaleDRO(), {"rho": [0.01, 1], "epsilon": [0.1]}, scoring=scoring
    )
    actual = PerturbedMartingaleDROCV([0.01, 1], [0.1], scoring=scoring)
    scores = (
        m.fit(X, y, sample_weight=weight).cv_results_["mean_test_score"] for m in (actual, search)
    )
    assert_allclose(*scores)


@pytest.mark.parametrize("scored", [True, False])
def test_cv_routes_groups_and_weights_as_a_grid_search(scored):
    X, y = make_regression_data(60)
    metadata = {"groups": np.arange(60) % 6, "sample_weight": np.arange(60) % 4 + 0.1}
    with sklearn.config_context(enable_metadata_routing=True):
        model, actual = (
            item.set_fit_request(sample_weight=True).set_score_request(sample_weight=scored)
            for item in (
                PerturbedMartingaleDRO(),
                PerturbedMartingaleDROCV([0.01, 1], [0.1], cv=GroupKFold(3)),
            )
        )
        search = GridSearchCV(model, {"rho": [0.01, 1], "epsilon": [0.1]}, cv=GroupKFold(3))
        make_pipeline(actual).fit(X, y, **metadata)
        assert_allclose(
            actual.cv_results_["mean_test_score"],
            search.fit(X, y, **metadata).cv_results_["mean_test_score"],
        )


def test_cv_passes_the_dataframe_to_the_splitter_and_accepts_masks():
    class IndexSplitter:
        def get_n_splits(self, *arguments, **keywords):
            return 1

        def split(self, X, y, groups):
            yield X.index < 15, X.index >= 15

    X, y = make_regression_data()
    X, grid = pd.DataFrame(X), {"rho": [0.1], "epsilon": [0]}
    expected = (
        GridSearchCV(PerturbedMartingaleDRO(), grid, cv=IndexSplitter()).fit(X, y).best_score_
    )
    assert PerturbedMartingaleDROCV([0.1], [0], cv=IndexSplitter()).fit(
        X, y
    ).best_score_ == pytest.approx(expected)
    with pytest.raises(ValueError, match="sample_weight must be positive in each validation"):
        PerturbedMartingaleDROCV([0.1], [0]).fit(X, y, 1.0 * (X.index >= 5))


def test_cv_does_not_modify_the_scorer():
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(r2_score)
        PerturbedMartingaleDROCV([0.1], [0], scoring=scorer).fit(
            *make_regression_data(), np.arange(1.0, 26)
        )
        assert scorer.get_metadata_routing().score.requests.get("sample_weight") is None
