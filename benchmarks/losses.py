"""Quantile regression beside Ridge and QuantileRegressor, and the risk of black boxes.

python -m benchmarks.losses {speed,black_box}
python -m benchmarks.losses accuracy DIRECTORY_OF_TABLES
"""

import sys
from functools import partial

import numpy as np
from scipy.stats import gmean
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import QuantileRegressor, Ridge
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, scale

from benchmarks.linear import REGIMES, make_regression_data
from benchmarks.measure import (
    measure_min_seconds,
    measure_peak_mb,
    print_header,
    print_row,
    profile_call,
    time_call,
)
from benchmarks.problems import load_table
from skot import PerturbedMartingaleDRO, worst_case_risk

QUANTILE = 0.9
TABLES = "concrete", "energy", "kin8nm", "power-plant", "prostate", "wine"


def run_speed():
    print_header("time / Ridge's", "Ridge, ms", "ε = 0", *REGIMES, "QuantileRegressor", "MB")
    for shape in (10_000, 20), (100_000, 50), (1_000_000, 50):
        X, y = make_regression_data(*shape)
        base = measure_min_seconds(partial(Ridge().fit, X, y))
        models = [
            PerturbedMartingaleDRO(0.01, 0.1 * ratio, loss="quantile", quantile=QUANTILE)
            for ratio in (0, *REGIMES.values())
        ]
        fits = [partial(model.fit, X, y) for model in models]
        peer = QuantileRegressor(quantile=QUANTILE, alpha=0)
        peer_ratio = time_call(partial(peer.fit, X, y))[1] / base if len(X) <= 10_000 else ""
        print_row(
            shape,
            1e3 * base,
            *(measure_min_seconds(fit) / base for fit in fits),
            peer_ratio,
            measure_peak_mb(fits[1]),
        )


def run_accuracy(directory):
    """The peer's penalty is chosen by three-fold cross-validation, on at most 1,500 rows."""
    print_header("pinball loss / QuantileRegressor's", "150 rows", "all rows")
    scorer, ratios = make_scorer(mean_pinball_loss, alpha=QUANTILE, greater_is_better=False), []
    for name in TABLES:
        data = load_table(directory, name)
        X, y, losses = (
            scale(data["X"].astype(float)),
            scale(data["y"].astype(float).ravel()),
            np.zeros((2, 2)),
        )
        for k, (train_size, split_count) in enumerate([(min(150, int(0.7 * len(X))), 8), (0.7, 1)]):
            for train, test in ShuffleSplit(
                split_count, train_size=train_size, random_state=0
            ).split(X):
                peer = QuantileRegressor(quantile=QUANTILE)
                search = GridSearchCV(
                    peer, {"alpha": [0, 1e-3, 3e-3, 0.01, 0.03]}, scoring=scorer, cv=3, refit=False
                )
                peer.set_params(**search.fit(X[train[:1500]], y[train[:1500]]).best_params_)
                models = PerturbedMartingaleDRO(loss="quantile", quantile=QUANTILE), peer
                losses[k] -= [
                    scorer(model.fit(X[train], y[train]), X[test], y[test]) for model in models
                ]
        ratios.append(losses[:, 0] / losses[:, 1])
        print_row(name, *ratios[-1])
    print_row("geometric mean", *gmean(ratios))


def run_black_box():
    X, y = make_regression_data(1000, 20)
    row_counts = []

    def count_rows(rows):
        row_counts.append(len(rows))
        return rows

    print_header(
        "ε / √ρ",
        "hidden Ridge / closed form",
        "trees: risk / clean loss",
        "evaluations a row",
        "s",
        "MB",
    )
    ridge, trees = (
        make_pipeline(FunctionTransformer(count_rows), model).fit(X, y)
        for model in (Ridge(), HistGradientBoostingRegressor())
    )
    for ratio in 0, *REGIMES.values():
        compute_risk = partial(worst_case_risk, X=X, y=y, rho=0.09, epsilon=0.3 * ratio)
        row_counts.clear()
        risk, elapsed, memory = profile_call(partial(compute_risk, trees, space="input"))
        evaluations, clean = sum(row_counts) / len(X), np.mean((trees.predict(X) - y) ** 2)
        print_row(
            ratio,
            compute_risk(ridge, space="input") / compute_risk(ridge),
            risk / clean,
            evaluations,
            elapsed,
            memory,
        )


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
