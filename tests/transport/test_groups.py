"""Barycenters and free proportions."""

import numpy as np
import ot
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skot import ICNNTransport, compare_samples, make_transport_scorer
from tests.transport.maps import compute_l2_uvp, draw_normal, fit_transport

pytestmark = pytest.mark.slow


def make_table(values, group):
    return pd.DataFrame(values).add_prefix("x").assign(group=group)


def fit_barycenter(X, **options):
    return fit_transport(
        X, conditions=["group"], target="barycenter", keep_conditions=False, **options
    )


@pytest.mark.parametrize("kind", ["categories", "number"])
def test_known_barycenter(kind):
    """Each group is y + ∇h(y), and the h sum to zero."""
    Y, strength = (
        draw_normal(2400, 2),
        np.resize([-1.0, 0, 1] if kind == "categories" else np.linspace(-1, 1, 200), 2400),
    )
    X = Y + strength[:, None] * (0.45 * np.tanh(2 * Y) + 1)
    X = make_table(X, strength.astype(str) if kind == "categories" else strength)
    transport = fit_barycenter(X)
    moved = transport.transform(X)
    assert compute_l2_uvp(moved, Y) < 0.8
    assert_allclose(
        transport.inverse_transform(make_table(moved, X["group"]))[:, :2].astype(float),
        X[["x0", "x1"]],
        atol=1e-6,
    )
    with pytest.raises(ValueError, match="lacks the columns"):
        transport.inverse_transform(moved)


def test_gaussian_barycenter_matches_closed_form():
    roots, weight = np.array([[[2, 1], [0, 0.5]], [[0.5, 0], [-1, 2]]]), np.array([0.25, 0.75])
    parts = [draw_normal(1000, 2, seed=k) @ root + 4 * k for k, root in enumerate(roots)]
    X = make_table(np.vstack(parts), np.repeat(["a", "b"], 1000))
    moved = fit_barycenter(X, sample_weight=weight.repeat(1000)).transform(X)
    moments = np.array([p.mean(0) for p in parts]), np.array([np.cov(p.T) for p in parts])
    mean, covariance = ot.gaussian.bures_wasserstein_barycenter(*moments, weights=weight)
    for rows in moved[:1000], moved[1000:]:
        assert_allclose(rows.mean(0), mean, atol=0.03)
        assert_allclose(np.cov(rows.T), covariance, rtol=0.05)


@pytest.mark.parametrize("metric", ["euclidean", "standardized", "rank"])
def test_univariate_barycenter_is_mean_quantile_function(metric):
    a, b = np.sort(draw_normal(600)), np.sort(np.random.default_rng(1).exponential(2, 600))
    X = make_table(np.r_[a, b], np.repeat(["a", "b"], 600))
    assert (
        compute_l2_uvp(
            fit_barycenter(X, metric=metric, max_iter=100).transform(X),
            np.tile((a + b) / 2, 2)[:, None],
        )
        < 0.7
    )


def test_barycenter_removes_group_specific_correlation():
    values, group = draw_normal(2000, 3), np.resize([0, 1], 2000)
    values[:, 1] = (2 * group - 1) * 0.8 * values[:, 0] + 0.6 * values[:, 1]
    values[:, 2] = values[:, 2] > 0.5 - group
    X = make_table(values, group)
    repair = ICNNTransport(
        conditions=["group"],
        target="barycenter",
        metric="rank",
        keep_conditions=False,
        random_state=0,
    )
    pipeline = make_pipeline(repair, LogisticRegression()).fit(X[:1400], values[:1400, 0] > 0)
    assert list(repair.get_feature_names_out()) == ["x0", "x1", "x2"]
    assert pipeline.score(X[1400:], values[1400:, 0] > 0) > 0.8
    new = repair.transform(X[1400:])
    assert set(new[:, 2]) == {0, 1}
    assert compare_samples(new[::2], new[1::2], random_state=0).auc < 0.58


def make_cell_data(fractions, shift, seed):
    kind = np.random.default_rng(seed).choice(3, 900, p=fractions)
    return draw_normal(900, 2, seed=seed) / 2 + np.array([[0, 0], [6, 0], [3, 5]])[
        kind
    ] + shift, kind


TARGET, TARGET_KIND = make_cell_data([0.2, 0.3, 0.5], 0, 1)
LABELS = np.array(["b", "a", "c"])[TARGET_KIND]


@pytest.mark.parametrize("metric", ["euclidean", "rank"])
@pytest.mark.parametrize("labeled", [True, False])
def test_free_proportions_preserve_classes(labeled, metric):
    X, kind = make_cell_data([0.7, 0.3, 0], 0.8, 0)
    groups = LABELS if labeled else None
    transport = ICNNTransport(metric=metric, n_clusters=None if labeled else 3, random_state=0)
    moved = transport.fit(X, X_target=TARGET, target_groups=groups).transform(X)
    assert compute_l2_uvp(moved, X - 0.8) < 1
    fractions = transport.target_shares_
    assert_allclose(
        fractions if labeled else np.sort(fractions)[[1, 2, 0]],
        np.bincount(kind, minlength=3)[[1, 0, 2]] / 900,
        atol=0.02,
    )
    scorer = make_transport_scorer(TARGET, target_groups=groups)
    assert scorer(transport, X) == pytest.approx(
        transport.score(X), abs=0.05 * transport.cost_ + 0.15 * abs(transport.score(X))
    )


@pytest.mark.parametrize("reference", [True, False])
def test_free_proportions_for_several_batches(reference):
    (A, _), (B, _) = make_cell_data([0.8, 0.2, 0], 0.5, 2), make_cell_data([0.1, 0.5, 0.4], -0.5, 3)
    X = make_table(np.r_[A, B], np.repeat(["a", "b"], 900))
    transport = ICNNTransport(conditions=["group"], keep_conditions=False, random_state=0)
    if reference:
        transport.fit(X, X_target=TARGET, target_groups=TARGET_KIND)
        assert_allclose(transport.target_shares_, [[0.8, 0.2, 0], [0.1, 0.5, 0.4]], atol=0.04)
    else:
        transport.set_params(target="barycenter", n_clusters=3).fit(X)
    moved = transport.transform(X)
    assert np.linalg.norm(moved - np.r_[A, B], axis=1).mean() < 0.8
    first = moved[:, 0] < 1.5
    assert_allclose(moved[:900][first[:900]].mean(0), moved[900:][first[900:]].mean(0), atol=0.45)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"target": "barycenter"}, {}, "needs conditions"),
        ({"n_clusters": 2}, {"X_target": TARGET, "target_groups": LABELS}, "either"),
        ({"n_clusters": 2, "conditions": [0]}, {"X_target": TARGET}, "numeric condition"),
        (
            {"target": "barycenter", "conditions": [0]},
            {"target_groups": LABELS},
            "without a target",
        ),
    ],
)
def test_invalid_combinations_raise_value_error(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        ICNNTransport(**options).fit(TARGET, **arguments)


@pytest.mark.parametrize("metric", ["auto", "rank", "euclidean"])
def test_one_batchs_sentinel_does_not_enter_the_barycenter(metric):
    values, group = np.exp(draw_normal(600, 2) / 2), np.repeat(["a", "b"], 300)
    values[-3:, 0] = -999
    X = make_table(values, group)
    moved = fit_barycenter(X, metric=metric, max_iter=8).transform(X)
    assert_allclose(moved[:300].min(0), values[:300].min(0), atol=0.3)
