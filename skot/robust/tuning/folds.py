"""Validation folds that depend on neither the order of the rows nor the scale of the weights.

The unit of validation is a distinct row with all of its weight, so that a weight equals so many
repeats and no copy of a validation row is trained on. In a table of a few discrete columns, equal
rows are instead independent observations, and a distinct row counts as several units.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from skot._arrays import Array, Matrix, find_common_divisor, iter_row_slices, to_dense
from skot.robust.linear.features import Features
from skot.robust.problem import RobustProblem

FOLD_COUNT = 5
_KEY_TOLERANCE = 1e-11  # equal rows' projections differ by rounding alone
_COLLISION_SAMPLE_SIZE = 2000
_MIN_COLLISION_COUNT = 0.1  # expected copies of a row by chance, from which rows count as discrete
_MAX_WEIGHT_RATIO = 10  # to the mean weight in a validation loss, so that no row dominates it


class RhoSelection(NamedTuple):
    rho: float
    score: float  # the fraction of the null model's validation loss that the fit explains


class Fold(NamedTuple):
    train: Array
    test: Array
    test_fraction: Array | None = None  # of each row's weight, if a row may be on both sides

    def split(self, problem: RobustProblem) -> tuple[RobustProblem, RobustProblem]:
        """Return the training and validation problems."""
        if self.test_fraction is None:
            return problem.take(self.train), problem.take(self.test)
        training, validation = (
            replace(problem, weight=problem.weight * fraction)
            for fraction in (1 - self.test_fraction, self.test_fraction)
        )
        return training.take(self.train), validation.take(self.test)


@dataclass(frozen=True)
class ValidationUnits:
    """Groups of equal rows, in an order that depends only on their values."""

    group: Array  # of each row
    unit_count: Array  # of each group
    stratum: Array  # of each group
    unit_weight: Array  # of each group; the weights of all units sum to 1

    @classmethod
    def from_features(cls, features: Features, problem: RobustProblem) -> Self:
        mean, square = features.moments
        variance, rng = square - mean**2, np.random.default_rng(0)
        scale = np.sqrt(np.where(variance > 1e-13 * square, variance, np.inf))
        key = features.columns @ (rng.standard_normal(len(scale)) / scale)
        stratum, y = problem.loss.get_strata(problem.y), problem.y.reshape(len(key), -1)
        y = y - y.min(0)
        key += y / np.maximum(y.max(0), 1e-300) @ rng.uniform(1, 2, y.shape[1])
        order = np.argsort(key)
        if stratum.any():
            order = order[np.argsort(stratum[order], kind="stable")]
        is_new = np.r_[
            True, (np.diff(key[order]) > _KEY_TOLERANCE) | (np.diff(stratum[order]) != 0)
        ]
        group, first = np.empty(len(key), int), order[is_new]
        group[order] = np.cumsum(is_new) - 1

        weight, count = np.bincount(group, features.weight), np.ones(len(first), int)
        if np.ptp(weight) > 0 or len(first) < len(key):
            rows = first[:: -(-len(first) // _COLLISION_SAMPLE_SIZE)]
            if _has_collisions([problem.X[rows], y[rows]], len(first)):
                unit = find_common_divisor(features.weight) or features.weight.mean()
                count = np.maximum(np.round(weight / unit), 1).astype(int)
        return cls(group, count, stratum[first], weight / count)

    def compute_validation_weights(self, weight: Array) -> Array:
        """Return the row weights of a validation loss, in which no unit has excessive weight."""
        cap = _MAX_WEIGHT_RATIO * np.quantile(self.unit_weight, 0.75)
        weight = weight * np.minimum(1, cap / self.unit_weight)[self.group]
        return weight / weight.sum()

    def make_folds(self, max_count: int = FOLD_COUNT) -> list[Fold]:
        """Deal the units of each stratum to the folds in turn."""
        end = np.cumsum(self.unit_count)
        # A class's only unit is needed for training.
        can_validate = np.bincount(self.stratum, self.unit_count)[self.stratum] > 1
        folds = []
        for k in range(max_count):
            count = (end + k) // FOLD_COUNT - (end - self.unit_count + k) // FOLD_COUNT
            fraction = (can_validate * count / self.unit_count)[self.group]
            if fraction.any():
                folds.append(Fold(np.flatnonzero(fraction < 1), np.flatnonzero(fraction), fraction))
        return folds


def _has_collisions(tables: list[Matrix], distinct_count: int) -> bool:
    """Return whether independent columns with these values would often give equal rows."""
    expected_count = float(distinct_count)
    for table in tables:
        for columns in iter_row_slices(table.shape[1], table.shape[0]):
            for column in to_dense(table[:, columns]).T:
                counts = np.unique_counts(column).counts
                expected_count *= int(counts @ (counts - 1)) / max(
                    len(column) * (len(column) - 1), 1
                )
                if expected_count < _MIN_COLLISION_COUNT:
                    return False
    return True
