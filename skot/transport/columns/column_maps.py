"""The latent-variable model of a table's columns.

Each column is a non-decreasing function of a continuous latent variable: a curve, then rounding if
it holds integers, then clipping to its bounds. An observed value therefore stands for an interval
of the latent variable: a point, unless the value is tied. Points are the columns of a tensor.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array
from skot._training import as_tensor, gather_entries
from skot.transport.columns.curves import Curves, Knots
from skot.transport.columns.equalities import Equality
from skot.transport.context import ConditionBatch

# How a tied cell's position in its interval is chosen. The values are part of the saved format.
MIDDLE, ROW_HASH, ROW_ORDER = range(3)
# So is the hash: Lehmer's generator, modulo a prime.
_PRIME, _MULTIPLIER = 2**31 - 1, 1_343_714_438
_BISECTION_COUNT, _MAX_SHIFT = 32, 16.0  # the shift is in latent standard deviations


class LatentShift(NamedTuple):
    """A linear equality, and the direction in which the latent variables move to satisfy it."""

    rows: list[int]  # among the curves' columns
    coef: Tensor
    total: Tensor
    direction: Tensor


class Cells(NamedTuple):
    """What observed values say of their latent variables."""

    point: Tensor  # in the interval, at `position`
    lower: Tensor
    upper: Tensor
    position: Tensor  # between 0 and 1


@dataclass(frozen=True)
class ColumnMaps:
    """Curves for some of a table's columns, by category. The other columns pass unchanged."""

    columns: list[int]
    curves: Curves  # for each column, the common curve and then the categories' own
    choice: Tensor  # the index of each category's curve among those of a column
    domain: Tensor  # each field of `Domain`, as a column with a row for each curve's column
    tied_columns: list[int]  # in which an interval may be more than a point
    has_integers: bool
    tie_rule: int = MIDDLE
    is_gaussian: bool = False  # whether a tied cell's latent variable depends on its row
    shifts: list[LatentShift] = field(default_factory=list)

    @classmethod
    def from_knots(cls, knots: dict[int, list[Knots]], choice: Array) -> Self:
        """`knots` has, for each column, the common knots and then the categories' own."""
        knots = dict(sorted(knots.items()))
        curves = Curves.from_knots([item for items in zip(*knots.values()) for item in items])
        domain = np.array([items[0].domain for items in knots.values()], float).reshape(-1, 4)
        tied_columns = [
            j
            for j, items in knots.items()
            if any(item.domain.is_integer or (item.y[1:] == item.y[:-1]).any() for item in items)
        ]
        tensors = as_tensor(choice), as_tensor(domain.T[:, :, None])
        return cls(list(knots), curves, *tensors, tied_columns, bool(domain[:, 2].any()))

    @classmethod
    def make_identity(cls) -> Self:
        return cls.from_knots({}, np.zeros(1, int))

    def add_equalities(self, equalities: Iterable[Equality], latent_std: Array) -> Self:
        """Make `forward` satisfy the equalities whose columns all have curves."""
        shifts, is_free = [], np.ones(len(latent_std), bool)
        for columns, coef, total in equalities:
            if set(columns) <= set(self.columns):
                # Each equality has a column of its own, so it need not move an earlier one's.
                direction = np.sign(coef) * (latent_std * is_free)[columns]
                tensors = map(as_tensor, (coef[:, None], np.array(total), direction[:, None]))
                shifts.append(LatentShift([self.columns.index(j) for j in columns], *tensors))
                is_free[columns] = False
        return replace(self, shifts=shifts)

    def forward(self, x: Tensor, category: Tensor) -> Tensor:
        """Return the observed values of latent points."""
        if not self.columns:
            return x
        part, curve = self._select_rows(x), self._find_curves(category)
        part = self._shift_onto_equalities(part, curve)
        y = self._evaluate(part, curve)
        for shift in self.shifts:  # a Newton step removes the residual, and gives the derivative
            direction = self._compute_projection(shift, part.detach(), curve)
            y = y - direction * ((shift.coef * y[shift.rows]).sum(0) - shift.total)
            # Where a curve jumps, that step may cross a bound: take the rest from the others.
            y = _clip_values(y, self.domain)
            slack = torch.minimum(y - self.domain[0], self.domain[1] - y).detach()
            direction = self._normalize_change(
                shift, torch.minimum(direction.abs(), slack) * direction.sign()
            )
            y = y - direction * ((shift.coef * y[shift.rows]).sum(0) - shift.total).detach()
        return self._insert_rows(y, x)

    def compute_slope(self, x: Tensor, category: Tensor) -> Tensor:
        """Return the slopes of the curves alone, before rounding and clipping."""
        if not self.columns:
            return torch.ones_like(x)
        slope = self.curves.compute_slope(self._select_rows(x), self._find_curves(category))
        return self._insert_rows(slope, torch.ones_like(x))

    def apply_jacobian(self, x: Tensor, category: Tensor, matrices: Tensor) -> Tensor:
        """Multiply a matrix for each point, on the left, by the Jacobian of `forward`."""
        if not self.columns:
            return matrices
        curve = self._find_curves(category)
        part = self._shift_onto_equalities(self._select_rows(x), curve)
        rows = self._compute_clipped_slope(part, curve).T[:, :, None] * matrices[:, self.columns]
        for shift in self.shifts:
            direction = self._compute_projection(shift, part, curve).T[:, :, None]
            rows = rows - direction * (shift.coef.T @ rows[:, shift.rows])
        matrices[:, self.columns] = rows
        return matrices

    def invert(self, y: Tensor, context: ConditionBatch) -> Tensor:
        """Return a latent point of each row, from each tied cell's own distribution."""
        return self.locate_cells(y, context, with_intervals=False).point

    def locate_cells(
        self, y: Tensor, context: ConditionBatch, with_intervals: bool = True
    ) -> Cells:
        """Return each cell's interval, and its point at the position that `tie_rule` gives."""
        middle = torch.full_like(y, 0.5)
        if not self.columns:
            return Cells(y, y, y, middle)
        part, curve = self._select_rows(y), self._find_curves(context.category)
        first, after = self.curves.locate_values(part, curve)
        position = self._choose_positions(first, after, curve, context.row_index).to(y.dtype)
        latent = self.curves.invert(part, first, after, position)
        point = self._insert_rows(latent, y)
        ends = [point, point]
        if with_intervals and self.tied_columns:
            found = self._find_ends(part.detach(), curve, latent.detach(), first, after)
            ends = [self._insert_rows(end, y.detach()) for end in found]
        return Cells(point, ends[0], ends[1], self._insert_rows(position, middle))

    def locate_middles(self, y: Tensor, context: ConditionBatch, may_branch: bool) -> Cells:
        """The same, with each point at its interval's median, which is a function of its value.

        So if the code `may_branch` on the values, it locates only one zero in each column.
        """

        def locate_entries(values: Tensor, curve: Tensor) -> list[Tensor]:
            first, after = self.curves.locate_values(values, curve)
            latent = self.curves.invert(values, first, after, torch.full_like(values, 0.5))
            ends = self._find_ends(values.detach(), curve, latent.detach(), first, after)
            return [first, after, latent, *ends]

        part, curve = self._select_rows(y), self._find_curves(context.category)
        if may_branch and curve.shape[1] == 1 and 2 * part.count_nonzero() < part.numel():
            index = part.nonzero(as_tuple=True)
            zeros = locate_entries(torch.zeros_like(part[:, :1]), curve)
            others = locate_entries(part[index], curve[index[0], 0])
            results = [
                zero.repeat(1, part.shape[1]).index_put_(index, other)
                for zero, other in zip(zeros, others)
            ]
        else:
            results = locate_entries(part, curve)
        first, after, *points = results
        position = self._choose_positions(first, after, curve, context.row_index).to(y.dtype)
        point, lower, upper = (self._insert_rows(item, y) for item in points)
        return Cells(point, lower, upper, self._insert_rows(position, torch.full_like(y, 0.5)))

    def _find_ends(
        self, values: Tensor, curve: Tensor, latent: Tensor, first: Tensor, after: Tensor
    ) -> list[Tensor]:
        """Return both ends of the intervals of located `values`."""
        if not self.has_integers:
            return [self.curves.find_end(latent, first, after, side) for side in (0, 1)]
        ends, step = [], gather_entries(self.domain[2, :, 0], curve % len(self.columns))
        for side in 0, 1:
            edge = values + (side - 0.5) * step
            knots = self.curves.locate_values(edge, curve)
            latent = self.curves.invert_rising(edge, knots[1])
            ends.append(self.curves.find_end(latent, *knots, side))
        return ends

    def compute_log_units(self, y: Tensor, cells: Cells, category: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's term of a log-density, and a mask of the values that cannot occur."""
        is_impossible = torch.zeros_like(y, dtype=torch.bool)
        if not self.columns:
            return torch.zeros_like(y), is_impossible
        part, curve = self._select_rows(y), self._find_curves(category)
        is_tied = self._select_rows(cells.upper > cells.lower)
        slope = self.curves.compute_slope(self._select_rows(cells.point), curve)
        is_off = (~is_tied & ~(slope > 0)) | ((self.domain[2] > 0) & (part != part.round()))
        # The first level is about half a row's probability.
        penalty = self.curves.level[self.curves.start[curve]].log() - 3
        terms = torch.where(is_off, penalty, -torch.where(is_tied, self.domain[3], slope).log())
        return self._insert_rows(terms, torch.zeros_like(y)), self._insert_rows(
            is_off, is_impossible
        )

    def _evaluate(self, x: Tensor, curve: Tensor, rows: list[int] | slice = slice(None)) -> Tensor:
        y, domain = self.curves.forward(x, curve), self.domain[:, rows]
        if self.tied_columns:
            y = y + ((y.round() - y) * domain[2]).detach()
        return _clip_values(y, domain)

    def _compute_clipped_slope(self, x: Tensor, curve: Tensor) -> Tensor:
        y = self.curves.forward(x, curve)
        return self.curves.compute_slope(x, curve) * ((y >= self.domain[0]) & (y <= self.domain[1]))

    def _shift_onto_equalities(self, x: Tensor, curve: Tensor) -> Tensor:
        """An equality's residual increases with the shift, so bisection finds its root."""
        for rows, coef, total, direction in self.shifts:
            start, own_curve = x[rows].detach(), curve[rows]
            length = torch.zeros_like(start[0]) + _MAX_SHIFT
            tolerance = 1e-9 * coef.abs().min()
            for count in range(_BISECTION_COUNT):
                trial = length - _MAX_SHIFT / 2**count
                y = self._evaluate(start + direction * trial, own_curve, rows)
                length = torch.where((coef * y).sum(0) >= total - tolerance, trial, length)
            x = insert_rows(x[rows] + direction * length, x, rows)
        return x

    def _compute_projection(self, shift: LatentShift, x: Tensor, curve: Tensor) -> Tensor:
        """Return the change in the values that raises the equality's left side by 1."""
        slope = self._compute_clipped_slope(x, curve) * (1 - self.domain[2])
        change = insert_rows(slope[shift.rows] * shift.direction, torch.zeros_like(x), shift.rows)
        return self._normalize_change(shift, change)

    def _normalize_change(self, shift: LatentShift, change: Tensor) -> Tensor:
        gain = (shift.coef * change[shift.rows]).sum(0)
        return change / torch.where(gain > 0, gain, 1.0)

    def _choose_positions(
        self, first: Tensor, after: Tensor, curve: Tensor, index: Tensor
    ) -> Tensor:
        if self.tie_rule == MIDDLE:
            return torch.full_like(first, 0.5, dtype=torch.float64)
        # Knot indices identify a row in either float dtype.
        count = len(self.columns)
        powers = as_tensor(_list_hash_powers(2 * count)).to(first.device)
        indices = first + after - 2 * self.curves.start[curve]
        key = ((indices + 1) * powers[:count, None]).sum(0) % _PRIME
        position = (key * powers[count:, None] % _PRIME).double() / _PRIME
        if self.tie_rule == ROW_HASH:
            return position
        is_wholly_tied = (after - first <= 1).sum(0) == 0
        return torch.where(is_wholly_tied, compute_kronecker_points(index, count), position)

    def _find_curves(self, category: Tensor) -> Tensor:
        """Return each cell's curve, or a column of them if all points share those."""
        count = len(self.columns)
        curve = torch.arange(count, device=category.device)[:, None]
        return curve + self.choice[category] * count if self.choice.shape[0] > 1 else curve

    def _select_rows(self, points: Tensor) -> Tensor:
        return points if self._covers_all_rows(points) else points[self.columns]

    def _insert_rows(self, part: Tensor, points: Tensor) -> Tensor:
        return part if self._covers_all_rows(points) else insert_rows(part, points, self.columns)

    def _covers_all_rows(self, points: Tensor) -> bool:
        return self.columns == list(range(points.shape[0]))


def compute_kronecker_points(index: Tensor, dimension: int) -> Tensor:
    """Return these points, as columns, of a low-discrepancy sequence that starts at the centre."""
    steps = as_tensor(_list_kronecker_steps(dimension)).to(index.device)
    points = 0.5 + steps[:, None] * index
    return points - points.floor()


@lru_cache(4)
def _list_kronecker_steps(count: int) -> Array:
    candidates = range(2, 16 * count + 4)
    primes = (k for k in candidates if all(k % divisor for divisor in range(2, math.isqrt(k) + 1)))
    return np.sqrt(list(itertools.islice(primes, count))) % 1


@lru_cache(4)
def _list_hash_powers(count: int) -> Array:
    return np.array([pow(_MULTIPLIER, j + 1, _PRIME) for j in range(count)], np.int64)


def _clip_values(y: Tensor, domain: Tensor) -> Tensor:
    return torch.where(y < domain[0], domain[0], torch.where(y > domain[1], domain[1], y))


def insert_rows(part: Tensor, points: Tensor, rows: list[int]) -> Tensor:
    """Return a copy of `points` in which `part` replaces these rows."""
    order = len(rows) + np.arange(int(points.shape[0]))
    order[rows] = np.arange(len(rows))
    return torch.cat([part, points])[as_tensor(order)]
