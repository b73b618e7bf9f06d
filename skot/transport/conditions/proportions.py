"""Free proportions: weight the target's groups so that it comes as near to the source as it can.

A plain map forces the target's class proportions onto the source, and so turns rows of one class
into another. At the nearest proportions, the target's dual potential has the same mean in every
group that keeps some mass. Sinkhorn's iterations find them, when each group's mean log-scaling is
held at zero. The problem is that of CytOpT, by Freulon, Bigot and Hejblum.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.metrics import euclidean_distances, pairwise_distances_argmin

from skot._arrays import Array, map_rows, to_dense
from skot._table.equal_rows import find_distinct_rows
from skot._table.sample import Sample, group_row_indices
from skot.transport.conditions.encoder import Encoder
from skot.transport.conditions.pairing import Pair

_SOURCE_ROWS, _TARGET_ROWS = 5000, 3000  # estimate a fraction to about a point
_ENTROPIC_REGULARIZATION = 0.01  # the entropic strength, as a fraction of the mean cost
_LARGEST_EXPONENT = 300  # so that no entry of the kernel, or its reciprocal, leaves the floats
_TOLERANCE, _MAX_ITERATIONS = 1e-5, 500
_NEGLIGIBLE = 1e-3  # a smaller fraction is an artifact of the regularization
_CLUSTER_ROWS = 20_000


class GroupProportions(NamedTuple):
    groups: list[object]  # the sorted labels
    by_category: Array  # a row of proportions for each
    centers: Array | None  # if k-means made the groups
    scale: Array  # of each column, in the distances to those

    def get_source_proportions(self, pair: Pair, encoder: Encoder) -> Array:
        """The proportions of the source's own categories; one row of them if it has none."""
        if encoder.category_count == 0:
            return self.by_category[0]
        category = encoder.find_categories(pair.source.conditions)
        return self.by_category[np.bincount(category, pair.get_counted_weights(pair.source)) > 0]

    def reweight_target(self, target: Sample, category: Array) -> Sample:
        """Reweight other rows of the target, as `fit` did its own."""
        if self.centers is not None:
            target = target._replace(
                label=_find_nearest_center(to_dense(target.values), self.centers, self.scale)
            )
        return _reweight_groups(
            target, np.minimum(category, len(self.by_category) - 1), self.by_category
        )


def _reweight_groups(target: Sample, category: Array, proportions: Array) -> Sample:
    present = np.zeros_like(proportions)
    np.add.at(present, (category, target.label), target.weight)
    requested_mass = proportions * (present > 0)
    requested_mass *= present.sum(1, keepdims=True) / np.maximum(
        requested_mass.sum(1, keepdims=True), 1e-300
    )
    return target.replace_weights(
        target.weight * (requested_mass / np.maximum(present, 1e-300))[category, target.label]
    )


def _find_nearest_center(values: Array, centers: Array, scale: Array) -> Array:
    def find_in_chunk(rows: slice) -> Array:
        return pairwise_distances_argmin((to_dense(values[rows]) - centers[0]) / scale, scaled)

    scaled = (centers - centers[0]) / scale
    return map_rows(find_in_chunk, *values.shape)


def cluster_sample(
    sample: Sample, n_clusters: int, scale: Array, seed: int, source: Sample | None = None
) -> tuple[Sample, Array]:
    """Label the rows by k-means. Returns the centres too.

    A kind that is rare here may be common in the source, and must then have its own cluster. So
    each source row adds its weight to the nearest of these.
    """
    from sklearn.cluster import KMeans

    subsample = sample.subsample_rows(_CLUSTER_ROWS)
    center = subsample.weight @ subsample.values
    n_clusters = min(n_clusters, len(find_distinct_rows(subsample.weight, subsample.values)[0]))
    model = KMeans(n_clusters, n_init=3, random_state=seed)
    weight = subsample.weight
    if source is not None:
        source = source.subsample_rows(_SOURCE_ROWS)
        nearest = _find_nearest_center(source.values, subsample.values, scale)
        weight = weight + np.bincount(nearest, source.weight, len(weight))
    model.fit((subsample.values - center) / scale, sample_weight=weight)
    centers = model.cluster_centers_ * scale + center
    return sample._replace(label=_find_nearest_center(sample.values, centers, scale)), centers


def fit_group_proportions(
    pair: Pair, encoder: Encoder, group_count: int, scale: Array
) -> tuple[Pair, Array]:
    """Reweight the target for each category. Returns the proportions too, a row for each."""
    source, target = pair.source, pair.target
    numbers = {
        k
        for k, knots in enumerate(encoder.columns)
        if not isinstance(knots, int) and len(knots) > 2
    }
    shared_numbers = numbers - set(pair.pairing.broadcast_conditions)
    if pair.pairing.source_is_broadcast or shared_numbers:
        raise ValueError(
            "target_groups and n_clusters cannot be combined with a numeric condition that "
            "varies in the target, or with one source for many targets; got conditions at "
            f"columns {pair.layout.positions}. "
            "Make the condition a category, or fit a map for each."
        )
    categories = [encoder.find_categories(sample.conditions) for sample in (source, target)]
    source_rows, target_rows = (
        group_row_indices(category, max(encoder.category_count, 1)) for category in categories
    )
    proportions = np.array(
        [
            estimate_proportions(source.take(a), target.take(b), group_count, scale)
            for a, b in zip(source_rows, target_rows)
        ]
    )
    reweighted = _reweight_groups(target, categories[1], proportions)
    size = min(pair.size, reweighted.size)
    return replace(
        pair, target=reweighted, size=size, target_is_condition_independent=False
    ), proportions


def estimate_proportions(source: Sample, target: Sample, group_count: int, scale: Array) -> Array:
    """The proportions of the target's groups that bring it nearest to the source."""
    source = source.subsample_rows(_SOURCE_ROWS)
    labels, group = np.unique(target.label, return_inverse=True)
    # A rare group may be the source's commonest, so each gives as many rows as it can.
    per_group = max(1, _TARGET_ROWS // len(labels))
    parts = [
        target.take(rows).subsample_rows(per_group)
        for rows in group_row_indices(group, len(labels))
    ]
    group = np.repeat(np.arange(len(parts)), [len(part.weight) for part in parts])
    within = np.concatenate([part.weight for part in parts])

    center = source.weight @ source.values
    rows = source.values, np.vstack([part.values for part in parts])
    cost = euclidean_distances(*((values - center) / scale for values in rows), squared=True)
    strength = _ENTROPIC_REGULARIZATION * cost.mean() + 1e-300
    kernel = np.exp(-np.minimum((cost - cost.min(1, keepdims=True)) / strength, _LARGEST_EXPONENT))

    proportions, scaling = np.zeros(len(parts)), within
    for _ in range(_MAX_ITERATIONS):
        arriving = (source.weight / (kernel @ scaling)) @ kernel
        # Scale each row to its weight within its group, without changing the group's mean log.
        log_proportions = np.bincount(group, within * np.log(arriving))
        previous, proportions = proportions, softmax(log_proportions)
        scaling = within * np.exp(log_proportions[group]) / arriving
        if np.abs(proportions - previous).max() < _TOLERANCE:
            break
    proportions[proportions < _NEGLIGIBLE * proportions.max()] = 0
    return np.bincount(labels, proportions / proportions.sum(), group_count)
