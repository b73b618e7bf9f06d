"""Twelve kinds of known map, through the public interface alone, so that any release can run it.

PYTHONPATH=RELEASE python benchmarks/known_maps.py [SEED_COUNT] [ROW_COUNT]
"""

import sys
import time
import warnings

import numpy as np
from scipy.special import softmax
from scipy.stats import ortho_group

from skot import ICNNTransport


def make_maps(seed):
    """Return each kind's dimension and map. No default was searched on the last six."""
    rng = np.random.default_rng(seed)
    R, W = ortho_group.rvs(10, random_state=seed), rng.normal(size=(12, 6)) / 6**0.5
    S = ortho_group.rvs(5, random_state=seed)

    def compute_norms(X):
        return np.linalg.norm(X, axis=1, keepdims=True)

    return {
        "rotated tanh": (10, lambda X: (0.3 * X @ R + np.tanh(3 * X @ R)) @ R.T),
        "coordinate-wise exp": (4, lambda X: np.exp(0.6 * X)),
        "log-sum-exp": (6, lambda X: 0.3 * X + 2 * softmax(2 * X @ W.T, axis=1) @ W),
        "jump": (3, lambda X: X + np.sign(X.sum(1, keepdims=True))),
        "heavy tails": (8, lambda X: X * (1 + (X**2).mean(1, keepdims=True))),
        "saturating": (3, lambda X: X / np.hypot(1, compute_norms(X))),
        "rotated cubic": (5, lambda X: (X @ S + 0.15 * (X @ S) ** 3) @ S.T),
        "ridge ramps": (6, lambda X: 0.3 * X + np.maximum(X @ W.T - 0.5, 0) @ W),
        "shell": (4, lambda X: 0.3 * X + X / compute_norms(X)),
        "rotated staircase": (
            2,
            lambda X: X + 0.3 * np.sin(3 * X @ (Q := np.array([[0.8, 0.6], [-0.6, 0.8]]))) @ Q.T,
        ),
        "soft threshold": (5, lambda X: (X @ S - 0.8 * np.clip(X @ S, -0.7, 0.7)) @ S.T),
        "fourth-power norm": (6, lambda X: 0.2 * X + X**3 / (X**4).sum(1, keepdims=True) ** 0.5),
    }


def run_maps(seed_count=3, row_count=4000):
    print("| map | D | L2-UVP | s |\n| --- | --- | --- | --- |")
    for name in make_maps(0):
        results = []
        for seed in range(seed_count):
            dimension, true_map = make_maps(seed)[name]
            X, other, new = np.random.default_rng(100 + seed).normal(size=(3, row_count, dimension))
            start = time.perf_counter()
            transport = ICNNTransport(random_state=seed).fit(X, X_target=true_map(other))
            elapsed, expected = time.perf_counter() - start, true_map(new)
            error = ((transport.transform(new) - expected) ** 2).sum(1).mean()
            results.append([100 * error / expected.var(0).sum(), elapsed])
        error, elapsed = np.mean(results, 0)
        print(f"| {name} | {dimension} | {error:.3g} | {elapsed:.1f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ICNNTransport().fit(np.eye(3), X_target=np.eye(3))  # loads torch
    run_maps(*map(int, sys.argv[1:]))
