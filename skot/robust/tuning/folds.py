"""Validation folds that depend on neither the order of the rows nor the scale of the weights.

The unit of validation is a distinct row with all of its weight, so that a weight equals so many
repeats and no copy of a validation row is trained on. In a table of a few discrete columns, equal
rows are instead independent observations, and a distinct row counts as several units.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from skot._arrays import Array
from skot._table.equal_rows import find_common_divisor, has_chance_duplicates, sort_equal_rows
from skot.robust.problem import RobustProblem

FOLD_COUNT = 5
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
    def from_problem(cls, problem: RobustProblem) -> Self:
        """The weights of `problem` must be positive."""
        stratum, y = problem.loss.get_strata(problem.y), problem.y.reshape(len(problem.y), -1)
        order, is_new = sort_equal_rows(problem.weight > 0, problem.X, y)
        if stratum.any():  # equal rows have one stratum, so they stay adjacent
            by_stratum = np.argsort(stratum[order], kind="stable")
            order, is_new = order[by_stratum], is_new[by_stratum]
        group, first = np.empty(len(y), int), order[is_new]
        group[order] = np.cumsum(is_new) - 1

        row_weight = problem.weight / problem.weight.sum()
        weight, count = np.bincount(group, row_weight), np.ones(len(first), int)
        has_repeats = np.ptp(weight) > 0 or len(first) < len(y)
        if has_repeats and has_chance_duplicates(first, problem.X, y):
            unit = find_common_divisor(row_weight) or row_weight.mean()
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
