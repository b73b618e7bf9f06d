"""From format 1, which spread a model over several attributes, to format 2."""

from functools import partial

import numpy as np

from skot._saved.records import State, Stored, make_record, make_tensor_record

_KEYS = {
    "linear model": "coef intercept",
    "network model": "layers module scaling origin",
    "layer": "weight bias",
    "scaling": "centre scale level unit",
    "map": "encoder gradient source target matching landing",
    "encoder": "columns combinations",
    "pairing": "source_serves served",
    "scoring": "pairing term shares",
    "term": "conjugates conditions weight",
    "column maps": "columns curves choice split_ties",
    "gradient": "frame potential",
    "frame": "source target squared_units deviation",
    "side": "mean trend basis correction",
    "potential": "layers distances out curvature tilt steering centre stretch",
    "units": "linear quadratic bias between arity",
    "distances": "centres softness power metric to_last to_output",
    "steering": "weight bias read_out",
    "parameters": "layers centres log_softness log_to_last log_to_output out factor log_diagonal "
    "tilt steering raw",
    "unit parameters": "linear quadratic bias between log_sharpness",
}
_make_record = partial(make_record, _KEYS)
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


def migrate(classes: set[str], state: State) -> State:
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
        _migrate_map(state)
    return state


def _migrate_map(state: State) -> None:
    old, layout, term = state.pop("_map_"), state["_layout_"], state.pop("_target_term_")
    frame = old["frame"]
    source, target = (
        _make_record(
            "side",
            *map(make_tensor_record, (side["mean"][:, None], side["trend"].T, side["basis"])),
            None,
        )
        for side in (frame["source"], frame["target"])
    )
    frame = _make_record(
        "frame",
        source,
        target,
        make_tensor_record([frame["unit"] ** 2]),
        make_tensor_record(frame["deviation"]),
    )
    gradient = _make_record("gradient", frame, _migrate_potential(old["potential"]))
    encoder = _make_record("encoder", old["encoder"], np.zeros(0, int))
    unchanged = _make_record("column maps", [], [], make_tensor_record([0]), False)
    state["_model_"] = _make_record("map", encoder, gradient, *[unchanged] * 4)

    networks = old["parameters"]
    raw = networks is not None and len(networks) == 2
    state["_networks_"] = networks and [_migrate_parameters(item, raw) for item in networks]
    state["_layout_"] = {"kind": "layout"} | layout
    # It did not record which sample was broadcast, so either may.
    pairing = _make_record("pairing", True, list(range(len(layout["positions"]))))
    term = _make_record("term", term["values"], term["conditions"], term["weight"])
    state["_scoring_"] = _make_record("scoring", pairing, term, None)
    state["metric_"], state["matched_columns_"] = "euclidean", np.zeros(0, int)


def _migrate_potential(G: State) -> State:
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
    parts = map(make_tensor_record, (np.zeros((1, feature_count)), one, one, G["metric"][:, None]))
    distances = _make_record(
        "distances", *parts, _make_transposed_record(G["radial"]), make_tensor_record(0 * one)
    )
    conditioning = _migrate_conditioning(G["steering"]) if G["steering"] else None
    out, linear_coef = (
        make_tensor_record(G["out"][:, None]),
        make_tensor_record(G["tilt"][:, None]),
    )
    return _make_record(
        "potential",
        layers,
        distances,
        out,
        make_tensor_record(G["curvature"]),
        linear_coef,
        conditioning,
        None,
        None,
    )


def _migrate_parameters(p: State, raw: bool) -> State:
    widths = [len(value) for name, value in p.items() if name.startswith("bias")]
    feature_count, layers = len(p["tilt"]), []
    for k, n_units in enumerate(widths):
        bias = p[f"bias{k}"] - (np.exp(p["radial"]) / feature_count if k == len(widths) - 1 else 0)
        between = p[f"between{k}"] if k else np.zeros((0, n_units), np.float32)
        weights = map(_make_transposed_record, (p[f"linear{k}"], p[f"quadratic{k}"], bias))
        sharpness = make_tensor_record(p[f"sharpness{k}"][:, None])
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
        conditioning = _migrate_conditioning([p["steer"], p["steer_bias"], p["read_out"]])
    distances = (
        make_tensor_record(zero.repeat(feature_count, 1)),
        make_tensor_record(zero),
        to_last,
        make_tensor_record(zero + _DISABLED_LOG_WEIGHT),
    )
    rest = map(
        make_tensor_record, (p["out"][:, None], p["factor"], p["diagonal"], p["tilt"][:, None])
    )
    return _make_record("parameters", layers, *distances, *rest, conditioning, raw)


def _migrate_conditioning(arrays: list[Stored]) -> State:
    return _make_record("steering", *map(_make_transposed_record, arrays))


def _make_transposed_record(weights: Stored) -> State:
    return make_tensor_record(np.atleast_2d(weights).T.copy())
