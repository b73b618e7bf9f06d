"""One column's distribution, and the values that it can take."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from skot._arrays import Array, iter_columns
from skot._table.sample import Sample, select_row_subset

MARGINAL_ROWS = 50_000  # estimate a quantile's level to a quarter of a percent

# A column is discrete if a new row seldom has a new value, as the singletons show (Good, 1953).
_MAX_NEW_VALUE_RATE, _MAX_VALUE_COUNT = 0.05, 256
_LARGE_ATOM, _MIN_ATOM_SCORE = 0.1, 5  # a mass, and standard errors above the adjacent values
_WINDOW = np.arange(-3, 4)  # the offsets of those adjacent values
_LARGE_EDGE = 0.02  # of the rows: an outer atom with this many shows no sign of a fading tail
_EDGE_ROWS = 100  # the outermost, whose spacings show whether the density vanishes
_KNOT_SPACING = 0.125  # in normal scores
_ROWS_PER_KNOT = 3  # at least, or the slopes between knots would be mostly noise


class Domain(NamedTuple):
    """The values that a column's model may produce."""

    lower: float = -np.inf
    upper: float = np.inf
    is_integer: bool = False
    resolution: float = 1.0  # a density spreads the probability of a tied value over this width


class Support(NamedTuple):
    atoms: Array  # values that many rows share
    is_discrete: bool  # whether it takes no others within its range
    minimum: float
    maximum: float
    domain: Domain
    atom_mass: float = 0.0  # of the largest atom

    @property
    def is_constant(self) -> bool:
        return self.minimum == self.maximum

    @property
    def is_tied(self) -> bool:
        return len(self.atoms) > 0

    @property
    def is_restricted(self) -> bool:
        return self.domain != Domain()

    @property
    def atom_domain(self) -> Domain:
        """Only the bounds that are atoms, which no increasing change of the column removes."""
        lower, upper = self.domain[:2]
        return Domain(
            lower if lower in self.atoms else -np.inf, upper if upper in self.atoms else np.inf
        )


class Quantiles(NamedTuple):
    """Points on a quantile function. An atom has several, from its first level to its last."""

    levels: Array
    values: Array


@dataclass(frozen=True)
class Marginal:
    values: Array  # distinct and sorted
    mass: Array
    count: Array  # of the rows with each value

    @classmethod
    def from_column(cls, column: Array, weight: Array, tolerance: float = 0.0) -> Self:
        """Values that are closer than this fraction of the range count as equal."""
        order = np.argsort(column)
        column, weight = column[order].astype(np.float64, copy=False), weight[order]
        is_edge = np.ones(len(column) + 1, bool)
        is_edge[1:-1] = column[1:] - column[:-1] > tolerance * (column[-1] - column[0])
        edges = is_edge.nonzero()[0]
        mass = np.add.reduceat(weight, edges[:-1]) / weight.sum()
        return cls(column[edges[:-1]], mass, edges[1:] - edges[:-1])

    @cached_property
    def levels(self) -> Array:
        """The distribution function just below each value, and then 1."""
        return np.concatenate([[0], np.minimum(self.mass.cumsum(), 1)])

    @cached_property
    def middles(self) -> Array:
        return (self.levels[:-1] + self.levels[1:]) / 2

    def cdf(self, values: Array) -> Array:
        return self.levels[np.searchsorted(self.values, values, "right")]

    def quantile(self, levels: Array) -> Array:
        """The column's own value at each level."""
        return self.values[np.searchsorted(self.levels[1:-1], levels)]

    def add_prior(self, prior: "Marginal", fraction: float) -> "Marginal":
        """Return the mixture that gives `prior` this fraction of the mass."""
        mass = np.r_[(1 - fraction) * self.mass, fraction * prior.mass]
        values, index = np.unique(np.r_[self.values, prior.values], return_inverse=True)
        return Marginal(
            values,
            np.bincount(index, mass),
            np.bincount(index[: len(self.mass)], self.count, len(values)),
        )

    def compute_ks_distance(self, other: "Marginal") -> float:
        """Kolmogorov and Smirnov's: the largest gap between the distribution functions."""
        own = np.abs(self.levels[1:] - other.cdf(self.values)).max()
        return float(max(own, np.abs(other.levels[1:] - self.cdf(other.values)).max()))

    def select_knots(self, support: Support, max_rows: float = np.inf) -> Quantiles:
        """Enough quantiles to draw the column smoothly, and both ends of every atom.

        They reach as far into the tails as a sample of `max_rows` would.
        """
        row_count = min(self.count.sum(), max_rows)
        grid = _make_knot_levels(float(row_count), bool(row_count == self.count.sum()))
        is_atom = support.is_discrete | np.isin(self.values, support.atoms)
        # A level that falls between two rows goes to the same one, whatever the rounding.
        picked = np.searchsorted(self.levels[1:-1], grid + 1e-9 * (grid > 0))
        atoms, inside = np.flatnonzero(is_atom), is_atom[picked]
        others = np.unique(picked[~inside])
        index = np.concatenate([others, atoms, atoms, picked[inside]])
        within = np.clip(grid, self.levels[picked], self.levels[picked + 1])[inside]
        levels = np.concatenate(
            [self.middles[others], self.levels[atoms], self.levels[atoms + 1], within]
        )
        order = np.lexsort([levels, index])
        edge = min(0.5 / max(row_count, 2), self.middles[0], 1 - self.middles[-1])
        edge = max(edge, 1e-12)
        return Quantiles(np.clip(levels[order], edge, 1 - edge), self.values[index[order]])


@lru_cache(64)
def _make_knot_levels(row_count: float, has_extremes: bool) -> Array:
    reach = -ndtri(0.5 / max(row_count, 2))
    grid = ndtr(np.linspace(-reach, reach, 2 + int(2 * reach / _KNOT_SPACING)))
    _, first = np.unique(np.round((grid - 0.5) * row_count / _ROWS_PER_KNOT), return_index=True)
    outermost = 0 if has_extremes else grid[0]
    return np.r_[outermost, grid[first[1:-1]], 1 - outermost]


def estimate_supports(sample: Sample, label_columns: Collection[int] = ()) -> list[Support]:
    """Return what each column's observed cells hold. `label_columns` hold codes of labels."""
    rows, supports = select_row_subset(len(sample.weight), MARGINAL_ROWS), []
    for j, column in enumerate(iter_columns(sample.values)):
        extremes = float(np.fmin.reduce(column)), float(np.fmax.reduce(column))
        # A subsample would miss a rare label.
        subset = slice(None) if j in label_columns else rows
        column, weight = column[subset], sample.weight[subset]
        is_observed = ~np.isnan(column)
        if not is_observed.any():
            column, weight = np.array(extremes), np.ones(2)
        elif not is_observed.all():
            column, weight = column[is_observed], weight[is_observed]
        marginal = Marginal.from_column(column, weight)
        supports.append(_estimate_support(marginal, *extremes, j in label_columns))
    return supports


def _estimate_support(
    marginal: Marginal, minimum: float, maximum: float, is_label: bool
) -> Support:
    values, count = marginal.values, marginal.count
    # In a column that is mostly one value, it is the other values that must repeat.
    # The two extremes of a small sample are often singletons.
    singleton_count = np.count_nonzero(count[slice(1, -1) if count.max() > 2 else slice(None)] == 1)
    new_value_rate = singleton_count / max(count.sum() - count.max(), 1)
    is_finite = is_label or len(values) <= min(2, max(1, count.sum() - 1))
    is_discrete = is_finite or (
        new_value_rate <= _MAX_NEW_VALUE_RATE and len(values) <= _MAX_VALUE_COUNT
    )
    is_atom = np.ones(len(values), bool) if is_discrete else _find_atoms(marginal)
    # Every large float is an integer: from 2⁵³, or from 2²⁴ if the data were float32.
    magnitude = max(-minimum, maximum)
    is_exact = magnitude < 2**24 or (
        magnitude < 2**53 and (values.astype(np.float32) != values).any()
    )
    is_integer = bool(is_exact and (values == values.round()).all())

    bounds = []
    for step, extreme in (1, minimum), (-1, maximum):
        if is_finite or _is_edge_bounded(step * values[::step], count[::step], is_atom[::step]):
            bounds.append(extreme)
        else:
            bounds.append(0.0 if step * extreme >= 0 else -step * np.inf)
    has_gaps = is_discrete and not is_integer and len(values) > 1
    resolution = float(np.median(np.diff(values))) if has_gaps else 1.0
    domain = Domain(bounds[0], bounds[1], is_integer, resolution)
    atom_mass = float(marginal.mass[is_atom].max(initial=0))
    return Support(values[is_atom], bool(is_discrete), minimum, maximum, domain, atom_mass)


def _find_atoms(marginal: Marginal) -> Array:
    """Return a mask of the values whose counts are large, or far above their neighbours'."""
    count, mass = marginal.count, marginal.mass
    # The repeats of a whole row were merged into one row's weight.
    is_large = (mass >= _LARGE_ATOM) & ((count >= 3) | (mass >= 3 * np.median(mass)))
    repeated = np.flatnonzero(count > _MIN_ATOM_SCORE + 1)
    # Each one's window is mirrored at the ends.
    window = np.abs(repeated[:, None] + _WINDOW) % max(2 * len(count) - 2, 1)
    window = np.minimum(window, 2 * len(count) - 2 - window)
    expected = np.sort(count[window])[:, len(_WINDOW) // 2]
    margin = _MIN_ATOM_SCORE * np.sqrt(expected) + np.log(len(count)) / 2
    is_large[repeated] |= count[repeated] - expected > margin
    return is_large


def _is_edge_bounded(values: Array, count: Array, is_atom: Array) -> bool:
    """Return whether the distribution stops abruptly at the first of its sorted values."""
    if is_atom[0]:
        # A geometric tail would have put about count₀² / count₁ rows on the next value.
        is_large = count[0] >= min(10, _LARGE_EDGE * count.sum())
        return bool(not is_atom.all() or is_large or count[0] ** 2 >= 3 * count[1])
    rows = np.repeat(values[: _EDGE_ROWS + 1], count[: _EDGE_ROWS + 1])

    def compute_ratio(size: int) -> float:
        """The largest exceedance over the mean one: 2 for a uniform edge, 3 or more for a tail."""
        exceedances = rows[size] - rows[:size]
        return exceedances[0] / exceedances.mean() if exceedances[0] > 0 else 1.0

    size = min(int(count.sum()) // 4, _EDGE_ROWS)
    # The second test rejects the near side of an outer mode.
    return (
        size >= 16
        and compute_ratio(size) < 2.8 - 3.5 / size**0.5
        and compute_ratio(size // 4) < 2.8
    )
