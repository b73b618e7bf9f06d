"""Weighted samples, and the rows that are held out of them."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from scipy.stats import qmc, zscore

from skot._arrays import Array, Matrix, Split, to_dense
from skot._factors import MAX_FULL_RANK, MAX_FULL_WIDTH, is_wide
from skot._validation import resolve_auto

# Of a large table: the entries that may be dense at once, and those that one pass reads in chunks.
_MAX_DENSE_ENTRIES, _MAX_STREAMED_ENTRIES = 2**24, 2**28
_MAX_HELD_OUT = 4096  # rows: enough to rank checkpoints, and quick to measure
_FEW_HELD_OUT = 200  # rows: up to this many, a fifth of a sample is held out, not a tenth
_MIN_TO_SPLIT = 10  # rows
# The normal is given four times the source's rows, so that its own noise is negligible.
_NORMAL_FACTOR, _MIN_NORMAL_ROWS, _MAX_NORMAL_ROWS = 4, 1024, 65_536


def is_large_table(values: Matrix) -> bool:
    """Return whether a sparse or very wide table has too many rows for dense copies."""
    row_count, feature_count = values.shape
    if feature_count <= MAX_FULL_RANK or row_count * feature_count <= _MAX_DENSE_ENTRIES:
        return False
    return feature_count > MAX_FULL_WIDTH or is_mostly_zero(values)


def is_mostly_zero(values: Matrix) -> bool:
    stored = values if isinstance(values, np.ndarray) else values.data
    return bool(2 * np.count_nonzero(stored) < values.shape[0] * values.shape[1])


class Sample(NamedTuple):
    """Weighted rows. The values of a large sample are a CSR array if they are mostly zeros."""

    values: Array  # float32 if the input is, to save memory: convert before any arithmetic
    conditions: Array  # numbers and category codes; no columns in the plain case
    weight: Array
    label: Array  # the target's group, where their proportions are free
    validation: Array
    group: Array  # rows of one group are replicates, and count as one observation

    @classmethod
    def from_arrays(cls, values: Array, conditions: Array, weight: Array) -> "Sample":
        row_count = len(weight)
        return cls(
            values,
            conditions,
            weight,
            np.zeros(row_count, int),
            np.zeros(row_count, bool),
            np.arange(row_count, dtype=np.int32),
        )

    @property
    def size(self) -> float:
        """The effective number of independent observations."""
        return compute_effective_size(np.bincount(self.group, self.weight))

    @property
    def is_large(self) -> bool:
        return sparse.issparse(self.values) or (
            self.values.shape[1] > MAX_FULL_WIDTH and is_large_table(self.values)
        )

    @property
    def has_groups(self) -> bool:
        return bool(self.group.max() + 1 < len(self.group))

    def take(self, index: Array | slice) -> "Sample":
        return Sample(*(part[index] for part in self))

    def replace_weights(self, weight: Array) -> "Sample":
        """The rows that have some of this weight, which is scaled to sum to 1."""
        sample = self._replace(weight=weight / weight.sum())
        return sample if weight.all() else sample.take(weight > 0)

    def normalize_weights(self) -> "Sample":
        return self.replace_weights(self.weight)

    def select_dense_rows(self) -> "Sample":
        """Return as many rows of a large sample as may be dense, and any other sample whole."""
        if not self.is_large:
            return self
        row_count = _MAX_DENSE_ENTRIES // self.values.shape[1]
        subset = self.take(select_row_subset(len(self.weight), row_count))
        return subset._replace(values=to_dense(subset.values)).normalize_weights()

    def select_streamed_rows(self) -> "Sample":
        """Return as many rows as one pass may map, at a cost for each zero too."""
        row_count = _MAX_STREAMED_ENTRIES // self.values.shape[1]
        if len(self.weight) <= row_count:
            return self
        return self.take(select_row_subset(len(self.weight), row_count)).normalize_weights()

    def subsample_rows(self, row_count: int) -> "Sample":
        """Return at most this many of the rows, dense and in float64."""
        subsample = self.take(select_row_subset(len(self.weight), row_count))
        return subsample.select_dense_rows().convert_to_float64().normalize_weights()

    def convert_to_float64(self) -> "Sample":
        return self._replace(values=self.values.astype(np.float64, copy=False))

    def concatenate_rows(self, other: "Sample") -> "Sample":
        other = other._replace(group=other.group + self.group.max() + 1)
        values, *fields = zip(self, other)
        if any(map(sparse.issparse, values)):
            stacked = sparse.vstack(list(map(sparse.csr_array, values)), format="csr")
            return Sample(stacked, *map(np.concatenate, fields))
        return Sample(*map(np.concatenate, [values, *fields]))


def select_row_subset(row_count: int, max_count: int) -> Array | slice:
    """Return a fixed, sorted subset of the row indices."""
    if row_count <= max_count:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(row_count, max_count, replace=False))


def compute_effective_size(weight: Array) -> float:
    """Kish's number of equal rows that would be as precise."""
    return float(weight.sum() ** 2 / (weight @ weight))


def find_unique_conditions(conditions: Array) -> tuple[Array, Array]:
    """The distinct rows of a table of conditions, sorted, and each row's index among them."""
    first, cell = np.zeros(1, int), np.zeros(len(conditions), int)
    for column in conditions.T:
        values, code = np.unique(column, return_inverse=True)
        _, first, cell = np.unique(cell * len(values) + code, True, True)
    return conditions[first], cell


def renumber_groups(group: Array) -> Array:
    """Number the groups by their first occurrence."""
    _, first, index = np.unique(group, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[index]


def group_row_indices(group: Array, group_count: int) -> list[Array]:
    """The rows of each group, in their order."""
    ends = np.cumsum(np.bincount(group, minlength=group_count))
    return np.split(np.argsort(group, kind="stable"), ends[:-1])


def mark_validation_rows(sample: Sample, fraction: float | Literal["auto"], never: Array) -> Sample:
    """Mark the first groups of a shuffled sample, except those that training cannot spare."""
    row_count = int(sample.group.max()) + 1
    default = min(max(0.1 * row_count, min(0.2 * row_count, _FEW_HELD_OUT)), _MAX_HELD_OUT)
    requested_count = resolve_auto(fraction, default / row_count) * row_count
    if row_count < _MIN_TO_SPLIT or requested_count == 0:
        return sample
    first = sample.group < np.clip(round(requested_count), 2, row_count - 2)
    return sample._replace(validation=first & ~np.isin(sample.group, sample.group[never]))


def split_rows(sample: Sample) -> Split[slice]:
    """Where each part lies, in a sample whose held-out rows come first."""
    validation_count, all_rows = np.count_nonzero(sample.validation), slice(None)
    if validation_count in (
        0,
        len(sample.weight),
    ):  # too small to spare any: select on the training rows
        return Split(all_rows, all_rows, slice(_MAX_HELD_OUT), 0.0)
    fraction = sample.weight[:validation_count].sum() / sample.weight.sum()
    return Split(
        all_rows,
        slice(validation_count, None),
        slice(min(validation_count, 4 * _MAX_HELD_OUT)),
        fraction,
    )


def draw_normal_sample(source: Sample) -> Sample:
    """Quasi-random draws of the standard normal, with exactly its mean and covariance."""
    row_count, feature_count = source.values.shape
    if is_wide(row_count, feature_count):  # too many columns to whiten
        shape = max(row_count, _MIN_NORMAL_ROWS), feature_count
        draws = zscore(np.random.default_rng(0).standard_normal(shape))
    else:
        count = np.clip(_NORMAL_FACTOR * row_count, _MIN_NORMAL_ROWS, _MAX_NORMAL_ROWS)
        exponent = int(np.ceil(np.log2(count)))
        draws = ndtri(qmc.Sobol(feature_count, seed=0).random_base2(exponent) + 2.0**-31)
        draws -= draws.mean(0)
        draws = draws @ np.linalg.inv(np.linalg.cholesky(draws.T @ draws / len(draws))).T
        # Shuffling hides the sequence's period from the conditions. Within blocks, it leaves the
        # first rows, which are held out, evenly spread.
        order = np.random.default_rng(0).permuted(np.arange(len(draws)).reshape(-1, 64), axis=1)
        draws = draws[order.ravel()]
    conditions = np.zeros((len(draws), source.conditions.shape[1]))
    return Sample.from_arrays(draws, conditions, np.full(len(draws), 1 / len(draws)))
