"""Sensors that are noisier in use than in training: DRO beside tuning and noise augmentation.

python -m benchmarks.noise DIRECTORY_OF_TABLES

Features are standardized, and the test rows get independent noise of standard deviation σ. DRO has
rho = σ² and epsilon = 0. Augmentation fits the tuned model to 20 noisy copies of the rows.
"""

import sys
import warnings
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression, QuantileRegressor, RidgeCV
from sklearn.metrics import log_loss, mean_pinball_loss, mean_squared_error
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.preprocessing import scale

from benchmarks.measure import print_header, print_row, profile_call
from benchmarks.problems import load_table
from skot import PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier

SIGMAS, COPY_COUNT, SPLIT_COUNT, TRAIN_SIZE, QUANTILE = (0.5, 1.0), 20, 3, 400, 0.8


def iter_problems(directory):
    air, wine, spam = (load_table(directory, name) for name in ("air", "wine", "spam"))
    yield "air: urban site", "log_loss", air["Y"], air["X"][:, 14] > air["X"][:, 14].mean()
    yield "wine: color", "log_loss", wine["X"], wine["group"]
    yield "spam", "log_loss", np.log(spam["X"] + 0.1), spam["y"]
    for name in "power-plant", "concrete":
        data = load_table(directory, name)
        for loss in "squared_error", "quantile":
            yield name, loss, data["X"], scale(data["y"].astype(float))


def fit_tuned(loss, X, y):
    if loss == "squared_error":
        return RidgeCV(np.geomspace(1e-3, 1e4, 15)).fit(X, y)
    if loss == "quantile":
        return QuantileRegressor(quantile=QUANTILE, alpha=0, solver="highs-ipm").fit(X, y)
    grid = {"C": np.geomspace(1e-3, 1e2, 6)}
    return GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss").fit(X, y)


def fit_augmented(loss, sigma, X, y):
    copies = np.tile(X, (COPY_COUNT, 1))
    copies += np.random.default_rng(0).normal(0, sigma, copies.shape)
    return fit_tuned(loss, copies, np.tile(y, COPY_COUNT))


def fit_robust(loss, sigma, X, y):
    if loss == "log_loss":
        return PerturbedMartingaleDROClassifier(sigma**2, 0).fit(X, y)
    options = {"quantile": QUANTILE} if loss == "quantile" else {}
    return PerturbedMartingaleDRO(sigma**2, 0, loss=loss, **options).fit(X, y)


def compute_loss(loss, model, X, y):
    if loss == "log_loss":
        return log_loss(y, model.predict_proba(X))
    metric = (
        partial(mean_pinball_loss, alpha=QUANTILE) if loss == "quantile" else mean_squared_error
    )
    return metric(y, model.predict(X))


def compare_methods(directory):
    print_header("table", "loss", "σ", "tuned", "augmented", "DRO", "time / augmented", "MB")
    for name, loss, X, y in iter_problems(directory):
        X, rng = scale(X.astype(float)), np.random.default_rng(1)
        for sigma in SIGMAS:
            fits = [partial(fit_tuned, loss)]
            fits += [partial(fit, loss, sigma) for fit in (fit_augmented, fit_robust)]
            results = []
            for train, test in ShuffleSplit(
                SPLIT_COUNT, train_size=TRAIN_SIZE, random_state=0
            ).split(X):
                noisy = X[test] + rng.normal(0, sigma, X[test].shape)
                for fit in fits:
                    model, *costs = profile_call(partial(fit, X[train], y[train]))
                    results.append([compute_loss(loss, model, noisy, y[test]), *costs])
            losses, seconds, memory = np.reshape(results, (SPLIT_COUNT, 3, 3)).mean(0).T
            print_row(name, loss, sigma, *losses, seconds[2] / seconds[1], memory[2])


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    compare_methods(sys.argv[1])
