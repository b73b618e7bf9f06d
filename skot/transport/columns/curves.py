"""Monotone curves through knots, with their inverses and slopes.

Between two knots that rise, a curve is the rational quadratic

    y = y₀ + t·(b + a·t) / (1 + c·t + e·t²),      t = x − x₀,

that has the knots' slopes. Whatever those are, it is strictly increasing, and its inverse is the
root of a quadratic. The same form gives a flat piece, a straight tail, and a tail that nears
zero. A flat piece is an atom of y. Two knots with one x are a jump between two atoms.

No method branches on a value, so all of them can be traced and exported.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array
from skot._training import as_tensor, gather_entries, search_range
from skot.transport.columns.marginal import Domain

_TAIL_KNOTS = 4  # a tail's slope is the secant over these, since the last alone is one row's
_END_MARGIN = 2  # of the least step between values; see `_widen_end_atoms`
_MAX_TAIL_SLOPE = 2  # times the secant over all knots, which bounds the extrapolation


class Knots(NamedTuple):
    x: Array
    y: Array
    level: Array  # the fraction of the rows below each knot
    slope: Array | None = None  # None to estimate it from the neighbours
    domain: Domain = Domain()
    max_tail_slope: float = np.inf

    @classmethod
    def from_slope(cls, slope: float, y: float = 0.0) -> "Knots":
        """y = slope·x, with its one knot at this y."""
        return cls(np.array([y / slope]), np.array([y]), np.array([0.5]), np.array([slope]))


class Curves(NamedTuple):
    """Concatenated curves. The methods take, for each entry, the index of its curve."""

    x: Tensor  # each curve's knots, followed by infinity
    y: Tensor
    level: Tensor
    pieces: Tensor  # x₀, y₀, b, a, c and e of the piece that ends at each knot
    start: Tensor  # the index of each curve's first knot
    stop: Tensor  # the index of its infinity
    single_precision: Tensor  # whether its y is rounded to float32, to find a tie in either dtype
    depth: int  # of the binary search among the knots of one curve
    has_atoms: bool  # in any curve; without them, inverting takes one search in place of three

    @classmethod
    def from_knots(cls, curves: list[Knots]) -> "Curves":
        curves = list(map(_widen_end_atoms, curves))
        with np.errstate(over="ignore"):
            rounded = [knots.y.astype(np.float32).astype(np.float64) for knots in curves]
        is_lossless = [
            np.array_equal(key[1:] > key[:-1], rises := np.diff(knots.y) > 0) and not rises.all()
            for key, knots in zip(rounded, curves)
        ]
        keys = [key if flag else knots.y for key, flag, knots in zip(rounded, is_lossless, curves)]
        x, y, level = (
            np.concatenate([np.empty(0), *(np.append(array, np.inf) for array in arrays)])
            for arrays in ([knots.x for knots in curves], keys, [knots.level for knots in curves])
        )
        pieces = np.hstack([np.empty((6, 0)), *map(_compute_piece_coefficients, curves)])
        size = np.array([len(knots.x) for knots in curves], int)
        stop = np.cumsum(size + 1) - 1
        arrays = x, y, level, pieces, stop - size, stop, np.array(is_lossless, bool)
        depth, has_atoms = int(size.max(initial=0)).bit_length(), bool((y[1:] == y[:-1]).any())
        return cls(*map(as_tensor, arrays), depth, has_atoms)  # type: ignore

    def forward(self, x: Tensor, curve: Tensor) -> Tensor:
        x0, y0, b, a, c, e = self._gather_coefficients(self._search(self.x, x, curve))
        t = x - x0
        return y0 + (b + a * t) * t / ((c + e * t) * t + 1)

    def compute_slope(self, x: Tensor, curve: Tensor) -> Tensor:
        x0, _, b, a, c, e = self._gather_coefficients(self._search(self.x, x, curve))
        t = x - x0
        return (b + t * (2 * a + t * (a * c - b * e))) / (1 + t * (c + e * t)) ** 2

    def locate_values(self, y: Tensor, curve: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range of the knots that equal each y. Two or more make an atom."""
        if not self.has_atoms:
            return (after := self._search(self.y, y, curve)), after
        key = torch.where(gather_entries(self.single_precision, curve), y.float().to(y.dtype), y)
        return self._search(self.y, key, curve, right=False), self._search(self.y, key, curve)

    def invert(self, y: Tensor, first: Tensor, after: Tensor, position: Tensor) -> Tensor:
        """Return the x of each located y. In an atom, it is the quantile at `position`."""
        x = self.invert_rising(y, after)
        if not self.has_atoms:
            return x
        return torch.where(after - first > 1, self._interpolate_ties(first, after, position), x)

    def find_end(self, x: Tensor, first: Tensor, after: Tensor, side: int) -> Tensor:
        """Return x, or in an atom its lower end for the `side` 0, and its upper end for 1."""
        index = torch.maximum(after - 1, first) if side else first
        return torch.where(after - first > 1, gather_entries(self.x, index), x)

    def invert_rising(self, y: Tensor, after: Tensor) -> Tensor:
        x0, y0, b, a, c, e = self._gather_coefficients(after)
        rise = y - y0
        linear, quadratic = b - c * rise, a - e * rise
        discriminant = linear**2 + 4 * quadratic * rise
        is_real = discriminant > 0
        denominator = (linear + torch.where(is_real, discriminant, 1.0).sqrt() * is_real) / 2
        # No x reaches a y beyond a bound, or within a jump: extrapolate, or stay at the knot.
        denominator = torch.where(denominator > 1e-12 * b, denominator, b)
        return x0 + rise / torch.where(b > 0, denominator, torch.inf)

    def _interpolate_ties(self, first: Tensor, after: Tensor, position: Tensor) -> Tensor:
        last = torch.maximum(after - 1, first)
        bottom, top = gather_entries(self.level, first), gather_entries(self.level, last)
        level = bottom + (top - bottom) * position
        upper = search_range(self.level, level, first, last, self.depth, right=False)
        lower = torch.maximum(upper - 1, first)
        below, above = gather_entries(self.level, lower), gather_entries(self.level, upper)
        left, right = gather_entries(self.x, lower), gather_entries(self.x, upper)
        return left + (right - left) * torch.where(
            above > below, (level - below) / (above - below), 0.0
        )

    def _search(self, table: Tensor, values: Tensor, curve: Tensor, right: bool = True) -> Tensor:
        start, stop = gather_entries(self.start, curve), gather_entries(self.stop, curve)
        return search_range(table, values.detach(), start, stop, self.depth, right)

    def _gather_coefficients(self, piece: Tensor) -> list[Tensor]:
        return [gather_entries(self.pieces[k], piece) for k in range(6)]


def _widen_end_atoms(knots: Knots) -> Knots:
    """Extrapolate beyond an outer atom only from `_END_MARGIN` steps out, by a jump onto the tail.

    Ordinary new rows then keep to a grade's own values, and far ones still extrapolate.
    """
    x, y, level, slope, domain, _ = knots
    steps = np.diff(y)
    if slope is not None or not (steps.any() and np.ptp(x) > 0):
        return knots
    rise = _END_MARGIN * steps[steps > 0].min()
    run = rise * np.ptp(x) / np.ptp(y)
    if steps[-1] == 0 and y[-1] < domain.upper:
        x, level = np.r_[x, x[-1] + run, x[-1] + run], np.r_[level, level[-1], level[-1]]
        y = np.r_[y, y[-1], min(y[-1] + rise, domain.upper)]
    if steps[0] == 0 and y[0] > domain.lower:
        x, level = np.r_[x[0] - run, x[0] - run, x], np.r_[level[0], level[0], level]
        y = np.r_[max(y[0] - rise, domain.lower), y[0], y]
    return knots._replace(x=x, y=y, level=level)


def _compute_piece_coefficients(knots: Knots) -> Array:
    """The coefficients of the lower tail, of each interval, and of the upper tail."""
    x, y = knots.x, knots.y
    width, height = np.diff(x), np.diff(y)
    rises = (width > 0) & (height > 0)
    width = np.where(rises, width, 1)
    secant = np.where(rises, height / width, 0)
    slope = _compute_slopes(knots, secant) if knots.slope is None else knots.slope

    curvature_term = (slope[:-1] + slope[1:]) / np.where(rises, secant, 1) - 2
    shape = [
        slope[:-1],
        (secant - slope[:-1]) / width,
        curvature_term / width,
        -curvature_term / width**2,
    ]
    intervals = np.vstack([x[:-1], y[:-1], rises * np.array(shape)])

    def compute_tail(end: int, direction: int, bound: float) -> Array:
        slack = direction * (bound - y[end])
        if slack == 0 and slope[end] == 0:
            return np.array([x[end], y[end], 0, 0, 0, 0])
        tail_slope = min(slope[end] or np.ptp(y) / (np.ptp(x) or 1), knots.max_tail_slope)
        curvature = direction * tail_slope / slack if bound == 0 and slack > 0 else 0
        return np.array([x[end], y[end], tail_slope, 0, curvature, 0])

    lower, upper = compute_tail(0, -1, knots.domain.lower), compute_tail(-1, 1, knots.domain.upper)
    return np.column_stack([lower, intervals, upper])


def _compute_slopes(knots: Knots, secant: Array) -> Array:
    """The harmonic mean of the secants on either side, or the one that rises."""
    left, right = np.r_[0, secant], np.r_[secant, 0]
    both = (left > 0) & (right > 0)
    slope = np.where(both, 2 * left * right / np.where(both, left + right, 1), left + right)
    reach = min(_TAIL_KNOTS, len(secant))
    for end, inner in (0, reach), (-1, -1 - reach):
        if slope[end] > 0:
            outer = (knots.y[inner] - knots.y[end]) / (knots.x[inner] - knots.x[end])
            slope[end] = min(outer, _MAX_TAIL_SLOPE * np.ptp(knots.y) / np.ptp(knots.x))
    return slope
