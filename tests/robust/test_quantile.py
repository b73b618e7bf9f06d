"""The absolute error and the pinball loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from skot import (
    MartingaleDRORegressor,
    PerturbedMartingaleDRO,
    PerturbedMartingaleDROCV,
    worst_case_distribution,
    worst_case_risk,
)
from tests.robust.problems import (
    REGIMES,
    make_hard_problem,
    make_regression_data,
    solve_move_program,
)


def make_model(rho, epsilon, quantile=0.8, **options):
    return PerturbedMartingaleDRO(rho, epsilon, loss="quantile", quantile=quantile, **options)


@pytest.mark.parametrize(("rho", "epsilon"), [*REGIMES, (0.04, 0.2), (0.003, 0.03)])
@pytest.mark.slow
def test_risk_equals_the_linear_program_and_is_minimal(rho, epsilon):
    X, y = make_regression_data(16)
    model = make_model(rho, epsilon).fit(X, y)
    residual, s = y - model.predict(X), np.linalg.norm(model.coef_)

    def compute_losses(moves):
        moved = residual[:, None] + s * moves
        return np.maximum(0.8 * moved, -0.2 * moved)

    assert model.objective_ == pytest.approx(
        solve_move_program(compute_losses, rho, epsilon), abs=1e-4
    )
    conic = make_model(rho, epsilon, solver="cvxpy").fit(X, y)
    assert conic.objective_ == pytest.approx(model.objective_, rel=1e-6)
    assert conic.lambda_ == pytest.approx(model.lambda_, rel=1e-3)
    worst = worst_case_distribution(model, X, y, rho=rho, epsilon=epsilon)
    attained = mean_pinball_loss(
        worst.y, model.predict(worst.X), sample_weight=worst.weight, alpha=0.8
    )
    assert attained == pytest.approx(model.objective_, rel=1e-6)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", range(48))
def test_gap_is_certified(seed, container):
    X, y, weight, rho, epsilon = make_hard_problem(seed)
    X, y, weight = X[:2000], y[:2000], weight[:2000]
    model = make_model(rho, epsilon, [0.5, 0.9, 0.03][seed % 3 if seed % 4 else 1]).fit(
        container(X), y, weight
    )
    assert model.dual_gap_ <= 1e-8 * model.objective_ + 1e-12 * np.abs(y).max()
    risk = worst_case_risk(model, X, y, rho=rho, epsilon=epsilon, sample_weight=weight)
    assert risk == pytest.approx(model.objective_, rel=1e-6)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", [*range(3, 60, 6), 455])
def test_active_rows_give_the_fit_of_all_rows(seed, container, monkeypatch):
    X, y, weight, rho, epsilon = make_hard_problem(seed)
    actual = make_model(rho, epsilon).fit(container(X), y, weight)
    monkeypatch.setattr("skot.robust.linear.scalar.working_set._MIN_ROW_COUNT", np.inf)
    expected = make_model(rho, epsilon).fit(container(X), y, weight)
    assert actual.objective_ == pytest.approx(expected.objective_, rel=2e-8)
    risk = worst_case_risk(actual, X, y, rho=rho, epsilon=epsilon, sample_weight=weight)
    assert risk == pytest.approx(actual.objective_, rel=1e-6)


@pytest.mark.parametrize(("rho", "epsilon"), [(0, 0), (1e-12, 0), (1e-12, np.inf)])
def test_vanishing_rho_gives_quantile_regression(rho, epsilon):
    X, y = make_regression_data(101)
    expected = QuantileRegressor(quantile=0.8, alpha=0).fit(X, y)
    assert_allclose(make_model(rho, epsilon).fit(X, y).predict(X), expected.predict(X), atol=2e-3)


def test_absolute_error_is_twice_the_median_loss():
    X, y = make_regression_data()
    absolute = MartingaleDRORegressor(0.1, loss="absolute_error").fit(X, y)
    median = make_model(0.1, 0, 0.5).fit(X, y)
    assert_allclose(absolute.coef_, median.coef_)
    assert absolute.objective_ == pytest.approx(2 * median.objective_)


def test_cost_matrix_weights_and_pinned_features():
    X, y = make_regression_data(60)
    root, counts = np.array([[2.0, 0, 0], [1, 1, 0], [0, -1, 3]]), np.arange(60) % 3
    model = make_model(0.05, 0.2, cost_matrix=root @ root.T).fit(X, y, counts)
    expected = make_model(0.05, 0.2).fit((X @ root).repeat(counts, 0), y.repeat(counts))
    assert_allclose(model.predict(X), expected.predict(X @ root), atol=1e-3)
    pinned = make_model(1e4, np.inf, cost_matrix=[1, np.inf, 1]).fit(X, y)
    alone = QuantileRegressor(quantile=0.8, alpha=0).fit(X[:, 1:2], y)
    assert pinned.objective_ == pytest.approx(
        mean_pinball_loss(y, alone.predict(X[:, 1:2]), alpha=0.8)
    )


@pytest.mark.parametrize(
    "model",
    [
        make_model("auto", "auto"),
        make_model("auto", "auto", hidden_layer_sizes=(8,), random_state=0),
        make_model(1e-3, 0.01, solver="torch", random_state=0),
        PerturbedMartingaleDROCV(loss="quantile", quantile=0.8),
    ],
)
@pytest.mark.slow
def test_predictions_have_the_requested_coverage(model):
    X, y = make_regression_data(3000)
    predicted = model.fit(X[:600], y[:600]).predict(X[600:])
    assert np.mean(y[600:] <= predicted) == pytest.approx(0.8, abs=0.05)
    optimum = 0.7 * stats.norm.pdf(stats.norm.ppf(0.8))
    assert mean_pinball_loss(y[600:], predicted, alpha=0.8) < 1.08 * optimum


def test_x_target_protects_a_quantile_from_a_drift():
    rng = np.random.default_rng(0)
    signal, loadings = rng.normal(size=(2, 200, 1)), rng.normal(size=20)
    X, Z = signal * loadings + 0.1 * rng.normal(size=(2, 200, 20))
    Z += 2 * (loadings + rng.normal(size=20))
    errors = [
        np.abs(
            make_model("auto", "auto", 0.5).fit(X, signal[0, :, 0], X_target=rows).predict(Z)
            - signal[1, :, 0]
        ).mean()
        for rows in (None, Z)
    ]
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize("quantile", [0, 1, 1.5])
def test_invalid_quantile_raises_value_error(quantile):
    with pytest.raises(ValueError, match="quantile"):
        make_model(0.1, 0.1, quantile).fit(*make_regression_data())


@pytest.mark.parametrize(("loss", "quantile"), [("absolute_error", 0.5), ("quantile", 0.9)])
def test_score_is_the_explained_fraction_of_the_loss(loss, quantile):
    X, y = make_regression_data(41)
    model = PerturbedMartingaleDRO(loss=loss, quantile=quantile).fit(X, y)
    null = min(mean_pinball_loss(y, np.full(41, value), alpha=quantile) for value in y)
    expected = 1 - mean_pinball_loss(y, model.predict(X), alpha=quantile) / null
    assert model.score(X, y) == pytest.approx(expected, abs=1e-3)


def test_ignored_quantile_warns():
    with pytest.warns(UserWarning, match="quantile=0.9 is ignored"):
        PerturbedMartingaleDRO(quantile=0.9).fit(*make_regression_data())
