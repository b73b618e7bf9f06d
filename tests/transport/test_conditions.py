import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skot import ICNNTransport
from tests.transport.maps import (
    apply_monotone_map,
    compute_l2_uvp,
    draw_normal,
    fit_quickly,
    fit_transport,
)

pytestmark = pytest.mark.slow


def draw_conditional_pair(row_count, mean, seed):
    """Rows [x, c, x'] and their images, under a map that depends on c."""
    x, c = draw_normal(row_count, 2, seed=seed), draw_normal(row_count, 1, seed=seed + 1) + mean
    moved = np.exp(0.3 * np.tanh(c)) * apply_monotone_map(x) + c
    return np.insert(x, [1], c, axis=1), np.insert(moved, [1], c, axis=1)


@pytest.fixture(scope="module", params=["semidual", "minimax"])
def fitted(request):
    return fit_transport(
        draw_conditional_pair(2000, 0, 0)[0],
        draw_conditional_pair(2000, 1, 2)[1],
        conditions=[1],
        solver=request.param,
        n_inner=2,
    )


def test_continuous_condition_with_another_distribution_in_the_target(fitted):
    X, truth = draw_conditional_pair(500, 0.5, 4)
    X, truth = X[np.abs(X[:, 1] - 0.5) < 2], truth[np.abs(X[:, 1] - 0.5) < 2]
    moved = fitted.transform(X)
    assert_array_equal(moved[:, 1], X[:, 1])
    assert compute_l2_uvp(moved[:, ::2], truth[:, ::2]) < 2
    assert_allclose(fitted.inverse_transform(moved), X, atol=1e-6)
    # On a row and its own image, g(x) + g*(y) is x·y.
    pairing = (X * moved)[:, ::2].sum(1).mean()
    assert fitted.score(X, X_target=moved) == pytest.approx(-pairing, rel=1e-4)

    module, rows = fitted.to_torch(), torch.tensor(X[:5])
    assert_allclose(module(rows), moved[:5])
    expected = torch.autograd.functional.jacobian(lambda x: module(x).sum(0), rows)
    assert_allclose(fitted.jacobian(X[:5]), expected.transpose(0, 1)[:, ::2, ::2], atol=1e-9)


def test_number_far_outside_the_range_warns(fitted):
    with pytest.warns(UserWarning, match="outside the fitted range"):
        fitted.transform([[0, 30, 0]])


def make_batches(names, row_count, seed):
    frame = pd.DataFrame(draw_normal(row_count, 2, seed=seed), columns=["x", "y"])
    return frame.assign(batch=np.resize(names, row_count))


def distort_batches(frame):
    factor = frame["batch"].astype(str).map({"a": 0.5, "b": 2.0, "c": 1.0})
    return frame.assign(x=frame["x"] * factor + 3 * factor, y=frame["y"] - factor)


@pytest.mark.parametrize("reference", ["own label", "no column"])
def test_batches_map_onto_reference(reference):
    clean, target = make_batches(["a", "b", "c"], 900, 0), make_batches(["reference"], 500, 1)
    source = distort_batches(clean).astype({"batch": "category"})
    target = target if reference == "own label" else target[["y", "x"]]
    pipeline = make_pipeline(ICNNTransport(conditions=["batch"], random_state=0))
    moved = pipeline.set_output(transform="pandas").fit_transform(source, target)
    pd.testing.assert_series_equal(moved["batch"], source["batch"])
    assert moved["x"].dtype == float
    assert compute_l2_uvp(moved[["x", "y"]], clean[["x", "y"]]) < 3
    if reference == "own label":
        assert compute_l2_uvp(pipeline.transform(target)[["x", "y"]], target[["x", "y"]]) < 1
    with pytest.raises(ValueError, match="'batch' holds \\['d'\\]"):
        pipeline.transform(make_batches(["a", "d"], 4, 0))


def test_map_interpolates_between_doses():
    controls, dose = draw_normal(600, 1), np.resize([1.0, 2, 3, 4], 1600)[:, None]
    treated = np.hstack([draw_normal(1600, 1, seed=1) * (1 + dose / 4) + dose**2 / 4, dose])
    transport = fit_transport(np.hstack([controls, 0 * controls]), treated, conditions=1)
    asked = transport.transform(np.hstack([controls, 0 * controls + 2.5]))
    assert compute_l2_uvp(asked[:, :1], controls * 1.625 + 2.5**2 / 4) < 1.5


def test_class_proportions_are_not_forced_onto_the_source():
    source, target = (
        distort_batches(make_batches(names, 600, seed))
        for seed, names in enumerate([list("aaab"), list("abbbc")])
    )
    moved = fit_transport(source, target, conditions=["batch"]).transform(source)
    assert_array_equal(moved[:, 2], source["batch"])
    assert compute_l2_uvp(moved[:, :2], source[["x", "y"]]) < 2


def test_conditional_density_and_draws():
    frame = distort_batches(make_batches(["a", "b"], 600, 0))[["batch", "x"]]
    transport = fit_transport(frame, conditions=["batch"])
    grid = pd.DataFrame({"batch": "b", "x": np.linspace(-10, 22, 400)})
    assert np.exp(transport.score_samples(grid)).sum() * 32 / 399 == pytest.approx(1, abs=1e-3)
    own = frame["x"][frame["batch"] == "b"]
    for conditions in ("b", ["b"], {"batch": "b"}, pd.DataFrame({"batch": ["b"] * 2000})):
        draws = transport.sample(2000, random_state=0, conditions=conditions)
        assert set(draws[:, 0]) == {"b"}
        assert_allclose(
            [draws[:, 1].mean(), draws[:, 1].astype(float).std()], [own.mean(), own.std()], atol=0.1
        )
    assert np.mean(transport.sample(2000, random_state=0)[:, 0] == "b") == pytest.approx(
        0.5, abs=0.04
    )


def test_every_container_gives_the_same_map():
    source, target = (
        make_batches(["a", "b"], 24, 0),
        distort_batches(make_batches(["a", "b"], 30, 1)),
    )
    expected = fit_quickly(source, target, conditions=["batch"]).transform(source)
    for hold in (
        lambda f: f.to_numpy(),
        lambda f: f.to_numpy().tolist(),
        lambda f: pl.DataFrame(f.to_dict("list")),
    ):
        assert_array_equal(
            fit_quickly(hold(source), hold(target), conditions=[-1]).transform(hold(source)),
            expected,
        )


@pytest.mark.filterwarnings("ignore:The moved rows still clearly differ")
def test_conditions_in_a_search():
    source, target = make_batches(["a", "b"], 600, 0), make_batches(["a", "b"], 500, 1)
    target[["x", "y"]] = apply_monotone_map(2 * target[["x", "y"]])
    transport = ICNNTransport((16,), conditions=["batch"], random_state=0)
    search = GridSearchCV(transport, {"learning_rate": [1e-9, 0.1]}, cv=2, refit=False)
    assert search.fit(source, X_target=target).best_params_ == {"learning_rate": 0.1}


@pytest.mark.parametrize(
    ("source", "target", "conditions", "message"),
    [
        (
            make_batches(["a", "b", "c"], 30, 0),
            make_batches(["a", "b"], 30, 1),
            ["batch"],
            "'batch' = 'c'",
        ),
        (
            make_batches(["a", None], 30, 0),
            make_batches(["a", "b"], 30, 1),
            ["batch"],
            "missing values",
        ),
        (make_batches(["a", "b"], 30, 0), make_batches(["a", "b"], 30, 1), ["plate"], "'plate'"),
        (draw_normal(200, 2), draw_normal(200, 2, seed=1) + 20, [0], "do not overlap"),
        (draw_normal(9, 2), draw_normal(9, 2), [0, 1], "leave one"),
    ],
)
def test_invalid_conditions_raise_value_error(source, target, conditions, message):
    with pytest.raises(ValueError, match=message):
        fit_transport(source, target, conditions=conditions)


def make_shifted_batches(n_batches, row_count, spread=1.0):
    label = np.arange(n_batches * row_count) % n_batches
    values = draw_normal(len(label), 2) * np.resize(spread, n_batches)[label, None]
    values += 3 * draw_normal(n_batches, 2, seed=1)[label]
    return pd.DataFrame(values, columns=["x", "y"]).assign(batch=label.astype(str))


def correct_batches(source, target, **options):
    transport = fit_transport(source, target, conditions=["batch"], **options).set_output(
        transform="pandas"
    )
    return transport.transform(source).groupby("batch", observed=True)


def test_many_small_batches_each_reach_the_whole_reference():
    reference = draw_normal(100, 2, seed=2)
    means = correct_batches(make_shifted_batches(150, 20), reference).mean()
    assert np.abs(means - reference.mean(0)).max(axis=None) < 0.1


def test_small_source_is_broadcast_to_every_category():
    treated, controls = make_shifted_batches(300, 20), draw_normal(30, 2, seed=2)
    source = pd.DataFrame(controls, columns=["x", "y"]).assign(batch="control")
    transport = fit_quickly(source, treated, conditions=["batch"], keep_conditions=False)
    asked = pd.concat([source.assign(batch=str(k)) for k in range(300)])
    means = transport.transform(asked).reshape(300, 30, 2).mean(1)
    assert_allclose(means, treated[["x", "y"]].to_numpy().reshape(20, 300, 2).mean(0), atol=0.2)


def test_batches_of_very_different_spread_both_reach_the_reference():
    spreads = correct_batches(
        make_shifted_batches(2, 500, [100, 1]), draw_normal(500, 2, seed=2)
    ).std()
    assert_allclose(spreads, 1, atol=0.1)


def test_a_small_far_batch_is_corrected():
    source = pd.concat([make_batches(["a"], 3000, 0), make_batches(["b"], 6, 1)])
    source.loc[source["batch"] == "b", "x"] += 100
    assert (
        np.abs(correct_batches(source, draw_normal(300, 2, seed=2), max_iter=600).mean()).max(
            axis=None
        )
        < 0.3
    )


def test_score_and_cost_are_those_of_the_sources_own_batches():
    source, reference = (
        distort_batches(make_batches(["a", "b"], 600, 0)),
        make_batches(["reference"], 300, 1),
    )
    transport = fit_quickly(source, reference, conditions=["batch"])
    moves = transport.transform(source)[:, :2].astype(float) - source[["x", "y"]]
    assert transport.cost_ == pytest.approx((moves**2).sum(axis=1).mean())
    assert transport.dual_cost_ == pytest.approx(transport.cost_, rel=0.02)
    by_batch = [transport.score(rows, X_target=reference) for _, rows in source.groupby("batch")]
    assert np.mean(by_batch) == pytest.approx(transport.score(source, X_target=reference))


DAYS = pd.date_range("2020-01-01", periods=2).repeat(20)


@pytest.mark.parametrize(
    "condition",
    [
        pd.cut(np.arange(40), 2),
        DAYS,
        DAYS.tz_localize("UTC"),
        DAYS.date,
        DAYS.to_period("D"),
        pd.array(["a"] * 20 + ["b"] * 20, "string[pyarrow]"),
        1.7e9 + np.repeat([1, 2], 20),
    ],
    ids=lambda condition: str(condition.dtype)[:12],
)
def test_condition_dtypes_are_used_and_preserved(condition):
    values = np.float32(draw_normal(40, 1) + np.repeat([[0], [9]], 20, axis=0))
    source = pd.DataFrame({"x": values[:, 0], "when": condition})
    transport = fit_quickly(source, draw_normal(50, 1), conditions=["when"])
    moved = transport.transform(source)
    assert (pd.Series(list(moved[:, 1])) == pd.Series(list(condition))).all()
    assert abs(moved[:20, 0].mean() - moved[20:, 0].mean()) < 0.3
    assert transport.set_output(transform="pandas").transform(source)["when"].equals(source["when"])


@pytest.mark.parametrize("dtype", ["category", "str"])
def test_arrow_tables_are_read_as_frames(dtype):
    source, target = (
        make_batches(["a", "b"], 24, 0),
        distort_batches(make_batches(["a", "b"], 30, 1)),
    )
    expected = fit_quickly(source, target, conditions=["batch"]).transform(source)
    arrow_source, arrow_target = (
        pa.table(source.astype({"batch": dtype})),
        pa.table(target.iloc[:, ::-1]),
    )
    assert_array_equal(
        fit_quickly(arrow_source, arrow_target, conditions=["batch"]).transform(arrow_source),
        expected,
    )


def test_unseen_combination_warns():
    source = make_batches(["a", "a", "b"], 60, 0).assign(site=np.resize(["p", "q", "p"], 60))
    transport = fit_quickly(source, draw_normal(40, 2), conditions=["batch", "site"])
    with pytest.warns(UserWarning, match="'batch' = 'b', 'site' = 'q'"):
        transport.transform(source.assign(batch="b"))


@pytest.mark.parametrize("kind", ["codes", "cycle"])
def test_nonsmooth_numeric_effect_is_removed(kind):
    number = np.arange(2920) % (40 if kind == "codes" else 365)
    effect = 2 * (
        draw_normal(365, seed=1)[number] if kind == "codes" else np.cos(8 * np.pi * number / 365)
    )
    noise = draw_normal(2920, 1)
    source = np.c_[noise + effect[:, None], number]
    moved = fit_quickly(source, draw_normal(500, 1, seed=2), conditions=[1]).transform(source)
    error = np.bincount(number, moved[:, 0] - noise[:, 0]) / np.bincount(number)
    assert np.abs(error).max() < 0.5


def test_target_with_some_conditions_keeps_that_covariate():
    def make_cells(types, row_count, seed):
        kind = np.random.default_rng(seed).choice(types, row_count)
        return pd.DataFrame(
            {"x": draw_normal(row_count, seed=seed) + 5 * (kind == "t"), "kind": kind}
        )

    clean = pd.concat(
        [
            make_cells(list("ttts"), 400, 0).assign(batch="a"),
            make_cells(list("tsss"), 400, 1).assign(batch="b"),
        ]
    )
    source = clean.assign(x=clean["x"] + 2 * (clean["batch"] == "a") * (1 + (clean["kind"] == "t")))
    transport = fit_quickly(
        source, make_cells(list("ts"), 600, 2), conditions=["kind", "batch"], keep_conditions=False
    )
    assert np.abs(transport.transform(source)[:, 0] - clean["x"]).mean() < 0.2


def test_a_network_beats_the_affine_map_under_many_categories():
    """Each category's moments fit its held-out rows well, unless they are left out."""
    label = np.arange(2400) % 12
    X, other, new = draw_normal(3, 2400, 4)
    source, target = (
        pd.DataFrame(values).assign(batch=label.astype(str)).rename(columns=str)
        for values in (X, apply_monotone_map(other) + label[:, None])
    )
    transport = fit_transport(source, target, conditions=["batch"], match_marginals=False)
    assert max(transport.validation_scores_) > 0
    source.iloc[:, :4] = new
    moved = transport.transform(source)[:, :4] - label[:, None]
    assert compute_l2_uvp(moved, apply_monotone_map(new)) < 5
