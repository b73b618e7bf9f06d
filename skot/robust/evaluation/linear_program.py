"""The linear program over a table of losses: each row's best distribution, within both limits.

At a Lagrange multiplier λ on the budget the rows decouple. Each takes the point where loss − λ·t²
is largest if that lies within epsilon, and else the highest chord over the point at epsilon. The
budget used falls as λ rises, and the optimum mixes the two best responses between which it crosses
rho.
"""

from typing import NamedTuple

import numpy as np

from skot._arrays import Array, iter_row_slices
from skot.robust.limits import Limits

_MAX_MULTIPLIERS = 200
_MAX_TANGENTS = 30  # alternations between a chord's endpoints; a few usually suffice
_TOLERANCE = 1e-11  # of the risk


class SupportPoints(NamedTuple):
    row: Array
    probability: Array
    line: Array
    distance_index: Array  # the index of the distance


class _GridBestResponse(NamedTuple):
    """Each row's two distance indices on one line."""

    line: Array
    distance_indices: Array
    probabilities: Array
    loss: float
    budget_used: float


def solve_distribution_program(
    table: Array, distances: Array, weight: Array, limits: Limits
) -> SupportPoints:
    """`table` has the shape (rows, lines, distances). The distances are symmetric about zero."""
    rho, epsilon = limits
    row_count, middle = len(table), len(distances) // 2
    stay = np.zeros(row_count, int), np.full((2, row_count), middle), np.full((2, row_count), 0.5)
    feasible_response = _GridBestResponse(
        *stay, loss=float(weight @ table[:, 0, middle]), budget_used=0.0
    )
    infeasible_response = (
        _compute_best_response(table, distances, weight, epsilon, multiplier=0.0)
        if middle
        else feasible_response
    )
    if infeasible_response.budget_used <= rho:
        return _mix_responses([infeasible_response], [1.0])

    # Each best response is a line under the dual function. The next multiplier is where the two
    # lines cross.
    for _ in range(_MAX_MULTIPLIERS):
        multiplier = (infeasible_response.loss - feasible_response.loss) / (
            infeasible_response.budget_used - feasible_response.budget_used
        )
        response = _compute_best_response(table, distances, weight, epsilon, multiplier)
        gain = (
            response.loss
            - feasible_response.loss
            - multiplier * (response.budget_used - feasible_response.budget_used)
        )
        if gain <= _TOLERANCE * abs(feasible_response.loss):
            break
        infeasible_response, feasible_response = (
            (response, feasible_response)
            if response.budget_used > rho
            else (infeasible_response, response)
        )
    fraction = (rho - feasible_response.budget_used) / (
        infeasible_response.budget_used - feasible_response.budget_used
    )
    return _mix_responses([infeasible_response, feasible_response], [fraction, 1 - fraction])


def _compute_best_response(
    table: Array, distances: Array, weight: Array, epsilon: float, multiplier: float
) -> _GridBestResponse:
    row_count, n_lines, n_indices = table.shape
    line, distance_indices, probabilities = (
        np.empty(row_count, int),
        np.empty((2, row_count), int),
        np.empty((2, row_count)),
    )
    for rows in iter_row_slices(row_count, 8 * n_lines * n_indices):
        net = (table[rows] - multiplier * distances**2).reshape(-1, n_indices)
        ends, fractions = _maximize_on_lines(net, distances, epsilon)
        values = (fractions * net[np.arange(len(net)), ends]).sum(0)
        line[rows] = values.reshape(-1, n_lines).argmax(1)
        chosen = np.arange(0, len(net), n_lines) + line[rows]
        distance_indices[:, rows], probabilities[:, rows] = ends[:, chosen], fractions[:, chosen]
    loss = (probabilities * table[np.arange(row_count), line, distance_indices]).sum(0) @ weight
    budget_used = (probabilities * distances[distance_indices] ** 2).sum(0) @ weight
    return _GridBestResponse(line, distance_indices, probabilities, float(loss), float(budget_used))


def _maximize_on_lines(net: Array, distances: Array, epsilon: float) -> tuple[Array, Array]:
    peak = net.argmax(1)
    ends, fractions = np.array([peak, peak]), np.full((2, len(net)), 0.5)
    beyond = np.flatnonzero(np.abs(distances[peak]) > epsilon)
    if len(beyond):
        # Mirror the lines whose peak is behind, so that every mean is held at +epsilon.
        is_mirrored, last = distances[peak[beyond]] < 0, len(distances) - 1
        values = np.where(is_mirrored[:, None], net[beyond, ::-1], net[beyond])
        near, far = _find_upper_tangents(
            values, distances, int(np.searchsorted(distances, epsilon, "right"))
        )
        far_fraction = (epsilon - distances[near]) / (distances[far] - distances[near])
        ends[:, beyond] = np.where(is_mirrored, [last - near, last - far], [near, far])
        fractions[:, beyond] = 1 - far_fraction, far_fraction
    return ends, fractions


def _find_upper_tangents(values: Array, distances: Array, cut: int) -> tuple[Array, Array]:
    """The upper common tangent of the points before `cut` and those from it on."""
    near, far = np.full(len(values), cut - 1), np.empty(len(values), int)
    active_indices = np.arange(len(values))

    def compute_slopes(origin: Array, others: slice) -> Array:
        rise = values[active_indices, others] - values[active_indices, origin][:, None]
        return rise / (distances[others] - distances[origin][:, None])

    for _ in range(_MAX_TANGENTS):
        far[active_indices] = cut + compute_slopes(near[active_indices], slice(cut, None)).argmax(1)
        previous, near[active_indices] = (
            near[active_indices],
            compute_slopes(far[active_indices], slice(cut)).argmin(1),
        )
        active_indices = active_indices[near[active_indices] != previous]
        if len(active_indices) == 0:
            break
    return near, far


def _mix_responses(responses: list[_GridBestResponse], fractions: list[float]) -> SupportPoints:
    """Mix the best responses, and merge the points that they have in common."""
    row_count = len(responses[0].line)
    line = np.concatenate([np.tile(response.line, 2) for response in responses])
    distance_index = np.concatenate([response.distance_indices.ravel() for response in responses])
    probability = np.concatenate(
        [
            fraction * response.probabilities.ravel()
            for response, fraction in zip(responses, fractions)
        ]
    )
    row = np.arange(len(distance_index)) % row_count
    key = np.ravel_multi_index(
        (row, line, distance_index), (row_count, line.max() + 1, distance_index.max() + 1)
    )
    _, first, index = np.unique(key, return_index=True, return_inverse=True)
    total = np.bincount(index, probability)
    first = first[total > 0]
    return SupportPoints(row[first], total[total > 0], line[first], distance_index[first])
