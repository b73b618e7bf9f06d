"""The choice of metric, and columns under categories, gaps and distant rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from tests.transport.maps import draw_normal, fit_quickly, fit_transport


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("fraction", "expected"), [(0.03, "euclidean"), (0.08, "rank")])
def test_auto_metric_is_rank_from_an_atom_of_five_percent(side, fraction, expected):
    samples = draw_normal(2, 500, 2)
    samples[side, : int(500 * fraction), 0] = 0.25
    assert fit_quickly(*samples).metric_ == expected


@pytest.mark.parametrize("row_count", [12, 49, 51, 300])
@pytest.mark.parametrize("is_small_in_target", [False, True])
def test_a_category_stays_in_its_own_range_at_any_size(row_count, is_small_in_target):
    def make_table(count, seed, bias):
        is_far = np.arange(400 + count) >= 400
        z = draw_normal(len(is_far), 2, seed=seed)
        return np.c_[30 * is_far + 3 * z[:, 0] + bias, np.maximum(z[:, 1], 0), is_far]

    X, Z = make_table(row_count, 0, 2), make_table(row_count if is_small_in_target else 400, 1, 0)
    moved = fit_quickly(X, Z, conditions=[2]).transform(make_table(400, 2, 2))[:, 0]
    assert moved[:400].max() < 12 < moved[400:].min()
    assert moved[400:].mean() == pytest.approx(Z[400:, 0].mean() + 32 - X[400:, 0].mean(), abs=1.5)


def test_gaps_neither_widen_a_batch_nor_reach_another():
    batch = np.arange(800) % 2
    X = np.c_[draw_normal(800, 2) + np.outer(batch, [0, 10]), batch]
    X[201::2, 1] = np.nan
    density = fit_quickly(X, conditions=[2])
    first, second = (density.sample(2000, 0, conditions=[k])[:, 1] for k in (0, 1))
    assert_allclose(np.isnan([first, second]).mean(1), [0, 0.75], atol=0.03)
    assert_allclose([np.nanmean(second), np.nanstd(second)], [10, 1], atol=0.25)


def test_missingness_is_drawn_given_the_row():
    x, y = draw_normal(2, 600)
    kind = np.array(list("abc"))[np.arange(600) % 3]
    table = pd.DataFrame({"kind": kind, "x": x, "y": np.where(kind == "b", np.nan, y)})
    draws = fit_quickly(table).set_output(transform="pandas").sample(2000, random_state=0)
    assert (draws["y"].isna() != (draws["kind"] == "b")).mean() < 0.03


def test_labels_have_their_frequencies_when_the_other_cells_are_missing():
    code = np.digitize(np.arange(900), [450, 720])
    labels = np.array(list("abc"))
    table = pd.DataFrame({"x": 5 * code + draw_normal(900), "label": labels[code]})
    scores = fit_quickly(table).score_samples(pd.DataFrame({"x": np.nan, "label": labels}))
    assert_allclose(np.exp(scores), [0.5, 0.3, 0.2], atol=0.04)


def test_equalities_survive_gaps_and_rounding():
    rng = np.random.default_rng(0)
    counts, shares = rng.poisson([3, 6], (400, 2)), rng.dirichlet([2, 3, 4], 400).round(3)
    X = np.c_[counts, counts.sum(1), shares]
    X[:20, 0] = X[10:30, 1] = np.nan
    draws = fit_quickly(X).sample(500, random_state=0)
    draws = draws[~np.isnan(draws).any(1)]
    assert_array_equal(draws[:, :2].sum(1), draws[:, 2])
    assert_allclose(draws[:, 3:].sum(1), 1, atol=0.002)


@pytest.mark.parametrize("metric", ["euclidean", "standardized"])
def test_distant_source_rows_reach_the_targets_tails_and_return(metric):
    X, Z = draw_normal(2, 900, 3)
    X[np.arange(120), np.arange(120) // 40] += np.repeat([60, -1e4, 1e9], 40)
    transport = fit_quickly(X, Z, metric=metric, match_marginals=False)
    moved = transport.transform(X)
    assert np.abs(moved).max() < 6
    assert min(moved[:40, 0].min(), -moved[40:80, 1].max(), moved[80:120, 2].min()) > 1.5
    assert_allclose(transport.inverse_transform(moved), X, rtol=1e-5, atol=1e-5)


def test_a_target_loses_at_most_a_twentieth_of_its_rows():
    X, Z = draw_normal(2, 900, 3)
    Z[np.arange(120), np.arange(120) // 40] += 60
    with pytest.warns(UserWarning, match=r"in X: 40 in column \d\. "):
        moved = fit_quickly(X, Z).transform(X)
    assert np.mean(moved.max(1) > 30) > 0.06


def test_barycenter_aligns_a_cluster_that_both_batches_have():
    X = np.c_[draw_normal(1000, 2), np.arange(1000) % 2]
    X[:50, 0] += np.resize([30, 40], 50)
    moved = fit_quickly(X, conditions=[2], target="barycenter").transform(X)[:50, 0]
    assert_allclose([moved[::2].mean(), moved[1::2].mean()], 35, atol=2)


def test_rare_labels_of_a_large_sample_map_onto_themselves():
    code = np.minimum(np.random.default_rng(0).zipf(2, 60_000), 400)
    X = pd.DataFrame({"x": draw_normal(60_000), "label": pd.Categorical(code)})
    assert_array_equal(fit_quickly(X, X, max_iter=4).transform(X)[:, 1], code)


def test_a_network_that_misses_the_target_warns():
    X, Z = draw_normal(2, 600, 2)
    Z[:, 1] = np.sign(Z[:, 1]) * 1e-3 + 1e-5 * Z[:, 0]
    with pytest.warns(ConvergenceWarning, match="metric='euclidean'"):
        fit_transport(X * [1, 1e-3], Z ** [3, 1], match_marginals=False)
    assert stats.ks_2samp(fit_quickly(X, Z).transform(X), Z).statistic.max() < 0.05
