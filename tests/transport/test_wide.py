"""Wide and sparse tables: the potential on a subspace, and AnnData."""

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

from skot import ICNNTransport
from skot._factors import compute_factor_parameters
from tests.transport.maps import compute_l2_uvp, draw_normal, fit_quickly

AXES = np.linalg.qr(draw_normal(150, 2, seed=5))[0].T
SCALE = np.exp(0.3 * draw_normal(150, seed=6))


def apply_true_map(X):
    """The gradient of a convex function that bends two directions, and scales every column."""
    u = X * SCALE**0.5
    return SCALE**0.5 * (u + 6 * np.tanh(u @ AXES.T / 4) @ AXES) + 1


def draw_source(row_count, seed):
    noise = draw_normal(row_count, 152, seed=seed)
    return (noise[:, 2:] + 4 * noise[:, :2] @ AXES) / SCALE**0.5


def make_counts(row_count, seed, effect=0.0):
    rng = np.random.default_rng(seed)
    log_rate = (1 + effect) * rng.normal(size=(row_count, 2)) @ AXES * 6 - 1.5
    return np.log1p(rng.poisson(np.exp(log_rate + effect * np.log(SCALE) * 3)))


@pytest.fixture(scope="module")
def fitted():
    options = {"max_iter": 60, "match_marginals": False}
    return fit_quickly(draw_source(400, 0), apply_true_map(draw_source(400, 1)), **options)


def test_subspace_map_recovers_the_known_map(fitted):
    X = draw_source(300, 2)
    error = compute_l2_uvp(fitted.transform(X), apply_true_map(X))
    assert 2 <= fitted.n_components_ <= 40
    assert error < min(5, compute_l2_uvp(X + 1, apply_true_map(X)) / 3)
    expected = ((apply_true_map(X) - X) ** 2).sum(1).mean()
    assert_allclose([fitted.cost_, fitted.dual_cost_], expected, rtol=0.08)


def test_subspace_map_is_a_consistent_gradient(fitted):
    X, step = draw_source(3, 2), 1e-5 * draw_normal(150)
    moved, jacobian, module = fitted.transform(X), fitted.jacobian(X), fitted.to_torch()
    assert_allclose(
        (fitted.potential(X + step) - fitted.potential(X - step)) / 2, moved @ step, 1e-5
    )
    assert_allclose(torch.func.jacrev(module)(torch.tensor(X[:1]))[0, :, 0], jacobian[0], atol=1e-9)
    assert_allclose(fitted.log_det_jacobian(X), np.linalg.slogdet(jacobian)[1])
    assert_allclose(fitted.inverse_transform(moved), X, atol=1e-6)
    assert fitted.score(X, X_target=moved) == pytest.approx(-(X * moved).sum(1).mean(), rel=1e-4)


def test_rank_reaches_the_columns_given_enough_rows():
    assert fit_quickly(*draw_normal(2, 1600, 150), max_iter=1).n_components_ == 150


def test_factor_model_recovers_a_spiked_covariance():
    X = draw_source(400, 0) * SCALE**0.5
    loadings, _, noise_std = compute_factor_parameters(X, np.full(400, 1 / 400), 400)
    expected = np.eye(150) + 16 * AXES.T @ AXES
    error = np.linalg.norm(loadings @ loadings.T + np.diag(noise_std[:, 0] ** 2) - expected)
    assert error < 0.7 * np.linalg.norm(np.cov(X.T) - expected)


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.coo_matrix])
@pytest.mark.slow
def test_sparse_tables_give_the_dense_map(container):
    X, Z = make_counts(200, 0), make_counts(200, 1, 0.5)
    transport = fit_quickly(container(X), container(Z))
    moved = transport.transform(container(X))
    assert sparse.issparse(moved)
    assert sparse.isspmatrix(moved) == sparse.isspmatrix(container(X))
    assert_array_equal(moved.toarray(), fit_quickly(X, Z).transform(X))
    assert_allclose(transport.to_torch()(torch.tensor(X)), moved.toarray(), atol=1e-9)
    assert stats.ks_2samp(moved.toarray(), Z, method="asymp").statistic.max() < 0.06
    assert sparse.issparse(transport.inverse_transform(moved))
    assert transport.score(container(X), container(Z)) == pytest.approx(transport.score(X, Z))
    assert not sparse.issparse(fit_quickly(container(X), Z + 1).transform(container(X)))


@pytest.mark.parametrize("metric", ["standardized", "rank"])
@pytest.mark.slow
def test_wide_barycenter_takes_conditions_and_weights(metric):
    batch = np.arange(200) % 2
    X = np.c_[draw_source(200, 0) + 3 * batch[:, None], batch]
    options = {"conditions": [150], "target": "barycenter", "sample_weight": 1 + 2.0 * batch}
    moved = fit_quickly(X, metric=metric, **options).transform(X)[:, :150]
    expected = np.average(X[:, :150], 0, options["sample_weight"])
    assert_allclose([moved[::2].mean(0), moved[1::2].mean(0)], [expected] * 2, atol=0.2)


def test_wide_density_is_near_the_gaussians():
    X, new = draw_source(400, 0), draw_source(200, 1)
    covariance = (np.eye(150) + 16 * AXES.T @ AXES) / np.sqrt(np.outer(SCALE, SCALE))
    expected = stats.multivariate_normal(cov=covariance).logpdf(new).mean()
    assert fit_quickly(X).score(new) == pytest.approx(expected, rel=0.03)
    counts = make_counts(300, 0)
    assert (fit_quickly(counts).sample(300, 0) == 0).mean() == pytest.approx(
        (counts == 0).mean(), abs=0.01
    )


@pytest.fixture
def few_dense_rows(monkeypatch):
    """Make a table of over 100 rows a large one."""
    monkeypatch.setattr("skot._table.sample._MAX_DENSE_ENTRIES", 100 * 150)


@pytest.mark.slow
@pytest.mark.usefixtures("few_dense_rows")
def test_large_table_is_fitted_from_all_rows_in_either_container():
    X, Z = make_counts(2000, 0), make_counts(2000, 1, 0.5)
    Z[:, 0] = np.arange(2000) % 200 == 0  # a gene that the dense rows would hardly show
    moved = fit_quickly(sparse.csr_array(X), sparse.csc_matrix(Z)).transform(X)
    assert_array_equal(moved, fit_quickly(X, Z).transform(X))
    # Two samples of 100 rows would be at a KS distance of about 0.15.
    assert stats.ks_2samp(moved, Z, method="asymp").statistic.max() < 0.04
    assert moved[:, 0].mean() == pytest.approx(0.005, abs=0.002)


@pytest.mark.slow
@pytest.mark.usefixtures("few_dense_rows")
@pytest.mark.parametrize(
    "options",
    [{"conditions": [150]}, {"metric": "standardized", "n_clusters": 1}, {"target": "normal"}],
    ids=str,
)
def test_large_sparse_table_takes_weights_and_options(options):
    X, Z, group = make_counts(400, 0), make_counts(400, 1, 0.5), np.arange(400) % 2
    weight = 1.0 + 2 * (Z[:, 1] > 0)
    X[0, 2] = 1e4
    if options.get("target"):
        draws = fit_quickly(sparse.csr_array(Z), sample_weight=weight, **options).sample(400, 0)
        assert (draws == 0).mean() == pytest.approx((Z == 0).mean(), abs=0.02)
        return
    X, Z = (sparse.csr_array(np.c_[rows * (1 + group[:, None]), group]) for rows in (X, Z))
    moved = fit_quickly(X, Z, target_weight=weight, **options).transform(X).toarray()
    expected = np.average(Z.toarray(), 0, weight)
    # Only the rank metric takes the columns' distributions from all rows, and not from 100.
    tolerance = 0.13 if "metric" in options else 0.05
    assert np.abs(moved[1:].mean(0) - expected).mean() < tolerance


@pytest.mark.usefixtures("few_dense_rows")
def test_large_dense_table_recovers_the_known_map(monkeypatch):
    monkeypatch.setattr("skot._table.sample.MAX_FULL_WIDTH", 140)
    X = draw_source(400, 0)
    moved = fit_quickly(X, apply_true_map(draw_source(400, 1))).transform(X)
    assert compute_l2_uvp(moved, apply_true_map(X)) < compute_l2_uvp(X + 1, apply_true_map(X)) / 2
    assert fit_quickly(X).transform(X).std() == pytest.approx(1, abs=0.15)


def make_cells(values, dose):
    obs = pd.DataFrame({"dose": dose}, index=list(map(str, range(len(values)))))
    var = pd.DataFrame(index=[f"gene{j}" for j in range(150)])
    return anndata.AnnData(sparse.csr_matrix(values), obs, var)


def test_anndata_matches_by_var_names_and_gives_conditions_from_obs():
    X, Z, dose = make_counts(100, 0), make_counts(200, 1, 0.5), np.arange(200) % 2 + 1.0
    options = {"conditions": ["dose"], "keep_conditions": False}
    transport = fit_quickly(make_cells(X, 0.0), make_cells(Z, dose)[:, ::-1], **options)
    expected = fit_quickly(np.c_[X, np.zeros(100)], np.c_[Z, dose], conditions=[150])
    assert_array_equal(
        transport.transform(make_cells(X, 2.0)).toarray(),
        expected.transform(np.c_[X, np.full(100, 2.0)])[:, :150],
    )
    assert transport.get_feature_names_out()[-1] == "gene149"
    with pytest.raises(ValueError, match="var_names"):
        transport.transform(make_cells(X, 2.0)[:, ::-1])


@pytest.mark.parametrize("data", [{"a": [1, 2]}, "cells.h5ad", iter([[1.0]])])
def test_an_object_that_is_no_table_is_refused_by_its_type(data):
    with pytest.raises(TypeError, match=type(data).__name__):
        ICNNTransport().fit(data)
