"""An attack on any model from its predictions alone.

A tree's gradient is zero, so directions come from finite differences at the attack's own radius:
each feature is moved that far both ways. The candidates combine the best few of those moves.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skot._arrays import Array, map_rows, to_dense
from skot.robust.evaluation.directional_attack import normalize_rows
from skot.robust.problem import RobustProblem

_ROUND_COUNT = 3  # the later rounds take differences around the best point so far
_MIN_RADIUS = 0.3  # in units of √rho; it stands in for the gradient's radius of zero


@dataclass(frozen=True)
class BlackBoxModel:
    predict: Callable[[Array], Array]  # a column for each output, or a logit for each class
    score: Callable[[Array], Array]  # the same, but graded where `predict` gives only labels
    layer_sizes: list[int]

    def compute_outputs(self, X: Array) -> Array:
        return self.predict(X)


class BlackBoxObjective:
    """The objective of one adversary, which attacks the model's `outputs`."""

    def __init__(
        self, model: BlackBoxModel, problem: RobustProblem, outputs: slice, y: Array
    ) -> None:
        self.model, self.cost, self.loss = model, problem.cost, problem.loss
        self.X, self.y, self.outputs = problem.X, y, outputs
        self.row_count, self.feature_count = len(y), int(problem.cost.movable.sum())
        self.size = 32 * problem.X.shape[1]

    def compute_displacements(self, moves: Array) -> Array:
        return self.cost.compute_displacements(moves)

    def _evaluate(
        self, rows: slice, make_moves: Callable[[slice], Array], count: int, is_graded: bool
    ) -> Array:
        """Return `count` values for each row. `make_moves` has the shape (part, rows, features)."""
        X, y = to_dense(self.X[rows]), self.y[rows]

        def evaluate_part(part: slice) -> Array:
            points = (X + self.compute_displacements(make_moves(part))).reshape(-1, X.shape[1])
            outputs = (self.model.score if is_graded else self.model.predict)(points)[
                :, self.outputs
            ]
            targets = np.tile(y, len(points) // len(y))
            compute = self.loss.compute_graded_values if is_graded else self.loss.compute_values
            return compute(outputs, targets).reshape(-1, len(y))

        return map_rows(evaluate_part, count, X.size, min_size=1).T

    def compute_losses_along(self, rows: slice, directions: Array, distances: Array) -> Array:
        return self._evaluate(
            rows, lambda part: distances[part, None, None] * directions, len(distances), False
        )

    def find_directions(self, rows: slice, unit: float, radius: float, step_count: int) -> Array:
        row_count, count = len(self.y[rows]), self.feature_count
        length, center = max(radius, _MIN_RADIUS) * unit, np.zeros((row_count, count))
        best, maximum = center, np.full(row_count, -np.inf)
        for round_index in range(min(_ROUND_COUNT, step_count) if length and count else 0):
            candidates = self._propose_directions(rows, length * best, length / (1 + round_index))
            candidates = normalize_rows(
                (best + candidates / (1 + round_index)).reshape(-1, count)
            ).reshape(candidates.shape)
            values = self._evaluate(rows, (length * candidates).__getitem__, len(candidates), True)
            chosen = candidates[values.argmax(1), np.arange(row_count)]
            best = np.where((values.max(1) > maximum)[:, None], chosen, best)
            maximum = np.maximum(maximum, values.max(1))
        return best

    def _propose_directions(self, rows: slice, center: Array, step: float) -> Array:
        """Return unit directions of shape (candidates, rows, features), from moves of each
        feature.
        """
        count = self.feature_count

        def make_moves(part: slice) -> Array:
            index = np.arange(2 * count + 1)[part, None]  # the last does not move
            steps = 1.0 * (index == np.arange(count)) - (index == count + np.arange(count))
            return center + step * steps[:, None]

        values = self._evaluate(rows, make_moves, 2 * count + 1, True)
        up, down = np.split(values[:, :-1] - values[:, -1:], 2, axis=1)
        # The central difference suits a smooth model, and the best few gains a tree.
        sign, gain = np.where(up >= down, 1.0, -1.0), np.maximum(np.maximum(up, down), 0)
        rank = np.argsort(np.argsort(-gain, axis=1, kind="stable"), axis=1)
        subsets = [(rank < 2**k) * sign for k in range(min(count, 16).bit_length())]
        candidates = np.array([up - down, sign * gain, *subsets])
        return normalize_rows(candidates.reshape(-1, count)).reshape(candidates.shape)
