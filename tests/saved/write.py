"""Save a small model of each kind, with its outputs: `python -m tests.saved.write`.

Run it once for each new format. The files of earlier formats never change.
"""

import pickle
from pathlib import Path

import numpy as np

import skot
from skot._saved import FORMAT_VERSION

SAVED_DIRECTORY = Path(__file__).parent


def make_training_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 2))
    return X, X @ [1, -2] + rng.normal(size=80), rng.exponential(size=(80, 2)) ** 2


def iter_fitted_models():
    """Each model's name, the model, some rows, and the methods to call on them."""
    X, y, Z = make_training_data()
    table = np.column_stack([X, np.resize([0.0, 1.0], 80), np.resize(list("aabb"), 80).astype("O")])
    small = {"hidden_layer_sizes": (4, 3), "max_iter": 40, "random_state": 0}
    maps = ["transform", "inverse_transform", "potential", "jacobian", "score"]
    for name, model, rows, target, methods in [
        ("ridge", skot.MartingaleDRORegressor(), X, y, ["predict"]),
        ("cvxpy", skot.PerturbedMartingaleDRO(solver="cvxpy"), X, y, ["predict"]),
        ("cv", skot.PerturbedMartingaleDROCV(), X, y, ["predict"]),
        ("mlp", skot.PerturbedMartingaleDRO(0.01, 0, **small), X, y, ["predict"]),
        ("logistic", skot.PerturbedMartingaleDROClassifier(), X, y > 0, ["predict_proba"]),
        ("network", skot.PerturbedMartingaleDROClassifier(0, **small), X, y > 0, ["predict_proba"]),
        ("minimax", skot.ICNNTransport(solver="minimax", **small), X, Z, maps),
        ("density", skot.ICNNTransport(**small), Z, None, [*maps, "score_samples"]),
        ("conditional", skot.ICNNTransport(conditions=[2, 3], **small), table, Z, maps[2:]),
    ]:
        yield name, model.fit(rows, target), rows[:8], methods

    tied, labels = np.column_stack([Z[:, 0], Z[:, 1] > 1]), np.digitize(y, [-1, 1])
    batches = np.vstack([np.c_[Z, Z[:, 0] > 1, table[:, 3]]] * 2).astype("O")
    batches[80:, :2] += X
    middle = {"target": "barycenter", "metric": "rank", "conditions": [3]}
    for name, model, rows, target, options, methods in [
        (
            "matched",
            skot.ICNNTransport(metric="standardized", **small),
            tied,
            tied**2 + X**2 * [1, 0],
            {},
            maps,
        ),
        ("barycenter", skot.ICNNTransport(**middle, **small), batches, None, {}, maps),
        ("shares", skot.ICNNTransport(n_clusters=2, **small), X, Z, {}, maps),
        ("warm_map", skot.ICNNTransport(warm_start=True, **small), X, Z, {}, maps),
        ("threat", skot.PerturbedMartingaleDRO(), X, y, {"X_target": X + [2, 1]}, ["predict"]),
        (
            "classifier_cv",
            skot.PerturbedMartingaleDROClassifierCV(),
            X,
            labels,
            {},
            ["predict_proba"],
        ),
    ]:
        yield name, model.fit(rows, target, **options), rows[:8], methods

    proportions = np.abs(X) / np.abs(X).sum(1, keepdims=True)
    survey = np.c_[
        np.where(X[:, 0] > 1, np.nan, X[:, 1]),
        proportions,
        np.round(3 * y),
        np.array(list("abc"), object)[labels],
    ]
    regressor = skot.TransportRegressor(transport=skot.ICNNTransport(**small), cv=2, random_state=0)
    for name, model, rows, target, methods in [
        ("survey", skot.ICNNTransport(**small), survey, None, ["transform", "score_samples"]),
        ("ties", skot.ICNNTransport(**small), np.maximum(X - 0.5, 0), Z, maps),
        ("quantile", skot.PerturbedMartingaleDRO(loss="quantile", quantile=0.8), X, y, ["predict"]),
        (
            "regressor",
            regressor,
            survey[:, [0, 4]],
            np.c_[Z[:, 0], labels],
            ["predict", "predict_interval"],
        ),
    ]:
        yield name, model.fit(rows, target), rows[:8], methods

    wide = np.random.default_rng(1).poisson(np.exp(X[:40, :1] - 1), (40, 130)) * 1.0
    model = skot.ICNNTransport(**small).fit(wide, X_target=np.sqrt(wide[::-1]))
    yield "wide", model, wide[:2], ["transform", "inverse_transform", "potential"]


if __name__ == "__main__":
    directory = SAVED_DIRECTORY / f"format_{FORMAT_VERSION}"
    directory.mkdir()
    for name, model, rows, methods in iter_fitted_models():
        outputs = {method: getattr(model, method)(rows) for method in methods}
        (directory / f"{name}.pkl").write_bytes(pickle.dumps((model, rows, outputs), protocol=4))
