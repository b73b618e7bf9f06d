"""Whole linear fits beside Ridge and the Wasserstein DRO libraries.

python -m benchmarks.linear [dense] [cv] [text] [cvxpy] [peers]
"""

import sys
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize

from benchmarks.measure import (
    measure_min_seconds,
    measure_peak_mb,
    print_header,
    print_row,
    time_call,
)
from benchmarks.peers import run_peer
from skot import MartingaleDRORegressor, PerturbedMartingaleDRO, PerturbedMartingaleDROCV

# epsilon / √rho in each regime but ridge
REGIMES = {"Jacobian": 0.5, "between": 1.5, "Wasserstein": np.inf}
TALL = [(10_000, 20), (10_000, 100), (100_000, 50), (1_000_000, 20), (1_000_000, 100)]


def make_regression_data(row_count, feature_count, kind="noisy", seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, feature_count))
    y = X @ rng.standard_normal(feature_count) / np.sqrt(feature_count)
    y += 0 if kind == "noise-free" else 0.5 * rng.standard_normal(row_count)
    return X, np.round(y) if kind == "tied" else y


def make_models(rho):
    perturbed = [PerturbedMartingaleDRO(rho, ratio * rho**0.5) for ratio in REGIMES.values()]
    return [MartingaleDRORegressor(rho), *perturbed]


def run_dense():
    print_header("data", "Ridge, ms", "ridge", *REGIMES, "Ridge, MB", "most MB")
    others = [(100, 5), (200, 50_000), (100_000, 50, "tied"), (100_000, 50, "noise-free")]
    for shape in TALL + others:
        X, y = make_regression_data(*shape)
        ridge = partial(Ridge(alpha=0.01 * len(X)).fit, X, y)
        fits = [partial(model.fit, X, y) for model in make_models(0.01)]
        base = measure_min_seconds(ridge)
        ratios = [measure_min_seconds(fit) / base for fit in fits]
        print_row(
            shape, 1e3 * base, *ratios, measure_peak_mb(ridge), max(map(measure_peak_mb, fits))
        )


def run_cv():
    print_header("data", "Ridge, ms", "125 fits / Ridge", "GridSearchCV / Ridge", "same choice")
    grid = {"rho": np.logspace(-5, -1, 5), "epsilon": [0, 0.003, 0.03, 0.3, np.inf]}
    for shape in TALL:
        X, y = make_regression_data(*shape)
        base = measure_min_seconds(partial(Ridge().fit, X, y))
        skot_result = PerturbedMartingaleDROCV(grid["rho"], grid["epsilon"])
        ratio = measure_min_seconds(partial(skot_result.fit, X, y)) / base
        if len(X) > 100_000:
            print_row(shape, 1e3 * base, ratio, "", "")
            continue
        search, elapsed = time_call(partial(GridSearchCV(PerturbedMartingaleDRO(), grid).fit, X, y))
        same = search.best_params_ == {"rho": skot_result.rho_, "epsilon": skot_result.epsilon_}
        print_row(shape, 1e3 * base, ratio, elapsed / base, same)


def make_documents(row_count, feature_count, per_row=60):
    """Rows like TF-IDF: word frequencies follow Zipf's law, and each row has norm 1."""
    rng = np.random.default_rng(0)
    frequency = 1 / (np.arange(feature_count) + 30)
    words = rng.choice(feature_count, row_count * per_row, p=frequency / frequency.sum())
    rows = np.repeat(np.arange(row_count), per_row)
    X = normalize(
        sparse.csr_matrix((np.log(words + 30.0), (rows, words)), (row_count, feature_count))
    )
    return X, X @ rng.standard_normal(feature_count) + 0.5 * rng.standard_normal(row_count)


def run_text():
    print_header(
        "data", "N·rho", "Ridge, ms", "ridge", *REGIMES, "worst gap", "Ridge, MB", "most MB"
    )
    for shape in [(50_000, 30_000), (10_000, 100_000)]:
        X, y = make_documents(*shape)
        for alpha in (0.1, 1.0, 10.0):
            ridge, skot_result = (
                partial(Ridge(alpha, tol=1e-6).fit, X, y),
                make_models(alpha / len(y)),
            )
            base = measure_min_seconds(ridge)
            ratios = [measure_min_seconds(partial(model.fit, X, y)) / base for model in skot_result]
            gap = max(model.dual_gap_ / model.objective_ for model in skot_result)
            memory = measure_peak_mb(ridge), measure_peak_mb(partial(skot_result[1].fit, X, y))
            print_row(shape, alpha, 1e3 * base, *ratios, gap, *memory)


def run_cvxpy():
    print_header("data", "regime", "s", "time / the exact solver's", "relative gap")
    for shape in [(1000, 20), (10_000, 20)]:
        for name, ratio in REGIMES.items():
            models = [
                PerturbedMartingaleDRO(0.01, 0.1 * ratio, solver=s) for s in ("cvxpy", "exact")
            ]
            conic, exact = (
                measure_min_seconds(partial(model.fit, *make_regression_data(*shape)))
                for model in models
            )
            print_row(shape, name, conic, conic / exact, models[0].dual_gap_ / models[0].objective_)


def run_peers():
    X, y = make_regression_data(10_000, 50)
    rho = 0.01
    skot_result = PerturbedMartingaleDRO(rho, np.inf).fit(X, y)
    base, result = (
        measure_min_seconds(partial(skot_result.fit, X, y)),
        run_peer("wasserstein", X=X, y=y, rho=rho),
    )
    print_header("library", "ms", "time / skot's", "objective")
    for name, (elapsed, intercept, *coef) in {
        "skot": [base, skot_result.intercept_, *skot_result.coef_],
        **result,
    }.items():
        error = np.sqrt(np.mean((y - X @ coef - intercept) ** 2))
        print_row(
            name,
            1e3 * elapsed,
            elapsed / base,
            f"{(error + rho**0.5 * np.linalg.norm(coef)) ** 2:.12f}",
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["dense", "cv", "text", "cvxpy", "peers"]:
        globals()[f"run_{part}"]()
