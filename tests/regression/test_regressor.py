"""TransportRegressor, against distributions that are known."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skot import ICNNTransport, TransportRegressor
from skot.plot import CoverageDisplay, RegionDisplay

COVARIANCE = np.array([[1, 0.8], [0.8, 1]])


def make_regressor(estimator, **options):
    return TransportRegressor(
        estimator, transport=ICNNTransport(max_iter=60), random_state=0, **options
    )


def make_gaussian_data(row_count, seed):
    """Return X, Y, and the scale of each row's correlated noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (row_count, 3))
    scale = np.exp(0.7 * X[:, 2])
    return (
        X,
        2 * X[:, :2] + scale[:, None] * rng.multivariate_normal([0, 0], COVARIANCE, row_count),
        scale,
    )


@pytest.fixture(scope="module")
def fitted():
    return make_regressor(LinearRegression()).fit(*make_gaussian_data(2000, 0)[:2])


def test_density_quantiles_and_draws_match_the_gaussian(fitted):
    X, Y, scale = make_gaussian_data(1000, 1)
    expected = stats.multivariate_normal([0, 0], COVARIANCE).logpdf(
        (Y - 2 * X[:, :2]) / scale[:, None]
    ) - 2 * np.log(scale)
    assert fitted.predict_log_density(X, Y).mean() == pytest.approx(expected.mean(), abs=0.08)
    quantiles = fitted.predict_quantiles(X, [0.1, 0.5, 0.9])
    scores = (quantiles - 2 * X[:, :2, None]) / scale[:, None, None]
    assert_allclose(scores.mean(0), [stats.norm.ppf([0.1, 0.5, 0.9])] * 2, atol=0.12)
    draws = fitted.sample_y(X[:1], 4000, random_state=0)[0]
    assert np.corrcoef(draws)[0, 1] == pytest.approx(0.8, abs=0.06)
    assert_allclose(
        np.quantile(draws, [0.1, 0.5, 0.9], axis=1).T, quantiles[0], atol=0.15 * scale[0]
    )
    assert (np.diff(fitted.predict_quantiles(X, np.linspace(1e-4, 1 - 1e-4, 50))) > 0).all()


def test_regions_have_the_ellipses_volume_and_conditional_coverage(fitted):
    X, Y, scale = make_gaussian_data(3000, 1)
    region = fitted.predict_region(X)
    ellipse = np.pi * stats.chi2(2).ppf(0.9) * 0.6 * scale**2
    assert stats.gmean(region[:60].volume() / ellipse[:60]) == pytest.approx(1, abs=0.15)
    assert_allclose(region.contains(Y)[np.argsort(scale)].reshape(3, -1).mean(1), 0.9, atol=0.05)
    bounds = fitted.predict_interval(X, 0.8)
    assert_allclose(((bounds[..., 0] <= Y) & (bounds[..., 1] >= Y)).mean(0), 0.8, atol=0.03)


def test_calibration_gives_the_conformal_coverage_of_a_wrong_model(fitted):
    """With n calibration rows the mean coverage is ⌈c·(n + 1)⌉ / (n + 1): here 10/12."""
    model, coverages = pickle.loads(pickle.dumps(fitted)), []
    X, Y, _ = make_gaussian_data(80 * 61, 2)
    for rows, outputs in zip(np.split(X, 80), np.split(Y**3 / 3, 80)):
        model.calibrate(rows[:11], outputs[:11])
        bounds, new = model.predict_interval(rows[11:], 0.8), outputs[11:]
        is_covered = (bounds[..., 0] <= new) & (new <= bounds[..., 1])
        coverages.append(
            [model.predict_region(rows[11:], 0.8).contains(new).mean(), *is_covered.mean(0)]
        )
    assert_allclose(np.mean(coverages, 0), 10 / 12, atol=0.035)
    with pytest.raises(
        ValueError, match=r"coverage=0\.95 needs at least 19 calibration rows; got 11"
    ):
        model.predict_region(X, 0.95)


def test_counts_stay_counts_with_poisson_probabilities():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    rate = np.exp(0.8 + 0.6 * X[:, 0])
    y = rng.poisson(rate)
    model = make_regressor(PoissonRegressor(alpha=0)).fit(X[:2000], y[:2000])
    for values in model.sample_y(X[:200], 20, random_state=0), model.predict_interval(X):
        assert_array_equal(values, values.round().clip(0))
    expected = stats.poisson(rate).logpmf(y)[2000:].mean()
    assert model.predict_log_density(X[2000:], y[2000:]).mean() == pytest.approx(expected, abs=0.06)
    assert np.exp(model.predict_log_density(X[[0] * 40], np.arange(40))).sum() == pytest.approx(
        1, abs=0.03
    )


@pytest.mark.parametrize("zero_fraction", [0, 0.4])
def test_skewed_output_keeps_its_support(zero_fraction):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 2))
    y = np.exp(0.5 * X[:, 0] + 0.7 * rng.normal(size=1500)) * (rng.random(1500) >= zero_fraction)
    draws = make_regressor(LinearRegression()).fit(X, y).sample_y(X, 4, random_state=0)
    assert draws.min() >= 0
    assert (draws == 0).mean() == pytest.approx(zero_fraction, abs=0.06 if zero_fraction else 0)
    assert stats.ks_2samp(draws.ravel(), y).statistic < 0.07


def test_default_takes_labels_and_nan_and_shows_progress(capsys):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"site": rng.choice(["a", "b"], 500), "x": rng.normal(size=500)})
    y = 3.0 * (X.site == "b") + np.abs(X.x) + 0.2 * rng.normal(size=500)
    X.loc[::20, "x"] = np.nan
    model = make_regressor(None, cv=3, verbose=True).fit(X[:300], y[:300])
    assert "fold" in capsys.readouterr().err
    assert model.score(X[300:], y[300:]) > 0.95
    assert_array_equal(model.predict(X.assign(site="new")), model.predict(X.assign(site=None)))
    assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_interval(X), model.predict_interval(X)
    )
    with pytest.raises(ValueError, match="y contains NaN"):
        clone(model).fit(X, y.where(y > 1))


def test_one_distant_output_does_not_move_the_default():
    X, Y, _ = make_gaussian_data(700, 0)
    y = np.r_[1e6, Y[1:200, 0]]
    model = make_regressor(None, cv=3).fit(X[:200], y)
    assert model.score(X[200:], Y[200:, 0]) > 0.35
    assert np.diff(model.predict_interval(X[200:])).mean() < 5


@pytest.mark.parametrize("has_groups", [True, False])
def test_replicates_stay_in_one_fold(has_groups):
    X, Y, _ = make_gaussian_data(1200, 0)
    groups = np.arange(200).repeat(3)
    y = Y[groups, 0] + 0.05 * np.random.default_rng(1).normal(size=600)
    model = make_regressor(KNeighborsRegressor(2)).fit(X[groups], y, groups if has_groups else None)
    assert model.predict_region(X[200:]).contains(Y[200:, 0]).mean() == pytest.approx(0.9, abs=0.06)


def test_search_routes_groups_through_a_pipeline():
    X, Y, _ = make_gaussian_data(60, 0)
    pipeline = make_pipeline(StandardScaler(), make_regressor(LinearRegression(), cv=GroupKFold(3)))
    search = GridSearchCV(
        pipeline,
        {"transportregressor__estimator__fit_intercept": [True]},
        cv=GroupKFold(2),
        error_score="raise",
    )
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(X, Y, groups=np.arange(60) % 6).best_score_ > 0
        with pytest.raises(ValueError, match="number of groups: 2"):
            search.fit(X, Y, groups=np.arange(60) % 4)


def test_outputs_match_by_name():
    X, Y, _ = make_gaussian_data(100, 0)
    Y = pd.DataFrame(Y, columns=["a", "b"])
    model = make_regressor(LinearRegression()).fit(X, Y)
    assert_array_equal(model.predict_log_density(X, Y[["b", "a"]]), model.predict_log_density(X, Y))


def test_displays_show_the_regions_and_their_coverage(fitted):
    from matplotlib import pyplot

    X, Y, _ = make_gaussian_data(400, 1)
    display = RegionDisplay.from_estimator(fitted, X[:2], Y[:2], grid_resolution=60)
    areas = np.prod(display.grids[:, 1, 1] - display.grids[:, 0, 0], 1) * display.is_inside.sum(
        (1, 2)
    )
    assert_allclose(areas, fitted.predict_region(X[:2]).volume(), rtol=0.1)
    display = CoverageDisplay.from_estimator(fitted, X, Y, coverages=[0.3, 0.9])
    assert_allclose(display.observed, [0.3, 0.9], atol=0.06)
    pyplot.close("all")
