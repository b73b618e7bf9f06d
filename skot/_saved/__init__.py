"""The saved format.

A pickle holds the estimator's parameters and public attributes, a format number, and its model
as arrays and builtins. Each typed value becomes a dict of its fields by name, with its kind.

To add, remove or rename a field, raise `FORMAT_VERSION` and add a module that migrates the previous
format. So too for a constant that a stored model depends on: the potential's strong convexity, the
shape of the conditions' features, or the hash that splits ties.
"""

import sys
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name

from skot._saved import format_1, format_2, format_3
from skot._saved.records import State, Stored, make_tensor_record

FORMAT_VERSION = 4

# Each type is imported only when needed, so that a linear model loads without torch.
_KINDS = {
    "linear model": "skot.robust.models:LinearModel",
    "network model": "skot.robust.neural.modules:NetworkModel",
    "layer": "skot.robust.neural.modules:DenseLayer",
    "scaling": "skot.robust.neural.modules:Scaling",
    "threat": "skot.robust.cost:LowRankCostFactor",
    "map": "skot.transport.model:TransportMap",
    "layout": "skot._table.layout:Layout",
    "column type": "skot._table.column_types:ColumnType",
    "regression": "skot.regression.model:RegressionModel",
    "features": "skot.regression.features:FeatureEncoder",
    "forest": "skot.regression.forest:Forest",
    "blend": "skot.regression.mean:BlendedMean",
    "fold networks": "skot.regression.network:FoldNetworks",
    "scale": "skot.regression.distribution:ScaleModel",
    "distribution": "skot.regression.distribution:ResidualDistribution",
    "outputs": "skot.regression.outputs:OutputModel",
    "conformal scores": "skot.regression.region:ConformalScores",
    "nominal": "skot.transport.columns.nominal:NominalModel",
    "patterns": "skot.transport.sampling:RowPatterns",
    "encoder": "skot.transport.conditions.encoder:Encoder",
    "pairing": "skot.transport.conditions.pairing:Pairing",
    "shares": "skot.transport.conditions.proportions:GroupProportions",
    "scoring": "skot.transport.scoring:ScoringState",
    "term": "skot.transport.scoring:TargetTerm",
    "column maps": "skot.transport.columns.column_maps:ColumnMaps",
    "shift": "skot.transport.columns.column_maps:LatentShift",
    "curves": "skot.transport.columns.curves:Curves",
    "gradient": "skot.transport.brenier.gradient_map:GradientMap",
    "frame": "skot.transport.brenier.latent_transform:LatentTransform",
    "subspace": "skot.transport.brenier.subspace:Subspace",
    "side": "skot.transport.brenier.latent_transform:AffineTransform",
    "correction": "skot.transport.brenier.latent_transform:CategoryTransform",
    "potential": "skot.transport.brenier.potential:Potential",
    "units": "skot.transport.brenier.potential:ICNNLayer",
    "distances": "skot.transport.brenier.potential:Distances",
    "steering": "skot.transport.brenier.potential:ConditioningNetwork",
    "parameters": "skot.transport.brenier.parameters:ICNNParameters",
    "unit parameters": "skot.transport.brenier.parameters:LayerParameters",
}
_KIND_OF = {path: kind for kind, path in _KINDS.items()}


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
    for migrate in (format_1.migrate, format_2.migrate, format_3.migrate)[version - 1 :]:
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
        names = _get_field_names(type(value))
        return {"kind": kind} | {name: _serialize_value(getattr(value, name)) for name in names}
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return make_tensor_record(value.numpy())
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
    value_type = resolve_name(_KINDS[stored["kind"]])
    expected, actual = set(_get_field_names(value_type)), stored.keys() - {"kind"}
    if actual != expected:
        raise ValueError(
            f"The saved {stored['kind']!r} does not match format {FORMAT_VERSION}: it lacks the "
            f"fields {sorted(expected - actual)} and adds {sorted(actual - expected)}."
        )
    return value_type(**{name: _deserialize_value(stored[name]) for name in expected})


def _get_field_names(value_type: Stored) -> list[str]:
    return [f.name for f in fields(value_type)] if is_dataclass(value_type) else value_type._fields
