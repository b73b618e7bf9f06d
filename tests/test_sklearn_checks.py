import re

import pytest
from sklearn.linear_model import Ridge
from sklearn.utils import estimator_checks

from skot import (
    ICNNTransport,
    MartingaleDRORegressor,
    PerturbedMartingaleDRO,
    PerturbedMartingaleDROClassifier,
    PerturbedMartingaleDROClassifierCV,
    PerturbedMartingaleDROCV,
    TransportRegressor,
)

pytestmark = pytest.mark.slow

QUICK = {"hidden_layer_sizes": (2,), "max_iter": 4}
TRANSPORTS = [ICNNTransport(max_iter=4), ICNNTransport(solver="minimax", n_inner=1, **QUICK)]
ESTIMATORS = [
    *TRANSPORTS,
    ICNNTransport(metric="rank", match_marginals=True, **QUICK),
    ICNNTransport(conditions=[0], target="barycenter", metric="euclidean", **QUICK),
    *(
        regressor(solver=solver, max_iter=8 if solver == "torch" else "auto")
        for regressor in (MartingaleDRORegressor, PerturbedMartingaleDRO)
        for solver in ("exact", "cvxpy", "torch")
    ),
    PerturbedMartingaleDRO(1e-3, 0.03, hidden_layer_sizes=(8,), learning_rate=0.1, max_iter=12),
    PerturbedMartingaleDROClassifier(),
    PerturbedMartingaleDROClassifier(1e-3, solver="torch", max_iter=12),
    PerturbedMartingaleDRO(loss="quantile"),
    TransportRegressor(transport=ICNNTransport(**QUICK), cv=2),
    TransportRegressor(Ridge(), transport=ICNNTransport(**QUICK), cv=2),
    PerturbedMartingaleDROCV(),
    PerturbedMartingaleDROClassifierCV([0.01, 0.1], [0.1], cv=2),
]


@pytest.mark.filterwarnings("ignore:The condition column 0 lies well outside")
@pytest.mark.filterwarnings("ignore:X has equal rows")
@pytest.mark.filterwarnings("ignore:The least populated class")
@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_dataframe_column_names(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", TRANSPORTS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
    ],
)
def test_feature_names_and_output(estimator, check):
    getattr(estimator_checks, check)("ICNNTransport", estimator)


@pytest.mark.parametrize("estimator", TRANSPORTS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_set_output_transform_polars",
    ],
)
def test_dataframe_output(estimator, check, recwarn):
    # These checks mix arrays and frames on purpose, and scikit-learn warns of that.
    getattr(estimator_checks, check)("ICNNTransport", estimator)
    assert all(re.search("feature names|max_iter=4", str(warning.message)) for warning in recwarn)
