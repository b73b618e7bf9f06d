"""The linear classifier beside LogisticRegression.

python -m benchmarks.classifier {dense,bound}
python -m benchmarks.classifier {text,search,accuracy,attack} DIRECTORY_OF_TABLES
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy import sparse
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.preprocessing import StandardScaler, normalize, scale

from benchmarks.measure import (
    measure_min_seconds,
    measure_peak_mb,
    print_header,
    print_row,
    time_call,
)
from benchmarks.problems import load_classification_sets, load_text_messages
from skot import PerturbedMartingaleDROClassifier as Robust
from skot import PerturbedMartingaleDROClassifierCV as RobustCV
from skot import worst_case_risk

EPSILON_FACTORS = 0, 0.5, 1, 3, np.inf  # of √rho


def compare_methods(name, X, y, rho, **options):
    """The peer gets the ridge strength that has skot's gradient at skot's solution."""
    ratios, memory = [], []
    for factor in EPSILON_FACTORS:
        skot_result = Robust(rho, factor * rho**0.5).fit(X, y)
        errors = (y[:, None] == skot_result.classes_) - skot_result.predict_proba(X)
        logits = X @ skot_result.coef_.T
        linear_coef = (errors[:, -logits.shape[1] :] * logits).sum()
        peer = LogisticRegression(
            C=(skot_result.coef_**2).sum() / linear_coef, max_iter=5000, **options
        )
        fits = [partial(model.fit, X, y) for model in (skot_result, peer)]
        skot_seconds, baseline_result = map(measure_min_seconds, fits)
        ratios.append(skot_seconds / baseline_result)
        memory.append(measure_peak_mb(fits[0]))
    print_row(name, rho, *ratios, 1e3 * baseline_result, max(memory), measure_peak_mb(fits[1]))


def print_comparison_header():
    print_header(
        "data", "rho", *(f"ε = {f}·√rho" for f in EPSILON_FACTORS), "peer, ms", "MB", "peer, MB"
    )


def draw_labels(X, class_count, rng):
    logits = X @ rng.standard_normal((X.shape[1], class_count))
    return (2 * logits / logits.std() + rng.gumbel(size=logits.shape)).argmax(1)


def run_dense():
    print_comparison_header()
    rng = np.random.default_rng(0)
    shapes = [(300, 10), (3000, 30), (20_000, 100), (5000, 1000), (1_000_000, 50)]
    for class_count, shape in [
        *((2, shape) for shape in shapes),
        (10, (2000, 20)),
        (10, (50_000, 100)),
    ]:
        X = rng.standard_normal(shape)
        X += 0.5 * np.roll(X, 1, axis=1)
        compare_methods(
            f"{shape[0]:,} × {shape[1]}, {class_count} classes",
            X,
            draw_labels(X, class_count, rng),
            0.003,
        )
    for load in datasets.load_breast_cancer, datasets.load_digits:
        X, y = load(return_X_y=True)
        compare_methods(load.__name__[5:], scale(X), y, 0.003)


def run_text(directory):
    print_comparison_header()
    for rho in (1e-3, 1e-5):
        compare_methods("sms", *load_text_messages(directory), rho, tol=1e-6)
    rng = np.random.default_rng(0)
    words = (30_000 ** rng.uniform(size=(50_000, 60))).astype(np.int32) - 1
    X = sparse.csr_array((np.ones(words.size), words.ravel(), np.arange(0, words.size + 1, 60)))
    X.sum_duplicates()
    X = normalize(X * np.log(50_000 / (1 + (X > 0).sum(0))))
    compare_methods("50,000 × 30,000", X.tocsr(), draw_labels(X, 2, rng), 1e-5, tol=1e-6)
    compare_methods(
        "10,000 × 30,000, 10 classes", X[:10_000], draw_labels(X[:10_000], 10, rng), 1e-5, tol=1e-6
    )


def make_logistic_search(X, n_strengths=33):
    """LogisticRegressionCV over strengths that span the data's scales."""
    size = (X.power(2).sum() / X.shape[0]) if sparse.issparse(X) else X.var(0).sum()
    strengths = np.logspace(-3, 7, n_strengths) / size
    return LogisticRegressionCV(Cs=strengths, scoring="neg_log_loss", max_iter=1000)


def run_search(directory):
    print_header("data", "5 × 5 search / LogisticRegressionCV", "peer, s")
    for name, (X, y) in load_classification_sets(directory).items():
        X = X if sparse.issparse(X) else scale(X)
        rho = Robust().fit(X, y).rho_
        skot_result = RobustCV(rho * np.logspace(-2, 2, 5), rho**0.5 * np.array(EPSILON_FACTORS))
        baseline_result = measure_min_seconds(
            partial(LogisticRegressionCV(Cs=25, max_iter=1000).fit, X, y)
        )
        print_row(
            name,
            measure_min_seconds(partial(skot_result.fit, X, y)) / baseline_result,
            baseline_result,
        )


def run_accuracy(directory):
    print_header(
        "data",
        "splits",
        "log-loss / peer's",
        "accuracy less the peer's, points",
        "tuned, points",
        "time / peer's",
    )
    for name, (X, y) in load_classification_sets(directory).items():
        for is_scaled in [False] if sparse.issparse(X) else [True, False]:
            n_splits, results = 10 if X.shape[0] < 900 and len(set(y)) == 2 else 2, []
            for train, test in StratifiedShuffleSplit(
                n_splits, test_size=0.3, random_state=0
            ).split(X, y):
                rows = StandardScaler().fit(X[train]).transform(X) if is_scaled else X
                models = [Robust(), make_logistic_search(rows), RobustCV(scoring="neg_log_loss")]
                times = [
                    time_call(partial(model.fit, rows[train], y[train]))[1] for model in models
                ]
                losses = [log_loss(y[test], model.predict_proba(rows[test])) for model in models]
                scores = [100 * np.mean(model.predict(rows[test]) == y[test]) for model in models]
                results.append([losses, scores, times])
            losses, scores, times = np.mean(results, axis=0)
            label = name + (", standardised" if is_scaled else "")
            print_row(
                label,
                n_splits,
                losses[0] / losses[1],
                scores[0] - scores[1],
                scores[2] - scores[1],
                times[0] / times[1],
            )


def compute_attacked_accuracy(model, X, y, radius):
    """Exact for a linear model: a row is safe if it is further than this from every boundary."""
    coef, logits = model.coef_, model.decision_function(X)
    if len(coef) == 1:
        coef, logits = np.vstack([0 * coef, coef]), np.c_[0 * logits, logits]
    label = np.searchsorted(model.classes_, y)
    reach = radius * np.linalg.norm(coef[:, None] - coef, axis=2)[label]
    return 100 * ((logits + reach).argmax(1) == label).mean()


def run_attack(directory):
    print_header("data", "radius", "skot", "LogisticRegression, best of 25 on the test rows")
    for name, (X, y) in load_classification_sets(directory).items():
        if sparse.issparse(X):
            continue
        X, splits = (
            scale(X),
            list(StratifiedShuffleSplit(5, test_size=0.3, random_state=0).split(X, y)),
        )
        for radius in (0.25, 0.5):
            models = [
                Robust(radius**2, radius),
                *(LogisticRegression(C=C, max_iter=1000) for C in np.logspace(-4, 4, 25)),
            ]
            scores = [
                np.mean(
                    [
                        compute_attacked_accuracy(model.fit(X[a], y[a]), X[b], y[b], radius)
                        for a, b in splits
                    ]
                )
                for model in models
            ]
            print_row(name, radius, scores[0], max(scores[1:]))


def run_bound():
    print_header(
        "objective_ / the line adversary's risk", *(f"ε = {f}·√rho" for f in EPSILON_FACTORS)
    )
    for load in datasets.load_iris, datasets.load_wine, datasets.load_digits:
        X, y = load(return_X_y=True)
        X = scale(X)
        for rho in (0.003, 0.1):
            models = [Robust(rho, factor * rho**0.5).fit(X, y) for factor in EPSILON_FACTORS]
            risks = [worst_case_risk(m, X, y, rho=rho, epsilon=m.epsilon_) for m in models]
            print_row(
                f"{load.__name__[5:]}, rho = {rho}",
                *(m.objective_ / risk for m, risk in zip(models, risks)),
            )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
