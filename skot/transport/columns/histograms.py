"""The distribution of each column's normal scores, from more rows than fit in memory."""

import numpy as np
from scipy.special import ndtri

from skot._arrays import Array

_MAX_SCORE, _BIN_COUNT = 6.0, 96  # the outer bins take all scores beyond
_EDGES = np.linspace(-_MAX_SCORE, _MAX_SCORE, _BIN_COUNT + 1)


class ScoreHistograms:
    """Each column's histogram over all rows, and then over those of each large category."""

    def __init__(self, set_count: int, column_count: int) -> None:
        self.mass = np.zeros((set_count, column_count, _BIN_COUNT), np.float32)

    def add_rows(self, scores: Array, weight: Array, row_set: Array) -> None:
        """`row_set` has the index of each row's own set, or 0."""
        bins = ((scores + _MAX_SCORE) / np.diff(_EDGES)[0]).clip(0, _BIN_COUNT - 1).astype(int)
        bins += _BIN_COUNT * np.arange(scores.shape[1])
        flat = self.mass.reshape(len(self.mass), -1)
        for index, mass, own in zip(bins, weight.tolist(), row_set.tolist()):
            for k in {0, own}:
                flat[k, index] += mass

    def move_scores(self, scores: Array, row_set: int, column: int) -> Array:
        """Return a column's quantiles at the levels of these standard normal `scores`."""
        levels = np.r_[0, np.cumsum(self.mass[row_set, column], dtype=np.float64)]
        # Beyond the outer occupied bins, a score moves as far as their inner edges do.
        inner = np.flatnonzero((levels > 0) & (levels < levels[-1]))
        if len(inner) == 0:
            return scores
        normal, first = np.unique(ndtri(levels[inner] / levels[-1]), return_index=True)
        return scores + np.interp(scores, normal, _EDGES[inner[first]] - normal)
