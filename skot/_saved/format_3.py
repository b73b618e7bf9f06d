"""From format 3 to format 4, whose keys are the names of the fields."""

from skot._saved.records import State, Stored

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


def migrate(classes: set[str], state: State) -> State:
    return {
        name: _migrate_value(value) if name[0] == name[-1] == "_" else value
        for name, value in state.items()
    }


def _migrate_value(stored: Stored) -> Stored:
    if isinstance(stored, list):
        return [_migrate_value(item) for item in stored]
    if not isinstance(stored, dict) or "kind" not in stored:
        return stored
    renamed = _RENAMED_KEYS.get(stored["kind"], {})
    return {renamed.get(key, key): _migrate_value(value) for key, value in stored.items()}
