"""Barycenters and free proportions.

python -m benchmarks.groups {barycenter,categories}
python -m benchmarks.groups {fairness,patients,cell_lines} DIRECTORY_OF_TABLES
python -m benchmarks.groups cytometry DIRECTORY
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from benchmarks import problems
from benchmarks.measure import print_header, print_row, profile_call, time_call
from benchmarks.problems import (
    compute_l2_uvp,
    compute_sliced_wasserstein,
    load_table,
    make_table,
    map_quantiles,
)
from skot import ICNNTransport

middle = partial(ICNNTransport, target="barycenter", keep_conditions=False, random_state=0)


def run_barycenter():
    """Group k is y + ∇h_k(y), where the h_k sum to zero, so that y's law is the barycenter."""
    print_header("condition", "L2-UVP", "after centring", "s", "a plain fit, s", "MB")
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    for name, group_count in [("3 groups", 3), ("5 groups", 5), ("a number", None)]:
        row_count = 4000 * (group_count or 3)
        Y, new = rng.standard_normal((2, row_count, 6))
        phase = (
            np.arange(row_count) % group_count / group_count
            if group_count
            else rng.uniform(size=row_count)
        )
        strength = np.cos(2 * np.pi * phase[:, None] + np.arange(6))
        condition = phase.astype(str) if group_count else phase

        def distort_rows(Y, strength=strength):
            return Y + (strength * (0.45 * np.tanh(2 * Y @ axes) + 1)) @ axes.T

        X, rows = (make_table(distort_rows(values), c=condition) for values in (Y, new))
        transport, elapsed, memory = profile_call(partial(middle(conditions="c").fit, X))
        plain = time_call(partial(ICNNTransport(conditions="c", random_state=0).fit, X, Y))[1]
        centered = distort_rows(new) - strength @ axes.T
        print_row(
            name,
            compute_l2_uvp(transport.transform(rows), new),
            compute_l2_uvp(centered, new),
            elapsed,
            plain,
            memory,
        )


def run_patients(directory):
    """Fit on 4,000 CyTOF cells, then ask boosted trees for the patient of 4,000 others."""
    data = load_table(directory, "cytof")
    order = np.random.default_rng(0).permutation(len(data["X"]))[:8000]
    X, patient = np.arcsinh(data["X"][order] / 5), data["patient"][order].astype(str)
    is_new = np.arange(len(X)) >= len(X) // 2
    table, by_column = make_table(X, patient=patient), X.copy()
    for label in np.unique(patient):
        own = patient == label
        by_column[own] = map_quantiles(X[own & ~is_new], X[~is_new], X[own])
    transport, elapsed = time_call(partial(middle(conditions="patient").fit, table[~is_new]))
    print_header("correction", "AUC for the patient, one against the rest")
    for name, rows in [
        ("none", X),
        ("each column's quantiles", by_column),
        (f"skot's barycenter, in {elapsed:.0f} s", transport.transform(table)),
    ]:
        trees = HistGradientBoostingClassifier(max_iter=50, random_state=0)
        scores = cross_val_score(trees, rows[is_new], patient[is_new], cv=2, scoring="roc_auc_ovr")
        print_row(name, scores.mean())


def run_categories():
    rng = np.random.default_rng(0)
    effect, label = rng.standard_normal((300, 5)), np.arange(6000) % 300
    X = make_table(rng.standard_normal((6000, 5)) + effect[label], batch=label.astype(str))
    print_header("300 categories of 20 rows", "worst mean, deviations", "s", "MB")
    for name, options, Z in [
        ("onto a reference", {"target": "auto"}, rng.standard_normal((2000, 5))),
        ("onto their barycenter", {}, None),
    ]:
        transport, *cost = profile_call(partial(middle(conditions="batch", **options).fit, X, Z))
        moved = transport.transform(X)
        means = moved.reshape(20, 300, 5).mean(0) - (moved if Z is None else Z).mean(0)
        print_row(name, np.abs(means).max(), *cost)


def repair_by_column(X, group, train, rng):
    """Quantile mapping of each group onto the pooled rows, with ties split at random."""
    repaired, spread = np.empty_like(X), X + rng.uniform(0, 1e-6, X.shape)
    for value in (0, 1):
        known = spread[train][group[train] == value]
        repaired[group == value] = map_quantiles(known, X[train], spread[group == value])
    return repaired


def run_fairness(directory):
    data, rng = load_table(directory, "adult"), np.random.default_rng(0)
    is_male = np.unique(data["sex"], return_inverse=True)[1]
    twisted = rng.standard_normal((10_000, 4))
    twisted[:, 1] = (2.0 * is_male - 1) * 0.7 * twisted[:, 0] + 0.51**0.5 * twisted[:, 1]
    print_header("data", "repair", "AUC for the group", "accuracy for y", "s")
    for name, X, y in [
        ("adult", data["X"], data["y"]),
        ("correlations", twisted, twisted[:, 0] > 0),
    ]:
        X, sex, train, test = (
            X.astype(float),
            is_male,
            slice(6000),
            slice(6000, None),
        )
        rows = make_table(X, sex=sex)
        repair, elapsed = time_call(
            partial(middle(conditions="sex", metric="rank").fit, rows[train])
        )
        for method, values, cost in [
            ("none", X, ""),
            ("each column alone", repair_by_column(X, sex, train, rng), ""),
            ("skot", repair.transform(rows), elapsed),
        ]:
            trees = partial(HistGradientBoostingClassifier, random_state=0)
            guess = trees().fit(values[train], sex[train]).predict_proba(values[test])[:, 1]
            accuracy = trees().fit(values[train], y[train]).score(values[test], y[test])
            print_row(name, method, roc_auc_score(sex[test], guess), accuracy, cost)


def run_cytometry(directory):
    rng = np.random.default_rng(0)
    patients = [
        (cells[order], kinds[order])
        for cells, kinds in problems.load_cytometry(directory)
        for order in [rng.permutation(len(kinds))]
    ]
    held, train = slice(10_000), slice(10_000, None)
    print_header("direction", "map", "accuracy", "sliced W₂ by type", "shares off by", "s")
    for name, ((X, x_type), (Z, z_type)) in {
        "1369 → 1228": patients,
        "1228 → 1369": patients[::-1],
    }.items():
        classifier = KNeighborsClassifier(15).fit(Z[train], z_type[train])
        kinds, counts = np.unique(x_type[held], return_counts=True)
        for method, options, labels in [
            ("none", None, None),
            ("plain", {}, None),
            ("target_groups", {}, z_type[train]),
            ("n_clusters=10", {"n_clusters": 10}, None),
        ]:
            moved, elapsed, off = X[held], "", ""
            if options is not None:
                transport = ICNNTransport(random_state=0, **options)
                elapsed = time_call(
                    partial(transport.fit, X[train], Z[train], target_groups=labels)
                )[1]
                moved = transport.transform(X[held])
            if labels is not None:
                off = np.abs(transport.target_shares_ - counts / counts.sum()).sum()
            by_type = [
                compute_sliced_wasserstein(moved[x_type[held] == k], Z[held][z_type[held] == k])
                for k in kinds
            ]
            accuracy = classifier.score(moved, x_type[held])
            print_row(name, method, accuracy, np.average(by_type, weights=counts), off, elapsed)


def find_neighbors(X, k=15):
    return NearestNeighbors(n_neighbors=k).fit(X).kneighbors(return_distance=False)


def run_cell_lines(directory):
    import harmonypy

    data = load_table(directory, "cell_lines")
    X, batch, kind = data["X"].astype(float), data["batch"], data["cell_type"]

    def print_report(name, moved, elapsed):
        mixing = harmonypy.compute_lisi(moved, pd.DataFrame({"batch": batch}), ["batch"]).mean()
        purity = (kind[find_neighbors(moved)] == kind[:, None]).mean()
        kept = [
            len(set(before) & set(after)) / 15
            for item in np.unique(batch)
            for before, after in zip(
                find_neighbors(X[batch == item]), find_neighbors(moved[batch == item])
            )
        ]
        print_row(name, float(mixing), f"{purity:.4f}", np.mean(kept), elapsed)

    print_header("method", "iLISI", "type purity", "neighbours kept", "s")
    print_report("none", X, "")
    harmony = partial(
        harmonypy.run_harmony, X, pd.DataFrame({"batch": batch}), ["batch"], verbose=False
    )
    harmony()
    result, elapsed = time_call(harmony)
    print_report("harmonypy", np.asarray(result.Z_corr).reshape(X.shape), elapsed)
    rows = make_table(X, batch=batch)
    for n_clusters in (None, 2, 4, 10):
        for name, target, Z in [
            ("onto one batch", "auto", X[batch == "half"]),
            ("barycenter", "barycenter", None),
        ]:
            transport = middle(conditions="batch", target=target, n_clusters=n_clusters)
            elapsed = time_call(partial(transport.fit, rows, Z))[1]
            print_report(
                f"skot, {name}, n_clusters={n_clusters}", transport.transform(rows), elapsed
            )


if __name__ == "__main__":
    ICNNTransport().fit(np.eye(3), X_target=np.eye(3))  # loads torch
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
