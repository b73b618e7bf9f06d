"""X as standardised numbers without NaN, for the default learners and the scale's forests."""

from typing import NamedTuple

import numpy as np

from skot._arrays import Array, UserData
from skot._table.labels import learn_columns
from skot._table.layout import Layout


class FeatureEncoder(NamedTuple):
    layout: Layout
    mean: Array
    std: Array
    nan_columns: list[int]

    @classmethod
    def from_table(cls, X: UserData) -> "FeatureEncoder":
        layout = learn_columns(Layout.from_table(X, None), [X])
        values = np.ma.masked_invalid(layout.read(X, "X").values.astype(np.float64))
        mean, std = values.mean(0).filled(0), values.std(0).filled(0)
        nan_columns = np.flatnonzero(np.ma.getmaskarray(values).any(0)).tolist()
        return cls(layout, mean, np.where(std > 1e-12 * np.abs(mean), std, np.inf), nan_columns)

    def encode(self, X: UserData) -> Array:
        """Labels become one-hot columns, in which an unseen or missing label has no 1."""
        values = self.layout.read(X, "X", allow_unseen=True).values
        numbers = np.delete(
            np.nan_to_num((values - self.mean) / self.std), self.layout.label_columns, 1
        )
        one_hot = (
            values[:, [j]] == np.arange(len(labels)) for j, labels in self.layout.labels.items()
        )
        return np.hstack([numbers, *one_hot, np.isnan(values[:, self.nan_columns])])
