import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from skot import ICNNTransport
from tests.containers import CONTAINERS
from tests.transport.maps import (
    apply_monotone_map,
    compute_l2_uvp,
    draw_normal,
    fit_quickly,
    fit_transport,
)

X, Z = draw_normal(300, 2), apply_monotone_map(draw_normal(250, 2, seed=1))


@pytest.fixture(scope="module")
def plain():
    return fit_transport(X, Z)


@pytest.fixture(scope="module")
def expected(plain):
    assert compute_l2_uvp(moved := plain.transform(X), apply_monotone_map(X)) < 5
    return moved


@pytest.mark.parametrize("container", CONTAINERS)
def test_output_is_invariant_to_container(container):
    source, target = np.round(20 * X[:20] + 100), np.round(30 * Z[:20] + 100)
    hold = CONTAINERS[container]
    moved = fit_quickly(hold(source), hold(target)).transform(hold(source))
    assert moved.dtype == (np.float32 if container == "float32" else np.float64)
    assert_allclose(moved, fit_quickly(source, target).transform(source), rtol=1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "standardized", "rank"])
@pytest.mark.parametrize("target", ["auto", "normal", "barycenter"])
@pytest.mark.slow
def test_float32_is_computed_in_float64(metric, target):
    def draw_rows(seed):
        a, b, c = draw_normal(3, 150, seed=seed)
        return np.float32([1e4 + a, np.maximum(b, 0), np.full(150, 0.1), c > 0]).T

    source, other = draw_rows(0), draw_rows(1) if target == "auto" else None
    options = {"metric": metric, "target": target, "max_iter": 8}
    options["conditions"] = [3] if target == "barycenter" or metric == "standardized" else None
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        single = fit_transport(source, other, **options)
        double = fit_transport(
            np.float64(source), other if other is None else np.float64(other), **options
        )
    assert_allclose(
        single.transform(np.float64(source)), double.transform(np.float64(source)), 1e-9, 1e-9
    )
    assert single.dual_cost_ == pytest.approx(double.dual_cost_, rel=1e-9)


def test_booleans_are_zeros_and_ones():
    source, target = X > 0, Z > 0.5
    assert_array_equal(
        fit_quickly(source, target).transform(source),
        fit_quickly(1.0 * source, 1.0 * target).transform(1.0 * source),
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-6, 0), (1, 1.7e9)])
def test_map_is_equivariant_to_scale_and_offset(plain, expected, scale, offset):
    transport = fit_transport(scale * X + offset, scale * Z + offset)
    assert (
        compute_l2_uvp((transport.transform(scale * X + offset) - offset) / scale, expected) < 0.01
    )
    assert transport.dual_cost_ / scale**2 == pytest.approx(plain.dual_cost_, rel=0.02)


@pytest.mark.slow
def test_small_columns_are_matched_too():
    scales = np.logspace(-4, 4, 5)
    source, target = (
        draw_normal(2000, 5) * scales,
        (2 * apply_monotone_map(draw_normal(2000, 5, seed=1)) + 3) * scales,
    )
    transport = fit_transport(source, target)
    moved = transport.transform(source)
    assert_allclose(moved.mean(0) / scales, target.mean(0) / scales, atol=0.1)
    assert_allclose(moved.std(0), target.std(0), rtol=0.05)
    assert_allclose(transport.inverse_transform(moved) / scales, source / scales, atol=1e-6)


def test_map_is_invariant_to_zero_weights_order_and_global_state(expected):
    far = {
        "sample_weight": np.repeat([1e9, 0], 300),
        "target_weight": np.float32([0] * 250 + [3] * 250),
    }
    state = torch.get_rng_state()
    with torch.inference_mode():
        transport = fit_transport(np.vstack([X[::-1], X + 1e6]), np.vstack([Z - 1e6, Z]), **far)
        assert_array_equal(transport.transform(X), expected)
        assert_allclose(transport.inverse_transform(expected), X, atol=1e-6)
    assert torch.equal(state, torch.get_rng_state())


def test_weights_define_the_distributions():
    wide = np.linspace(-5, 5, 3000)[:, None]
    weights = [np.exp(-((wide[:, 0] - mean) ** 2) / 2) for mean in (-1, 1)]
    transport = fit_transport(wide, wide, sample_weight=weights[0], target_weight=weights[1])
    assert_allclose(transport.transform([[-2], [-1], [0]]), [[0], [1], [2]], atol=0.03)


@pytest.mark.parametrize("shift", [(0, 0), (3, 4)])
def test_a_shift_is_found_exactly_and_early(shift):
    source = draw_normal(1000, 2)
    transport = fit_transport(source, source + shift)
    assert_allclose(transport.transform(source), source + shift, atol=1e-9)
    assert transport.cost_ == pytest.approx(np.dot(shift, shift), abs=1e-9)
    assert transport.n_iter_ <= 350


def test_few_rows_in_many_dimensions_are_no_worse_than_the_shift():
    source, target, new = (
        draw_normal(200, 50),
        draw_normal(200, 50, seed=1) + 0.01,
        draw_normal(500, 50, seed=2),
    )
    shifted = new + target.mean(0) - source.mean(0)
    assert compute_l2_uvp(
        fit_transport(source, target).transform(new), new + 0.01
    ) <= compute_l2_uvp(shifted, new + 0.01)


def test_single_outlier_does_not_spoil_the_map(expected):
    with pytest.warns(UserWarning, match="1 in column 0"):
        transport = fit_transport(X, np.vstack([Z, [1e6, 1e6]]))
    assert_allclose(transport.transform(X), expected, atol=1e-3)
    moved = fit_transport(np.vstack([X, [1e6, 1e6]]), Z).transform(X)
    assert compute_l2_uvp(moved, apply_monotone_map(X)) < 5


@pytest.mark.slow
def test_heavy_tails():
    source, target = np.random.default_rng(0).standard_t(3, (2, 2000, 2))
    bulk = source[np.abs(source).max(1) < 3]
    assert compute_l2_uvp(fit_transport(source, 2 * target).transform(bulk), 2 * bulk) < 3


@pytest.mark.parametrize("flat", ["source", "target", "both"])
def test_flat_samples(flat):
    def make_table(rows, is_flat):
        extra = draw_normal(len(rows), 2, seed=7)
        if is_flat:
            extra = np.column_stack([np.full(len(rows), 0.1), 1 - rows.sum(1)])
        return np.hstack([rows, extra])

    source, target = make_table(X, flat != "target"), make_table(Z, flat != "source")
    transport = fit_quickly(source, target)
    moved = transport.transform(source)
    assert np.abs(transport.transform(draw_normal(50, 4))).max() < 100
    assert_allclose(moved.mean(0), target.mean(0), atol=0.1)
    if flat != "source":
        assert (moved[:, 2] == 0.1).all()
        assert_allclose(moved[:, [0, 1, 3]].sum(1), 1)
        assert_allclose(transport.transform(transport.inverse_transform(target)), target, atol=1e-6)
        assert (transport.log_det_jacobian(source) == -np.inf).all()


def test_single_point_target():
    transport = fit_quickly(X, [[1.0, 2.0]])
    assert_array_equal(transport.transform(X[:2]), [[1, 2], [1, 2]])
    assert transport.dual_cost_ == pytest.approx(transport.cost_)


def test_two_target_rows_split_the_source_at_its_median():
    moved = fit_transport(X[:, :1], [[0.0], [10.0]]).transform(
        np.quantile(X[:, :1], [0.1, 0.3, 0.7, 0.9], axis=0)
    )
    assert_allclose(moved[:, 0], [0, 0, 10, 10], atol=1)


def test_target_columns_match_by_name(expected):
    source, target = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame(Z, columns=["a", "b"])
    transport = fit_transport(source, target[["b", "a"]])
    assert_allclose(transport.transform(source), expected, atol=0.02)
    assert_allclose(transport.inverse_transform(target[["b", "a"]]), transport.inverse_transform(Z))
    with pytest.raises(ValueError, match=r"lacks \['b'\] and adds \['c'\]"):
        fit_transport(source, target.rename(columns={"b": "c"}))


def test_integer_labels_and_arrow_tables_match_by_label():
    source, target = pd.DataFrame(X[:30]), pd.DataFrame(Z[:30] + [0, 9])
    transport = fit_quickly(source, target[[1, 0]])
    assert_allclose(
        expected := transport.transform(source), fit_quickly(source, target).transform(source)
    )
    with pytest.raises(ValueError, match="same order"):
        transport.transform(source[[1, 0]])
    source, target = source.add_prefix("x"), pa.table(target.add_prefix("x")[["x1", "x0"]])
    assert_allclose(fit_quickly(source, target).transform(source), expected)


@pytest.mark.slow
def test_a_heavy_repeated_row_does_not_shrink_the_sample():
    source, target, new = (
        draw_normal(1400, 2),
        apply_monotone_map(draw_normal(1400, 2, seed=1)),
        draw_normal(1000, 2, seed=2),
    )
    repeats = np.tile([[0.3, -0.2]], (600, 1))
    plain, heavy = (
        fit_transport(source, target),
        fit_transport(np.r_[source, repeats], np.r_[target, apply_monotone_map(repeats)]),
    )
    assert compute_l2_uvp(heavy.transform(new), apply_monotone_map(new)) < 1.5 * compute_l2_uvp(
        plain.transform(new), apply_monotone_map(new)
    )
    assert_allclose(heavy.transform(repeats[:1]), apply_monotone_map(repeats[:1]))


def test_counts_onto_shifted_counts():
    source, target = np.random.default_rng(0).poisson(1.5, (2, 5000, 1))
    assert_array_equal(
        fit_quickly(source, target + 0.5).transform([[0], [1], [4]]), [[0.5], [1.5], [4.5]]
    )


def test_more_columns_than_rows_give_the_shift():
    source, target, new = draw_normal(3, 40, 150)
    assert np.mean((fit_quickly(source, target + 1).transform(new) - new - 1) ** 2) < 0.1


def test_distant_tenth_of_target_is_kept():
    days = np.where(np.arange(1000) % 10 == 0, 365, np.arange(1000) // 10 % 25)[:, None]
    assert fit_quickly(source := draw_normal(1000, 1), days).transform(
        source
    ).mean() == pytest.approx(days.mean(), 0.02)


def test_distant_clusters_in_both_samples_are_paired():
    far = 60 + draw_normal(4, 2)
    source, target = np.r_[draw_normal(1996, 2), far], np.r_[2 * draw_normal(1996, 2, seed=1), far]
    moved = fit_transport(source, target).transform(source)
    assert_allclose(moved[-4:], 60, atol=8)
    assert compute_l2_uvp(moved[:-4], 2 * source[:-4]) < 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X * np.nan}, "X has only NaN in column 0"),
        ({"X_target": Z + np.inf}, "X_target contains inf"),
        ({"X_target": Z[:0]}, "0 sample"),
        ({"X_target": Z[:, :1]}, "X_target has 1 features, but X has 2"),
        ({"X_target": Z, "target_weight": -np.ones(250)}, "target_weight"),
        ({"X_target": Z, "target_weight": np.ones(3)}, "target_weight"),
        ({"target_weight": np.ones(300)}, "without a target"),
        ({"X": pd.DataFrame({"a": [1.5, "?", 2]})}, "'a' of X mixes numbers with strings"),
        ({"X": pd.DataFrame({"a": list(map(str, range(99)))})}, "'a' of X has 99 distinct labels"),
        ({"y": draw_normal(300, 3)}, 'X_target=.*target="normal"'),
        ({"y": np.ones(7)}, 'X_target=.*target="normal"'),
        ({"X": X[:, :1], "y": X[:, 1]}, "n_features=1"),
        ({"y": np.eye(2)[np.arange(300) % 2]}, 'target="normal"'),
        ({"X": np.ma.masked_greater(X, 2)}, "X has masked"),
        ({"X_target": np.ma.masked_greater(Z, 1)}, "X_target has masked"),
        ({"X_target": pd.DataFrame(Z, columns=["a", "a"])}, "repeated column names"),
        ({"X_target": Z, "target_groups": np.ones(3)}, "target_groups has 3"),
        ({"target_groups": np.ones(300)}, "without a target"),
        ({"X": np.zeros((3, 30_001))}, "limit is 30,000"),
    ],
)
def test_invalid_data_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ICNNTransport().fit(**{"X": X} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "cuda"),
        ({"learning_rate": 1e6}, "NaN"),
        ({"hidden_layer_sizes": ()}, "at least one layer"),
        ({"target": "normal"}, "would ignore"),
        ({"target": "barycenter"}, "would ignore"),
        ({"metric": "manhattan"}, "metric"),
    ],
)
def test_invalid_parameters_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        fit_transport(X, Z, **options)


@settings(max_examples=12)
@given(st.integers(2, 80), st.integers(2, 80), st.integers(1, 10), st.integers(0, 10**6))
def test_every_map_is_monotone_invertible_and_equivariant(n_source, n_target, feature_count, seed):
    rng = np.random.default_rng(seed)
    source, target = (
        rng.normal(size=(n_source, feature_count)),
        rng.exponential(size=(n_target, feature_count)),
    )
    transport, new = (
        fit_quickly(source, target, metric="euclidean", match_marginals=False, max_iter=24),
        2 * rng.normal(size=(40, feature_count)),
    )
    moved = transport.transform(new)
    assert (((moved - moved[::-1]) * (new - new[::-1])).sum(1) >= -1e-9).all()
    if n_target > feature_count:
        assert_allclose(transport.inverse_transform(moved), new, atol=1e-6)
    rescaled = fit_quickly(
        1024 * source + 64,
        1024 * target + 64,
        metric="euclidean",
        match_marginals=False,
        max_iter=24,
    ).transform(1024 * new + 64)
    assert compute_l2_uvp((rescaled - 64) / 1024, moved) < 0.1
