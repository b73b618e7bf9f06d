"""ICNNTransport on real tables, beside the tools that their fields use.

python -m benchmarks.tables {values,climate,density,pipeline,wide} DIRECTORY
python -m benchmarks.tables pairs DIRECTORY CYTOMETRY_DIRECTORY
"""

import sys
from functools import partial

import numpy as np
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler

from benchmarks.measure import print_header, print_row, profile_call, time_call
from benchmarks.pairs import compare_pairs
from benchmarks.peers import run_peer
from benchmarks.problems import (
    compute_energy_distance,
    compute_invalid_fraction,
    load_table,
    map_quantiles,
)
from skot import ICNNTransport

TABLES = "saheart", "prostate", "heart", "vowel", "wine", "adult", "cell_lines", "spam"


def run_values(directory):
    """Each table's rows are split by their label, or by batch, into a source and a target."""
    print_header("table", "matched", "impossible: transform", "inverse", "sample", "worst KS", "s")
    for name in TABLES:
        data = load_table(directory, name)
        X = data["X"].astype(float)
        first = (
            data["batch"] == "half"
            if name == "cell_lines"
            else data["y"] > np.quantile(data["y"], 0.4, method="lower")
        )
        first = first if first.any() else data["y"] == data["y"].max()
        source, target = (np.random.default_rng(0).permutation(X[rows]) for rows in (first, ~first))
        transport, elapsed = time_call(
            partial(ICNNTransport(random_state=0).fit, source[::2], target[::2])
        )
        moved, back = transport.transform(source[1::2]), transport.inverse_transform(target[1::2])
        draws = ICNNTransport(random_state=0).fit(X).sample(5000, random_state=0)
        print_row(
            name,
            f"{len(transport.matched_columns_)} of {X.shape[1]}",
            *(compute_invalid_fraction(rows, X) for rows in (moved, back, draws)),
            max(stats.ks_2samp(moved, target[1::2], method="asymp").statistic),
            elapsed,
        )


def run_pairs(*arguments):
    compare_pairs(*arguments)


def run_climate(directory):
    data = load_table(directory, "cccma")
    source, target, new, truth = (data[key] for key in ("gcm_c", "rcm_c", "gcm_p", "rcm_p"))

    def compute_metrics(moved):
        scale = target.std(0)
        gaps = np.abs(stats.spearmanr(moved).statistic - stats.spearmanr(truth).statistic)
        return [
            compute_energy_distance(moved[::2] / scale, truth[::2] / scale),
            gaps[np.triu_indices_from(gaps, 1)].mean(),
            max(stats.ks_2samp(moved, truth, method="asymp").statistic),
            100 * (moved[:, 0] < 0).mean(),
            100 * (moved[:, 0] < 0.05).mean(),
        ]

    print_header(
        "method",
        "energy distance",
        "rank correlations",
        "worst KS",
        "negative rain, %",
        "dry days, %",
        "s",
    )
    print_row("the truth", *compute_metrics(truth), "")
    print_row("quantile mapping", *compute_metrics(map_quantiles(source, target, new)), "")
    for metric in ("euclidean", "standardized", "rank"):
        runs = [
            time_call(partial(ICNNTransport(metric=metric, random_state=s).fit, source, target))
            for s in range(3)
        ]
        mean = np.mean([compute_metrics(transport.transform(new)) for transport, _ in runs], axis=0)
        print_row(f"skot, {metric}", *mean, max(elapsed for _, elapsed in runs))
    for n_iter in (30, 100):
        result = run_peer("mbcn", source=source, target=target, new=new, n_iter=n_iter)
        mean = np.mean([compute_metrics(moved) for moved in result["moved"]], axis=0)
        print_row(f"xsdba's MBCn, {n_iter} rotations", *mean, float(result["seconds"]))


def jitter_rows(X, rng):
    """Spread each value evenly over its column's rounding."""
    steps = [np.diff(np.unique(column)).min() for column in X.T]
    return X + steps * rng.uniform(-0.5, 0.5, X.shape)


def run_density(directory):
    print_header(
        "table",
        "rows",
        "skot",
        "GaussianMixture",
        "KernelDensity",
        "gain, nats",
        "skot, s",
        "peers, s",
    )
    searches = [
        GridSearchCV(
            GaussianMixture(n_init=2, max_iter=500, random_state=0),
            {"n_components": [1, 2, 3, 5, 8, 12, 20, 32], "reg_covar": [1e-6, 1e-4, 1e-2, 0.1]},
            cv=3,
        ),
        GridSearchCV(KernelDensity(), {"bandwidth": np.geomspace(0.05, 1.5, 12)}, cv=3),
    ]
    for name in (*TABLES[:-1], "cccma"):
        rng = np.random.default_rng(0)
        X = load_table(directory, name)["rcm_c" if name == "cccma" else "X"].astype(float)
        X = rng.permutation(jitter_rows(X, rng))[:3000]
        results = []
        for train, test in list(KFold(5).split(X))[: 5 if len(X) < 1000 else 2]:
            skot_result, skot_seconds = time_call(
                partial(ICNNTransport(random_state=0).fit, X[train])
            )
            scaler = StandardScaler().fit(X[train])
            known, new = scaler.transform(X[train]), scaler.transform(X[test])
            peers, baseline_seconds = time_call(
                lambda known=known: [search.fit(known) for search in searches]
            )
            baseline_result = [
                p.best_estimator_.score_samples(new).mean() - np.log(scaler.scale_).sum()
                for p in peers
            ]
            results.append(
                [skot_result.score(X[test]), *baseline_result, skot_seconds, baseline_seconds]
            )
        *scores, skot_seconds, baseline_seconds = np.mean(results, axis=0)
        print_row(
            name,
            len(X),
            *(f"{s:.2f}" for s in (*scores, scores[0] - max(scores[1:]))),
            skot_seconds,
            baseline_seconds,
        )


def run_pipeline(directory):
    data, folds = load_table(directory, "spam"), StratifiedKFold(5, shuffle=True, random_state=0)
    print_header("step before LogisticRegression", "accuracy on spam", "s a fold")
    for name, step in {
        "StandardScaler": StandardScaler(),
        "QuantileTransformer, normal": QuantileTransformer(output_distribution="normal"),
        "QuantileTransformer, uniform": QuantileTransformer(),
        "ICNNTransport": ICNNTransport(random_state=0),
    }.items():
        model = make_pipeline(step, LogisticRegression(max_iter=5000))
        scores, elapsed = time_call(partial(cross_val_score, model, data["X"], data["y"], cv=folds))
        print_row(name, f"{scores.mean():.4f}", elapsed / 5)


def run_wide(directory):
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((30, 800))
    X, Z = (
        rng.standard_normal((n, 30)) @ loadings + rng.standard_normal((n, 800)) for n in (295, 958)
    )
    print_header("rows", "columns", "s", "MB")
    print_row(
        "295 onto 958",
        800,
        *profile_call(partial(ICNNTransport(random_state=0).fit, X, 1.5 * Z + 1))[1:],
    )


if __name__ == "__main__":
    ICNNTransport().fit(np.eye(3), X_target=np.eye(3))  # loads torch
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
