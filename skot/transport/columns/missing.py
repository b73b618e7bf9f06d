"""Complete a sample that has NaN, so that every later stage of a fit sees whole rows."""

from collections.abc import Collection

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from skot._arrays import Array, map_rows
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot._training import as_tensor
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.imputation import draw_imputations
from skot.transport.columns.marginal import Marginal, estimate_supports
from skot.transport.columns.metric import compute_score_intervals, fit_rank_knots
from skot.transport.conditions.encoder import Encoder


def complete_sample(sample: Sample, layout: Layout, name: str) -> Sample:
    """Replace each NaN by a draw of its column, given its row under a Gaussian copula."""
    if not np.isnan(sample.values.sum()):
        return sample
    sample = sample.convert_to_float64().normalize_weights()
    if (is_empty := np.isnan(sample.values).all(0)).any():
        column = layout.get_column_label(layout.movable[is_empty.argmax()])
        raise ValueError(f"{name} has only NaN in {column}; expected some observed values.")
    # The canonical order makes the draws independent of the input's order.
    sentinel = np.nanmax(sample.values, 0) * 2 - np.nanmin(sample.values, 0) + 1.0
    sentinel = np.maximum(sentinel, np.nextafter(np.nanmax(sample.values, 0), np.inf, dtype=float))
    sample = canonicalize_sample(
        sample._replace(values=np.where(np.isnan(sample.values), sentinel, sample.values))
    )
    values = np.where(sample.values == sentinel, np.nan, sample.values)

    features = Encoder.from_sample(sample, layout.category_count).make_sparse_features(
        sample.conditions
    )
    label_columns = layout.label_columns
    # Labels come first, since each one may then shift the other columns freely.
    for columns in (label_columns, range(values.shape[1])):
        if np.isnan(values[:, columns]).any():
            values[:, columns] = _draw_missing_values(values, sample, features, label_columns)[
                :, columns
            ]
        index = np.arange(len(values))
        one_hot = [
            csr_array((np.ones(len(index)), (index, values[:, j].astype(int))))
            for j in label_columns
        ]
        features = sparse.hstack([features, *one_hot], format="csr")
    return sample._replace(values=values)


def _draw_missing_values(
    values: Array, sample: Sample, features: csr_array, label_columns: Collection[int]
) -> Array:
    is_missing = np.isnan(values)
    lower, upper = np.full(values.shape, -np.inf), np.full(values.shape, np.inf)
    knots = {}
    for j, is_observed in enumerate(~is_missing.T):
        observed = sample._replace(values=values[:, [j]]).take(is_observed)
        (support,) = estimate_supports(observed, [0] if j in label_columns else [])
        column = observed.values[:, 0], observed.weight
        lower[is_observed, j], upper[is_observed, j] = compute_score_intervals(*column, support)
        domain = support.domain._replace(lower=support.minimum, upper=support.maximum)
        knots[j] = [fit_rank_knots(Marginal.from_column(*column), support)._replace(domain=domain)]
    (scores,) = draw_imputations(lower, upper, features, sample.weight, count=1)
    maps, category = (
        ColumnMaps.from_knots(knots, np.zeros(1, int)),
        as_tensor(np.zeros(len(values), int)),
    )
    drawn = map_rows(
        lambda rows: maps.forward(as_tensor(scores[rows].T), category[rows]).numpy().T,
        *values.shape,
    )
    return np.where(is_missing, drawn, values)
