"""rho="auto", and the cost estimated from X_target."""

import numpy as np
import ot
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skot import (
    MartingaleDRORegressor,
    PerturbedMartingaleDRO,
    PerturbedMartingaleDROClassifier,
    PerturbedMartingaleDROClassifierCV,
    PerturbedMartingaleDROCV,
)
from tests.robust.problems import make_regression_data

pytestmark = pytest.mark.slow

REGRESSORS = [MartingaleDRORegressor, PerturbedMartingaleDRO, PerturbedMartingaleDROCV]
CLASSIFIERS = [PerturbedMartingaleDROClassifier, PerturbedMartingaleDROClassifierCV]


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("shape", [(40, 12), (25, 60)])
def test_ridge_strength_has_the_least_leave_one_out_error(shape, fit_intercept):
    X, y = make_regression_data(*shape)
    y += 3 * np.random.default_rng(1).normal(size=len(y))
    alpha = len(y) * MartingaleDRORegressor(fit_intercept=fit_intercept).fit(X, y).rho_
    peer = RidgeCV(
        alpha * np.logspace(-3, 3, 61), fit_intercept=fit_intercept, store_cv_results=True
    )
    errors = peer.fit(X, y).cv_results_.mean(0)
    assert errors[30] < 1.005 * errors.min()


@pytest.mark.parametrize("epsilon", ["auto", 0.05, np.inf])
def test_auto_rho_gives_similar_shrinkage_for_any_epsilon(epsilon):
    X, y = make_regression_data(60, 20)
    y += 5 * np.random.default_rng(1).normal(size=60)
    actual, ridge = (
        PerturbedMartingaleDRO(epsilon=epsilon).fit(X, y),
        MartingaleDRORegressor().fit(X, y),
    )
    assert np.linalg.norm(actual.coef_) == pytest.approx(np.linalg.norm(ridge.coef_), rel=0.05)


def make_ill_conditioned_data(kind):
    rng = np.random.default_rng(0)
    if kind == "mixed units":
        X = rng.uniform(size=(600, 2)) * [1e5, 1]
        return X, X @ [1e-5, 2] + 0.01 * rng.normal(size=600)
    factors = rng.normal(size=(600, 6))
    X = factors * np.logspace(0, -3, 6) @ rng.normal(size=(6, 300)) + 1e-5 * rng.normal(
        size=(600, 300)
    )
    return X, factors.sum(1) + 0.05 * rng.normal(size=600)


@pytest.mark.parametrize("kind", ["mixed units", "collinear"])
def test_defaults_fit_low_variance_directions(kind):
    X, y = make_ill_conditioned_data(kind)
    for regressor in REGRESSORS:
        assert regressor().fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.99
    labels = y > np.median(y)
    assert (
        PerturbedMartingaleDROClassifier().fit(X[:200], labels[:200]).score(X[200:], labels[200:])
        > 0.93
    )


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # the peer's, from scikit-learn 1.10
def test_classifier_is_near_the_best_logistic_regression(class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3300, 40))
    y = (X[:, : 2 * class_count : 2] + rng.gumbel(size=(3300, class_count))).argmax(1)
    models = [
        PerturbedMartingaleDROClassifier(),
        *(LogisticRegression(C=C) for C in np.logspace(-3, 1, 13)),
    ]
    actual, *peers = (
        log_loss(y[300:], m.fit(X[:300], y[:300]).predict_proba(X[300:])) for m in models
    )
    assert actual < 1.03 * min(peers)


def test_text_sized_regression_is_near_the_best_ridge():
    rng = np.random.default_rng(0)
    X = sparse.random_array((4000, 2000), density=0.005, random_state=0, format="csr")
    y = X @ rng.normal(size=2000) + rng.normal(size=4000)
    models = [PerturbedMartingaleDRO(), *(Ridge(alpha) for alpha in np.logspace(-2, 2, 9))]
    actual, *peers = (
        np.std(m.fit(X[:2000], y[:2000]).predict(X[2000:]) - y[2000:]) for m in models
    )
    assert actual < 1.03 * min(peers)


@pytest.mark.parametrize("estimator", [PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier])
def test_automatic_rho_takes_weights_as_repeats_in_any_order_and_units(estimator):
    X, y = make_regression_data(80, 10)
    y, counts = y > np.median(y), np.arange(80) % 3
    rho = estimator().fit(X, y, counts).rho_
    assert estimator().fit(
        1e3 * X.repeat(counts, 0)[::-1] + 5, y.repeat(counts)[::-1]
    ).rho_ == pytest.approx(1e6 * rho, 1e-5)


def test_mlp_with_auto_rho_fits_pure_interaction():
    X = np.random.default_rng(0).normal(size=(200, 2))
    assert (
        PerturbedMartingaleDRO(hidden_layer_sizes=(16,), random_state=0)
        .fit(X, X.prod(1))
        .score(X, X.prod(1))
        > 0.9
    )


def test_default_grid_extends_while_its_edge_is_best():
    X, y = make_regression_data(100)
    search = PerturbedMartingaleDROCV(scoring=lambda model, X, y: -abs(np.log(model.rho / 50))).fit(
        X, y
    )
    assert 50 / 2 < search.rho_ < 50 * 2
    assert search.cv_results_["param_rho"].max() > search.rho_


def make_instrument_data(feature_count, row_count=150):
    """The second instrument drifts along two directions in which the first hardly varies."""
    rng = np.random.default_rng(0)
    loadings, drifts = rng.normal(size=(5, feature_count)), rng.normal(size=(2, feature_count))
    factors = rng.normal(size=(2, row_count, 5))
    X, Z = factors @ loadings + 0.1 * rng.normal(size=(2, row_count, feature_count))
    y, truth = factors[..., 0]
    return X, y, Z + (1 + 0.3 * rng.normal(size=(row_count, 2))) @ (drifts + loadings[0]), truth


@pytest.mark.parametrize("shape", [(20, 150), (170, 80)], ids=["tall", "wide"])
@pytest.mark.parametrize("estimator", REGRESSORS + CLASSIFIERS)
def test_unlabelled_rows_protect_against_a_drift(estimator, shape):
    X, y, Z, truth = make_instrument_data(*shape)
    y, truth = (y > 0, truth > 0) if estimator in CLASSIFIERS else (y, truth)
    assert estimator().fit(X, y).score(Z, truth) < 0.75
    assert estimator().fit(X, y, X_target=Z).score(Z, truth) > 0.85


def test_cost_matrix_comes_from_the_gaussian_map():
    rng = np.random.default_rng(0)
    X, Z = rng.normal(size=(20_000, 3)), rng.normal(size=(20_000, 3)) @ np.triu(np.ones((3, 3))) + 1
    moves = ot.da.LinearTransport().fit(Xs=X, Xt=Z).transform(X) - X
    S, y = moves.T @ moves / len(X), X.sum(1) + rng.normal(size=len(X))
    model = PerturbedMartingaleDRO(0.1, 0.1).fit(X, y, X_target=Z)
    assert_allclose(
        np.linalg.inv(model.cost_matrix_), S + 0.01 * S.trace() / 3 * np.eye(3), atol=0.02
    )
    assert_allclose(
        PerturbedMartingaleDRO(0.1, 0.1, cost_matrix=model.cost_matrix_).fit(X, y).coef_,
        model.coef_,
    )
    with pytest.raises(ValueError, match="cost_matrix must be None"):
        PerturbedMartingaleDRO(cost_matrix=[1, 1, 1]).fit(X, y, X_target=Z)


def test_x_target_without_shift_gives_identity_cost():
    X, y = make_regression_data(200, 30)
    model = PerturbedMartingaleDRO().fit(X[:100], y[:100], X_target=X[100:])
    assert_allclose(model.cost_matrix_, np.eye(30))
    assert_allclose(model.coef_, PerturbedMartingaleDRO().fit(X[:100], y[:100]).coef_, atol=0.05)


def test_networks_use_x_target():
    X, y, Z, truth = make_instrument_data(10)
    model = PerturbedMartingaleDRO(hidden_layer_sizes=(8,), random_state=0)
    assert model.fit(X, y, X_target=Z).score(Z, truth) > 1 + model.fit(X, y).score(Z, truth)


def test_target_matches_by_name_through_a_pipeline_and_a_search():
    X, y, Z, _ = make_instrument_data(8)
    X, Z = pd.DataFrame(X).add_prefix("x"), pd.DataFrame(Z[:100]).add_prefix("x")
    scaler = StandardScaler().set_output(transform="pandas").fit(X)
    expected = PerturbedMartingaleDRO().fit(
        scaler.transform(X), y, X_target=scaler.transform(Z).iloc[:, ::-1]
    )
    with sklearn.config_context(enable_metadata_routing=True):
        model = PerturbedMartingaleDRO().set_fit_request(X_target=True)
        pipeline = make_pipeline(StandardScaler(), model, transform_input=["X_target"])
        search = GridSearchCV(pipeline, {"standardscaler__copy": [True]}).fit(X, y, X_target=Z)
    assert_allclose(search.predict(Z), expected.predict(scaler.transform(Z)), atol=1e-6)


def make_tuning_problem(estimator, container, seed, row_count=90):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count + 1000, 8)) * (rng.random((row_count + 1000, 8)) < 0.7)
    y = X[:, :4].sum(1) + 0.5 * rng.normal(size=len(X))
    y = y > 0 if estimator in CLASSIFIERS else y
    return X[:row_count], y[:row_count], container(X[row_count:]), y[row_count:], rng


ALL_KINDS = pytest.mark.parametrize("estimator", REGRESSORS[1:] + CLASSIFIERS)
ALL_CONTAINERS = pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])


@ALL_KINDS
@ALL_CONTAINERS
@settings(max_examples=2)
@given(seed=st.integers(0, 10**6))
def test_auto_rho_is_invariant_to_weight_scale_and_row_order(estimator, container, seed):
    X, y, _, _, rng = make_tuning_problem(estimator, container, seed)
    weight, order = rng.uniform(0.5, 1.5, len(y)), rng.permutation(len(y))
    expected = estimator().fit(container(X), y, weight).rho_
    actual = estimator().fit(container(X[order]), y[order], 1000 * weight[order]).rho_
    assert actual == pytest.approx(expected, rel=1e-5)


@ALL_KINDS
@ALL_CONTAINERS
@pytest.mark.parametrize("fault", ["outlier cell", "timestamp column"])
@settings(max_examples=2)
@given(seed=st.integers(0, 10**6))
def test_one_cell_or_column_does_not_determine_auto_rho(estimator, container, fault, seed):
    X, y, X_test, y_test, rng = make_tuning_problem(estimator, np.asarray, seed, 150)
    expected = estimator().fit(X, y).score(X_test, y_test)
    if fault == "outlier cell":
        X[0, -1] = 9999
    else:
        X[:, -1], X_test[:, -1] = (1.7e18 + 3e16 * rng.random(len(rows)) for rows in (X, X_test))
    assert estimator().fit(container(X), y).score(X_test, y_test) > expected - 0.05


@pytest.mark.parametrize("estimator", REGRESSORS[1:] + CLASSIFIERS)
@pytest.mark.parametrize("seed", range(2))
def test_auto_rho_passes_a_plateau_of_uninformative_axes(estimator, seed):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(1050, 4))
    X = factors * [100, 10, 1, 0.01] @ rng.normal(size=(4, 60)) + 1e-4 * rng.normal(size=(1050, 60))
    y = factors[:, 3] > 0 if estimator in CLASSIFIERS else factors[:, 3]
    assert estimator().fit(X[:50], y[:50]).score(X[50:], y[50:]) > 0.85


@pytest.mark.parametrize("estimator", [PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier])
def test_equal_rows_of_a_discrete_table_are_independent_observations(estimator):
    rng = np.random.default_rng(0)
    level = rng.integers(6, size=1200)
    rate = np.linspace(0.1, 0.9, 6)
    model = estimator().fit(np.eye(6)[level], rng.random(1200) < rate[level])
    predicted = (
        model.predict_proba(np.eye(6))[:, 1]
        if estimator in CLASSIFIERS
        else model.predict(np.eye(6))
    )
    assert_allclose(predicted, rate, atol=0.1)


@ALL_CONTAINERS
def test_wide_regression_keeps_its_precision_beside_a_timestamp_column(container):
    X, y = make_regression_data(40, 60)
    time = np.random.default_rng(1).random(40)
    expected, actual = (
        PerturbedMartingaleDRO().fit(container(np.c_[X, column]), y)
        for column in (1e4 * time, 1.7e18 + 3e16 * time)
    )
    assert_allclose(actual.coef_[:-1], expected.coef_[:-1], atol=0.03)


def test_network_uses_a_column_in_small_units():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = X[:, 0] * X[:, 1]
    model = PerturbedMartingaleDRO(hidden_layer_sizes=(16,), random_state=0)
    assert model.fit(X[:300] * [1e-4, 1, 1], y[:300]).score(X[300:] * [1e-4, 1, 1], y[300:]) > 0.8


def test_sentinel_in_x_target_does_not_change_the_cost():
    X, y, Z, _ = make_instrument_data(20)
    expected = PerturbedMartingaleDRO(0.1).fit(X, y, X_target=Z[3:]).cost_matrix_
    Z[:3, 4] = -999
    actual = PerturbedMartingaleDRO(0.1).fit(X, y, X_target=Z).cost_matrix_
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_ambiguous_x_target_warns():
    X, y = make_regression_data(400, 5)
    along_signal = 4 * np.linalg.lstsq(X - X.mean(0), y)[0]
    with pytest.warns(UserWarning, match="validation score .* from 0.[89]"):
        PerturbedMartingaleDRO().fit(X, y, X_target=X + 3 * along_signal)
    with pytest.warns(UserWarning, match="transform_input"):
        make_pipeline(StandardScaler(), PerturbedMartingaleDRO(0.1)).fit(
            50 * X, y, perturbedmartingaledro__X_target=50 * X
        )
