"""Synthetic tables, beside a Gaussian copula, sequential trees, and the TVAE of the package ctgan.

python -m benchmarks.synthetic DIRECTORY [PATTERN]
"""

import re
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.tree import DecisionTreeRegressor

from benchmarks.measure import print_header, print_row, profile_call
from benchmarks.problems import load_table
from skot import ICNNTransport, compare_samples

# The last two were kept out of all tuning.
TABLES = "adult", "heart", "births", "households", "wine", "saheart"


def load_rows(directory, name):
    data = load_table(directory, name)
    X = data["X"][:, :14] if name == "births" else data["X"]
    return np.c_[X, data["Y" if "Y" in data else "y"]].astype(float)


def draw_from_skot(X, count, seed):
    return ICNNTransport(random_state=seed).fit(X).sample(count, random_state=seed)


def draw_from_copula(X, count, seed):
    scores = stats.norm.ppf((stats.rankdata(X, axis=0) - 0.5) / len(X))
    normal = np.random.default_rng(seed).multivariate_normal(
        np.zeros(X.shape[1]), np.corrcoef(scores.T), count
    )
    levels = stats.norm.cdf(normal)
    return np.transpose([np.quantile(*pair, method="inverted_cdf") for pair in zip(X.T, levels.T)])


def draw_from_cart(X, count, seed):
    """As in synthpop: each column is drawn from the leaf of a tree on the columns before it."""
    rng, draws = np.random.default_rng(seed), np.empty((count, X.shape[1]))
    draws[:, 0] = rng.choice(X[:, 0], count)
    for j in range(1, X.shape[1]):
        tree = DecisionTreeRegressor(min_samples_leaf=5, random_state=seed).fit(X[:, :j], X[:, j])
        leaves, drawn = tree.apply(X[:, :j]), tree.apply(draws[:, :j])
        order = np.argsort(leaves)
        ends = (np.searchsorted(leaves[order], drawn, side) for side in ("left", "right"))
        draws[:, j] = X[order[rng.integers(*ends)], j]
    return draws


def draw_from_tvae(X, count, seed):
    from ctgan import TVAE

    table = pd.DataFrame(X).add_prefix("x")
    model = TVAE(batch_size=min(500, len(X) // 8 * 2))
    model.set_random_state(seed)
    model.fit(table, [name for name in table if table[name].nunique() <= 20])
    draws = np.clip(model.sample(count).to_numpy(float), X.min(0), X.max(0))
    return np.where(np.equal(X, X.round()).all(0), draws.round(), draws)


def measure_draws(draws, train, test, name, seed):
    """Return the discriminator's AUC, the relative distance to training rows, and the utility."""
    search = NearestNeighbors(n_neighbors=1).fit(train / train.std(0))
    drawn, held_out = (
        np.median(search.kneighbors(rows / train.std(0))[0]) for rows in (draws, test)
    )
    utility = np.nan
    if name == "adult":
        model = HistGradientBoostingClassifier(random_state=0).fit(draws[:, :-1], draws[:, -1])
        utility = roc_auc_score(test[:, -1], model.decision_function(test[:, :-1]))
    return compare_samples(draws, test, random_state=seed).auc, drawn / held_out, utility


def run_tables(directory, pattern=""):
    print_header(
        "table", "method", "discriminator AUC", "distance / held-out rows'", "income AUC", "s", "MB"
    )
    methods = {
        "skot": draw_from_skot,
        "Gaussian copula": draw_from_copula,
        "CART": draw_from_cart,
        "TVAE": draw_from_tvae,
    }
    for name in TABLES:
        for method, draw_rows in methods.items():
            if not re.search(pattern, f"{name} {method}"):
                continue
            results = []
            for seed in range(1 if method == "TVAE" else 3):
                rows = np.random.default_rng(seed).permutation(load_rows(directory, name))
                train, test = np.split(rows, [min(5000, int(0.7 * len(rows)))])
                draws, *usage = profile_call(partial(draw_rows, train, len(test), seed))
                results.append([*measure_draws(draws, train, test, name, seed), *usage])
            print_row(name, method, *np.mean(results, 0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ICNNTransport().fit(np.eye(3), X_target=np.eye(3))  # loads torch
    run_tables(*sys.argv[1:])
