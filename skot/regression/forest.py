"""A sum of regression trees, stored and evaluated as arrays."""

from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skot._arrays import Array, map_rows
from skot._saved.trees import export_trees

_LEVELS_PER_PASS = 4  # between two removals of the rows that have reached a leaf


class Forest(NamedTuple):
    """Nodes are in depth-first order, so that a node's left child is the next one."""

    roots: Array
    feature: Array
    threshold: Array  # features are compared in its dtype
    right: Array  # 0 at a leaf
    value: Array  # a column for each output
    baseline: Array

    @classmethod
    def from_ensembles(cls, ensembles: list[BaseEstimator]) -> "Forest":
        forest = cls(**export_trees(ensembles))
        return forest._replace(value=forest.value.astype(np.float32))

    def predict(self, X: Array) -> Array:
        """Return a column for each output."""
        with np.errstate(over="ignore"):
            X = X.astype(self.threshold.dtype)
        return map_rows(lambda rows: self._predict_chunk(X[rows]), len(X), 8 * len(self.roots))

    def _predict_chunk(self, X: Array) -> Array:
        leaves = np.repeat(self.roots, len(X))
        active, node = np.arange(len(leaves)), leaves.copy()
        offset, cells = np.tile(np.arange(len(X)) * X.shape[1], len(self.roots)), X.ravel()
        while len(active):
            for _ in range(_LEVELS_PER_PASS):
                right = self.right.take(node)
                is_right = cells.take(offset + self.feature.take(node)) > self.threshold.take(node)
                node = node + (right > 0) * (1 + is_right * (right - node - 1))
            leaves[active], is_inner = node, np.flatnonzero(self.right.take(node))
            active, node, offset = active[is_inner], node[is_inner], offset[is_inner]
        values = self.value.take(leaves, 0).reshape(len(self.roots), len(X), -1)
        return self.baseline + values.sum(0, np.float64)
