"""Predict single cells' response to interferon β, beside the tools that the field uses.

python -m benchmarks.cells response DIRECTORY GENE_COUNT [PATTERN_OF_METHOD_NAMES]
python -m benchmarks.cells scaling [ROW_COUNT ...]

Each method fits 600 cells a side, and predicts the other 400. In the held-out row, a k-means
cluster stands for a cell type: no method sees its stimulated cells, and only it is predicted.
"""

import re
import sys
import warnings
from functools import partial

import numpy as np
import ot
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import euclidean_distances

from benchmarks.measure import print_header, print_row, profile_call
from benchmarks.peers import run_peer
from benchmarks.problems import load_cells, map_quantiles
from skot import ICNNTransport

COMPONENT_COUNT, SPLIT_COUNT = 30, 3


def shift_mean(X, Z, new):
    return new + Z.mean(0) - X.mean(0)


def move_components(map_rows, X, Z, new):
    """Each cell keeps its own residual, without which any such map is far worse."""
    pca = PCA(COMPONENT_COUNT, random_state=0).fit(np.r_[X, Z])
    source, target, rows = map(pca.transform, (X, Z, new))
    return np.maximum(new + (map_rows(source, target, rows) - rows) @ pca.components_, 0)


def map_with_pot(X, Z, new):
    return ot.da.LinearTransport().fit(Xs=X, Xt=Z).transform(new)


def map_with_ott(X, Z, new):
    return run_peer("cellot", source=X, target=Z, new=new)["moved"]


def map_with_skot(X, Z, new):
    X, Z, new = map(sparse.csr_array, (X, Z, new))
    return sparse.csr_array(ICNNTransport(random_state=0).fit(X, Z).transform(new)).toarray()


METHODS = {
    "mean shift": shift_mean,
    "each gene's quantiles": map_quantiles,
    "POT on components": partial(move_components, map_with_pot),
    "OTT-JAX's ICNN on components": partial(move_components, map_with_ott),
    "skot": map_with_skot,
}


def measure_errors(moved, expected):
    """Return the energy distance, and the error of the first 100 genes' correlations."""
    within = (euclidean_distances(a).sum() / (len(a) * (len(a) - 1)) for a in (moved, expected))
    first, second = (np.nan_to_num(np.corrcoef(rows[:, :100].T)) for rows in (moved, expected))
    return 2 * euclidean_distances(moved, expected).mean() - sum(within), abs(first - second).mean()


def iter_splits(values, is_stimulated):
    """Yield X, Z, new rows and their expected distribution. The last holds a cell type out."""
    for seed in range(SPLIT_COUNT):
        rng = np.random.default_rng(seed)
        X, Z = (rng.permutation(values[is_stimulated == flag]) for flag in (False, True))
        yield X[:600], Z[:600], X[600:], Z[600:]
    centered = values[:, :1000].copy()
    for rows in is_stimulated, ~is_stimulated:
        centered[rows] -= centered[rows].mean(0)
    kind = KMeans(4, n_init=5, random_state=0).fit_predict(
        PCA(10, random_state=0).fit_transform(centered)
    )
    shared = np.minimum(*(np.bincount(kind[is_stimulated == k], minlength=4) for k in (0, 1)))
    is_held_out = kind == np.argsort(shared)[-2]
    yield [values[(is_held_out == a) & (is_stimulated == b)] for a in (0, 1) for b in (0, 1)]


def run_response(directory, gene_count, pattern=""):
    values, is_stimulated = load_cells(directory)
    values = values.toarray()
    values = values[:, np.argsort(-values.var(0))[: int(gene_count)]]
    names = "energy distance", "correlations", "s", "MB", "held-out type: energy", "correlations"
    print_header(f"{values.shape[1]:,} genes", *names)
    for name in filter(partial(re.search, pattern), METHODS):
        results = []
        for *samples, expected in iter_splits(values, is_stimulated):
            moved, *costs = profile_call(partial(METHODS[name], *samples))
            results.append([*measure_errors(moved, expected), *costs])
        print_row(name, *np.mean(results[:-1], 0), *results[-1][:2])


def run_scaling(*row_counts):
    """20,000 genes, of which 5% are nonzero in a cell."""
    print_header("rows a side", "fit, s", "MB", "transform of 2,000 rows, s")
    for row_count in map(int, row_counts or (1000, 50_000)):
        rng = np.random.default_rng(0)
        indices = np.arange(0, 20_000, 20) + rng.integers(20, size=(2, row_count, 1000))
        X, Z = (
            sparse.csr_array(
                (
                    np.log1p(rng.gamma(shape, size=index.size)),
                    index.ravel(),
                    np.arange(row_count + 1) * 1000,
                ),
                (row_count, 20_000),
            )
            for shape, index in zip((1, 2), indices)
        )
        transport, *costs = profile_call(partial(ICNNTransport(random_state=0).fit, X, Z))
        print_row(row_count, *costs, profile_call(partial(transport.transform, X[:2000]))[1])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ICNNTransport().fit(np.eye(3), X_target=np.eye(3))  # loads torch
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
