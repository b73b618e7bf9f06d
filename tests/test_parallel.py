import os

import joblib
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_validate
from threadpoolctl import threadpool_info

import skot
from tests.robust.problems import make_regression_data

pytestmark = pytest.mark.slow

X, y = make_regression_data(60)


@pytest.fixture(scope="module")
def dask():
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster):
        yield


def test_dask_gives_the_serial_results(dask):
    robust = skot.make_robust_scorer(rho=0.1, epsilon=0.2)
    transport, to_target = (
        skot.ICNNTransport(max_iter=8, random_state=0),
        skot.make_transport_scorer(X**3),
    )
    for search, fit_params in [
        (skot.PerturbedMartingaleDROCV(), {}),
        (GridSearchCV(skot.PerturbedMartingaleDRO(), {"rho": [0.01, 1]}, scoring=robust), {}),
        (
            GridSearchCV(transport, {"hidden_layer_sizes": [4]}, cv=2, scoring=to_target),
            {"X_target": X[:50] ** 3},
        ),
    ]:
        serial = clone(search).fit(X, y, **fit_params).cv_results_
        with joblib.parallel_config(backend="dask"):
            parallel = search.set_params(n_jobs=2).fit(X, y, **fit_params).cv_results_
        assert_allclose(parallel["mean_test_score"], serial["mean_test_score"], rtol=1e-6)


def test_cv_folds_run_in_the_dask_workers(dask):
    search = skot.PerturbedMartingaleDROCV([0.1], [0], scoring=lambda *_: os.getpid(), n_jobs=2)
    with joblib.parallel_config(backend="dask"):
        assert search.fit(X, y).cv_results_["split0_test_score"] != os.getpid()


def test_workers_limit_their_thread_count(monkeypatch):
    def count_threads(estimator, X, y):
        import torch

        return max(torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info()))

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    model = skot.PerturbedMartingaleDRO(solver="torch", max_iter=8)
    folds = [(range(30), range(30, 60))]  # one, since each worker takes seconds to load torch
    actual = cross_validate(model, X, y, cv=folds, scoring=count_threads, n_jobs=2)["test_score"]
    assert actual.max() <= max(joblib.cpu_count() // 2, 1)
