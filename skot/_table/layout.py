"""The user's table: the columns to move, and the conditions that pass through."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from skot._arrays import Array, UserData
from skot._table.column_types import ColumnType
from skot._table.containers import (
    Condition,
    Table,
    as_table,
    convert_to_labels,
    get_column,
    read_condition,
    select_columns,
    sort_labels,
)
from skot._validation import FLOATS, get_column_labels, match_labels

MAX_CATEGORIES = 500
_RANGE_MARGIN = 0.2  # of a numeric condition's range: the map goes about this far beyond it
UNKNOWN = -1  # the code of a category that fit never saw

Levels: TypeAlias = list[Hashable] | tuple[float, float]  # the categories, or the range


@dataclass(frozen=True)
class Layout:
    """Which columns are conditions, and what each may hold."""

    n_features: int
    names: list[Hashable] | None
    positions: list[int]
    levels: list[Levels]
    types: list[ColumnType] = field(default_factory=list)  # of each column in `fit`
    labels: dict[int, list[Hashable]] = field(default_factory=dict)  # by transported column
    has_target_labels: bool = True  # False if the target is the normal
    nan_columns: list[int] = field(default_factory=list)  # transported, and incomplete in `fit`
    mostly_zero: list[bool] = field(default_factory=lambda: [False, False])  # source and target

    @classmethod
    def from_table(cls, X: UserData, conditions: UserData) -> Self:
        """Locate the `conditions` parameter in X. The levels come later, from `learn_levels`."""
        names, feature_count = get_column_labels(X), X.shape[1]
        positions = []
        for key in [] if conditions is None else np.atleast_1d(np.array(conditions, object)):
            is_index = isinstance(key, Integral) and not isinstance(key, bool)
            if isinstance(key, str) and names is not None and key in names:
                positions.append(names.index(key))
            elif is_index and -feature_count <= key < feature_count:
                positions.append(int(key) % feature_count)
            else:
                raise ValueError(
                    f"conditions names the column {key!r}, which X does not have. Use indices "
                    f"below {feature_count}, or the column names of a DataFrame."
                )
        if len(set(positions)) < len(positions) or len(positions) == feature_count:
            raise ValueError(
                "conditions must name distinct columns, and leave one to transport; "
                f"X has n_features={feature_count}."
            )
        return cls(feature_count, names, positions, [])

    @property
    def movable(self) -> list[int]:
        return sorted(set(range(self.n_features)).difference(self.positions))

    @property
    def label_columns(self) -> list[int]:
        return list(self.labels)

    @property
    def special_columns(self) -> list[int]:
        """The transported columns that hold labels or times."""
        types = [self.types[j] for j in self.movable] if self.types else []
        return [index for index, item in enumerate(types) if item.has_labels or item.is_time]

    @property
    def category_count(self) -> list[int]:
        return [len(levels) if isinstance(levels, list) else 0 for levels in self.levels]

    @property
    def categorical(self) -> Array:
        return np.array(self.category_count, bool)

    def get_label(self, k: int) -> str:
        """Return the name of the k-th condition, for a message."""
        return self.get_column_label(self.positions[k])

    def get_column_label(self, j: int) -> str:
        return repr(self.names[j]) if self.names else f"column {j}"

    def describe(self, codes: Sequence[float], among: Array) -> str:
        """What one row of codes holds in some of the conditions."""
        parts = []
        for k in np.flatnonzero(among).tolist():
            value = self.levels[k][int(codes[k])] if self.categorical[k] else float(codes[k])
            parts.append(f"{self.get_label(k)} = {value!r}")
        return ", ".join(parts)

    def as_table(self, X: UserData, name: str) -> UserData:
        keys = [self.names[j] if self.names else j for j in self.positions]
        return as_table(X, name, keys or None, accept_sparse=True)

    def read(self, X: UserData, name: str, allow_unseen: bool = False) -> Table:
        """Read a table whose columns stand as they did in `fit`."""
        where = dict(enumerate(range(self.n_features)))
        return self._read_columns(X, name, where, True, allow_unseen)

    def read_target(self, Z: UserData, name: str) -> Table:
        """Read a table that matches by label if it can, and may lack conditions."""
        Z = self.as_table(Z, name)
        return self._read_columns(Z, name, self.locate_columns(Z, name), self.has_target_labels)

    def locate_columns(self, Z: UserData, name: str) -> dict[int, int]:
        """Return the index in Z of each column of X that it has."""
        where = match_labels(self.names, get_column_labels(Z), name, optional=self.positions)
        if where is not None:
            return where
        if Z.shape[1] == self.n_features:
            return dict(enumerate(range(self.n_features)))
        if Z.shape[1] != len(self.movable):
            hint = " Only a DataFrame can hold some of the conditions." * (len(self.positions) > 1)
            raise ValueError(
                f"{name} has {Z.shape[1]} features, but X has {self.n_features}: they must "
                f"match.{hint}"
            )
        return {j: index for index, j in enumerate(self.movable)}

    def _read_columns(
        self,
        X: UserData,
        name: str,
        where: dict[int, int],
        is_typed: bool,
        allow_unseen: bool = False,
    ) -> Table:
        conditions = {
            k: read_condition(
                get_column(X, where[j]), f"The condition {self.get_label(k)} of {name}"
            )
            for k, j in enumerate(self.positions)
            if j in where
        }
        movable, special = self.movable, self.special_columns if is_typed else []
        order = [where[j] for j in movable]
        if not special and not _has_objects(X, order):
            part = select_columns(X, order)
            part = check_array(
                part, "csr", dtype=FLOATS, ensure_all_finite="allow-nan", input_name=name
            )
            return Table(sparse.csr_array(part) if sparse.issparse(part) else part, conditions)
        values = np.empty((X.shape[0], len(movable)))
        for index, j in enumerate(movable):
            column, description = get_column(X, where[j]), f"{self.get_column_label(j)} of {name}"
            if is_typed and index in self.labels:
                values[:, index] = self._encode_labels(index, column, description, allow_unseen)
            else:
                column_type = self.types[j] if index in special else ColumnType("float")
                values[:, index] = column_type.read_numbers(column, description)
        return Table(
            check_array(values, ensure_all_finite="allow-nan", input_name=name), conditions
        )

    def _encode_labels(
        self, index: int, column: UserData, name: str, allow_unseen: bool
    ) -> list[float]:
        """An unseen label gets a code that is no integer, and so has almost no density."""
        labels, keys = self.labels[index], convert_to_labels(column).tolist()
        code: dict[object, float] = {None: np.nan} | {label: k for k, label in enumerate(labels)}
        if not allow_unseen and (unseen := set(keys) - code.keys()):
            raise ValueError(
                f"{name} holds {sorted(unseen, key=str)[:10]}; expected labels seen in fit, "
                f"{labels[:10]}."
            )
        return [code.get(key, 0.5) for key in keys]

    def read_conditions(self, conditions: UserData, row_count: int) -> dict[int, Condition]:
        """Conditions that are given alone: by name or in order, as one row or many."""
        if (conditions is None) == bool(self.positions):
            raise ValueError(
                f"conditions must give the {len(self.positions)} conditions that fit had; got "
                f"{conditions!r}."
            )
        if conditions is None:
            return {}
        labels = list(conditions) if isinstance(conditions, dict) else get_column_labels(conditions)
        if labels is not None:
            keys = [self.names[j] if self.names else j for j in self.positions]
            if missing := [key for key in keys if key not in labels]:
                raise ValueError(f"conditions lacks {missing}.")
            parts = [np.array(conditions[key], object, ndmin=1) for key in keys]
        else:
            table = np.array(conditions, object, ndmin=1)
            one_row = table.ndim == 1 and len(self.positions) > 1
            parts = list(table[:, None] if one_row else table.reshape(len(table), -1).T)
        row_count = max(map(len, parts)) if row_count == 1 else row_count
        if len(parts) != len(self.positions) or any(
            len(part) not in (1, row_count) for part in parts
        ):
            raise ValueError(
                f"conditions must give {len(self.positions)} values, once or for each of the "
                f"{row_count} draws."
            )
        return {
            k: read_condition(
                np.broadcast_to(part, row_count), f"The condition {self.get_label(k)}"
            )
            for k, part in enumerate(parts)
        }

    def learn_levels(self, *tables: Table) -> Self:
        """Take each condition's categories from these tables. A number's range stays open."""
        levels: list[Levels] = []
        for k in range(len(self.positions)):
            columns = [table.conditions[k] for table in tables if k in table.conditions]
            if not any(column.is_categorical for column in columns):
                levels.append((-np.inf, np.inf))
                continue
            categories = sort_labels(set().union(*(c.categories.tolist() for c in columns)))
            if len(categories) > MAX_CATEGORIES:
                raise ValueError(
                    f"The condition {self.get_label(k)} has {len(categories)} categories, and the "
                    f"limit is {MAX_CATEGORIES}. Group them, or describe them by numbers."
                )
            levels.append(categories)
        return replace(self, levels=levels)

    def encode_conditions(self, table: Table) -> Array:
        """The conditions as numbers. A lacking condition is 0, and a new category `UNKNOWN`."""
        codes = np.zeros((table.values.shape[0], len(self.positions)))
        for k, column in table.conditions.items():
            levels = self.levels[k]
            if isinstance(levels, list):
                code = {category: j for j, category in enumerate(levels)}
                codes[:, k] = [code.get(key, UNKNOWN) for key in column.categories.tolist()]
            else:
                codes[:, k] = check_array(column.keys[:, None], input_name=self.get_label(k))[:, 0]
        return codes

    def recode_conditions(self, codes: Array, wider: "Layout") -> Array:
        """From the codes of a layout that had more categories."""
        codes = codes.copy()
        for k in np.flatnonzero(self.categorical):
            own = {category: j for j, category in enumerate(self.levels[k])}
            renumbered = np.array([own.get(category, UNKNOWN) for category in wider.levels[k]])
            codes[:, k] = renumbered[codes[:, k].astype(int)]
        return codes

    def encode_known_conditions(self, table: Table) -> Array:
        """Return the codes of rows to transform, whose categories must be known."""
        if len(table.conditions) < len(self.positions):
            raise ValueError(
                f"X lacks the columns of the conditions: expected {len(self.positions)}, got "
                f"{len(table.conditions)}."
            )
        codes = self.encode_conditions(table)
        for k, (column, levels) in enumerate(zip(codes.T, self.levels)):
            if isinstance(levels, list):
                if unseen := set(table.conditions[k].categories[column == UNKNOWN].tolist()):
                    raise ValueError(
                        f"The condition {self.get_label(k)} holds {sorted(unseen, key=str)}, for "
                        f"which fit learned no map. It knows {levels}."
                    )
                continue
            low, high = levels
            margin = _RANGE_MARGIN * (high - low)
            if column.min() < low - margin or column.max() > high + margin:
                warnings.warn(
                    f"The condition {self.get_label(k)} lies well outside the fitted range "
                    f"[{low:g}, {high:g}]. The map does not extrapolate reliably.",
                    stacklevel=4,
                )
        return codes


def _has_objects(X: UserData, columns: list[int]) -> bool:
    """Return whether some of these columns may hold markers such as `pd.NA` among numbers."""
    if hasattr(X, "iloc"):
        return bool((X.dtypes.iloc[columns] == np.dtype(object)).any())
    return isinstance(X, np.ndarray) and X.dtype == object
