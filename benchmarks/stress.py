"""Random transport problems, beside the Gaussian map and per-column quantile mapping.

python -m benchmarks.stress [N_FITS]
"""

import sys
import warnings
from functools import partial

import numpy as np
import ot

from benchmarks.measure import print_header, print_row
from benchmarks.problems import compute_energy_distance, compute_invalid_fraction, map_quantiles
from skot import ICNNTransport

N_NEW = 1000


def make_random_problem(rng):
    """Training and new rows of both samples: repeats, ties, skew, mixed units, few rows."""
    feature_count, sizes = (
        int(2 ** rng.uniform(0, 6.5)),
        (10 ** rng.uniform(1.5, 3.3, 2)).astype(int),
    )
    scale = 10 ** (rng.uniform(-4, 4) + rng.choice([0, 1, 3]) * rng.uniform(-1, 1, feature_count))
    kinds = [
        lambda z: z,
        lambda z: np.exp(z / 2),
        lambda z: np.maximum(z, 0) ** 2,
        lambda z: z + 3 * np.sign(z),
        lambda z: 1.0 * (z > 0),
        lambda z: np.clip(np.round(z + 2), 0, 4),
    ]
    kind = rng.choice(rng.choice(len(kinds), 3), feature_count)
    scale[kind >= 4] = 1
    has_repeats = rng.random() < 0.25
    for row_count in sizes:
        law = rng.choice([rng.standard_normal, partial(rng.standard_t, 5)])
        mixing = (
            np.eye(feature_count)
            + rng.choice([0, 1])
            * rng.normal(size=(feature_count, feature_count))
            / feature_count**0.5
        )
        z = law((row_count + N_NEW, feature_count)) @ mixing + rng.choice([0, 0.5]) * rng.uniform(
            -1, 1, feature_count
        )
        z[has_repeats & (rng.random(len(z)) < 0.3)] = 0.1
        rows = np.column_stack([kinds[k](column) for k, column in zip(kind, z.T)]) * scale
        yield rows[:row_count], rows[row_count:]


def compare_methods(seed):
    """Whether skot's output is finite and possible, and three energy distances in standard
    deviations.
    """
    (X, new_X), (Z, new_Z) = make_random_problem(np.random.default_rng(seed))
    transport = ICNNTransport(random_state=seed).fit(X, X_target=Z)
    moved, back = transport.transform(new_X), transport.inverse_transform(new_Z)
    is_finite = np.isfinite(moved).all() and np.isfinite(back).all()
    possible = np.vstack([X, new_X, Z, new_Z])
    is_possible = compute_invalid_fraction(np.vstack([moved, back]), possible) == 0

    scale = np.where(Z.std(0) > 0, Z.std(0), 1)
    gaussian = (
        ot.da.LinearTransport(reg=1e-3).fit(Xs=X / scale, Xt=Z / scale).transform(new_X / scale)
    )
    candidates = moved / scale, gaussian, map_quantiles(X, Z, new_X) / scale
    return (
        is_finite,
        is_possible,
        *(compute_energy_distance(rows, new_Z / scale) for rows in candidates),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    n_fits = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    is_finite, is_possible, skot_result, *peers = np.transpose(
        [compare_methods(seed) for seed in range(n_fits)]
    )
    print_header(
        "peer",
        "fits",
        "NaN",
        "impossible",
        "clearly better",
        "clearly worse",
        "worst ratios, by seed",
    )
    for name, baseline_result in zip(["the Gaussian map", "quantile mapping"], peers):
        # Two samples of one distribution are about 0.01 apart.
        ratio = (skot_result + 0.01) / (baseline_result + 0.01)
        worst = {int(seed): round(float(ratio[seed]), 1) for seed in np.flatnonzero(ratio > 1.5)}
        print_row(
            name,
            n_fits,
            int((is_finite == 0).sum()),
            int((is_possible == 0).sum()),
            (ratio < 1 / 1.5).sum(),
            len(worst),
            worst,
        )
