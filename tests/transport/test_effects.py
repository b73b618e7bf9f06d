"""Conditional densities on new rows: many conditions, and replicates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skot._table.replicates import find_replicate_groups
from tests.transport.maps import draw_normal, fit_transport

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("flag_count", [8, 80])
def test_main_effects_on_mean_and_spread_reach_unseen_combinations(flag_count):
    flags, noise = draw_normal(4000, flag_count) > 0, draw_normal(4000, seed=1)
    scale = np.where(flags[:, 0], 3, 1)
    table = np.c_[flags, flags @ draw_normal(flag_count, seed=2) + scale * noise]
    density = fit_transport(table[:1200], conditions=list(range(flag_count)), max_iter=60)
    assert density.score(table[1200:]) > np.mean(stats.norm.logpdf(noise) - np.log(scale)) - 0.15


@pytest.mark.filterwarnings("ignore:The condition column .* lies well outside")
@pytest.mark.parametrize(("condition_count", "replicate_count"), [(40, 1), (4, 4)])
def test_intervals_cover_new_rows(condition_count, replicate_count):
    X = draw_normal(2300, condition_count)
    table = np.c_[X, X[:, 0] + np.cos(2 * X[:, 1]) + 0.5 * draw_normal(2300, seed=1)]
    known = table[:300].repeat(replicate_count, 0)
    known[:, -1] += 0.05 * draw_normal(len(known), seed=2)
    density = fit_transport(known, conditions=list(range(condition_count)))
    assert np.mean(np.abs(density.transform(table[300:])[:, -1]) < 1.645) == pytest.approx(
        0.9, abs=0.05
    )


@pytest.mark.parametrize("dimension", [1, 2, 10])
def test_near_duplicates_are_grouped_and_independent_rows_are_not(dimension):
    rows, expected = draw_normal(600, dimension), np.arange(100).repeat(6)
    assert find_replicate_groups(rows[:, :0], rows) is None
    group = find_replicate_groups(rows[:, :0], rows[expected] + 1e-5 * rows)
    assert_allclose(np.ptp(group.reshape(100, 6), axis=1).mean(), 0, atol=0.1)
    assert group.max() > 85


def test_near_duplicates_have_the_density_of_their_originals():
    rows, new = draw_normal(60, 4), draw_normal(500, 4, seed=1)
    copies = rows.repeat(15, 0) + 0.01 * draw_normal(900, 4, seed=2)
    actual, expected = (fit_transport(X).score(new) for X in (copies, rows))
    assert actual > expected - 0.3


def test_a_clumpy_density_has_no_replicates():
    z = draw_normal(3000, 16)
    centers = draw_normal(150, 16, seed=1)
    rows = 0.75 * z + 0.35 * centers[(z @ centers.T).argmax(1)]
    assert find_replicate_groups(rows[:, :0], rows) is None


def test_an_identifier_as_condition_warns():
    table = pd.DataFrame({"x": draw_normal(40), "id": list(map(str, range(40)))})
    with pytest.warns(UserWarning, match="'id' has 40 categories in 40 rows"):
        fit_transport(table, conditions=["id"], max_iter=4)
