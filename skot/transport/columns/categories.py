"""Each category's own distribution of a column, shrunk towards the shape that all share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skot._arrays import Array
from skot._table.sample import Sample, compute_effective_size, group_row_indices, select_row_subset
from skot.transport.columns.marginal import MARGINAL_ROWS, Marginal, Support
from skot.transport.conditions.encoder import Encoder

# A smaller category has no location and scale of its own, and uses the common curves.
MIN_CURVE_ROWS, _MAX_CURVE_SETS = 10, 500
_PRIOR_ROWS = 20  # a category of this size gets equal weights on its own shape and the common one


class Categories(NamedTuple):
    """The rows behind each set of curves: all rows, and then those of each large category."""

    rows: list[Array]
    choice: Array  # each category's index among those; the last is for one that was never seen

    @classmethod
    def from_sample(
        cls, sample: Sample, encoder: Encoder, min_rows: int = MIN_CURVE_ROWS
    ) -> "Categories":
        count, weight = encoder.category_count, sample.weight
        rows, choice = [np.arange(len(weight))], np.zeros(count + 1, int)
        if count > 1:
            groups = group_row_indices(encoder.find_categories(sample.conditions), count + 1)[:-1]
            size = np.array([len(own) and compute_effective_size(weight[own]) for own in groups])
            largest = np.argsort(-size, kind="stable")[:_MAX_CURVE_SETS]
            own_curves = np.sort(largest[size[largest] > min_rows - 1e-6])
            choice[own_curves] = 1 + np.arange(len(own_curves))
            rows += [groups[k] for k in own_curves]
        return cls(rows, choice)

    def merge(self) -> "Categories":
        """Give every category the common curves."""
        return Categories(self.rows[:1], 0 * self.choice)

    def subsample_row_sets(self) -> list[Array]:
        """Return enough of each set's rows for its quantiles."""
        return [rows[select_row_subset(len(rows), MARGINAL_ROWS)] for rows in self.rows]


def iter_shrunk_columns(
    column: Array, weight: Array, row_sets: list[Array], support: Support
) -> Iterator[tuple[Array, Array]]:
    """Yield the values and weights of all rows, and then of each category.

    A category's quantile function is averaged with that of all standardized residuals, at its own
    location and scale. A mixture with the pooled rows would reach into the other categories'
    ranges. Atoms keep their own masses.
    """
    yield column[row_sets[0]], weight[row_sets[0]]
    if len(row_sets) == 1:
        return
    column = column.astype(np.float64)
    is_smooth = ~np.isin(column, support.atoms) & (not support.is_discrete)
    parts = [rows[is_smooth[rows]] for rows in row_sets[1:]]
    parts = [rows for rows in parts if len(rows) and np.ptp(column[rows]) > 0]
    if parts:
        scales = [_fit_location_scale(column[rows], weight[rows]) for rows in parts]
        residuals = [(column[rows] - mean) / std for rows, (mean, std) in zip(parts, scales)]
        shape = Marginal.from_column(np.concatenate(residuals), weight[np.concatenate(parts)])
        limits = np.nanmin(column[is_smooth]), np.nanmax(column[is_smooth])
        for rows, (mean, std) in zip(parts, scales):
            own = Marginal.from_column(column[rows], weight[rows])
            level = own.middles[np.searchsorted(own.values, column[rows])]
            prior = np.clip(mean + std * np.interp(level, shape.middles, shape.values), *limits)
            fraction = _PRIOR_ROWS / (_PRIOR_ROWS + compute_effective_size(weight[rows]))
            column[rows] += fraction * (prior - column[rows])
    for rows in row_sets[1:]:
        yield column[rows], weight[rows]


def _fit_location_scale(values: Array, weight: Array) -> tuple[float, float]:
    """A mean absolute deviation, so that one category's heavy tail does not set every scale."""
    mean = np.average(values, weights=weight)
    return mean, np.average(np.abs(values - mean), weights=weight)
