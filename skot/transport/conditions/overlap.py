"""Two ways to give both samples one distribution of conditions: copies, and weights.

The semi-dual is bounded only when the two samples share that distribution.
"""

import numpy as np

from skot._arrays import Array, map_rows
from skot._table.layout import MAX_CATEGORIES
from skot._table.sample import Sample, find_unique_conditions
from skot.transport.conditions.encoder import Encoder

_COPIED_ROWS, _COPIED_ENTRIES = 400_000, 2**24  # at most, which bounds time and memory
_CONTINUOUS_COPIES = 8  # of each row, under conditions of too many values to take each
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly over any run of rows
_MIN_OVERLAP = 0.02  # of the weight, where identical conditions give 1
_ROWS_PER_CELL = 50  # with this many on average, each value's own fraction is a good estimate
_PROPENSITY_ROWS = 50_000
# The propensity's kernel is about as wide as the data, and gains freedom with the rows.
_KERNEL_SHARPNESS, _ROWS_PER_LANDMARK, _MAX_LANDMARKS = 0.15, 100, 100
_ROWS_PER_UNIT_C, _LARGEST_C = 300, 30


def broadcast_over_conditions(sample: Sample, other: Sample, columns: list[int]) -> Sample:
    """Copy the sample under each value that the other has in these conditions.

    A row's copies stay together, so that holding out the first rows leaks nothing.
    """
    cells, cell = find_unique_conditions(other.conditions[:, columns])
    mass = np.bincount(cell, other.weight)
    row_count, feature_count = sample.values.shape
    max_affordable = max(1, min(_COPIED_ROWS, _COPIED_ENTRIES // feature_count) // row_count)
    has_enough_rows = len(cells) <= MAX_CATEGORIES and 2 * len(cells) <= len(cell)
    if len(cells) <= _CONTINUOUS_COPIES or has_enough_rows:
        # Each cell gets every row, or, past the budget, an equal part of them.
        copies = max(min(len(cells), max_affordable), -(-len(cells) // row_count))
        drawn = np.arange(row_count * copies) % len(cells)
        weight = np.repeat(sample.weight, copies)
        weight = weight * (mass / np.bincount(drawn, weight))[drawn]
    else:
        copies = min(_CONTINUOUS_COPIES, max_affordable)
        offsets = (0.5 + _GOLDEN_RATIO * np.arange(row_count)[:, None]) % 1
        levels = (offsets + np.arange(copies)).ravel() / copies
        drawn = np.searchsorted(np.cumsum(mass)[:-1] / mass.sum(), levels)
        weight = np.repeat(sample.weight, copies)
    copied = sample.take(np.repeat(np.arange(row_count), copies))
    copied.conditions[:, columns] = cells[drawn]
    return copied.replace_weights(weight)


def apply_overlap_weights(
    source: Sample, target: Sample, category_count: list[int]
) -> tuple[Sample, Sample]:
    """Weight the samples so that their distributions of conditions are equal.

    With p(c) the probability that a row with conditions c is the target's, the source's rows
    get p and the target's 1 − p. Both then have the density p_source·p_target / their sum.
    """
    source, target = source.normalize_weights(), target.normalize_weights()
    conditions = np.vstack([source.conditions, target.conditions])
    weight = np.concatenate([source.weight, target.weight])
    n_source = len(source.weight)
    is_target = np.arange(len(weight)) >= n_source

    cells, cell = find_unique_conditions(conditions)
    if all(category_count) or len(cells) <= max(2, len(cell) / _ROWS_PER_CELL):
        p = (np.bincount(cell, weight * is_target) / np.bincount(cell, weight))[cell]
    else:
        p = _estimate_propensity(
            Sample.from_arrays(conditions[:, :0], conditions, weight), is_target, category_count
        )
    weight = weight * np.where(is_target, 1 - p, p)
    if weight.sum() < _MIN_OVERLAP and not (all(category_count) and weight.any()):
        raise ValueError(
            "The conditions of X and X_target do not overlap: their overlap is "
            f"{weight.sum():.2g}, expected at least {_MIN_OVERLAP}. "
            "Drop the condition that tells the samples apart, or "
            "give one sample a single value of the conditions."
        )
    return source.replace_weights(weight[:n_source]), target.replace_weights(weight[n_source:])


def _estimate_propensity(pooled: Sample, is_target: Array, category_count: list[int]) -> Array:
    """Kernel logistic regression, since an additive model would miss a change in correlation.

    Its overlap weights balance the mean of every feature between the samples (Li, Morgan and
    Zaslavsky, 2018). That leaves no smooth mismatch for the network to exploit.
    """
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import LogisticRegression

    index = np.random.default_rng(0).permutation(len(is_target))[:_PROPENSITY_ROWS]
    index = np.union1d(index, [0, len(is_target) - 1])  # a row of each sample, at least
    subsample, row_count = pooled.take(index).normalize_weights(), len(index)
    encoder = Encoder.from_sample(subsample, category_count)
    kernel = Nystroem(
        gamma=_KERNEL_SHARPNESS / len(category_count),
        n_components=int(np.clip(row_count // _ROWS_PER_LANDMARK, 2, _MAX_LANDMARKS)),
        random_state=0,
    ).fit(encoder(subsample.conditions))

    def features(rows: Array) -> Array:
        encoded = encoder(rows)
        return np.hstack([encoded, kernel.transform(encoded)])

    # Scaling the weights is the same as setting C, which scikit-learn 1.10 deprecates.
    inverse_penalty = min(row_count / _ROWS_PER_UNIT_C, _LARGEST_C)
    model = LogisticRegression(solver="newton-cholesky")
    model.fit(
        features(subsample.conditions),
        is_target[index],
        subsample.weight * row_count * inverse_penalty,
    )
    return map_rows(
        lambda rows: model.predict_proba(features(pooled.conditions[rows]))[:, 1],
        len(is_target),
        model.n_features_in_,
    )
