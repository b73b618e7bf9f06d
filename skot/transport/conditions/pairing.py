"""Decide which rows are paired under which conditions, and make the samples agree on those."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skot._arrays import Array
from skot._table.layout import Layout, Levels
from skot._table.sample import Sample, compute_effective_size, find_unique_conditions
from skot.transport.conditions.overlap import apply_overlap_weights, broadcast_over_conditions

_COPIES_PER_ROW = 8  # this many copies under other conditions are about as informative as a new row


class Pairing(NamedTuple):
    """How `fit` paired the samples. If neither is broadcast, both get overlap weights."""

    source_is_broadcast: bool  # controls, which go onto each of the target's conditions
    broadcast_conditions: list[int]  # those over which the target is broadcast

    def match(self, source: Sample, target: Sample, layout: Layout) -> tuple[Sample, Sample]:
        """Give both samples one distribution of conditions."""
        condition_count = len(layout.positions)
        if condition_count == 0:
            return source, target
        broadcast_conditions = [
            k for k in self.broadcast_conditions if _is_constant(target.conditions[:, k])
        ]
        if broadcast_conditions:
            target = broadcast_over_conditions(target, source, broadcast_conditions)
        elif self.source_is_broadcast and _is_constant(source.conditions):
            return broadcast_over_conditions(source, target, list(range(condition_count))), target
        if len(broadcast_conditions) == condition_count:
            return source, target

        # The target's rows in a category that the source lacks cannot be paired.
        has_partner = np.ones(len(target.weight), bool)
        for k in np.flatnonzero(layout.categorical):
            has_partner &= np.isin(target.conditions[:, k], source.conditions[:, k])
        target = target.take(has_partner) if has_partner.any() else target
        return apply_overlap_weights(source, target, layout.category_count)


@dataclass(frozen=True)
class Pair:
    """Two samples with one distribution of conditions. Held-out rows come first in each."""

    source: Sample
    target: Sample
    layout: Layout  # of the conditions that they cover
    pairing: Pairing
    size: float  # the effective number of rows in the smaller sample
    target_is_condition_independent: bool  # the same under every condition
    own_category: Array | None  # the codes under which a broadcast sample goes onto itself

    def get_counted_weights(self, sample: Sample) -> Array:
        """The weights, without the rows that go onto themselves."""
        if self.own_category is None:
            return sample.weight
        is_own = (sample.conditions == self.own_category).any(1)
        return sample.weight if is_own.all() else sample.weight * ~is_own


def pair_samples(source: Sample, target: Sample, missing: list[int], layout: Layout) -> Pair:
    """Pair two samples with marked held-out rows. The target lacks the `missing` conditions."""
    pairing = _choose_pairing(source, target, missing, layout)
    sizes = [(sample.size, len(sample.weight)) for sample in (source, target)]
    if pairing.source_is_broadcast:
        labeled = _find_exclusive_labels(source, target, list(range(len(layout.positions))), layout)
        known = target = _add_identity_category(target, source, labeled)
    else:
        labeled = (
            []
            if missing
            else _find_exclusive_labels(target, source, pairing.broadcast_conditions, layout)
        )
        known = source = _add_identity_category(source, target, labeled)

    wider, layout = layout, _drop_unseen_levels(layout, known)
    source, target = (
        s._replace(conditions=layout.recode_conditions(s.conditions, wider))
        for s in (source, target)
    )
    own = None
    if labeled:
        own = np.full(len(layout.positions), np.nan)
        own[labeled] = (source if pairing.source_is_broadcast else target).conditions[0, labeled]
    if not pairing.source_is_broadcast:
        _check_categories(source, target, pairing.broadcast_conditions, layout)

    source, target = map(_sort_validation_first, pairing.match(source, target, layout))
    size = min(
        size * max(1, compute_effective_size(sample.weight) / row_count / _COPIES_PER_ROW)
        for (size, row_count), sample in zip(sizes, (source, target))
    )
    is_condition_independent = len(pairing.broadcast_conditions) == len(layout.positions)
    return Pair(
        source,
        target,
        _record_condition_ranges(layout, source, target),
        pairing,
        size,
        is_condition_independent,
        own,
    )


def _choose_pairing(source: Sample, target: Sample, missing: list[int], layout: Layout) -> Pairing:
    if _is_constant(target.conditions):
        return Pairing(False, list(range(len(layout.positions))))
    if _is_constant(source.conditions) and not missing:
        return Pairing(True, [])
    # A label that only the target has, such as "reference", is treated as a missing column.
    labeled = _find_exclusive_labels(target, source, list(range(len(layout.positions))), layout)
    return Pairing(False, sorted({*missing, *labeled}))


def _is_constant(conditions: Array) -> bool:
    return bool((conditions == conditions[0]).all())


def _find_exclusive_labels(
    broadcast_sample: Sample, varied: Sample, broadcast_conditions: list[int], layout: Layout
) -> list[int]:
    """The conditions in which the broadcast sample bears a category that the other lacks."""
    return [
        k
        for k in broadcast_conditions
        if layout.categorical[k]
        and _is_constant(broadcast_sample.conditions[:, k])
        and broadcast_sample.conditions[0, k] not in varied.conditions[:, k]
    ]


def _add_identity_category(varied: Sample, broadcast_sample: Sample, labeled: list[int]) -> Sample:
    """Add the broadcast sample's own category, under which it goes onto itself.

    Without it, the rows of a "control" or "reference" category could not be transformed.
    """
    if not labeled:
        return varied
    fraction = 1 / len(find_unique_conditions(varied.conditions[:, labeled])[0])
    return varied.concatenate_rows(
        broadcast_sample._replace(weight=fraction * broadcast_sample.weight)
    ).normalize_weights()


def _drop_unseen_levels(layout: Layout, known: Sample) -> Layout:
    """Keep the categories that this sample has."""
    levels = list(layout.levels)
    for k, old in enumerate(layout.levels):
        if isinstance(old, list):
            levels[k] = [old[int(code)] for code in np.unique(known.conditions[:, k])]
    return replace(layout, levels=levels)


def _record_condition_ranges(layout: Layout, source: Sample, target: Sample) -> Layout:
    """Record the range of each number that both samples cover."""
    levels: list[Levels] = []
    for old, source_part, target_part in zip(
        layout.levels, source.conditions.T, target.conditions.T
    ):
        shared = (
            float(max(source_part.min(), target_part.min())),
            float(min(source_part.max(), target_part.max())),
        )
        levels.append(old if isinstance(old, list) else shared)
    return replace(layout, levels=levels)


def _check_categories(
    source: Sample, target: Sample, broadcast_conditions: list[int], layout: Layout
) -> None:
    shared = layout.categorical & ~np.isin(np.arange(len(layout.positions)), broadcast_conditions)
    source_part, target_part = (
        set(map(tuple, find_unique_conditions(s.conditions * shared)[0])) for s in (source, target)
    )
    if missing := sorted(source_part - target_part):
        names = "; ".join(layout.describe(cell, shared) for cell in missing[:10])
        raise ValueError(
            f"X_target has no rows with {names}, but X has. Drop those rows from X, merge the "
            "categories, or drop the column from X_target to broadcast it over them."
        )


def _sort_validation_first(sample: Sample) -> Sample:
    if sample.validation[: np.count_nonzero(sample.validation)].all():
        return sample
    return sample.take(np.argsort(~sample.validation, kind="stable"))
