"""Columns with ties, bounds and unrelated units."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skot import compare_samples
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.curves import Knots
from skot.transport.columns.marginal import Domain
from skot.transport.context import ConditionBatch
from tests.transport.maps import (
    apply_monotone_map,
    compute_l2_uvp,
    draw_normal,
    fit_quickly,
    fit_transport,
)

METRICS = ["euclidean", "standardized", "rank"]


def make_mixed_type_data(row_count, wetness, seed):
    """Rain, a flag, a grade, a positive size and a temperature, all correlated."""
    z = draw_normal(row_count, 5, seed=seed) + 0.7 * draw_normal(row_count, 1, seed=seed + 100)
    rain = np.maximum(z[:, 0] + wetness, 0) ** 2
    grade = np.clip(np.round(z[:, 2] + 3 + wetness), 1, 5)
    return np.column_stack([rain, z[:, 1] > wetness, grade, 1e-3 * np.exp(z[:, 3]), 5 * z[:, 4]])


def assert_within_support(rows, like):
    assert rows[:, [0, 3]].min() >= 0
    assert set(rows[:, 1]) == {0, 1}
    assert set(rows[:, 2]) <= set(like[:, 2])
    assert (rows[:, 0] == 0).mean() == pytest.approx((like[:, 0] == 0).mean(), abs=0.06)


@pytest.fixture(scope="module", params=[*METRICS, "minimax"])
def fitted(request):
    options = (
        {"solver": "minimax", "n_inner": 1}
        if request.param == "minimax"
        else {"metric": request.param}
    )
    return fit_transport(
        make_mixed_type_data(800, 0.3, 0),
        make_mixed_type_data(800, -0.4, 1),
        max_iter=100,
        **options,
    )


@pytest.mark.slow
def test_transform_and_inverse_stay_within_support(fitted):
    source, target = make_mixed_type_data(5000, 0.3, 2), make_mixed_type_data(5000, -0.4, 3)
    moved = fitted.transform(source)
    assert_within_support(moved, target)
    assert_within_support(fitted.inverse_transform(target), source)
    assert stats.ks_2samp(moved, target).statistic.max() < 0.08
    assert {0, 1, 2} <= set(fitted.matched_columns_)
    assert fitted.transform(100 * draw_normal(200, 5))[:, [0, 3]].min() >= 0


def test_output_is_independent_of_batch_and_dtype(fitted):
    rows = make_mixed_type_data(30, 0.3, 2)
    moved = fitted.transform(rows)
    assert_allclose([fitted.transform([row])[0] for row in rows], moved, atol=1e-9)
    assert_allclose(fitted.transform(np.float32(rows)), moved, atol=1e-3)
    assert_allclose(fitted.to_torch()(torch.tensor(rows)), moved, atol=1e-9)


@pytest.mark.parametrize("metric", METRICS)
def test_round_trip_and_jacobian_between_point_masses(metric):
    source, target = draw_normal(600, 2) * [1, 30], make_mixed_type_data(600, 0.3, 1)[:, [0, 3]]
    transport = fit_transport(source, target, metric=metric, max_iter=60)
    moved = transport.transform(source)
    wet = source[moved[:, 0] > 0][:40]
    assert_allclose(transport.inverse_transform(transport.transform(wet)), wet, atol=1e-5)
    module = transport.to_torch()
    expected = torch.autograd.functional.jacobian(lambda x: module(x).sum(0), torch.tensor(wet))
    assert_allclose(transport.jacobian(wet), expected.transpose(0, 1), rtol=1e-6, atol=1e-12)
    assert_allclose(transport.log_det_jacobian(wet), np.linalg.slogdet(transport.jacobian(wet))[1])
    assert transport.cost_ == pytest.approx(((moved - source) ** 2).sum(1).mean())


def test_without_matching_the_map_is_the_gradient():
    source, target = draw_normal(300, 2), make_mixed_type_data(300, 0, 1)[:, :2]
    transport = fit_transport(
        source, target, metric="euclidean", match_marginals=False, max_iter=60
    )
    slopes = [
        transport.potential(source + h) - transport.potential(source - h) for h in 1e-6 * np.eye(2)
    ]
    assert_allclose(np.transpose(slopes) / 2e-6, transport.transform(source), atol=1e-6)
    assert len(transport.matched_columns_) == 0


def test_univariate_transform_matches_target_zero_fraction():
    source, target = (
        make_mixed_type_data(1500, 0, 0)[:, :1],
        make_mixed_type_data(1500, -0.6, 1)[:, :1],
    )
    for metric in ("euclidean", "rank"):
        moved = fit_quickly(source, target, metric=metric).transform(source)
        assert (moved == 0).mean() == pytest.approx((target == 0).mean(), abs=0.01)


def test_a_column_in_small_units_gets_both_modes():
    source, target = draw_normal(2, 1500, 2) * [10, 1]
    target[:, 1] = 2 * np.sign(target[:, 1]) + 0.2 * draw_normal(1500, seed=3)
    assert (np.abs(fit_transport(source, target).transform(source)[:, 1]) < 1).mean() < 0.02


def test_standardized_metric_ignores_the_columns_units():
    source, target, scale = (
        draw_normal(400, 2),
        apply_monotone_map(draw_normal(400, 2, seed=1)) @ [[1, 0.5], [0.5, 1]],
        [1e-3, 50],
    )
    plain = fit_transport(source, target, metric="standardized", max_iter=60).transform(source)
    scaled = fit_transport(
        source * scale, target * scale, metric="standardized", max_iter=60
    ).transform(source * scale)
    assert compute_l2_uvp(scaled / scale, plain) < 0.01


def test_rank_metric_ignores_increasing_changes():
    source, target = make_mixed_type_data(500, 0.3, 0), make_mixed_type_data(500, -0.4, 1)
    changed = np.column_stack(
        [np.sqrt(source[:, 0]), 7.5 * source[:, 1:3], np.log(source[:, 3]), source[:, 4] ** 3]
    )
    first, second = (
        fit_transport(rows, target, metric="rank", max_iter=60).transform(rows)
        for rows in (source, changed)
    )
    assert np.abs(stats.rankdata(first, axis=0) - stats.rankdata(second, axis=0)).mean() < 3


def test_each_category_matches_its_zero_fraction():
    batch = np.resize([0.0, 1.0], 1600)
    source, target = (
        make_mixed_type_data(1600, 0, 0)[:, [0, 4]],
        make_mixed_type_data(1600, batch - 0.5, 1)[:, [0, 4]],
    )
    source, target = (np.c_[rows.astype(object), batch.astype(str)] for rows in (source, target))
    moved = fit_quickly(source, target, conditions=[2]).transform(source)
    for k in (0, 1):
        assert (moved[k::2, 0] == 0).mean() == pytest.approx(
            (target[k::2, 0] == 0).mean(), abs=0.02
        )


@pytest.mark.parametrize("metric", METRICS)
def test_density_integrates_to_one(metric):
    X = np.exp(0.5 * draw_normal(500, 2) @ [[1, 0.6], [0, 1]]) * [1, 20]
    transport = fit_transport(X, metric=metric, max_iter=60)
    axes = np.linspace(-2, 9, 300), np.linspace(-50, 250, 300)
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    area = np.diff(axes[0])[0] * np.diff(axes[1])[0]
    assert np.exp(transport.score_samples(grid)).sum() * area == pytest.approx(1, abs=0.01)
    weight = np.arange(500.0)
    assert transport.score(X, sample_weight=weight) == pytest.approx(
        np.average(transport.score_samples(X), weights=weight)
    )


def test_skewed_columns_in_mixed_units_become_normal():
    X, new = np.exp(draw_normal(2, 1500, 2)) * [1000, 1]
    transport = fit_transport(X)
    assert (transport.metric_, fit_transport(draw_normal(50, 2)).metric_) == ("rank", "euclidean")
    assert np.abs(stats.skew(transport.transform(new))).max() < 0.2
    truth = stats.lognorm(1, scale=[1000, 1]).logpdf(new).sum(1).mean()
    assert transport.score(new) == pytest.approx(truth, abs=0.05)


def test_draws_keep_ties_signs_and_constants():
    X = np.c_[make_mixed_type_data(800, 0, 0), np.full(800, 0.1)]
    transport = fit_quickly(X)
    draws = transport.sample(3000, random_state=0)
    assert_within_support(draws, X)
    assert_array_equal(draws[:, 5], 0.1)
    assert_allclose(transport.inverse_transform(transport.transform(X))[:, 1:], X[:, 1:], atol=1e-6)


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_curves_are_monotone_and_invert_where_they_rise(seed, knot_count):
    rng = np.random.default_rng(seed)
    x, y = np.cumsum(rng.lognormal(0, 2, (2, knot_count)), axis=1)
    knots = Knots(x, y, np.linspace(0, 1, knot_count), domain=Domain(lower=0))
    maps = ColumnMaps.from_knots({0: [knots]}, np.zeros(1, int))
    zeros = torch.zeros(200, dtype=torch.long)
    points = torch.tensor(np.sort(rng.uniform(-x[-1], 2 * x[-1], (1, 200))))
    values = maps.forward(points, zeros)
    assert_allclose(maps.forward(torch.tensor(x[None]), zeros[:knot_count])[0], y)
    assert values.min() > 0
    assert values.diff().min() > 0
    assert_allclose(
        maps.invert(values, ConditionBatch(points[:0], zeros, zeros)), points, atol=1e-6 * x[-1]
    )


def test_compare_samples_agrees_with_scipy_and_takes_weights_as_repeats():
    A, B, counts = draw_normal(400, 1), draw_normal(300, 1, seed=1) + 1, np.arange(400) % 3
    actual = compare_samples(A, B, sample_weight=counts, random_state=0)
    repeated = A.repeat(counts)
    assert actual.ks_distance == pytest.approx(stats.ks_2samp(repeated, B[:, 0]).statistic)
    assert actual.energy_distance == pytest.approx(
        stats.energy_distance(repeated, B[:, 0]) ** 2, abs=0.015
    )
    assert actual.auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.07)


def test_compare_samples_detects_different_dependence():
    A, B, same = (
        draw_normal(20_000, 2, seed=k) @ [[1, c], [0, 0.6]] for k, c in enumerate([0.8, -0.8, 0.8])
    )
    different, alike = (compare_samples(A, rows, random_state=0) for rows in (B, same))
    assert different.ks_distance.max() < 0.02
    assert different.auc > 0.8
    assert alike.auc == pytest.approx(0.5, abs=0.02)
    assert abs(alike.energy_distance) < 0.002 < different.energy_distance / 10


def test_density_covers_a_distant_cluster():
    X, new = (draw_normal(600, 2, seed=seed) for seed in (0, 1))
    for rows in X, new:
        rows[:24, 0] = 2000 + 300 * rows[:24, 0]
    expected = -np.log(2 * np.pi * np.e) + 0.04 * np.log(0.04 / 300) + 0.96 * np.log(0.96)
    assert fit_transport(X).score(new) == pytest.approx(expected, abs=0.3)
