"""Conditional maps: five with a known answer.

python -m benchmarks.conditions
"""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.measure import print_header, print_row, profile_call, time_call
from benchmarks.problems import compute_l2_uvp, compute_sliced_wasserstein, make_table
from skot import ICNNTransport


def fit_transport(X, Z, conditions=None):
    return ICNNTransport(conditions=conditions, random_state=0).fit(X, Z)


def draw_conditional_rows(x, a, b=0.0):
    """The gradient of a convex function of x whose size, kink and offset follow a and b."""
    a, b = np.reshape(a, (-1, 1)), np.reshape(b, (-1, 1))
    axis = np.cos(np.arange(x.shape[1]) * 2.0 + 0.5 * np.tanh(a))
    axis /= np.linalg.norm(axis, axis=1, keepdims=True)
    crease = np.tanh(2 * (x * axis).sum(1, keepdims=True) + 0.5 * b) * axis
    return 0.7 * np.exp(0.3 * np.tanh(a)) * x + 1.5 * crease + 0.5 * np.sin(a + b)


def run_continuous(rng):
    def draw_conditions(row_count, side, count):
        c = rng.standard_normal((row_count, count))
        if count == 1:
            return c + 0.5 * side
        return c @ np.linalg.cholesky([[1, 0.5 * side], [0.5 * side, 1]]).T

    for name, count in [("one condition, means differ", 1), ("two, correlations differ", 2)]:
        x, z, new = rng.standard_normal((3, 20_000, 2))
        c, d, e = (draw_conditions(20_000, side, count) for side in (-1, 1, -1))
        X, Z = np.hstack([x, c]), np.hstack([draw_conditional_rows(z, *d.T), d])
        transport, elapsed, memory = profile_call(
            partial(fit_transport, X, Z, list(range(2, 2 + count)))
        )
        error = compute_l2_uvp(
            transport.transform(np.hstack([new, e]))[:, :2], draw_conditional_rows(new, *e.T)
        )
        print_row(name, error, "", elapsed, "", memory)


def run_categories(rng):
    effect, label = rng.standard_normal((20, 2)), np.arange(6000) % 20
    x, z, new = rng.standard_normal((3, 6000, 8))
    z, truth, kind = (
        draw_conditional_rows(z, *effect[label].T),
        draw_conditional_rows(new, *effect[label].T),
        label.astype(str),
    )
    transport, elapsed, memory = profile_call(
        partial(fit_transport, make_table(x, kind=kind), make_table(z, kind=kind), "kind")
    )
    separate, baseline_seconds = time_call(
        lambda: [fit_transport(x[k::20], z[k::20]) for k in range(20)]
    )
    baseline_result = np.stack([item.transform(new[k::20]) for k, item in enumerate(separate)], 1)
    skot_result = transport.transform(make_table(new, kind=kind))[:, :8]
    print_row(
        "20 categories",
        compute_l2_uvp(skot_result, truth),
        compute_l2_uvp(baseline_result.reshape(-1, 8), truth),
        elapsed,
        baseline_seconds,
        memory,
    )


def run_doses(rng):
    controls, new = rng.standard_normal((2, 3000, 4))
    dose = 1.0 + np.arange(8000) % 4
    treated = make_table(
        draw_conditional_rows(rng.standard_normal((8000, 4)), dose - 2.5), dose=dose
    )
    transport, elapsed, memory = profile_call(
        partial(fit_transport, make_table(controls, dose=0.0), treated, "dose")
    )

    def compute_error(asked, true):
        return compute_l2_uvp(
            transport.transform(make_table(new, dose=asked))[:, :4],
            draw_conditional_rows(new, true - 2.5),
        )

    between = (1.5, 2.5, 3.5)
    nearest = np.mean([min(compute_error(d - 0.5, d), compute_error(d + 0.5, d)) for d in between])
    print_row(
        "doses between",
        np.mean([compute_error(d, d) for d in between]),
        nearest,
        elapsed,
        "",
        memory,
    )


def run_batches(rng):
    def draw_reference(row_count):
        return rng.standard_normal((row_count, 4)) + 2 * rng.integers(2, size=(row_count, 1))

    Z, new_Z, effects = (
        draw_reference(4000),
        draw_reference(20_000),
        {"a": -1.5, "b": 0.3, "c": 1.5},
    )
    samples = {name: draw_conditional_rows(draw_reference(3000), a) for name, a in effects.items()}
    X = pd.concat([make_table(x, batch=name) for name, x in samples.items()])
    transport, elapsed, memory = profile_call(
        partial(fit_transport, X, make_table(Z, batch="reference"), "batch")
    )
    for name, a in effects.items():
        new = draw_conditional_rows(draw_reference(20_000), a)
        separate, baseline_seconds = time_call(partial(fit_transport, samples[name], Z))
        skot_result = transport.transform(make_table(new, batch=name))[:, :4].astype(float)
        distances = (
            compute_sliced_wasserstein(skot_result, new_Z),
            compute_sliced_wasserstein(separate.transform(new), new_Z),
        )
        print_row(f"batch {name}, sliced W₂", *distances, elapsed, baseline_seconds, memory)


if __name__ == "__main__":
    fit_transport(np.eye(3), np.eye(3))  # loads torch
    print_header("problem", "error", "baseline's error", "s", "baseline, s", "MB")
    for problem in (run_continuous, run_categories, run_doses, run_batches):
        problem(np.random.default_rng(0))
