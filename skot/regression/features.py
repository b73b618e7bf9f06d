"""X as standardized numbers without NaN, for the default learners and the scale's forests."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing

from skot._arrays import Array, UserData, compute_column_means
from skot._table.column_types import ColumnType
from skot._table.containers import get_column
from skot._table.labels import learn_columns
from skot._table.layout import Layout
from skot.regression.cross_fit import Folds

_MAX_ONE_HOT_LABELS = 100  # a column with more is encoded by its labels' mean outputs


class FeatureEncoder(NamedTuple):
    layout: Layout
    mean: Array
    std: Array
    nan_columns: list[int]
    columns: list[int] | None  # those of X that are read, if not all
    label_means: list[Array | None]  # of each label column; the last row is for an unseen label

    def read_values(self, X: UserData) -> Array:
        return _read_values(X, self.layout, self.columns)

    def encode(self, values: Array, label_features: list[Array] | None = None) -> Array:
        """An unseen or missing label has no 1 among the one-hot columns."""
        numbers = np.nan_to_num((values - self.mean) / self.std)
        blocks = [np.delete(numbers, self.layout.label_columns, 1)]
        for (j, labels), means in zip(self.layout.labels.items(), self.label_means):
            if means is None:
                blocks.append(values[:, [j]] == np.arange(len(labels)))
            else:
                own = label_features.pop(0) if label_features else means[_get_codes(values[:, j])]
                blocks.append(own)
        blocks.append(np.isnan(values[:, self.nan_columns]))
        return np.hstack(blocks) if values.shape[1] else np.zeros((len(values), 1))


def fit_feature_encoder(
    X: UserData, Y: Array, weight: Array, folds: Folds, skips_unreadable: bool
) -> tuple[FeatureEncoder, Array]:
    """Return the encoder, and the features of X with each label's mean taken out of fold."""
    columns = _find_readable_columns(X) if skips_unreadable else None
    layout = Layout(0, None, [], [])
    if columns != []:
        table = X if columns is None else _safe_indexing(X, columns, axis=1)
        layout = learn_columns(Layout.from_table(table, None), [table], has_label_limit=False)
    values = _read_values(X, layout, columns)
    is_missing = np.isnan(values)
    mass = np.maximum(weight @ ~is_missing, 1e-300)
    mean = weight @ np.where(is_missing, 0, values) / mass
    std = np.sqrt(weight @ np.where(is_missing, 0, values - mean) ** 2 / mass)
    std = np.where(std > 1e-12 * np.abs(mean), std, np.inf)

    Y = Y - compute_column_means(Y, weight / weight.sum())
    Y = Y / (np.sqrt(weight @ Y**2 / weight.sum()) + 1e-300)
    label_means: list[Array | None] = []
    label_features = []
    for j, labels in layout.labels.items():
        label_means.append(None)
        if len(labels) > _MAX_ONE_HOT_LABELS:
            codes, features = _get_codes(values[:, j]), np.zeros(Y.shape)
            for train, test in folds:
                means = _estimate_label_means(codes[train], Y[train], weight[train], len(labels))
                features[test] = means[codes[test]]
            label_means[-1] = _estimate_label_means(codes, Y, weight, len(labels))
            label_features.append(features)
    nan_columns = np.flatnonzero(weight @ is_missing).tolist()
    encoder = FeatureEncoder(layout, mean, std, nan_columns, columns, label_means)
    return encoder, encoder.encode(values, label_features)


def _read_values(X: UserData, layout: Layout, columns: list[int] | None) -> Array:
    if columns == []:
        return np.empty((X.shape[0], 0))
    table = X if columns is None else _safe_indexing(X, columns, axis=1)
    return layout.read(table, "X", allow_unseen=True).values.astype(np.float64)


def _find_readable_columns(X: UserData) -> list[int] | None:
    """The user's estimator may take columns that hold neither numbers, times nor labels."""
    if sparse.issparse(X):
        return []
    columns = []
    for j in range(X.shape[1]):
        try:
            column_type = ColumnType.from_column(column := get_column(X, j), "X")
            if column_type.has_labels or not np.isinf(column_type.read_numbers(column, "X")).any():
                columns.append(j)
        except (TypeError, ValueError):
            continue
    return None if len(columns) == X.shape[1] else columns


def _get_codes(column: Array) -> Array:
    return np.where(column == column.round(), column, -1).astype(int)


def _estimate_label_means(codes: Array, Y: Array, weight: Array, label_count: int) -> Array:
    """Shrink each label's mean of the standardized outputs towards zero, by empirical Bayes."""
    is_known, weight = codes >= 0, weight / weight.mean()
    by_label = sparse.csr_array(
        (weight * is_known, (codes * is_known, np.arange(len(codes)))),
        (label_count + 1, len(codes)),
    )
    mass, sums = by_label.sum(1)[:, None], by_label @ Y
    # Pairs of different rows with one label estimate the variance of the labels' effects.
    pair_mass = (mass**2).sum() - weight[is_known] @ weight[is_known]
    signal = ((sums**2).sum(0) - (weight * is_known) ** 2 @ Y**2) / max(pair_mass, 1)
    signal = np.clip(signal, 1e-3, 0.99)
    return sums / (mass + (1 - signal) / signal)
