"""TransportRegressor, against distributions that are known."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skot import ICNNTransport, TransportRegressor, make_distribution_scorer
from skot.plot import CoverageDisplay, RegionDisplay
from skot.regression.forest import Forest

pytestmark = pytest.mark.slow

COVARIANCE = np.array([[1, 0.8], [0.8, 1]])


def make_regressor(estimator, max_iter=8, **options):
    return TransportRegressor(
        estimator, transport=ICNNTransport(max_iter=max_iter), random_state=0, **options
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
    return make_regressor(LinearRegression(), 60).fit(*make_gaussian_data(2000, 0)[:2])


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
    model = make_regressor(PoissonRegressor(alpha=0), 60).fit(X[:2000], y[:2000])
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


def test_groups_stay_in_one_fold():
    X, Y, _ = make_gaussian_data(1200, 0)
    groups = np.arange(200).repeat(3)
    y = Y[groups, 0] + 0.05 * np.random.default_rng(1).normal(size=600)
    model = make_regressor(KNeighborsRegressor(2)).fit(X[groups], y, groups)
    assert model.predict_region(X[200:]).contains(Y[200:, 0]).mean() == pytest.approx(0.9, abs=0.06)
    with pytest.raises(ValueError, match="groups on both sides"):
        model.set_params(cv=KFold(4, shuffle=True, random_state=0)).fit(X[groups], y, groups)


@pytest.mark.parametrize(("label_count", "row_count"), [(30, 450), (600, 2400)])
def test_repeated_entities_are_learned(label_count, row_count):
    rng = np.random.default_rng(0)
    store, effect = np.arange(2 * row_count) % label_count, rng.normal(0, 3, label_count)
    X = pd.DataFrame({"store": store.astype(str), "size": rng.random(label_count)[store]})
    y = effect[store] + rng.normal(size=len(store))
    model = make_regressor(None, cv=5).fit(X[:row_count], y[:row_count])
    assert model.score(X[row_count:], y[row_count:]) > 0.8


def test_default_mean_learns_the_latest_dates():
    day = np.arange(240)
    X = pd.DataFrame({"day": pd.to_datetime(day, unit="D").date, "x": np.sin(day)})
    y = 10 * (day >= 160) + X["x"]
    model = make_regressor(None, cv=TimeSeriesSplit(3)).fit(X[:230], y[:230])
    assert np.abs(model.predict(X[230:]) - y[230:]).mean() < 2


def test_estimator_gets_any_column_and_routed_groups():
    X, Y, _ = make_gaussian_data(120, 0)
    table = pd.DataFrame({"x": X[:, 0], "tags": [[k] for k in range(120)], "id": map(str, Y[:, 0])})
    search = GridSearchCV(LinearRegression(), {"fit_intercept": [True]}, cv=GroupKFold(2))
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["x"])), search)
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_regressor(pipeline, cv=2).fit(table, Y[:, 0], groups=np.arange(120) // 4)
    assert_allclose(
        model.predict(table), LinearRegression().fit(X[:, :1], Y[:, 0]).predict(X[:, :1])
    )
    assert model.predict_interval(table).shape == (120, 2)


def test_frozen_estimator_warns():
    X, Y, _ = make_gaussian_data(40, 0)
    with pytest.warns(UserWarning, match="only if it has not seen"):
        make_regressor(FrozenEstimator(LinearRegression().fit(X, Y))).fit(X, Y)


@pytest.mark.parametrize("estimator", [None, make_pipeline(StandardScaler(), LinearRegression())])
def test_weights_reach_the_mean_and_the_distribution(estimator):
    rng = np.random.default_rng(0)
    X, is_biased = rng.normal(size=(800, 2)), np.arange(800) % 2 == 0
    y = X[:, 0] + rng.normal(size=800) + is_biased * rng.normal(10, 5, 800)
    model = make_regressor(estimator, cv=3).fit(X, y, sample_weight=np.where(is_biased, 1e-4, 1))
    assert np.abs(model.predict(X) - X[:, 0]).mean() < 0.3
    assert_allclose((model.predict_interval(X) - X[:, :1]).mean(0), [-1.645, 1.645], atol=0.35)


def test_rare_counts_have_poisson_probabilities():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    y = rng.poisson(0.06 * np.exp(0.5 * X[:, 0]))
    model = make_regressor(PoissonRegressor(alpha=0), 60).fit(X[:3000], y[:3000])
    X, y, rate = X[3000:], y[3000:], model.predict(X[3000:])
    expected = stats.poisson(rate).logpmf(y).mean()
    assert model.predict_log_density(X, y).mean() == pytest.approx(expected, abs=0.005)
    assert np.abs(model.predict_cdf(X, 0 * y + 0.5) - np.exp(-rate)).mean() < 0.01
    draws = model.sample_y(X, 10, random_state=0)
    assert draws.mean() == pytest.approx(rate.mean(), rel=0.06)
    assert draws.max() <= 10


def test_cdf_inverts_the_quantiles_and_scorers_match_the_gaussian(fitted):
    X, Y, scale = make_gaussian_data(1000, 1)
    assert_allclose(fitted.predict_cdf(X, fitted.predict_quantiles(X, 0.3)[..., 0]), 0.3, atol=1e-6)
    pipeline = make_pipeline(FunctionTransformer(np.negative), fitted)
    expected = {
        "log_likelihood": np.mean(-np.log(2 * np.pi * np.e * 0.6 * scale**2)),
        "crps": -scale.mean() / np.sqrt(np.pi),
        "interval": -scale.mean() * 4 * stats.norm.pdf(1.645) / 0.1,
    }
    for metric, value in expected.items():
        scorer = pickle.loads(pickle.dumps(make_distribution_scorer(metric)))
        assert scorer(pipeline, -X, Y) == pytest.approx(value, rel=0.06)


@pytest.mark.parametrize(
    "learner", [ExtraTreesRegressor(5), HistGradientBoostingRegressor(max_iter=9)]
)
def test_trees_as_arrays_predict_as_scikit_learn_does(learner):
    X, Y, _ = make_gaussian_data(400, 0)
    models = [clone(learner).fit(X[k:200], Y[k:200, 0]) for k in (0, 50)]
    expected = np.mean([model.predict(X) for model in models], 0)
    assert_allclose(Forest.from_ensembles(models).predict(X)[:, 0], expected, atol=1e-6)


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
