"""A model as the line adversary sees it: a linear first step, and a head that gives the loss.

Only moves in the span of a first linear layer change anything, so the adversary works there.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import softmax

from skot._arrays import Array
from skot.robust.cost import Cost
from skot.robust.evaluation.directional_attack import normalize_rows
from skot.robust.losses import Loss, compute_wrong_class_log_odds


class Head(Protocol):
    """The rest of a model, up to one loss."""

    size: int

    def compute_surrogate_and_gradient(self, inputs: Array, y: Array) -> tuple[Array, Array]:
        """Return an increasing function of the loss that does not saturate, and its gradient."""

    def compute_losses(self, inputs: Array, y: Array) -> Array: ...


@dataclass
class SoftmaxHead:
    size: int
    loss: Loss

    def compute_surrogate_and_gradient(self, inputs: Array, y: Array) -> tuple[Array, Array]:
        is_label = y[:, None] == np.arange(inputs.shape[1])
        gradient = softmax(np.where(is_label, -np.inf, inputs), axis=1) - is_label
        return compute_wrong_class_log_odds(inputs, y), gradient

    def compute_losses(self, inputs: Array, y: Array) -> Array:
        return self.loss.compute_values(inputs, y)


class HeadAttackObjective:
    """`inputs` are the head's on the unmoved rows: X·weights + a constant, or else X itself."""

    def __init__(
        self, head: Head, inputs: Array, y: Array, cost: Cost, weights: Array | None
    ) -> None:
        self.head, self.inputs, self.y, self.cost = head, inputs, y, cost
        self.row_count, self.size = len(inputs), max(head.size, inputs.shape[1])
        self.basis = self.effect = None
        self.feature_count = int(cost.movable.sum())
        if weights is not None:
            self.basis, self.effect = np.linalg.qr(cost.scale_gradient(weights.T).T)
            self.feature_count = len(self.effect)

    def _compute_input_change(self, moves: Array) -> Array:
        return (
            self.cost.compute_displacements(moves) if self.effect is None else moves @ self.effect
        )

    def compute_surrogate_and_gradient(self, rows: slice, moves: Array) -> tuple[Array, Array]:
        surrogate, gradient = self.head.compute_surrogate_and_gradient(
            self.inputs[rows] + self._compute_input_change(moves), self.y[rows]
        )
        return surrogate, self.cost.scale_gradient(
            gradient
        ) if self.effect is None else gradient @ self.effect.T

    def find_directions(self, rows: slice, unit: float, radius: float, step_count: int) -> Array:
        """Return the best direction that projected gradient ascent on the sphere visits."""
        row_count = len(self.y[rows])
        _, gradient = self.compute_surrogate_and_gradient(
            rows, np.zeros((row_count, self.feature_count))
        )
        # A row with no gradient starts in one fixed direction, whatever its index in the table.
        fallback = np.random.default_rng(0).standard_normal((1, self.feature_count))
        direction = best = normalize_rows(
            np.where(gradient.any(1, keepdims=True), gradient, fallback)
        )
        maximum = np.full(row_count, -np.inf)
        for step in range(step_count if radius * unit else 0):
            value, gradient = self.compute_surrogate_and_gradient(rows, radius * unit * direction)
            best, maximum = (
                np.where((value > maximum)[:, None], direction, best),
                np.fmax(value, maximum),
            )
            length = 0.99 * (1 - step / step_count)
            direction = normalize_rows(direction + length * normalize_rows(gradient))
        return best

    def compute_losses_along(self, rows: slice, directions: Array, distances: Array) -> Array:
        start, change, y = self.inputs[rows], self._compute_input_change(directions), self.y[rows]
        # Few rows share a call among many distances.
        parts = np.array_split(
            distances, min(len(distances), 1 + len(distances) * len(y) * self.size // 2**17)
        )
        losses = [
            self.head.compute_losses(
                (start + part[:, None, None] * change).reshape(-1, start.shape[1]),
                np.tile(y, len(part)),
            )
            for part in parts
        ]
        return np.concatenate(losses).reshape(len(distances), -1).T

    def compute_displacements(self, moves: Array) -> Array:
        return self.cost.compute_displacements(
            moves if self.basis is None else moves @ self.basis.T
        )
