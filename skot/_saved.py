"""The saved format: the only module that knows a stored key.

A pickle holds the estimator's parameters and public attributes, a format number, and its model
as arrays and builtins. Each typed value becomes a dict of its fields, with its kind.

To change what is stored, raise `FORMAT_VERSION` and migrate the older states on loading. So too
for a constant that a stored model depends on: the potential's strong convexity, the shape of the
conditions' features, or the hash that splits ties.
"""

import sys
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeAlias

import numpy as np

FORMAT_VERSION = 3

State: TypeAlias = dict[str, Any]  # holds the user's parameters, and so anything
Stored: TypeAlias = Any  # read from a pickle


class _Kind(NamedTuple):
    path: str  # imported only when needed, so that a linear model loads without torch
    keys: str  # one for each field, in order


_KINDS = {
    "linear model": _Kind("skot.robust.models:LinearModel", "coef intercept"),
    "network model": _Kind(
        "skot.robust.neural.modules:NetworkModel", "layers module scaling origin"
    ),
    "layer": _Kind("skot.robust.neural.modules:DenseLayer", "weight bias"),
    "scaling": _Kind("skot.robust.neural.modules:Scaling", "centre scale level unit"),
    "threat": _Kind("skot.robust.cost:LowRankCostFactor", "axes variances floor"),
    "map": _Kind(
        "skot.transport.model:TransportMap",
        "encoder gradient source target matching landing nominal",
    ),
    "layout": _Kind(
        "skot._table.layout:Layout",
        "n_features names positions levels kinds labels has_target_labels nan_columns",
    ),
    "regression": _Kind(
        "skot.regression.model:RegressionModel",
        "encoder blend estimator scale_model distribution",
    ),
    "features": _Kind("skot.regression.features:FeatureEncoder", "layout mean std nan_columns"),
    "blend": _Kind(
        "skot.regression.mean:BlendedMean",
        "linear forests boosters networks coef center scale",
    ),
    "fold networks": _Kind("skot.regression.network:FoldNetworks", "weights biases"),
    "scale": _Kind("skot.regression.distribution:ScaleModel", "line forests power unit"),
    "distribution": _Kind(
        "skot.regression.distribution:ResidualDistribution",
        "outputs density knots quantiles",
    ),
    "outputs": _Kind(
        "skot.regression.outputs:OutputModel", "maps unit bounds is_censored mean_bounds"
    ),
    "conformal scores": _Kind("skot.regression.region:ConformalScores", "region interval"),
    "nominal": _Kind(
        "skot.transport.columns.nominal:NominalModel", "columns knots center coefs log_floor"
    ),
    "patterns": _Kind("skot.transport.sampling:RowPatterns", "conditions is_missing weight"),
    "encoder": _Kind(
        "skot.transport.conditions.encoder:Encoder", "columns combinations is_exhaustive"
    ),
    "pairing": _Kind("skot.transport.conditions.pairing:Pairing", "source_serves served"),
    "shares": _Kind(
        "skot.transport.conditions.proportions:GroupProportions", "groups by_category centres scale"
    ),
    "scoring": _Kind("skot.transport.scoring:ScoringState", "pairing term shares"),
    "term": _Kind("skot.transport.scoring:TargetTerm", "conjugates conditions weight"),
    "column maps": _Kind(
        "skot.transport.columns.column_maps:ColumnMaps",
        "columns curves choice domain tied_columns tie_rule is_gaussian shifts",
    ),
    "shift": _Kind("skot.transport.columns.column_maps:LatentShift", "rows coef total direction"),
    "curves": _Kind(
        "skot.transport.columns.curves:Curves",
        "x y level pieces start stop single_precision depth",
    ),
    "gradient": _Kind("skot.transport.brenier.gradient_map:GradientMap", "frame potential"),
    "frame": _Kind(
        "skot.transport.brenier.latent_transform:LatentTransform",
        "source target squared_units deviation",
    ),
    "side": _Kind(
        "skot.transport.brenier.latent_transform:AffineTransform",
        "mean trend basis correction log_scale",
    ),
    "correction": _Kind(
        "skot.transport.brenier.latent_transform:CategoryTransform", "shift leading rest"
    ),
    "potential": _Kind(
        "skot.transport.brenier.potential:Potential",
        "layers distances out curvature tilt steering centre stretch",
    ),
    "units": _Kind(
        "skot.transport.brenier.potential:ICNNLayer", "linear quadratic bias between arity"
    ),
    "distances": _Kind(
        "skot.transport.brenier.potential:Distances",
        "centres softness power metric to_last to_output",
    ),
    "steering": _Kind(
        "skot.transport.brenier.potential:ConditioningNetwork", "weight bias read_out"
    ),
    "parameters": _Kind(
        "skot.transport.brenier.parameters:ICNNParameters",
        "layers centres log_softness log_to_last log_to_output out factor log_diagonal tilt "
        "steering raw",
    ),
    "unit parameters": _Kind(
        "skot.transport.brenier.parameters:LayerParameters",
        "linear quadratic bias between log_sharpness",
    ),
}
_KIND_OF = {kind.path: name for name, kind in _KINDS.items()}


def serialize_state(state: State) -> State:
    stored = {
        name: _serialize_value(value) if _is_model_attribute(name) else value
        for name, value in state.items()
    }
    return stored | {"_format_version": FORMAT_VERSION}


def deserialize_state(estimator: type, saved: State) -> State:
    state = dict(saved)
    version = state.pop("_format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {estimator.__name__} was saved in format {version} by a newer skot; "
            f"this one reads formats up to {FORMAT_VERSION}. Upgrade skot to load it."
        )
    classes = {base.__name__ for base in estimator.__mro__}
    for migrate in (migrate_format_1, migrate_format_2)[version - 1 :]:
        state = migrate(classes, state)
    return {
        name: _deserialize_value(value) if _is_model_attribute(name) else value
        for name, value in state.items()
    }


def _is_model_attribute(name: str) -> bool:
    """Private fitted attributes hold typed values, and the parameter `module` may need packing."""
    return name == "module" or (name.startswith("_") and name.endswith("_"))


def _serialize_value(value: object) -> Stored:
    kind = _KIND_OF.get(f"{type(value).__module__}:{type(value).__name__}")
    if kind is not None:
        parts = [getattr(value, f.name) for f in fields(value)] if is_dataclass(value) else value
        assert isinstance(parts, list | tuple)
        return _make_record(kind, *map(_serialize_value, parts))
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _make_tensor_record(value.numpy())
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
        from skot._modules import needs_packing, pack_module

        return {"kind": "module", "packed": pack_module(value)} if needs_packing(value) else value
    return value


def _deserialize_value(stored: Stored) -> object:
    if isinstance(stored, list):
        return [_deserialize_value(item) for item in stored]
    if not isinstance(stored, dict) or "kind" not in stored:
        return stored
    if stored["kind"] == "tensor":
        return resolve_name("skot._training:as_tensor")(stored["array"])
    if stored["kind"] == "module":
        return resolve_name("skot._modules:unpack_module")(stored["packed"])
    path, keys = _KINDS[stored["kind"]]
    return resolve_name(path)(*(_deserialize_value(stored[key]) for key in keys.split()))


def _make_record(kind: str, *parts: Stored) -> State:
    """An older format's record has only the leading fields, until a later migration adds more."""
    return {"kind": kind} | dict(zip(_KINDS[kind].keys.split(), parts))


def _make_tensor_record(array: Stored) -> State:
    return {"kind": "tensor", "array": np.asarray(array)}


# Format 1 spread a model over several attributes, as plain dicts.


# With the values under which a new fit does what the saved one did.
_PARAMETERS_OF_FORMAT_2: dict[str, State] = {
    "ICNNTransport": {
        "metric": "euclidean",
        "match_marginals": False,
        "keep_conditions": True,
        "n_clusters": None,
    },
    "PerturbedMartingaleDROClassifier": {"tol": "auto"},
}
_DISABLED_LOG_WEIGHT = -30.0  # the logarithm of a weight that does nothing


def migrate_format_1(classes: set[str], state: State) -> State:
    for name in classes & _PARAMETERS_OF_FORMAT_2.keys():
        state = _PARAMETERS_OF_FORMAT_2[name] | state
    if "coef_" in state:
        coef, intercept = np.atleast_2d(state.pop("coef_")), state.pop("intercept_")
        state["_model_"] = _make_record("linear model", coef, intercept + np.zeros(len(coef)))
        if "RobustRegressor" in classes:
            state["_scalar_intercept_"] = np.ndim(intercept) == 0
    if "_network_" in state:
        network = state.pop("_network_")
        layers = [_make_record("layer", *layer) for layer in network["layers"]]
        scaling = _make_record(
            "scaling", *(network[k] for k in ("centre", "scale", "level", "unit"))
        )
        if "RobustRegressor" in classes:
            state["_scalar_intercept_"] = len(network["unit"]) == 1
        state["_model_"] = _make_record("network model", layers, network["module"], scaling, None)
    if "_model_" in state:
        names = state.get("feature_names_in_")
        state["_threat_"], state["_labels_"] = None, None if names is None else names.tolist()
    if "_map_" in state:
        _migrate_format_1_map(state)
    return state


def _migrate_format_1_map(state: State) -> None:
    old, layout, term = state.pop("_map_"), state["_layout_"], state.pop("_target_term_")
    frame = old["frame"]
    source, target = (
        _make_record(
            "side",
            *map(_make_tensor_record, (side["mean"][:, None], side["trend"].T, side["basis"])),
            None,
        )
        for side in (frame["source"], frame["target"])
    )
    frame = _make_record(
        "frame",
        source,
        target,
        _make_tensor_record([frame["unit"] ** 2]),
        _make_tensor_record(frame["deviation"]),
    )
    gradient = _make_record("gradient", frame, _migrate_format_1_potential(old["potential"]))
    encoder = _make_record("encoder", old["encoder"], np.zeros(0, int))
    unchanged = _make_record("column maps", [], [], _make_tensor_record([0])) | {
        "split_ties": False
    }
    state["_model_"] = _make_record("map", encoder, gradient, *[unchanged] * 4)

    networks = old["parameters"]
    raw = networks is not None and len(networks) == 2
    state["_networks_"] = networks and [
        _migrate_format_1_parameters(item, raw) for item in networks
    ]
    state["_layout_"] = {"kind": "layout"} | layout
    # It did not record which sample was broadcast, so either may.
    pairing = _make_record("pairing", True, list(range(len(layout["positions"]))))
    term = _make_record("term", term["values"], term["conditions"], term["weight"])
    state["_scoring_"] = _make_record("scoring", pairing, term, None)
    state["metric_"], state["matched_columns_"] = "euclidean", np.zeros(0, int)


def _migrate_format_1_potential(G: State) -> State:
    """Its units were all softplus, with a column of weights each."""
    layers, widths = [], [len(bias) for bias in G["bias"]]
    between = [np.zeros((0, feature_count)) for feature_count in widths[:1]] + G["between"]
    for k, weights in enumerate(zip(G["linear"], G["quadratic"], G["bias"], between)):
        linear, quadratic, bias, below = weights
        if k == len(widths) - 1:  # a squared distance now has a softness of 1
            bias = bias - G["radial"]
        layers.append(
            _make_record(
                "units", *map(_make_transposed_record, (linear, quadratic, bias, below)), 1
            )
        )

    one, feature_count = np.ones((1, 1)), len(G["tilt"])
    parts = map(_make_tensor_record, (np.zeros((1, feature_count)), one, one, G["metric"][:, None]))
    distances = _make_record(
        "distances", *parts, _make_transposed_record(G["radial"]), _make_tensor_record(0 * one)
    )
    conditioning = _migrate_format_1_conditioning(G["steering"]) if G["steering"] else None
    out, linear_coef = (
        _make_tensor_record(G["out"][:, None]),
        _make_tensor_record(G["tilt"][:, None]),
    )
    return _make_record(
        "potential",
        layers,
        distances,
        out,
        _make_tensor_record(G["curvature"]),
        linear_coef,
        conditioning,
        None,
        None,
    )


def _migrate_format_1_parameters(p: State, raw: bool) -> State:
    widths = [len(value) for name, value in p.items() if name.startswith("bias")]
    feature_count, layers = len(p["tilt"]), []
    for k, n_units in enumerate(widths):
        bias = p[f"bias{k}"] - (np.exp(p["radial"]) / feature_count if k == len(widths) - 1 else 0)
        between = p[f"between{k}"] if k else np.zeros((0, n_units), np.float32)
        weights = map(_make_transposed_record, (p[f"linear{k}"], p[f"quadratic{k}"], bias))
        sharpness = _make_tensor_record(p[f"sharpness{k}"][:, None])
        layers.append(
            _make_record("unit parameters", *weights, _make_transposed_record(between), sharpness)
        )

    zero = np.zeros((4, 1), np.float32)  # for each of the centres, whose weights are off
    to_last = _make_transposed_record(
        np.vstack([p["radial"], _DISABLED_LOG_WEIGHT + zero * p["radial"]])
    )
    conditioning = None
    if "steer" in p:
        gates = slice(sum(widths), sum(widths) + widths[-1])
        p = p | {"read_out": p["read_out"].copy()}
        p["read_out"][:, gates] /= 6  # the scale that gates now have
        conditioning = _migrate_format_1_conditioning([p["steer"], p["steer_bias"], p["read_out"]])
    distances = (
        _make_tensor_record(zero.repeat(feature_count, 1)),
        _make_tensor_record(zero),
        to_last,
        _make_tensor_record(zero + _DISABLED_LOG_WEIGHT),
    )
    rest = map(
        _make_tensor_record, (p["out"][:, None], p["factor"], p["diagonal"], p["tilt"][:, None])
    )
    return _make_record("parameters", layers, *distances, *rest, conditioning, raw)


def _migrate_format_1_conditioning(arrays: list[Stored]) -> State:
    return _make_record("steering", *map(_make_transposed_record, arrays))


def _make_transposed_record(weights: Stored) -> State:
    return _make_tensor_record(np.atleast_2d(weights).T.copy())


def migrate_format_2(classes: set[str], state: State) -> State:
    if "RobustRegressor" in classes:
        state = {"loss": "squared_error", "quantile": 0.5} | state
    if "ICNNTransport" in classes and "_model_" in state:
        model, layout = state["_model_"] | {"nominal": None}, state["_layout_"]
        for key in "source", "target", "matching", "landing":
            model[key] = _migrate_format_2_column_maps(model[key])
        encoder = model["encoder"]
        columns = [
            knots if isinstance(knots, int) else _make_tensor_record(knots)
            for knots in encoder["columns"]
        ]
        model["encoder"] = _make_record(
            "encoder", columns, _make_tensor_record(encoder["combinations"]), True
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


def _migrate_format_2_column_maps(maps: State) -> State:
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
        "curves", *map(_make_tensor_record, arrays), max(sizes, default=0).bit_length()
    )
    domain = np.tile(np.array([-np.inf, np.inf, 0, 1])[:, None, None], (1, len(maps["columns"]), 1))
    return _make_record(
        "column maps",
        maps["columns"],
        curves,
        maps["choice"],
        _make_tensor_record(domain),
        [],
        int(maps["split_ties"]),
        False,
        [],
    )
