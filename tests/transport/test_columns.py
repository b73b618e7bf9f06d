"""The latent-variable model of a column: integers, bounds, equalities, labels and NaN."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skot import compare_samples
from skot.transport.columns.imputation import compute_truncated_log_density, draw_truncated_normal
from tests.transport.maps import draw_normal, fit_transport

ALL_METRICS = pytest.mark.parametrize("metric", ["euclidean", "standardized", "rank"])
QUICK = {"max_iter": 40}


def make_survey(row_count, seed=0):
    rng = np.random.default_rng(seed)
    city = rng.choice(["Lyon", "Oslo", "Porto"], row_count, p=[0.5, 0.3, 0.2])
    rent = rng.normal(size=row_count) + 3 * (city == "Oslo")
    return pd.DataFrame(
        {
            "city": pd.Categorical(city),
            "rent": np.where(rng.random(row_count) < 0.15, np.nan, rent),
            "owns": rng.random(row_count) < stats.norm.cdf(-rent),
            "rooms": rng.poisson(2, row_count),
        }
    )


@pytest.fixture(scope="module")
def survey_density():
    return fit_transport(make_survey(1200), max_iter=150)


@given(st.floats(-6, 6), st.floats(0.01, 8), st.floats(0.01, 0.99))
def test_truncated_normal_agrees_with_scipy(lower, width, position):
    *bounds, level = torch.tensor([lower, lower + width, position]).double()
    score = draw_truncated_normal(*bounds, level)
    log_density = compute_truncated_log_density(score, *bounds)
    assert lower <= score <= lower + width + 1e-6
    if abs(score) < 2:
        expected = stats.truncnorm(lower, lower + width)
        assert score.item() == pytest.approx(expected.ppf(position), abs=0.02)
        assert log_density.item() == pytest.approx(expected.logpdf(score.item()), abs=0.05)


@ALL_METRICS
def test_integers_of_any_range_and_both_bounds_are_kept(metric):
    def make_rows(seed, shift):
        z = draw_normal(700, 2, seed=seed) + shift
        return np.c_[np.round(300 * z[:, 0]), 40 + 20 * stats.norm.cdf(z[:, 1] - shift)]

    X, Z = make_rows(0, 0), make_rows(1, 0.5)
    transport = fit_transport(X, Z, metric=metric, **QUICK)
    draws = fit_transport(Z, metric=metric, **QUICK).sample(3000, random_state=0)
    for rows in transport.transform(make_rows(2, 0)), transport.inverse_transform(Z), draws:
        assert_array_equal(rows[:, 0], rows[:, 0].round())
        assert 40 <= rows[:, 1].min() < rows[:, 1].max() <= 60
    assert transport.transform([[3000, 50]])[0, 0] > 2000


@ALL_METRICS
def test_linear_equalities_of_the_target_hold(metric):
    def make_rows(seed, concentration):
        rng = np.random.default_rng(seed)
        return np.c_[
            rng.dirichlet(concentration, 400),
            np.eye(3)[rng.integers(3, size=400)],
            rng.multinomial(9, [0.2, 0.3, 0.5], 400),
        ]

    X, Z = make_rows(0, [4, 4, 4]), make_rows(1, [5, 1, 0.7])
    moved = fit_transport(X, Z, metric=metric, **QUICK).transform(make_rows(2, [4, 4, 4]))
    for rows in moved, fit_transport(Z, metric=metric, **QUICK).sample(400, random_state=0):
        assert_allclose(rows.reshape(-1, 3, 3).sum(2), [[1, 1, 9]] * 400, atol=1e-6)
        assert_array_equal(rows[:, 3:], rows[:, 3:].round())
        assert rows.min() >= 0
        assert_allclose(rows.mean(0), Z.mean(0), atol=0.06, rtol=0.08)


@ALL_METRICS
@pytest.mark.parametrize("column_count", [1, 2])
def test_equal_source_rows_are_split_to_reach_the_target(metric, column_count):
    X, Z = (
        np.maximum(draw_normal(900, column_count, seed=k) + shift, 0)
        for k, shift in enumerate([-0.6, 0.6])
    )
    with pytest.warns(UserWarning, match="position in the call"):
        transport = fit_transport(X, Z, metric=metric, **QUICK)
    assert stats.ks_2samp(transport.transform(X), Z).statistic.max() < 0.05
    wet = X[(X > 0).all(1)]
    assert_allclose(transport.transform(wet[::-1])[::-1], transport.transform(wet))


@pytest.mark.parametrize("metric", ["euclidean", "rank"])
def test_scores_are_the_frequencies_of_the_draws(metric):
    z = draw_normal(1500, 2) @ [[1, 0.8], [0, 0.6]]
    X = np.c_[z[:, 0] > 0.5, np.digitize(z[:, 1], [-1, 0.3])]
    density = fit_transport(X, metric=metric, **QUICK)
    rows, counts = np.unique(density.sample(20_000, random_state=0), axis=0, return_counts=True)
    assert_allclose(np.exp(density.score_samples(rows)), counts / 20_000, atol=0.012)
    assert_allclose([(row == X).all(1).mean() for row in rows], counts / 20_000, atol=0.025)
    assert density.score_samples([[0.5, 1], [0, 3], [0, -1]]).max() < -8


def test_draws_have_the_dtypes_gaps_and_dependence_of_the_table(survey_density):
    table = make_survey(1200)
    draws = survey_density.set_output(transform="pandas").sample(4000, random_state=0)
    survey_density.set_output(transform="default")
    pd.testing.assert_series_equal(draws.dtypes, table.dtypes)
    assert draws.rent.isna().mean() == pytest.approx(0.15, abs=0.03)
    actual, expected = (rows.groupby("city", observed=True).rent.mean() for rows in (draws, table))
    assert_allclose(actual, expected, atol=0.2)
    assert compare_samples(draws, make_survey(2000, 1), random_state=0).auc < 0.56


def test_unordered_labels_score_as_they_are_drawn():
    rng = np.random.default_rng(0)
    joint = rng.dirichlet(np.ones(12)).reshape(3, 4)
    cells = rng.choice(12, 2000, p=joint.ravel())
    rows = pd.MultiIndex.from_product([list("abc"), list("wxyz")]).to_frame(index=False).to_numpy()
    density = fit_transport(rows[cells], **QUICK)
    draws = density.sample(20_000, random_state=0)
    assert_allclose([(draws == row).all(1).mean() for row in rows], joint.ravel(), atol=0.02)
    assert_allclose(np.exp(density.score_samples(rows)), joint.ravel(), rtol=0.15, atol=0.01)
    assert density.score_samples([["new", "w"]])[0] < -9


def test_labels_and_gaps_survive_a_round_trip(survey_density):
    table = make_survey(200, 1).query("rooms < 6")
    scores = survey_density.transform(table)
    assert_array_equal(np.isnan(scores), table.isna())
    back = survey_density.inverse_transform(scores)
    assert_array_equal(back[:, 0], table.city)
    assert_allclose(back[:, 1:].astype(float), table.iloc[:, 1:].astype(float), atol=1e-5)
    for container in pl.from_pandas, pa.Table.from_pandas:
        assert_allclose(survey_density.transform(container(table.reset_index(drop=True))), scores)
    with pytest.raises(ValueError, match=r"'city' of X holds \['Rome'\]"):
        survey_density.transform(table.assign(city="Rome"))


def test_a_missing_cell_is_integrated_out():
    density = fit_transport(draw_normal(500, 2) @ [[1, 0.8], [0, 0.6]], **QUICK)
    grid = np.c_[np.full(401, 0.7), np.linspace(-8, 8, 401)]
    expected = np.log(0.04 * np.exp(density.score_samples(grid)).sum())
    assert density.score_samples([[0.7, np.nan]])[0] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_map_onto_a_table_returns_its_labels(library):
    X, Z = make_survey(500), make_survey(900, 1).query("city != 'Lyon' or rooms > 2")
    moved = fit_transport(X, Z, **QUICK).set_output(transform=library).transform(X)
    assert np.mean(np.asarray(moved["city"]) == "Lyon") == pytest.approx(
        (Z.city == "Lyon").mean(), abs=0.04
    )
    assert_array_equal(np.isnan(np.asarray(moved["rent"])), X.rent.isna())


@pytest.mark.parametrize("count", [4, 45])
def test_a_distant_cluster_of_the_target_does_not_change_the_map(count):
    X, Z = draw_normal(2, 900, 2)
    dirty = np.r_[Z + 1, np.c_[np.full(count, -9999), draw_normal(count, 1)]]
    with pytest.warns(UserWarning, match=f"{count} in column 0"):
        actual = fit_transport(X, dirty, **QUICK).transform(X)
    assert_allclose(actual, fit_transport(X, Z + 1, **QUICK).transform(X), atol=1e-6)


@ALL_METRICS
@pytest.mark.slow
def test_barycenter_of_rounded_batches_is_their_mean_quantile_function(metric):
    batch = np.arange(1000) % 2
    X = np.c_[np.round(4 * draw_normal(1000) + 30 * batch), batch]
    moved = fit_transport(X, conditions=[1], target="barycenter", metric=metric, **QUICK).transform(
        X
    )[:, 0]
    assert_array_equal(moved, moved.round())
    assert_allclose([moved.mean(), moved.std()], [15, 4], atol=0.35)


def test_compare_samples_is_blind_to_dtypes_and_repeats():
    A, B = (np.round(draw_normal(600, 3, seed=seed), 1) for seed in range(2))
    for first, second in (np.float32(A), B), (A.repeat(4, 0), B), (A, A), (A > 0, 1.0 * (B > 0)):
        assert compare_samples(first, second, random_state=0).auc == pytest.approx(0.5, abs=0.06)
    assert compare_samples(np.where(A > 0.5, np.nan, A), B, random_state=0).auc > 0.75


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_draws_keep_nullable_and_ordered_dtypes(library):
    table = (
        make_survey(150).convert_dtypes().mask(draw_normal(150, 4) > 1.2).astype({"rent": float})
    )
    table["city"] = table.city.cat.reorder_categories(["Porto", "Lyon", "Oslo"], ordered=True)
    if library == "pandas":
        table.columns = range(5, 9)
    else:
        table = pl.from_pandas(table).cast({"city": pl.Enum(["Porto", "Lyon", "Oslo"])})
    density = fit_transport(table, **QUICK).set_output(transform=library)
    assert list(density.sample(3, random_state=0).dtypes) == list(table.dtypes)
    assert density.transform(table).shape == table.shape


def test_ordinary_new_rows_keep_to_a_grades_values():
    grades = np.clip(np.round(3 + 0.8 * draw_normal(150, 3)), 1, 5)
    moved = fit_transport(draw_normal(150, 3, seed=1), grades).transform(
        draw_normal(3000, 3, seed=2)
    )
    assert set(np.r_[moved, fit_transport(grades).sample(3000, random_state=0)].flat) == {
        1,
        2,
        3,
        4,
        5,
    }


def test_a_density_warns_of_a_sentinel_and_keeps_it_by_rank():
    X = draw_normal(600, 2)
    dirty = np.r_[X, X[:24] * [0, 1] + [500, 0]]
    with pytest.warns(UserWarning, match="24 in column 0"):
        assert_allclose(
            fit_transport(dirty, metric="euclidean", **QUICK).transform(X),
            fit_transport(X, **QUICK).transform(X),
            atol=1e-6,
        )
    draws = fit_transport(dirty, **QUICK).sample(4000, random_state=0)
    assert np.mean(draws[:, 0] > 400) == pytest.approx(24 / 624, abs=0.012)
