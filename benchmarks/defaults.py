"""DRO with no arguments, and with unlabelled rows from a shifted domain.

python -m benchmarks.defaults {regression,networks,shift} DIRECTORY_OF_TABLES
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy.linalg import fractional_matrix_power
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import ShuffleSplit
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.classifier import make_logistic_search
from benchmarks.measure import measure_min_seconds, print_header, print_row, time_call
from benchmarks.problems import load_classification_sets, load_regression_sets, load_table
from skot import (
    MartingaleDRORegressor,
    PerturbedMartingaleDRO,
    PerturbedMartingaleDROClassifier,
    PerturbedMartingaleDROCV,
)


def make_ridge_search(X):
    """RidgeCV over 33 strengths that span the spectrum."""
    values = np.linalg.svd(X - X.mean(0), compute_uv=False) ** 2
    return RidgeCV(np.geomspace(values[values > 1e-12 * values[0]][-1] / 100, 10 * values[0], 33))


def run_regression(directory):
    print_header(
        "RMSE / RidgeCV's",
        "MartingaleDRORegressor",
        "PerturbedMartingaleDRO",
        "CV",
        "first, time",
        "second, time",
    )
    for name, (X, y) in load_regression_sets(directory).items():
        for is_scaled in (False, True):
            errors = []
            for train, test in ShuffleSplit(
                5 if len(X) > 1000 else 20, test_size=0.3, random_state=0
            ).split(X):
                rows = StandardScaler().fit(X[train]).transform(X) if is_scaled else X
                models = [
                    MartingaleDRORegressor(),
                    PerturbedMartingaleDRO(),
                    PerturbedMartingaleDROCV(),
                    make_ridge_search(rows[train]),
                ]
                errors.append(
                    [
                        root_mean_squared_error(
                            y[test], m.fit(rows[train], y[train]).predict(rows[test])
                        )
                        for m in models
                    ]
                )
            *skot_result, peer = np.mean(errors, axis=0)
            first, second, baseline_result = (
                measure_min_seconds(partial(models[k].fit, rows[train], y[train]), 0.2)
                for k in (0, 1, 3)
            )
            print_row(
                name + ", standardised" * is_scaled,
                *(error / peer for error in skot_result),
                first / baseline_result,
                second / baseline_result,
            )


def run_networks(directory):
    print_header("data", "error / the best of scikit-learn's MLPs", "time / its time")
    sets = [(False, *item) for item in load_regression_sets(directory).items()]
    sets += [
        (True, *item) for item in load_classification_sets(directory).items() if item[0] != "sms"
    ]
    for is_classification, name, (X, y) in sets:
        if len(X) <= 1000:
            continue
        X, y, results = scale(X), y if is_classification else scale(y), []
        skot_result, peer = (
            (PerturbedMartingaleDROClassifier, MLPClassifier)
            if is_classification
            else (PerturbedMartingaleDRO, MLPRegressor)
        )
        for seed, (train, test) in enumerate(
            ShuffleSplit(2, test_size=0.3, random_state=0).split(X)
        ):
            models = [skot_result(hidden_layer_sizes=(64,), random_state=seed)]
            models += [
                peer(hidden_layer_sizes=(64,), max_iter=2000, alpha=alpha, random_state=seed)
                for alpha in (1e-4, 0.1)
            ]
            times = [time_call(partial(model.fit, X[train], y[train]))[1] for model in models]
            errors = [
                log_loss(y[test], m.predict_proba(X[test]))
                if is_classification
                else root_mean_squared_error(y[test], m.predict(X[test]))
                for m in models
            ]
            results.append([errors, times])
        errors, times = np.mean(results, axis=0)
        best = 1 + errors[1:].argmin()
        print_row(name, errors[0] / errors[best], times[0] / times[best])


def apply_coral(X, Z, fraction):
    """Recolour X's covariance as Z's, each with a ridge."""
    skot_result, baseline_result = (
        np.cov(rows.T) + fraction * rows.var(0).mean() * np.eye(X.shape[1]) for rows in (X, Z)
    )
    return (X - X.mean(0)) @ (
        fractional_matrix_power(skot_result, -0.5) @ fractional_matrix_power(baseline_result, 0.5)
    ).real + Z.mean(0)


def iter_shifts(directory):
    """Labelled rows, and new rows with their hidden targets."""
    tablet, wine, heart = (load_table(directory, name) for name in ("tablet", "wine", "heart"))
    for a, b in ("12", "21"):
        yield (
            f"tablet, {a} → {b}",
            tablet[f"Xcal{a}"],
            tablet["ycal"].ravel(),
            tablet[f"Xtest{b}"],
            tablet["ytest"].ravel(),
        )
    yield (
        "tablet, 1 → 1",
        tablet["Xcal1"],
        tablet["ycal"].ravel(),
        tablet["Xtest1"],
        tablet["ytest"].ravel(),
    )
    for name, data in ("wine", wine), ("heart", heart):
        X, y = scale(data["X"].astype(float)), data["y"].astype(float)
        for group in np.unique(data["group"])[:2]:
            known = data["group"] == group
            yield f"{name}, group {group} → the rest", X[known], y[known], X[~known], y[~known]
    X, y = scale(wine["X"].astype(float)), wine["y"].astype(float)
    low = y + np.random.default_rng(0).normal(0, 0.5, len(y)) < 5.8
    yield "wine, low grades → high grades", X[low], y[low], X[~low], y[~low]
    order = np.random.default_rng(0).permutation(len(y))
    yield "wine, random halves", X[order[::2]], y[order[::2]], X[order[1::2]], y[order[1::2]]


def run_shift(directory):
    print_header(
        "RMSE / tuned Ridge's",
        "X_target",
        "CV with X_target",
        "re-centring",
        "CORAL, best of four ridges",
    )
    for name, X, y, Z, truth in iter_shifts(directory):
        X, Z = X.astype(float), Z.astype(float)
        ridge, error = make_ridge_search(X).fit(X, y), partial(root_mean_squared_error, truth)
        skot_result = [
            error(m.fit(X, y, X_target=Z).predict(Z))
            for m in (PerturbedMartingaleDRO(), PerturbedMartingaleDROCV())
        ]
        recoloured = [apply_coral(X, Z, fraction) for fraction in (1e-3, 1e-2, 0.1, 1)]
        errors = (
            *skot_result,
            error(ridge.predict(Z - Z.mean(0) + X.mean(0))),
            min(error(make_ridge_search(A).fit(A, y).predict(Z)) for A in recoloured),
        )
        print_row(name, *(item / error(ridge.predict(Z)) for item in errors))

    print_header("accuracy for an assay above the median", "X_target", "LogisticRegressionCV")
    for name, X, y, Z, truth in list(iter_shifts(directory))[:2]:
        labels, hidden = y > np.median(y), truth > np.median(y)
        skot_result = PerturbedMartingaleDROClassifier().fit(X, labels, X_target=Z)
        print_row(
            name,
            skot_result.score(Z, hidden),
            (make_logistic_search(X).fit(X, labels).predict(Z) == hidden).mean(),
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    globals()[f"run_{sys.argv[1]}"](sys.argv[2])
