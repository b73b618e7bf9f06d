"""Draw the missing cells of a sample, so that every later stage of a fit sees whole rows."""

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from skot._arrays import Array, has_nan, map_rows
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot._training import as_tensor
from skot.transport.columns.categories import Categories
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.equalities import Equality, find_equalities
from skot.transport.columns.imputation import draw_imputations
from skot.transport.columns.marginal import estimate_supports
from skot.transport.columns.metric import compute_normal_scores, fit_rank_curves
from skot.transport.conditions.encoder import Encoder


def complete_sample(sample: Sample, layout: Layout, name: str) -> tuple[Sample, Array | None]:
    """Replace each NaN by a draw given its row, under a Gaussian copula in each category.

    Returns the rows in a new order, with the mask of their missing cells if they had any. A column
    without any observed cell becomes zeros.
    """
    if not has_nan(sample.values):
        return sample, None
    sample = sample.convert_to_float64().normalize_weights()
    if np.isnan(sample.values).all():
        column = layout.get_column_label(layout.movable[0])
        raise ValueError(f"{name} has only NaN in {column} and the others; expected some values.")
    # The canonical order makes the draws independent of the input's order.
    table = np.c_[np.nan_to_num(sample.values), np.isnan(sample.values)]
    sample = canonicalize_sample(sample._replace(values=table))
    values, is_missing = np.split(sample.values, 2, axis=1)
    is_missing = is_missing > 0
    sample = sample._replace(values=np.where(is_missing & ~is_missing.all(0), np.nan, values))

    encoder = Encoder.from_sample(sample, layout.category_count)
    supports = estimate_supports(sample, layout.label_columns)
    categories, equalities = Categories.from_sample(sample, encoder), find_equalities(sample)
    lower, upper = compute_normal_scores(sample, supports, categories)
    knots = fit_rank_curves(sample, supports, categories)
    ranges = np.array([[support.minimum, support.maximum] for support in supports])
    for j, curves in knots.items():
        domain = supports[j].domain._replace(lower=ranges[j, 0], upper=ranges[j, 1])
        knots[j] = [item._replace(domain=domain) for item in curves]
    maps = ColumnMaps.from_knots(knots, categories.choice)
    category = as_tensor(encoder.find_categories(sample.conditions))

    def draw_values(features: csr_array) -> Array:
        (scores,) = draw_imputations(lower, upper, features, sample.weight, count=1)
        drawn = map_rows(
            lambda rows: maps.forward(as_tensor(scores[rows].T), category[rows]).numpy().T,
            *values.shape,
        )
        return np.where(np.isnan(sample.values), drawn, sample.values)

    features = encoder.make_sparse_features(sample.conditions)
    values = draw_values(features)
    if labels := layout.label_columns:  # each label may then shift the other columns freely
        index, codes = np.arange(len(values)), values[:, labels]
        one_hot = [csr_array((np.ones(len(index)), (index, code.astype(int)))) for code in codes.T]
        values = draw_values(sparse.hstack([features, *one_hot], format="csr"))
        values[:, labels] = codes
    _satisfy_equalities(values, is_missing, equalities, ranges)
    return sample._replace(values=values), is_missing


def _satisfy_equalities(
    values: Array, is_missing: Array, equalities: list[Equality], ranges: Array
) -> None:
    """Let each drawn cell in turn take as much of an equality's residual as its range allows."""
    for columns, coef, total in equalities:
        for j, factor in zip(columns, coef):
            rows = np.flatnonzero(is_missing[:, j])
            residual = values[rows][:, columns] @ coef - total
            values[rows, j] = np.clip(values[rows, j] - residual / factor, *ranges[j])
