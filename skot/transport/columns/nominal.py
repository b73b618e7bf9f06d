"""The law of a density's unordered labels, given the rest of the row.

One latent variable orders the labels, so it blurs a dependence that follows no order. A density
therefore takes the other columns from the map, and each such column from a multinomial regression
on those and on the labels before it. Whether a cell is missing is one more such label.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from skot._arrays import Array
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot.transport.conditions.encoder import Encoder

_KNOT_LEVELS = 0.01, 0.1, 0.25, 0.4, 0.6, 0.75, 0.9, 0.99  # of a column's piecewise linear effect
_PRIOR_VARIANCE = 4.0  # of a logit's change along one ramp
_MAX_ROW_COUNT, _MAX_ENTRIES = 20_000, 2_000_000  # the latter bounds rows times labels


class NominalModel(NamedTuple):
    columns: list[int]  # among the transported ones
    knots: list[Array]  # of each transported column; empty for a nominal one
    center: Array  # the mean of each feature, which a missing cell takes
    coefs: list[Array]  # of each nominal column; the last row is the intercept
    log_floor: float  # the log-probability of an unseen label

    def draw_labels(self, values: Array, features: Array, uniform: Array) -> Array:
        """Return a copy of `values` with new labels. `features` encode the conditions."""
        values = values.copy()
        for k, j in enumerate(self.columns):
            levels = np.exp(self._compute_log_probabilities(k, values, features)).cumsum(1)
            values[:, j] = (levels[:, :-1] < uniform[:, k, None]).sum(1)
        return values

    def compute_log_probability(self, values: Array, features: Array) -> Array:
        """Return the log-probability of each row's observed labels."""
        total = np.zeros(len(values))
        for k, codes in enumerate(values.T[self.columns]):
            table = self._compute_log_probabilities(k, values, features)
            own = table[np.arange(len(codes)), np.nan_to_num(codes).astype(int)]
            total += np.where(codes == codes.round(), own, self.log_floor * ~np.isnan(codes))
        return total

    def _compute_log_probabilities(self, k: int, values: Array, features: Array) -> Array:
        coef = self.coefs[k]
        inputs = self.compute_inputs(values, features, [item.shape[1] for item in self.coefs[:k]])
        return log_softmax(
            np.nan_to_num(inputs - self.center[: len(coef) - 1]) @ coef[:-1] + coef[-1], 1
        )

    def compute_inputs(self, values: Array, features: Array, label_counts: list[int]) -> Array:
        """Return a ramp between each pair of knots, and the first nominal columns as one-hot."""
        blocks = [features / 2]
        blocks += [
            np.clip((column[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
            for column, knots in zip(values.T, self.knots)
        ]
        for j, count in zip(self.columns, label_counts):
            blocks.append((values[:, [j]] == np.arange(count)) + 0 * values[:, [j]])
        return np.hstack(blocks)


def fit_label_model(sample: Sample, layout: Layout, encoder: Encoder) -> NominalModel | None:
    """Return None unless a column of the complete `sample` has over two labels without an order."""
    counts = {
        j: len(labels)
        for j, labels in layout.labels.items()
        if len(labels) > 2 and layout.types[layout.movable[j]].content != "ordered"
    }
    return _fit_nominal_model(sample, counts, [], encoder) if counts else None


def fit_missingness_model(
    sample: Sample, is_missing: Array, layout: Layout, encoder: Encoder
) -> NominalModel:
    """Model an indicator for each of `layout.nan_columns`, appended to the complete `sample`."""
    table = np.c_[sample.values, is_missing[:, layout.nan_columns]]
    counts = dict.fromkeys(range(sample.values.shape[1], table.shape[1]), 2)
    return _fit_nominal_model(sample._replace(values=table), counts, layout.label_columns, encoder)


def _fit_nominal_model(
    sample: Sample, label_counts: dict[int, int], known_labels: list[int], encoder: Encoder
) -> NominalModel:
    """`known_labels` are inputs, whose every code gets a knot."""
    columns, counts = list(label_counts), list(label_counts.values())
    sample = sample.subsample_rows(min(_MAX_ROW_COUNT, _MAX_ENTRIES // sum(counts)))
    values, weight, size = sample.values, sample.weight, sample.size
    quantiles = np.quantile(values, _KNOT_LEVELS, 0, weights=weight, method="inverted_cdf")
    knots = [
        np.unique([] if j in columns else values[:, j] if j in known_labels else column)
        for j, column in enumerate(quantiles.T)
    ]
    model = NominalModel(columns, knots, np.zeros(0), [], float(-np.log(2 * size) - 3))
    inputs = model.compute_inputs(values, encoder(sample.conditions), counts)
    center, coefs = weight @ inputs, []
    inputs -= center
    for k, (j, count) in enumerate(zip(columns, counts)):
        width, seen = len(center) - sum(counts[k:]), np.unique(values[:, j]).astype(int)
        coef = np.zeros((width + 1, count))
        coef[-1] = 2 * model.log_floor
        coef[-1, seen] = np.log(np.bincount(values[:, j].astype(int), weight)[seen])
        if width and len(seen) > 1:
            regression = LogisticRegression(solver="newton-cg", tol=1e-3)
            regression.fit(inputs[:, :width], values[:, j], _PRIOR_VARIANCE * size * weight)
            # With two classes, scikit-learn gives the second one's logit alone.
            coef[-1, seen] = 0
            coef[:, seen[-len(regression.coef_) :]] = np.c_[
                regression.coef_, regression.intercept_
            ].T
        coefs.append(coef)
    return model._replace(center=center, coefs=coefs)
