"""Checks of parameters and weights. Only this module uses scikit-learn's private names."""

import sys
from collections.abc import Collection, Hashable
from numbers import Integral, Real
from typing import Literal, TypeAlias, TypeVar

import numpy as np
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils._param_validation import (
    HasMethods,
    Interval,
    StrOptions,
    validate_parameter_constraints,
)
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.validation import _check_sample_weight

from skot._arrays import Array, Matrix, UserData

_T = TypeVar("_T")
Seed: TypeAlias = int | np.random.RandomState | None

FLOATS = [np.float64, np.float32]  # other dtypes become the first

_AUTO = StrOptions({"auto"})
_COUNT = Interval(Integral, 1, None, closed="left")
_POSITIVE = Interval(Real, 0, None, closed="neither")

_QUANTILE = Interval(Real, 0, 1, closed="neither")
_NON_NEGATIVE = Interval(Real, 0, None, closed="left")
_NON_NEGATIVE_OR_INF = Interval(Real, 0, None, closed="both")

# A name means the same in every estimator, so one table serves them all.
_CONSTRAINTS: dict[str, list[object]] = {
    "batch_size": [_COUNT, _AUTO],
    "class_weight": [dict, StrOptions({"balanced"}), None],
    "conditions": ["array-like", str, Integral, None],
    "convexity_penalty": [_NON_NEGATIVE],
    "cost_matrix": ["array-like", None],
    "cv": ["cv_object", _AUTO],
    "epsilon": [_NON_NEGATIVE_OR_INF, _AUTO],
    "epsilons": ["array-like", _AUTO],
    "estimator": [HasMethods(["fit", "predict"]), None],
    "fit_intercept": ["boolean"],
    "hidden_layer_sizes": ["array-like", _COUNT, _AUTO],
    "keep_conditions": ["boolean"],
    "learning_rate": [_POSITIVE, _AUTO],
    "loss": [StrOptions({"squared_error", "absolute_error", "quantile"})],
    "match_marginals": ["boolean", _AUTO],
    "max_iter": [_COUNT, _AUTO],
    "metric": [StrOptions({"auto", "euclidean", "standardized", "rank"})],
    "module": [callable, HasMethods("forward"), None],
    "n_clusters": [_COUNT, None],
    "n_inner": [_COUNT],
    "n_jobs": [Integral, None],
    "n_steps": [_COUNT, _AUTO],
    "quantile": [_QUANTILE],
    "random_state": ["random_state"],
    "rho": [_NON_NEGATIVE, _AUTO],
    "rhos": ["array-like", _AUTO],
    "scoring": [str, callable, None],
    "target": [StrOptions({"auto", "normal", "barycenter"})],
    "tol": [_POSITIVE, _AUTO],
    "transport": [HasMethods("log_det_jacobian"), None],
    "transport_penalty": [_POSITIVE, None],
    "validation_fraction": [Interval(Real, 0, 1, closed="left"), _AUTO],
    "verbose": ["verbose"],
    "warm_start": ["boolean"],
}


def check_parameters(owner: str, params: dict[str, object], solvers: tuple[str, ...] = ()) -> None:
    """Raise a ValueError that names the first parameter out of its range."""
    constraints = _CONSTRAINTS | ({"solver": [StrOptions(set(solvers))]} if solvers else {})
    # A subclass may add parameters of its own, which it validates itself.
    known = {name: value for name, value in params.items() if name in constraints}
    validate_parameter_constraints(constraints, known, caller_name=owner)


def check_limits(owner: str, rho: float, epsilon: float) -> tuple[float, float]:
    """Check limits that must be numbers, not "auto"."""
    constraints = {"rho": [_NON_NEGATIVE], "epsilon": [_NON_NEGATIVE_OR_INF]}
    validate_parameter_constraints(constraints, {"rho": rho, "epsilon": epsilon}, owner)
    return float(rho), float(epsilon)


def check_risk_options(owner: str, loss: str | None, quantile: float | None, space: str) -> None:
    losses = StrOptions({"squared_error", "absolute_error", "quantile", "log_loss", "zero_one"})
    constraints = {
        "loss": [losses, None],
        "quantile": [_QUANTILE, None],
        "space": [StrOptions({"features", "input"})],
    }
    validate_parameter_constraints(
        constraints, {"loss": loss, "quantile": quantile, "space": space}, owner
    )


def check_count(value: int, name: str) -> int:
    return int(check_scalar(value, name, Integral, min_val=1))


def check_number(value: float, name: str) -> float:
    finite = Interval(Real, None, None, closed="neither")
    validate_parameter_constraints({name: [finite]}, {name: value}, "this method")
    return float(value)


def check_probability(value: float, name: str) -> float:
    validate_parameter_constraints({name: [_QUANTILE]}, {name: value}, "this method")
    return float(value)


def get_output_container(transformer: object) -> str:
    """What `set_output` asks for: "default", "pandas" or "polars"."""
    return _get_output_config("transform", transformer)["dense"]


def check_layer_sizes(sizes: UserData) -> tuple[int, ...]:
    """Return `hidden_layer_sizes` as a tuple of positive integers."""
    widths = np.atleast_1d(sizes).tolist()
    if not all(isinstance(width, int) and width > 0 for width in widths):
        raise ValueError(f"hidden_layer_sizes must hold positive integers; got {sizes!r}.")
    return tuple(widths)


def check_weights(weight: UserData, X: Matrix, name: str = "sample_weight") -> Array:
    """Return one float64 weight for each row of X: finite, non-negative, not all zero."""
    check_unmasked(weight := convert_tensor(weight), name)
    try:
        checked = _check_sample_weight(weight, X, dtype=np.float64, ensure_non_negative=True)
    except ValueError as error:
        raise ValueError(f"Invalid {name}: {str(error).replace('sample_weight', name)}") from error
    if not 0 < checked.sum() < np.inf:
        raise ValueError(
            f"Invalid {name}: weights must be finite, and not all zero; their sum is "
            f"{checked.sum()}."
        )
    return checked


def convert_tensor(X: UserData) -> UserData:
    """Return a torch tensor, on any device, as an array; and anything else as it is."""
    return (
        X.numpy(force=True)
        if "torch" in sys.modules and isinstance(X, sys.modules["torch"].Tensor)
        else X
    )


def check_unmasked(X: UserData, name: str) -> None:
    """Refuse masked entries, whose fill values scikit-learn would read as data."""
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        raise ValueError(
            f"Input {name} has masked values ({np.ma.count_masked(X)}); expected none. Drop or "
            "impute them first."
        )


def get_column_labels(X: UserData) -> list[Hashable] | None:
    """The labels of a DataFrame's or an Arrow table's columns, of whatever type."""
    labels = getattr(X, "column_names" if hasattr(type(X), "column_names") else "columns", None)
    if labels is None:
        return None
    return [label if isinstance(label, str | int | float) else str(label) for label in labels]


def match_labels(
    names: list[Hashable] | None,
    other_names: list[Hashable] | None,
    name: str,
    optional: Collection[int] = (),
) -> dict[int, int] | None:
    """Where each of X's columns stands in another table; None if they go by position."""
    if names is None or other_names is None:
        return None
    column_index = {label: j for j, label in enumerate(other_names)}
    if len(column_index) < len(other_names):
        raise ValueError(f"{name} must have unique column names; got {other_names}.")
    missing = [
        label for j, label in enumerate(names) if label not in column_index and j not in optional
    ]
    added = sorted(column_index.keys() - set(names), key=str)
    if not missing and not added:
        return {j: column_index[label] for j, label in enumerate(names) if label in column_index}
    if any(labels == list(range(len(labels))) for labels in (names, other_names)):
        return None  # one table's columns were never named
    raise ValueError(
        f"{name} must have the column names of X. It lacks {missing} and adds {added}."
    )


def check_column_order(names: list[Hashable] | None, X: UserData) -> None:
    """scikit-learn checks the order of the columns only if their labels are strings."""
    labels = get_column_labels(X)
    if names and labels and labels != names and set(labels) == set(names):
        raise ValueError(
            f"The columns of X must be in the same order as in fit, {names}; got {labels}."
        )


def draw_seed(random_state: Seed) -> int:
    """A seed for the generators of NumPy and torch."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def resolve_auto(value: _T | Literal["auto"], default: _T) -> _T:
    """Return `value`, or `default` in place of "auto"."""
    if isinstance(value, str):
        return default
    return value.item() if isinstance(value, np.generic) else value  # torch takes no NumPy scalar
