"""From format 3 to format 4, whose keys are the names of the fields."""

import numpy as np

from skot._saved.records import State, Stored
from skot._saved.trees import export_trees

_RENAMED_KEYS = {
    "scaling": {"centre": "center"},
    "map": {"landing": "source_matching"},
    "pairing": {"source_serves": "source_is_broadcast", "served": "broadcast_conditions"},
    "shares": {"centres": "centers"},
    "scoring": {"shares": "proportions"},
    "gradient": {"frame": "coordinates", "potential": "G"},
    "frame": {"deviation": "std"},
    "potential": {
        "tilt": "linear_coef",
        "steering": "conditioning",
        "centre": "center",
        "stretch": "input_scale",
    },
    "distances": {"centres": "centers"},
    "parameters": {"centres": "centers", "tilt": "linear_coef", "steering": "conditioning"},
}
_ADDED_FIELDS: dict[str, State] = {
    "side": {"factors": None},
    "curves": {"has_atoms": True},
    "column maps": {"has_integers": True},
    "map": {"gap_draw_count": 0},
    "frame": {"subspace": None},
    "layout": {"mostly_zero": [False, False]},
}


def migrate(classes: set[str], state: State) -> State:
    state = {
        name: _migrate_value(value) if name[0] == name[-1] == "_" else value
        for name, value in state.items()
    }
    if "ICNNTransport" in classes and "_model_" in state:
        state["n_components_"] = len(state["_model_"]["gradient"]["coordinates"]["std"]["array"])
        if state["_patterns_"] is not None:
            state["_patterns_"] = _migrate_patterns(state["_patterns_"], state)
    return state


def _migrate_value(stored: Stored) -> Stored:
    if isinstance(stored, list):
        return [_migrate_value(item) for item in stored]
    if not isinstance(stored, dict) or "kind" not in stored:
        return stored
    renamed = _RENAMED_KEYS.get(stored["kind"], {})
    record: State = {renamed.get(key) or key: _migrate_value(item) for key, item in stored.items()}
    record |= _ADDED_FIELDS.get(stored["kind"], {})
    migrate_record = {
        "layout": _migrate_layout,
        "features": _migrate_features,
        "outputs": _migrate_outputs,
        "blend": _migrate_blend,
        "scale": _migrate_scale,
    }.get(stored["kind"])
    return record if migrate_record is None else migrate_record(record)


def _migrate_features(features: State) -> State:
    return features | {"columns": None, "label_means": [None] * len(features["layout"]["labels"])}


def _migrate_outputs(outputs: State) -> State:
    return outputs | {"mean_quantiles": [None] * len(outputs["unit"])}


def _migrate_blend(blend: State) -> State:
    """It held scikit-learn's models of each fold, whose predictions were averaged."""
    lines = [np.c_[np.atleast_2d(model.coef_), model.intercept_].T for model in blend["linear"]]
    forest, boosters = _make_forest(blend.pop("forests")), map(_make_forest, blend["boosters"])
    return blend | {"linear": np.mean(lines, 0), "forest": forest, "boosters": list(boosters)}


def _migrate_scale(scale: State) -> State:
    return scale | {"forests": list(map(_make_forest, scale["forests"]))}


def _make_forest(ensembles: list[Stored]) -> State:
    return {"kind": "forest"} | export_trees(ensembles)


def _migrate_layout(layout: State) -> State:
    """It named each column's kind of dtype, with "" for strings and objects."""
    positions, kinds, types = layout["positions"], layout.pop("kinds"), []
    movable = [j for j in range(layout["n_features"]) if j not in positions]
    labels = {movable[index]: keys for index, keys in layout["labels"].items()}
    labels |= {j: keys for j, keys in zip(positions, layout["levels"]) if isinstance(keys, list)}
    for j, kind in enumerate(kinds):
        categories = labels.get(j, [])
        if kind != "ordered":
            categories = sorted(categories, key=lambda key: (isinstance(key, str), key))
        types.append(
            {
                "kind": "column type",
                "content": kind or ("label" if j in labels else "float"),
                "dtype": "",
                "pandas_dtype": "",
                "time_zone": None,
                "time_unit": "us",
                "categories": categories,
                "decimals": None,
            }
        )
    return layout | {"types": types}


def _migrate_patterns(patterns: State, state: State) -> State:
    """It listed the patterns of missing cells. Regress each indicator on those before it."""
    from sklearn.linear_model import LogisticRegression

    is_missing, weight, layout = patterns.pop("is_missing"), patterns["weight"], state["_layout_"]
    if not is_missing.size:
        return patterns | {"missingness": None}
    knots = state["_model_"]["encoder"]["columns"]
    sizes = [item if isinstance(item, int) else len(item["array"]) for item in knots]
    feature_count = sum(
        size if isinstance(item, int) else (size + 1) * (size > 1)
        for item, size in zip(knots, sizes)
    )
    one_hot = np.stack([~is_missing, is_missing], 2).reshape(len(weight), -1)
    inputs = np.c_[np.zeros((len(weight), feature_count + 1)), one_hot]
    coefs = []
    for k, column in enumerate(is_missing.T):
        # Each row comes with both outcomes, so that a constant indicator has a finite logit.
        known = np.tile(inputs[:, : feature_count + 1 + 2 * k], (2, 1))
        mass = np.r_[1e4 * weight, 1e-3 * weight]
        regression = LogisticRegression(max_iter=1000).fit(known, np.r_[column, ~column], mass)
        logit = np.r_[regression.coef_[0, 1:], regression.intercept_]
        coefs.append(np.c_[0 * logit, logit])
    column_count = layout["n_features"] - len(layout["positions"])
    missingness = {
        "kind": "nominal",
        "columns": list(range(column_count, column_count + len(coefs))),
        "knots": [np.zeros(0)] * (column_count + len(coefs)),
        "center": np.zeros(feature_count + 2 * len(coefs)),
        "coefs": coefs,
        "log_floor": 0.0,
    }
    return patterns | {"missingness": missingness}
