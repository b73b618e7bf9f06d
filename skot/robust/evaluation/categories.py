"""The columns of X that hold categories, which the adversary must not move."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from skot._arrays import Array, Matrix, UserData, to_dense
from skot._validation import FLOATS

_PROBE_ROW_COUNT, _PROBE_STEP = 64, 1e-6  # the step is relative to the column's largest value


@dataclass(frozen=True)
class RowCodec:
    """Converts between the user's table and floats. A label is stored as its row's index."""

    table: UserData
    is_label: Array

    @classmethod
    def from_table(cls, X: UserData) -> Self:
        if (frame := _as_frame(X)) is not None:
            dtypes = frame.schema.values()
            return cls(X, np.array([not (t.is_numeric() or t == nw.Boolean) for t in dtypes]))
        if isinstance(X, list) and np.asarray(X).dtype.kind == "U":
            X = np.array(X, object)
        X = check_array(X, "csr", dtype=None, ensure_all_finite=False, input_name="X")
        if X.dtype.kind not in "OUS":
            return cls(X, np.zeros(X.shape[1], bool))
        return cls(X, np.array([not all(isinstance(v, Real) for v in column) for column in X.T]))

    def encode(self) -> Matrix:
        X, frame = self.table, _as_frame(self.table)
        if self.is_label.any():
            index = np.arange(len(X))
            columns = X.T if frame is None else (item.to_numpy() for item in frame.iter_columns())
            X = np.column_stack([index if flag else c for flag, c in zip(self.is_label, columns)])
        return check_array(X, "csr", dtype=FLOATS, ensure_all_finite="allow-nan", input_name="X")

    def decode(self, rows: Array) -> UserData:
        """Return rows in the container of the table."""
        if sparse.issparse(self.table):
            return sparse.csr_matrix(rows)
        if (frame := _as_frame(self.table)) is None and not self.is_label.any():
            return rows.astype(object) if self.table.dtype == object else rows
        index = rows[:, self.is_label.argmax()].astype(int) if self.is_label.any() else None
        if frame is None:
            return np.where(self.is_label, self.table[index], rows.astype(object))
        labels = frame if index is None else nw.maybe_reset_index(frame[index])
        columns = {
            name: labels.get_column(name) if flag else column
            for name, flag, column in zip(frame.columns, self.is_label, rows.T)
        }
        return nw.from_dict(columns, backend=frame.implementation).to_native()


def find_encoded_columns(
    rows: Matrix,
    is_label: Array,
    transform: Callable[[Array], UserData],
    categorical_features: Array,
) -> Array:
    """Return a mask of the numeric columns that a Pipeline's transformers read as categories.

    A small step off a category's code is an unknown category, in either direction. A code may
    also pass through to the features that the last step takes for categories, at these indices.
    """
    probe = to_dense(rows[:: -(-rows.shape[0] // _PROBE_ROW_COUNT)]).astype(np.float64)

    def compute_features(step: Array | float) -> Array:
        with warnings.catch_warnings(action="ignore"):
            return np.nan_to_num(to_dense(RowCodec.from_table(transform(probe + step)).encode()))

    base, is_encoded = compute_features(0.0), np.zeros(len(is_label), bool)
    steps = _PROBE_STEP * (1 + np.abs(np.nan_to_num(probe)).max(0))
    for j in np.flatnonzero(~is_label):
        step = steps * (np.arange(len(steps)) == j)
        try:
            above = compute_features(step)
        except ValueError:  # an encoder refuses unknown categories
            is_encoded[j] = True
            continue
        is_jump = (above != base) & (above == compute_features(2 * step))
        is_encoded[j] = (above != base)[:, categorical_features].any() or (
            is_jump.any() and (is_jump & (above == compute_features(-step))).any()
        )
    return is_encoded


def _as_frame(X: UserData) -> "nw.DataFrame | None":
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None
