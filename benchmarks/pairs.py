"""Pairs of real samples: the default map beside quantile mapping, POT's maps and MBCn.

python -m benchmarks.tables pairs DIRECTORY_OF_TABLES DIRECTORY_OF_CYTOMETRY [SPLIT_COUNT]

Each method fits at most 2,500 rows a side, and maps as many held-out rows. Those and the target's
held-out rows are rounded to the training target's values, so that no method loses by its digits.
"""

import warnings
from functools import partial

import numpy as np
from sklearn.decomposition import PCA

from benchmarks.measure import print_header, print_row, profile_call
from benchmarks.peers import run_peer
from benchmarks.problems import fit_pot_maps, load_cells, load_cytometry, load_table, map_quantiles
from skot import ICNNTransport, compare_samples

MAX_ROWS = 2500


def iter_pairs(directory, cytometry):
    """Yield each pair's name, source and target. No default was tuned on the last five."""
    load = partial(load_table, directory)

    def split(values, is_target):
        return values[~is_target].astype(float), values[is_target].astype(float)

    cccma, cytof, air, households = map(load, ("cccma", "cytof", "air", "households"))
    genes, is_stimulated = load_cells(directory)
    genes = genes.toarray()
    genes = genes[:, np.argsort(-genes.var(0))[:1000]]
    yield "cccma", cccma["gcm_c"], cccma["rcm_c"]
    yield "hipc", *(cells for cells, _ in load_cytometry(cytometry))
    yield "cytof", *split(np.arcsinh(cytof["X"] / 5), cytof["is_stimulated"] > 0)
    yield "kang, 200 genes", *split(genes[:, :200], is_stimulated)
    yield "kang, 20 components", *split(PCA(20, random_state=0).fit_transform(genes), is_stimulated)
    for name, key in ("adult", "sex"), ("wine", "group"), ("spam", "y"):
        data = load(name)
        yield name, *split(data["X"], data[key] == np.unique(data[key])[0])
    yield "air", *split(air["Y"], air["X"][:, 14] > air["X"][:, 14].mean())
    yield (
        "households",
        *split(households["Y"], households["X"][:, 6] > households["X"][:, 6].mean()),
    )

    births, heart, power, robot = map(load, ("births", "heart", "power-plant", "kin8nm"))
    concrete = load("concrete")
    yield "births, by weight", *split(births["X"], births["Y"][:, 1] < np.median(births["Y"][:, 1]))
    yield "heart, by disease", *split(heart["X"], heart["y"] > 0)
    for name, data in ("power-plant", power), ("kin8nm", robot), ("concrete", concrete):
        yield f"{name}, by output", *split(data["X"], data["y"] > np.median(data["y"]))


def round_to_values(rows, reference):
    rounded = np.empty(rows.shape)
    for j, column in enumerate(reference.T):
        values = np.unique(column)
        rounded[:, j] = values[np.searchsorted((values[1:] + values[:-1]) / 2, rows[:, j])]
    return rounded


def map_with_skot(X, Z, new):
    return ICNNTransport(random_state=0).fit(X, X_target=Z).transform(new)


def measure_split(source, target, seed):
    """Return each method's AUC, energy distance, displacement, seconds and MB."""
    rng = np.random.default_rng(seed)
    source, target = rng.permutation(source), rng.permutation(target)
    count = min(MAX_ROWS, int(0.6 * min(len(source), len(target))))
    (X, new), (Z, expected) = (np.split(rows[: 2 * count], [count]) for rows in (source, target))
    std, expected = np.r_[X, Z].std(0) + 1e-12, round_to_values(expected, Z)

    def score(moved):
        moved = round_to_values(moved, Z)
        result = compare_samples(moved / std, expected / std, random_state=0)
        return result.auc, result.energy_distance, np.mean(((moved - new) / std) ** 2)

    def run(function):
        moved, *costs = profile_call(partial(function, X, Z, new))
        return [*score(moved), *costs]

    # The linear map and three entropic ones, on standardized columns.
    maps = fit_pot_maps(X / std, Z / std)
    linear, *entropic = (run(lambda *_: std * next(maps)(new / std)) for _ in range(4))
    mbcn = run_peer("mbcn_pairs", source=X, target=Z, new=new)
    return [
        run(map_quantiles),
        linear,
        min(entropic),  # the best strength on the test rows
        [*score(mbcn["moved"]), mbcn["seconds"], np.nan],
        run(map_with_skot),
    ]


def compare_pairs(directory, cytometry, split_count=2):
    methods = "quantiles", "POT linear", "POT Sinkhorn", "MBCn", "skot"
    print_header("AUC; energy distance; displacement; s", *methods, "skot, MB")
    results = []
    for name, source, target in iter_pairs(directory, cytometry):
        with warnings.catch_warnings(action="ignore"):
            splits = [measure_split(source, target, seed) for seed in range(int(split_count))]
        results.append(table := np.mean(splits, 0))
        cells = ("{:.3f}; {:.2g}; {:.2g}; {:.2g}".format(*row) for row in table)
        print_row(name, *cells, table[-1, -1])
    for name, part in ("first ten", results[:10]), ("last five", results[10:]):
        print_row(f"mean AUC, {name}", *np.mean(part, 0)[:, 0], "")
