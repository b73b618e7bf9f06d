"""The default linear estimators on generated dirty data, beside RidgeCV and LogisticRegressionCV.

python -m benchmarks.dirty_data [PROBLEM_COUNT] [FIRST_SEED]

Problems mix outliers, weights, units, collinearity, few rows, imbalance and 2 to 30 classes. The
test rows are clean. The peers search strengths that span the spectrum, and get weights of mean 1.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy.stats import gmean
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss

from benchmarks.defaults import make_ridge_search
from benchmarks.measure import print_header, print_row, time_call
from skot import PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier

TEST_ROW_COUNT = 2000


def make_problem(seed):
    """Return the number of classes (0 for a regression), the training data and the test data."""
    rng = np.random.default_rng(seed)
    class_count = [0, 0, 2, int(np.exp(rng.uniform(np.log(3), np.log(31))))][seed % 4]
    row_count = max(int(10 ** rng.uniform(1.6, 3.1)), 8 * class_count)
    feature_count = int(2 ** rng.uniform(1.5, 6.5 if class_count < 3 else 5))
    latent = rng.standard_normal((row_count + TEST_ROW_COUNT, feature_count))
    coef = rng.standard_normal((feature_count, max(class_count, 1)))
    coef *= rng.random((feature_count, 1)) < rng.choice([0.3, 1])
    coef[0] += 0.3
    signal = latent @ coef
    signal *= 10 ** rng.uniform(-0.2, 0.6) / signal.std()
    if class_count:
        prior = rng.choice([0, 1]) * rng.standard_normal(class_count)
        y = (signal + prior + rng.gumbel(size=signal.shape)).argmax(1)
    else:
        y = signal[:, 0] + rng.standard_normal(len(signal))

    X = latent
    if rng.random() < 0.35:
        decay = np.logspace(0, -rng.uniform(1, 3), feature_count)
        X = X * decay @ np.linalg.qr(rng.standard_normal((feature_count, feature_count)))[0]
    if rng.random() < 0.35:
        X = X * 10 ** rng.uniform(-1.5, 1.5, feature_count) + rng.normal(0, 5, feature_count)
    X_train, y_train = X[:row_count].copy(), y[:row_count]
    if rng.random() < 0.3:
        cells = rng.integers(row_count, size=2), rng.integers(feature_count, size=2)
        X_train[cells] += 10 ** rng.uniform(1.5, 3) * X.std(0)[cells[1]]
    weight = (
        rng.lognormal(rng.uniform(-3, 7), 0.5, row_count)
        if rng.random() < 0.3
        else np.ones(row_count)
    )
    is_train, is_test = np.ones(row_count, bool), np.ones(TEST_ROW_COUNT, bool)
    if class_count:  # the peer's five folds need five rows of each class
        kept = np.flatnonzero(np.bincount(y_train) >= 5)
        is_train, is_test, class_count = (
            np.isin(y_train, kept),
            np.isin(y[row_count:], kept),
            len(kept),
        )
    training = X_train[is_train], y_train[is_train], weight[is_train]
    return class_count, training, (X[row_count:][is_test], y[row_count:][is_test])


def compare_losses(seed):
    """Return the number of classes, and skot's test loss and time as multiples of the peer's."""
    class_count, (X, y, weight), (X_test, y_test) = make_problem(seed)
    if class_count == 1:
        return class_count, np.nan, np.nan
    if class_count:
        values = np.linalg.svd(X - X.mean(0), compute_uv=False) ** 2
        strengths = np.geomspace(1 / values[0], 1e4 / values[values > 1e-12 * values[0]][-1], 14)
        models = (
            PerturbedMartingaleDROClassifier(),
            LogisticRegressionCV(Cs=strengths, scoring="neg_log_loss", solver="newton-cholesky"),
        )
    else:
        models = PerturbedMartingaleDRO(), make_ridge_search(X)
    losses, times = [], []
    for model, sample_weight in zip(models, (weight, weight / weight.mean())):
        times.append(time_call(partial(model.fit, X, y, sample_weight=sample_weight))[1])
        if class_count:
            losses.append(log_loss(y_test, model.predict_proba(X_test), labels=model.classes_))
        else:
            losses.append(np.mean((model.predict(X_test) - y_test) ** 2))
    return class_count, losses[0] / losses[1], times[0] / times[1]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, first = [*map(int, sys.argv[1:]), *(240, 1000)[len(sys.argv) - 1 :]]
    class_counts, ratios, times = np.transpose(
        [compare_losses(seed) for seed in range(first, first + count)]
    )
    print_header("problems", "count", "loss / peer's", "over 1.25", "worst", "time / peer's")
    for name, rows in {
        "regression": class_counts == 0,
        "two classes": class_counts == 2,
        "3 to 30 classes": class_counts > 2,
        "all": class_counts != 1,
    }.items():
        worst = (
            f"{ratios[rows].max():.2f} (seed {first + np.flatnonzero(rows)[ratios[rows].argmax()]})"
        )
        print_row(
            name,
            rows.sum(),
            f"{gmean(ratios[rows]):.3f}",
            (ratios[rows] > 1.25).sum(),
            worst,
            gmean(times[rows]),
        )
