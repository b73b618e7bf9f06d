"""One form for a sample, whatever its order, its weights' scale, and its repeated rows.

A weight means so many repeats, so equal rows are merged first. But a heavy point mass is known
precisely, and does not make the rest of the sample smaller. So it is then dealt out again as
rows of ordinary weight, which count in the sample's size and can be held out one by one.
"""

import numpy as np

from skot._arrays import Array
from skot._table.equal_rows import find_common_divisor, find_distinct_rows, has_chance_duplicates
from skot._table.sample import Sample, renumber_groups

_HEAVY_WEIGHT = 30  # times the median weight; ordinary importance weights seldom reach it
_FEW_HEAVY = 10  # rows, which are point masses however little weight the others hold
_MIN_LIGHT_FRACTION = 0.25  # with less, the many heavy rows are the sample itself
_MAX_COPIES = 50_000  # unless the distinct rows are more


def canonicalize_sample(sample: Sample, by_rank: bool = False) -> Sample:
    """Return the rows of positive weight, shuffled in a way that depends only on their values."""
    index, weight = find_canonical_rows(sample, by_rank)
    result = Sample.from_arrays(sample.values[index], sample.conditions[index], weight)
    # Zeros that are never written take no memory.
    label = sample.label[index] if sample.label.any() else result.label
    group = renumber_groups(sample.group[index]) if sample.has_groups else result.group
    return result._replace(label=label, validation=sample.validation[index], group=group)


def find_canonical_rows(sample: Sample, by_rank: bool = False) -> tuple[Array, Array]:
    """Return their indices and weights. The order `by_rank` survives any increasing change."""
    tables = sample.values, sample.conditions, sample.label[:, None]
    index, weight = find_distinct_rows(sample.weight, *tables)
    if by_rank and not sample.is_large:
        order = np.lexsort(np.hstack([table[index] for table in tables]).T)
        index, weight = index[order], weight[order]

    if weight.min() == weight.max():
        weight = np.broadcast_to(1 / len(index), len(index))  # a view, which takes no memory
    else:
        weight = weight / weight.sum()
        copies = _count_copies(sample.values, index, weight)
        index, weight = np.repeat(index, copies), np.repeat(weight / copies, copies)
        np.random.default_rng(0).shuffle(weight)
    np.random.default_rng(0).shuffle(index)  # the same seed gives the weights' permutation
    return index, weight


def _count_copies(values: Array, index: Array, weight: Array) -> Array:
    """How many rows each distinct row stands for."""
    unit = find_common_divisor(weight) if has_chance_duplicates(index, values) else None
    if unit is not None:
        counts = weight / unit
    else:
        is_heavy = weight > _HEAVY_WEIGHT * np.median(weight)
        light = weight[~is_heavy]
        if is_heavy.sum() > _FEW_HEAVY and light.sum() < _MIN_LIGHT_FRACTION:
            return np.ones(len(weight), int)
        counts = np.where(is_heavy, weight * light.sum() / (light @ light), 1)
    excess = max(1, counts.sum() / max(_MAX_COPIES, 2 * len(weight)))
    return np.maximum(np.round(counts / excess), 1).astype(int)
