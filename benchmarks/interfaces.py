"""Every public method and function, small and large, beside a peer or a stated baseline.

python -m benchmarks.interfaces [imports] [robust] [transport] [tables] [helpers]
"""

import subprocess
import sys
import warnings
from functools import partial

import matplotlib
import numpy as np
import ot
import torch
from matplotlib.figure import Figure
from scipy.stats import ks_2samp
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeCV
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler

import skot
from benchmarks.measure import measure_min_seconds, measure_peak_mb, print_header, print_row

MANY = 1_000_000


def compare_methods(call, rows, skot_result, baseline, baseline_result):
    skot_seconds, other = (
        measure_min_seconds(skot_result, 0.2),
        measure_min_seconds(baseline_result, 0.2),
    )
    memory = (
        f"{measure_peak_mb(skot_result):.0f} / {measure_peak_mb(baseline_result):.0f}"
        if skot_seconds > 0.02
        else ""
    )
    print_row(call, f"{rows:,}", 1e3 * skot_seconds, baseline, skot_seconds / other, memory)


def compare_method(method, skot_result, baseline_result, *data, name=None):
    calls = (
        partial(getattr(skot_result, method), *data),
        partial(getattr(baseline_result, method), *data),
    )
    label = f"{name or type(skot_result).__name__}.{method}"
    compare_methods(label, len(data[0]), calls[0], type(baseline_result).__name__, calls[1])


def run_imports():
    def load(module):
        return partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)

    compare_methods(
        "import skot", 0, load("skot"), "import sklearn.linear_model", load("sklearn.linear_model")
    )


def run_robust():
    X, y = make_friedman1(MANY, 12, noise=1, random_state=0)
    labels, limits = np.digitize(y, [12, 17]), {"rho": 0.01, "epsilon": 0.12}
    dro, ridge = skot.PerturbedMartingaleDRO(**limits), Ridge()
    for n in (300, MANY):
        data = X[:n], y[:n]
        compare_method("fit", skot.MartingaleDRORegressor(0.01), ridge, *data)
        compare_method("fit", dro, ridge, *data)
        tuned = RidgeCV(np.logspace(-4, 4, 33))
        compare_method("fit", skot.PerturbedMartingaleDRO(), tuned, *data, name='rho="auto"')
        shifted = partial(skot.PerturbedMartingaleDRO().fit, *data, X_target=1.2 * X[-n:] + 0.1)
        compare_methods("fit with X_target", n, shifted, "RidgeCV", partial(tuned.fit, *data))
        compare_method("score", dro, ridge, *data)
        piped = [make_pipeline(StandardScaler(), model) for model in (dro, ridge)]
        compare_method("fit", *piped, *data)
        plain = partial(get_scorer("neg_mean_squared_error"), ridge, *data)
        for name, call in {
            "worst_case_risk": partial(skot.worst_case_risk, **limits),
            "make_robust_scorer": skot.make_robust_scorer(**limits),
        }.items():
            compare_methods(name, n, partial(call, ridge, *data), "the squared-error scorer", plain)
        worst = partial(skot.worst_case_distribution, ridge, *data, **limits)
        compare_methods(
            "worst_case_distribution", n, worst, "two copies of X", partial(np.tile, X[:n], (2, 1))
        )
    for n in (300, 100_000):
        data, rhos, epsilons = (X[:n], y[:n]), np.logspace(-5, -1, 5), [0, 0.003, 0.03, 0.3, np.inf]
        alphas = np.logspace(-2, 4, 25)
        search = GridSearchCV(dro, {"rho": rhos, "epsilon": epsilons})
        compare_method("fit", search, GridSearchCV(ridge, {"alpha": alphas}), *data)
        compare_method("fit", skot.PerturbedMartingaleDROCV(), RidgeCV(alphas, cv=5), *data)
    for n in (1, MANY):
        compare_method("predict", dro, ridge, X[:n])
    for n in (300, MANY):
        data = X[:n], y[:n] > 14
        binary, peer = skot.PerturbedMartingaleDROClassifier(1e-4), LogisticRegression()
        compare_method("fit", binary, peer, *data, name="binary classifier")
        plain = partial(get_scorer("neg_log_loss"), peer, *data)
        compare_methods(
            "worst_case_risk, binary",
            n,
            partial(skot.worst_case_risk, peer, *data, **limits),
            "the log-loss scorer",
            plain,
        )
    for n in (300, 30_000):
        data, peer = (X[:n], y[:n] > 14), LogisticRegressionCV(Cs=25)
        compare_method(
            "fit",
            skot.PerturbedMartingaleDROClassifier(),
            peer,
            *data,
            name='classifier, rho="auto"',
        )
        compare_method("fit", skot.PerturbedMartingaleDROClassifierCV(), peer, *data)
    for name, hidden, peer, large in [
        ("linear classifier", (), LogisticRegression(), 100_000),
        ("MLP classifier", (64,), MLPClassifier(64, random_state=0), 10_000),
    ]:
        skot_result = skot.PerturbedMartingaleDROClassifier(
            1e-4, hidden_layer_sizes=hidden, random_state=0
        )
        for n in (300, large):
            compare_method("fit", skot_result, peer, X[:n], labels[:n], name=name)
        for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
            for n in (1, MANY) if hasattr(peer, method) else ():
                compare_method(method, skot_result, peer, X[:n], name=name)
        layer = partial(torch.nn.Linear, 12, 64)
        compare_methods(f"{name}.to_torch", 0, skot_result.to_torch, "building nn.Linear", layer)


def run_transport():
    X, Z = (make_blobs(MANY, 6, centers=k, random_state=k)[0] for k in (3, 5))
    skot_result, peer = (
        skot.ICNNTransport(random_state=0),
        ot.da.SinkhornTransport(0.1, norm="median"),
    )
    for n in (300, 3000):
        fits = partial(skot_result.fit, X[:n], Z[:n]), partial(peer.fit, Xs=X[:n], Xt=Z[:n])
        compare_methods("ICNNTransport.fit", n, fits[0], "POT's SinkhornTransport", fits[1])
    for method, rows, key in [("transform", X, "Xs"), ("inverse_transform", Z, "Xt")]:
        for new in (rows[-1:], rows[-30_000:]):
            calls = (
                partial(getattr(skot_result, method), new),
                partial(getattr(peer, method), **{key: new}),
            )
            compare_methods(method, len(new), calls[0], "POT's SinkhornTransport", calls[1])
    density = skot.ICNNTransport(random_state=0).fit(X[:3000])
    kernel, piped = KernelDensity().fit(X[:3000]), make_pipeline(skot_result)
    for n in (1, 30_000):
        compare_method("score_samples", density, kernel, X[-n:])
        compare_methods(
            "sample",
            n,
            partial(density.sample, n),
            "transform",
            partial(skot_result.transform, X[:n]),
        )
        moved = partial(skot_result.transform, X[:n])
        for name, call in {
            "interpolate": partial(skot_result.interpolate, t=0.5),
            "potential": skot_result.potential,
            "jacobian": skot_result.jacobian,
            "log_det_jacobian": skot_result.log_det_jacobian,
            "score": partial(skot_result.score, X_target=Z[:n]),
            "make_transport_scorer": partial(skot.make_transport_scorer(Z[:n]), skot_result),
        }.items():
            compare_methods(name, n, partial(call, X[:n]), "transform", moved)
    module, rows = skot_result.to_torch(), torch.tensor(X)

    def split_into_batches():
        return torch.cat([module(part) for part in rows.split(4096)])

    compare_methods(
        "Pipeline.transform",
        MANY,
        partial(piped.transform, X),
        "to_torch, batched",
        split_into_batches,
    )
    compare_methods(
        "to_torch",
        0,
        skot_result.to_torch,
        "transform, one row",
        partial(skot_result.transform, X[:1]),
    )
    compare_method(
        "get_feature_names_out", skot_result, StandardScaler().fit(X[:9]), list("abcdef")
    )


def run_tables():
    """Ties, signs and batches."""
    values, _ = make_friedman1(MANY, 6, random_state=1)
    X, Z = (
        np.c_[
            np.round(k * values[:, :2]), np.maximum(values[:, 2:4] - 1 / k, 0), values[:, 4:] ** k
        ]
        for k in (3, 4)
    )
    source, target = X[:3000], Z[-3000:]
    bare, matched, ranked = (
        skot.ICNNTransport(random_state=0, **options)
        for options in ({"match_marginals": False}, {}, {"metric": "rank"})
    )
    compare_method("fit", matched, bare, source, target, name="matched")
    compare_method("fit", ranked, bare, source, target, name="rank")
    density, quantiles = (
        skot.ICNNTransport(random_state=0).fit(source),
        QuantileTransformer(output_distribution="normal").fit(source),
    )
    batches = np.c_[X, values[:, 0] + values[:, 5] > 1]
    middle = skot.ICNNTransport(conditions=[6], target="barycenter", random_state=0)
    onto = skot.ICNNTransport(conditions=[6], random_state=0)
    compare_methods(
        "barycenter.fit",
        3000,
        partial(middle.fit, batches[:3000]),
        "onto a reference",
        partial(onto.fit, batches[:3000], target),
    )
    compare_method(
        "fit",
        skot.ICNNTransport(n_clusters=5, random_state=0),
        matched,
        source,
        target,
        name="free shares",
    )
    for n in (1, MANY):
        compare_method("transform", matched, bare, X[:n], name="matched")
        compare_method("transform", ranked, bare, X[:n], name="rank")
        compare_method("transform", density, quantiles, X[:n], name="onto the normal")
        compare_method("transform", middle, onto, batches[:n], name="barycenter")
    for n in (300, MANY):
        ks = partial(ks_2samp, X[:n], Z[:n], method="asymp")
        compare_methods(
            "compare_samples", n, partial(skot.compare_samples, X[:n], Z[:n]), "KS tests alone", ks
        )


def run_helpers():
    for n in (100, MANY):
        for name in skot.datasets.__all__:
            compare_methods(
                name,
                n,
                partial(getattr(skot.datasets, name), n),
                "make_blobs",
                partial(make_blobs, n),
            )
    X, Z = skot.datasets.make_checkerboard(1000, random_state=0)
    mapped, search = skot.ICNNTransport().fit(X, Z), skot.PerturbedMartingaleDROCV().fit(X, Z[:, 0])

    def draw_rows(draw):
        figure = Figure()
        draw(ax=figure.subplots())
        figure.draw_without_rendering()

    scatter = partial(draw_rows, lambda ax: ax.scatter(*X.T))
    for name, method, arguments, options in [
        ("TransportDisplay", "from_estimator", (mapped, X, Z), {}),
        ("LimitSearchDisplay", "from_search", (search,), {}),
        ("RiskCurveDisplay", "from_estimators", ({"a": search}, X, Z[:, 0]), {"sizes": range(9)}),
    ]:
        draw = partial(getattr(getattr(skot.plot, name), method), *arguments, **options)
        compare_methods(name, len(X), partial(draw_rows, draw), "a scatter plot", scatter)


if __name__ == "__main__":
    matplotlib.use("agg")
    warnings.filterwarnings("ignore", module="ot|sklearn")  # the peers' convergence warnings
    print_header("call", "rows", "ms", "baseline", "time / baseline's", "MB / baseline's")
    for part in sys.argv[1:] or ["imports", "robust", "transport", "tables", "helpers"]:
        globals()[f"run_{part}"]()
