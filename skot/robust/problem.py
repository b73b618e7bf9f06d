"""What an estimator hands to a solver."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skot._arrays import Array, Matrix
from skot._table.equal_rows import find_distinct_rows
from skot.robust.cost import Cost
from skot.robust.losses import Loss


@dataclass(frozen=True)
class RobustProblem:
    """Rows, their loss, and the cost of moving them.

    The limits travel beside it, since a search solves one problem under many.
    """

    X: Matrix
    y: Array  # a column for each output, or class indices
    weight: Array  # counts repeats
    loss: Loss
    n_outputs: int  # or classes
    cost: Cost
    fit_intercept: bool
    sample_size: float  # the total weight or the number of rows, whichever is larger

    @property
    def linear_output_count(self) -> int:
        return self.loss.count_linear_outputs(self.n_outputs)

    def take(self, rows: Array) -> Self:
        fraction = self.weight[rows].sum() / self.weight.sum()
        return replace(
            self,
            X=self.X[rows],
            y=self.y[rows],
            weight=self.weight[rows],
            sample_size=fraction * self.sample_size,
        )

    def drop_zero_weights(self) -> Self:
        return self if self.weight.all() else self.take(np.flatnonzero(self.weight))

    def merge_duplicates(self) -> Self:
        """Distinct dense rows in a canonical order, for solvers whose path follows the order."""
        index, total = find_distinct_rows(self.weight, self.X, self.y.reshape(len(self.y), -1))
        return replace(self, X=self.X[index], y=self.y[index], weight=total)
