"""scikit-learn's fitted trees as arrays, which no later version of it needs to read."""

from typing import Any

import numpy as np

from skot._arrays import Array


def export_trees(ensembles: list[Any]) -> dict[str, Array]:
    """Return the fields of a `Forest` that predicts the mean of these forests or boosters."""
    trees, baseline = [], 0.0
    for model in ensembles:
        if hasattr(model, "estimators_"):
            factor = 1 / (len(ensembles) * len(model.estimators_))
            for tree in (item.tree_ for item in model.estimators_):
                # These trees compare in float32, so the nearest threshold below is equivalent.
                single = tree.threshold.astype(np.float32)
                threshold = np.where(single > tree.threshold, np.nextafter(single, -np.inf), single)
                right = np.maximum(tree.children_right, 0)
                trees.append((tree.feature, threshold, right, factor * tree.value[:, :, 0]))
        else:
            baseline += model._baseline_prediction.item() / len(ensembles)
            for nodes in (item.nodes for (item,) in model._predictors):
                right = np.where(nodes["is_leaf"], 0, nodes["right"])
                value = nodes["value"][:, None] / len(ensembles)
                trees.append((nodes["feature_idx"], nodes["num_threshold"], right, value))
    feature, threshold, right, value = map(np.concatenate, zip(*trees))
    sizes = [len(tree[0]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    feature = np.maximum(feature, 0)
    return {
        "roots": roots,
        "feature": feature.astype(np.min_scalar_type(feature.max())),
        "threshold": threshold,
        "right": np.where(right > 0, right + np.repeat(roots, sizes), 0).astype(np.int32),
        "value": value,
        "baseline": np.array(baseline),
    }
