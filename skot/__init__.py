"""Optimal transport as scikit-learn estimators."""

from skot import datasets, plot
from skot.comparison import compare_samples
from skot.regression.estimator import TransportRegressor
from skot.regression.region import PredictionRegion
from skot.regression.scorer import make_distribution_scorer
from skot.robust.estimators.classifier import PerturbedMartingaleDROClassifier
from skot.robust.estimators.cv import PerturbedMartingaleDROClassifierCV, PerturbedMartingaleDROCV
from skot.robust.estimators.regressors import MartingaleDRORegressor, PerturbedMartingaleDRO
from skot.robust.evaluation.risk import make_robust_scorer, worst_case_distribution, worst_case_risk
from skot.transport.estimator import ICNNTransport
from skot.transport.scorer import make_transport_scorer

__version__ = "0.4.0"

__all__ = [
    "ICNNTransport",
    "MartingaleDRORegressor",
    "PerturbedMartingaleDRO",
    "PerturbedMartingaleDROCV",
    "PerturbedMartingaleDROClassifier",
    "PerturbedMartingaleDROClassifierCV",
    "PredictionRegion",
    "TransportRegressor",
    "compare_samples",
    "datasets",
    "make_distribution_scorer",
    "make_robust_scorer",
    "make_transport_scorer",
    "plot",
    "worst_case_distribution",
    "worst_case_risk",
]
