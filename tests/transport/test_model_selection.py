import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skot import ICNNTransport, make_transport_scorer
from skot.datasets import make_known_map

X, Z, _ = make_known_map(900, random_state=0)
# A rate of nearly zero leaves only the affine map.
GRID = {"learning_rate": [1e-9, 0.1]}


def make_small_transport():
    return ICNNTransport((16,), max_iter=80, random_state=0)


@pytest.mark.filterwarnings("ignore:The moved rows still clearly differ")
@pytest.mark.parametrize("how", ["y", "fewer target rows", "routed", "scorer", "timestamps"])
@pytest.mark.slow
def test_search_picks_the_better_map(how):
    offset = 1.7e9 if how == "timestamps" else 0
    with sklearn.config_context(enable_metadata_routing=how == "routed"):
        transport = make_small_transport()
        if how == "routed":
            transport.set_fit_request(X_target=True).set_score_request(X_target=True)
        scoring = make_transport_scorer(Z[600:]) if how == "scorer" else None
        search = GridSearchCV(transport, GRID, cv=2, scoring=scoring, refit=False)
        search.fit(X + offset, **{"y": Z} if how == "y" else {"X_target": Z[:600] + offset})
    assert search.best_params_ == {"learning_rate": 0.1}


def test_target_rule():
    rows, labels = X[:20], np.arange(20)
    assert make_small_transport().fit(rows, labels).target_ == "normal"
    assert make_small_transport().fit(rows, Z[:30]).target_ == "y"
    assert make_small_transport().fit(rows, rows, X_target=Z[:30]).target_ == "X_target"
    assert make_small_transport().set_params(target="normal").fit(rows, rows).target_ == "normal"


def test_pipeline_can_send_the_target_through_its_steps():
    source, target = 100 * X[:100], 100 * Z[:100]
    with sklearn.config_context(enable_metadata_routing=True):
        transport = make_small_transport().set_fit_request(X_target=True)
        pipeline = make_pipeline(StandardScaler(), transport, Ridge(), transform_input=["X_target"])
        pipeline.fit(source, source[:, 0], X_target=target)
    scaled = [pipeline[0].transform(rows) for rows in (source, target)]
    alone = make_small_transport().fit(*scaled)
    assert_allclose(pipeline[:-1].transform(source), alone.transform(scaled[0]))
    assert make_transport_scorer(target)(pipeline, source) == pytest.approx(alone.score(*scaled))
