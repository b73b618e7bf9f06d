"""Four ways to use a map when a classifier meets new rows.

python -m benchmarks.adaptation DIRECTORY_OF_TABLES DIRECTORY_OF_CYTOMETRY
"""

import sys
import warnings

import numpy as np
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from benchmarks import problems
from benchmarks.measure import print_header, print_row
from skot import ICNNTransport

MAX_ROWS = 3000


def iter_domains(tables, cytometry):
    """Pairs of labelled samples."""
    (digits, digit), (pixels, label) = load_digits(return_X_y=True), problems.load_images("MNIST")
    small = zoom(
        pixels.reshape(-1, 28, 28)[:, 4:24, 4:24],
        (1, 0.4, 0.4),
        order=1,
        grid_mode=True,
        mode="nearest",
    )
    yield "8 × 8 digits", (digits / 16, digit), "MNIST, shrunk", (small.reshape(-1, 64), label)
    for name, threshold, parts in [
        ("wine", 5, ("red wine", "white wine")),
        ("heart", 0, ("one hospital", "three others")),
    ]:
        data = problems.load_table(tables, name)
        X, y, first = (
            scale(data["X"].astype(float)),
            data["y"] > threshold,
            data["group"] == np.unique(data["group"])[0],
        )
        yield parts[0], (X[first], y[first]), parts[1], (X[~first], y[~first])
    first, second = problems.load_cytometry(cytometry)
    yield "patient 1369", first, "patient 1228", second


def compute_accuracies(known, new, rng):
    (X, y), (Z, truth) = (
        (rows[subsample], labels[subsample])
        for rows, labels in (known, new)
        for subsample in [rng.permutation(len(rows))[:MAX_ROWS]]
    )
    moved = ICNNTransport(random_state=0).fit(X, X_target=Z).transform(X)
    classifier = SVC().fit(X, y)
    return [
        classifier.score(Z, truth),
        classifier.score(ICNNTransport(random_state=0).fit(Z, X_target=X).transform(Z), truth),
        SVC().fit(moved, y).score(Z, truth),
        SVC().fit(np.vstack([X, moved]), np.tile(y, 2)).score(Z, truth),
        classifier.score(
            ICNNTransport(random_state=0).fit(Z, X_target=X, target_groups=y).transform(Z), truth
        ),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_header(
        "from → to",
        "nothing",
        "move the new rows",
        "move the labelled rows",
        "train on both",
        "move the new rows, free shares",
    )
    results, rng = [], np.random.default_rng(0)
    for a, first, b, second in iter_domains(*sys.argv[1:]):
        for name, known, new in (f"{a} → {b}", first, second), (f"{b} → {a}", second, first):
            results.append(compute_accuracies(known, new, rng))
            print_row(name, *results[-1])
    print_row("mean", *np.mean(results, axis=0))
