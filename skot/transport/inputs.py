"""Read the arguments of `fit` and `score` as samples, and decide which rows are the target."""

import warnings
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.utils import column_or_1d

from skot._arrays import Array, Matrix, UserData, has_nan, to_dense
from skot._table.annotated import is_anndata
from skot._table.containers import Table, as_table, read_condition, sort_labels
from skot._table.labels import learn_columns, order_labels
from skot._table.layout import Layout
from skot._table.sample import Sample, is_large_table, is_mostly_zero, select_row_subset
from skot._validation import check_weights, convert_tensor

MAX_FEATURES = 30_000
_DECIMAL_ROWS = 50_000

Origin: TypeAlias = Literal["X_target", "y", "normal", "barycenter"]


class TargetSample(NamedTuple):
    sample: Sample
    missing: list[int]  # the conditions that it has no column for
    groups: list[object] | None = None  # the sorted labels, if their proportions are free


def choose_origin(layout: Layout, X: Matrix, y: UserData, X_target: UserData, rule: str) -> Origin:
    """X has the values of the source's rows."""
    if X_target is not None:
        if rule != "auto":
            raise ValueError(f'X_target was given, but target="{rule}" would ignore it.')
        return "X_target"
    if rule == "barycenter":
        return "barycenter"
    if y is None or rule == "normal":
        return "normal"

    y, row_count = convert_tensor(y), X.shape[0]
    if is_anndata(y) or sparse.issparse(y):
        return "y"
    labels = y if hasattr(y, "shape") else np.asarray(y)
    X = X if isinstance(X, np.ndarray) else X.data
    shape, feature_count = labels.shape, layout.n_features
    if len(shape) == 2 and len(layout.movable) <= shape[1] <= feature_count:
        if shape[0] != row_count or not _is_binary(np.asarray(labels)) or _is_binary(X):
            return "y"
        reason = "y holds only zeros and ones, as encoded labels do, but is as wide as X"
    elif len(shape) != 1:
        reason = f"y has shape {shape}, but X has {feature_count} features"
    elif shape[0] != row_count:
        reason = f"y is 1-D with {shape[0]} entries, but X has {row_count} rows"
    elif feature_count == 1 and np.asarray(labels).dtype.kind in "iuf":
        reason = "y is 1-D and numeric, and X has n_features=1"
    else:
        return "normal"
    raise ValueError(
        f"{reason}. If y is the target sample, pass it as a 2-D X_target= with the columns of X. "
        'If it holds labels, set target="normal".'
    )


def _is_binary(values: Array) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


def check_no_target_arguments(**arguments: UserData) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} was given without a target sample, whose rows it describes.")


def make_target_sample(
    table: Table,
    layout: Layout,
    weight: UserData,
    labels: UserData,
    known_groups: list[object] | None = None,
) -> TargetSample:
    checked = _read_weights(weight, table, "target_weight")
    sample = Sample.from_arrays(table.values, layout.encode_conditions(table), checked)
    missing = [k for k in range(len(layout.positions)) if k not in table.conditions]
    if labels is None:
        return TargetSample(sample, missing)

    column = column_or_1d(np.asarray(labels))
    if len(column) != len(checked):
        raise ValueError(
            f"target_groups has {len(column)} labels, but the target has {len(checked)} rows."
        )
    keys = read_condition(column, "target_groups").categories.tolist()
    groups = known_groups or sort_labels(set(keys))
    index = {group: k for k, group in enumerate(groups)}
    if unseen := set(keys) - index.keys():
        raise ValueError(f"target_groups holds {sorted(unseen, key=str)}, which fit never saw.")
    label = np.array([index[key] for key in keys])
    return TargetSample(sample._replace(label=label), missing, groups)


class TargetArguments(NamedTuple):
    """The arguments of `fit` and `score` that describe the target."""

    y: UserData = None
    X_target: UserData = None
    weight: UserData = None
    groups: UserData = None

    def read_table(self, layout: Layout, origin: Origin) -> Table | None:
        """Return the target's rows, or None if `origin` has none."""
        if origin in ("normal", "barycenter"):
            check_no_target_arguments(target_weight=self.weight, target_groups=self.groups)
            return None
        return layout.read_target(self.get_rows(), origin)

    def get_rows(self) -> UserData:
        return self.y if self.X_target is None else self.X_target


class FitInput(NamedTuple):
    source: Sample
    origin: Origin
    target: TargetSample | None
    layout: Layout


def read_fit_input(
    X: UserData,
    sample_weight: UserData,
    arguments: TargetArguments,
    conditions: UserData,
    rule: str,
) -> FitInput:
    """`conditions` and `rule` are the estimator's parameters `conditions` and `target`."""
    layout = Layout.from_table(X, conditions)
    if len(layout.movable) > MAX_FEATURES:
        raise ValueError(
            f"X has {len(layout.movable):,} features to transport, and the limit is "
            f"{MAX_FEATURES:,}. Select some of them first, such as the most variable ones."
        )
    layout = learn_columns(layout, [X])
    table = layout.read(X, "X")
    origin = choose_origin(layout, table.values, arguments.y, arguments.X_target, rule)
    if layout.special_columns:
        if origin in ("X_target", "y"):
            layout = learn_columns(layout, [X, as_table(arguments.get_rows(), origin, [])])
        values = layout.read(X, "X").values
        layout = order_labels(layout, values, check_weights(sample_weight, values))
        table = layout.read(X, "X")
    layout = replace(layout, has_target_labels=origin != "normal")
    target_table, target = arguments.read_table(layout, origin), None
    layout = layout.learn_levels(table, *([] if target_table is None else [target_table]))
    _warn_of_identifiers(layout, table)
    source = make_source_sample(table, layout.encode_conditions(table), sample_weight)
    mostly_zero = [is_mostly_zero(source.values)] * 2
    source = _choose_storage(source, mostly_zero[0], is_streamed=target_table is not None)
    if target_table is not None:
        target = make_target_sample(target_table, layout, arguments.weight, arguments.groups)
        mostly_zero[1] = is_mostly_zero(target.sample.values)
        target = target._replace(sample=_choose_storage(target.sample, mostly_zero[1], True))
    if origin == "normal":
        layout, mostly_zero[1] = _learn_decimals(layout, source.values), False
    if has_nan(source.values):
        layout = replace(
            layout, nan_columns=np.flatnonzero(np.isnan(source.values).any(0)).tolist()
        )
    layout = replace(layout, mostly_zero=mostly_zero)
    return FitInput(source, origin, target, layout)


def _choose_storage(sample: Sample, mostly_zero: bool, is_streamed: bool) -> Sample:
    """Store the values by their content, so that the container cannot change the map.

    Only a map between two complete samples reads a large table in chunks. Others take a subset.
    """
    is_large = is_large_table(sample.values)
    convert = sparse.csr_array if is_large and mostly_zero else to_dense
    sample = sample._replace(values=convert(sample.values))
    if is_large and (has_nan(sample.values) or not is_streamed):
        return sample.normalize_weights().select_dense_rows()
    return sample


def _learn_decimals(layout: Layout, values: Array) -> Layout:
    types, rows = list(layout.types), select_row_subset(len(values), _DECIMAL_ROWS)
    for j, column in zip(layout.movable, values[rows].T):
        types[j] = types[j].learn_decimals(column)
    return replace(layout, types=types)


def _warn_of_identifiers(layout: Layout, table: Table) -> None:
    row_count = table.values.shape[0]
    for k in np.flatnonzero(layout.categorical).tolist():
        count = len(set(table.conditions[k].categories.tolist()))
        if count > max(2, row_count / 1.5):
            warnings.warn(
                f"The condition {layout.get_label(k)} has {count} categories in {row_count} rows; "
                "expected several rows in each. A category's effect cannot be told from its one "
                "row's own value. Drop the column if it is an identifier.",
                stacklevel=4,
            )


def make_source_sample(table: Table, codes: Array, weight: UserData) -> Sample:
    return Sample.from_arrays(table.values, codes, _read_weights(weight, table, "sample_weight"))


def _read_weights(weight: UserData, table: Table, name: str) -> Array:
    if weight is None:  # a view, since a weight for each row is as large as a column
        return np.broadcast_to(1.0, table.values.shape[0])
    return check_weights(weight, table.values, name)
