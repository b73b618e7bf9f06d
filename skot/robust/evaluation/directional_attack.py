"""A feasible adversary for any differentiable model.

The best martingale move is seldom x ± v. It is a rare, far move to where the loss is high, paid
back by a likely, short one the other way. So each row gets a few ascent directions, its loss is
tabulated along them, and a linear program picks the best distributions on that table. The table
does not depend on epsilon, so the risk cannot fall as epsilon grows.
"""

from typing import NamedTuple, Protocol

import numpy as np

from skot._arrays import TINY_NORM, Array, iter_row_slices
from skot.robust.evaluation.linear_program import solve_distribution_program
from skot.robust.limits import Limits

# Projected gradient ascent at these multiples of √rho, for so many steps, gives the directions.
# The first is the gradient itself, and the second the attack that moves every row equally far.
_ASCENTS = (0.0, 1), (1.0, 50), (3.0, 12), (10.0, 12)
_DISTANCES = 2.0 ** np.r_[-6, -5, np.arange(-12, 12) / 3, np.arange(8, 19) / 2]  # in √rho


class AttackObjective(Protocol):
    """One adversary's view of a model: a loss for each row, as a function of that row's move."""

    row_count: int
    feature_count: int  # of a move, in the cost's units
    size: int  # numbers that the model holds for a row

    def find_directions(self, rows: slice, unit: float, radius: float, step_count: int) -> Array:
        """Return a unit direction for each row, with a high loss at `radius` times `unit`."""

    def compute_losses_along(self, rows: slice, directions: Array, distances: Array) -> Array:
        """Return the losses, with a column for each distance."""

    def compute_displacements(self, moves: Array) -> Array:
        """Return the moves as changes of the features."""


class AttackResult(NamedTuple):
    """The points of the worst distribution."""

    risk: float
    row: Array
    probability: Array  # given the row
    line: Array
    distance: Array
    directions: Array | None  # (lines, rows, width), if they were kept


def run_directional_attack(
    objective: AttackObjective, weight: Array, limits: Limits, keep_directions: bool = False
) -> AttackResult:
    unit = np.sqrt(limits.rho)
    is_inactive = unit == 0 or objective.feature_count == 0
    distances = np.zeros(1) if is_inactive else unit * np.r_[-_DISTANCES[::-1], 0, _DISTANCES]
    ascents = _ASCENTS[:1] if is_inactive else _ASCENTS
    table = np.empty((objective.row_count, len(ascents), len(distances)))
    kept = (
        np.zeros((len(ascents), objective.row_count, objective.feature_count))
        if keep_directions
        else None
    )
    for rows in iter_row_slices(objective.row_count, objective.size):
        for k, (radius, n_steps) in enumerate(ascents):
            directions = objective.find_directions(rows, unit, radius, n_steps)
            table[rows, k] = objective.compute_losses_along(rows, directions, distances)
            if kept is not None:
                kept[k, rows] = directions
    if invalid_count := np.count_nonzero(~np.isfinite(table[:, 0, len(distances) // 2])):
        raise ValueError(
            f"estimator must have a finite loss on X; it is NaN or infinite on {invalid_count} "
            "rows."
        )
    table[~np.isfinite(table)] = -1  # a point that the model cannot evaluate is never chosen

    row, probability, line, distance_index = solve_distribution_program(
        table, distances, weight, limits
    )
    risk = (weight[row] * probability) @ table[row, line, distance_index]
    return AttackResult(float(risk), row, probability, line, distances[distance_index], kept)


def normalize_rows(vectors: Array) -> Array:
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return np.nan_to_num(vectors / np.maximum(lengths, TINY_NORM)[:, None], copy=False)
