"""Folds that keep each group of rows together."""

import numpy as np

from skot._arrays import Array


def assign_folds(
    group: Array,
    fold_count: int,
    rng: np.random.Generator | None = None,
    stratum: Array | None = None,
) -> Array:
    """Return each row's fold. Groups are dealt in turn: by `stratum`, and shuffled by `rng`.

    `stratum` has an entry for each distinct group, in sorted order.
    """
    is_present = np.bincount(group) > 0
    count = np.count_nonzero(is_present)
    turn = np.arange(count) if rng is None else rng.permutation(count)
    if stratum is not None:
        turn = np.argsort(np.lexsort([turn, stratum]))
    return (turn % fold_count)[(np.cumsum(is_present) - 1)[group]]
