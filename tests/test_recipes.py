"""The manual's Pipelines inside a search, with metadata routing on and off."""

import numpy as np
import pytest
import sklearn
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skot import (
    ICNNTransport,
    PerturbedMartingaleDROClassifier,
    make_robust_scorer,
    make_transport_scorer,
)
from skot.datasets import make_known_map

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The moved rows still clearly differ"),
]
SHUFFLED = KFold(2, shuffle=True, random_state=0)


@pytest.fixture(params=[False, True], ids=["unrouted", "routed"])
def routing(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield


@pytest.mark.parametrize("own_scorer", [False, True])
def test_scaled_transport_finds_the_better_map_from_a_sorted_target_as_long_as_x(own_scorer):
    X, Z, _ = make_known_map(1200, random_state=0)
    X, Z, new = 50 * X[:800] + 9, 50 * Z[:800][np.argsort(Z[:800, 0])], 50 * Z[800:]
    with sklearn.config_context(enable_metadata_routing=True):
        transport = ICNNTransport(max_iter=100, random_state=0).set_fit_request(X_target=True)
        pipeline = make_pipeline(StandardScaler(), transport, transform_input=["X_target"])
        grid = {"icnntransport__learning_rate": [1e-9, "auto"]}
        scoring = make_transport_scorer(new) if own_scorer else None
        search = GridSearchCV(pipeline, grid, cv=SHUFFLED, scoring=scoring, refit=False)
        assert search.fit(X, X_target=Z).best_params_ == {"icnntransport__learning_rate": "auto"}


def test_repair_in_a_search(routing):
    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    repair = ICNNTransport(
        conditions=["sex"],
        target="barycenter",
        metric="rank",
        keep_conditions=False,
        max_iter=8,
        random_state=0,
    )
    search = GridSearchCV(
        make_pipeline(repair, Ridge()), {"ridge__alpha": [1]}, cv=SHUFFLED, refit=False
    )
    assert search.fit(X, y).best_score_ > 0.4


def test_density_in_a_search_prefers_ranks_for_skewed_columns(routing):
    X = load_breast_cancer().data[:, [3, 13, 16]]
    grid = {"icnntransport__metric": ["euclidean", "rank"]}
    search = GridSearchCV(
        make_pipeline(ICNNTransport(max_iter=20, random_state=0)), grid, cv=SHUFFLED, refit=False
    )
    assert search.fit(X).best_params_ == {"icnntransport__metric": "rank"}


def test_robust_scorer_selects_matching_rho_in_pipeline(routing):
    pipeline = make_pipeline(StandardScaler(), PerturbedMartingaleDROClassifier(epsilon=0.5))
    grid = {"perturbedmartingaledroclassifier__rho": [1e-4, 0.25, 25]}
    search = GridSearchCV(pipeline, grid, scoring=make_robust_scorer(rho=0.25, epsilon=0.5))
    assert search.fit(*load_breast_cancer(return_X_y=True)).best_estimator_[-1].rho == 0.25
