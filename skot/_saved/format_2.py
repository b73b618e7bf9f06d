"""From format 2 to format 3."""

from functools import partial

import numpy as np

from skot._saved.records import State, Stored, make_record, make_tensor_record

_KEYS = {
    "encoder": "columns combinations is_exhaustive",
    "curves": "x y level pieces start stop single_precision depth",
    "column maps": "columns curves choice domain tied_columns tie_rule is_gaussian shifts",
}
_make_record = partial(make_record, _KEYS)


def migrate(classes: set[str], state: State) -> State:
    if "RobustRegressor" in classes:
        state = {"loss": "squared_error", "quantile": 0.5} | state
    if "ICNNTransport" in classes and "_model_" in state:
        model, layout = state["_model_"] | {"nominal": None}, state["_layout_"]
        for key in "source", "target", "matching", "landing":
            model[key] = _migrate_column_maps(model[key])
        encoder = model["encoder"]
        columns = [
            knots if isinstance(knots, int) else make_tensor_record(knots)
            for knots in encoder["columns"]
        ]
        model["encoder"] = _make_record(
            "encoder", columns, make_tensor_record(encoder["combinations"]), True
        )
        frame = model["gradient"]["frame"]
        sides = {key: frame[key] | {"log_scale": None} for key in ("source", "target")}
        model["gradient"] = model["gradient"] | {"frame": frame | sides}
        added = {
            "kinds": [""] * layout["n_features"],
            "labels": {},
            "has_target_labels": True,
            "nan_columns": [],
        }
        state |= {"_model_": model, "_layout_": layout | added, "_patterns_": None}
    return state


def _migrate_column_maps(maps: State) -> State:
    """Its curves were rows of padded tables, with a table for each category."""
    parts: dict[str, list[Stored]] = {
        "x": [np.empty(0)],
        "y": [np.empty(0)],
        "level": [np.empty(0)],
        "pieces": [np.empty((6, 0))],
    }
    sizes, precisions = [], []
    for curves in maps["curves"]:
        for j, row in enumerate(curves["x"]["array"]):
            size = int(np.isfinite(row).sum())
            for key in "x", "y", "level":
                parts[key].append(np.append(curves[key]["array"][j, :size], np.inf))
            parts["pieces"].append(curves["pieces"]["array"][:, j, : size + 1])
            sizes.append(size)
            precisions.append(curves["single_precision"])
    stop = np.cumsum(np.array(sizes, int) + 1) - 1
    arrays = (
        *map(np.hstack, parts.values()),
        stop - np.array(sizes, int),
        stop,
        np.array(precisions, bool),
    )
    curves = _make_record(
        "curves", *map(make_tensor_record, arrays), max(sizes, default=0).bit_length()
    )
    domain = np.tile(np.array([-np.inf, np.inf, 0, 1])[:, None, None], (1, len(maps["columns"]), 1))
    return _make_record(
        "column maps",
        maps["columns"],
        curves,
        maps["choice"],
        make_tensor_record(domain),
        [],
        int(maps["split_ties"]),
        False,
        [],
    )
