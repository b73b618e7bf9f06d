"""Conditions as features, and as the index of each row's combination of categories."""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csr_array
from torch import Tensor

from skot._arrays import Array, iter_row_slices
from skot._table.containers import Table
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions
from skot._training import as_tensor, search_range
from skot.transport.context import ConditionBatch

# The features' shapes are part of the saved format. Each is of size 2.
_BUMP_WIDTH = 1.5  # twice a bump's variance, in knots squared: neighbours overlap by half
_LINEAR_REACH = 2  # ranges beyond the data, after which a number's own feature stops growing

_KEY_MODULUS = 9_000_000_000_000_007  # below 2⁶³ / MAX_CATEGORIES, and far from a power of 2

_FEW_VALUES = 32  # a number with no more values than this gets a knot at each
_KNOT_COUNT = 6
_END_LEVEL = 0.002  # the outer knots' quantile, which a few far values do not move


class EncodedConditions(NamedTuple):
    """A sample's conditions. Rows with equal conditions share a cell."""

    features: Array  # a row for each cell
    category: Array  # of each cell
    cell: Array  # of each row


@dataclass(frozen=True)
class Encoder:
    """Turns a table of conditions into features, and into the index of each row's category.

    Each column has either its number of categories, for one-hot features, or its knots. A
    number gives itself, scaled, and a smooth bump at each knot. The knots are quantiles, so
    that doses of 1, 10 and 100 are told apart as well as doses of 1, 2 and 3.
    """

    columns: list[int | Tensor]
    combinations: Tensor  # the sorted keys of the combinations of categories that were seen
    is_exhaustive: bool = True  # whether an unseen combination is unexpected

    @classmethod
    def from_sample(cls, sample: Sample, category_count: list[int]) -> Self:
        """Return an encoder with the minimum number of knots."""
        columns = [
            count or as_tensor(_choose_knots(column, sample.weight, None))
            for column, count in zip(sample.conditions.T, category_count)
        ]
        encoder = cls(columns, as_tensor(np.zeros(0, int)))
        if not any(isinstance(knots, int) or len(knots) == 2 for knots in columns):
            return encoder
        keys = encoder._compute_keys(as_tensor(sample.conditions))
        combinations, counts = keys.unique(return_counts=True)
        is_exhaustive = bool((counts == 1).sum() <= max(1, 0.001 * len(keys)))
        return cls(columns, combinations, is_exhaustive)

    def copy_knot_counts(self, previous: Self, sample: Sample) -> Self:
        """Return an encoder with the knot counts of `previous`, for a warm start."""
        encoder = self
        for k, (own, other) in enumerate(zip(self.columns, previous.columns)):
            if (
                not isinstance(own, int)
                and not isinstance(other, int)
                and 2 not in (len(own), len(other))
            ):
                encoder = encoder.replace_knots(k, sample, len(other))
        return encoder

    def replace_knots(self, k: int, sample: Sample, count: int) -> Self:
        columns = list(self.columns)
        columns[k] = as_tensor(_choose_knots(sample.conditions[:, k], sample.weight, count))
        return replace(self, columns=columns)

    def __call__(self, conditions: Array) -> Array:
        return (
            self._compute_features(as_tensor(conditions).to(self.combinations.device)).cpu().numpy()
        )

    def make_batch(
        self, conditions: Tensor, first_row: int = 0, with_features: bool = True
    ) -> ConditionBatch:
        """Encode rows of conditions in torch operations alone."""
        index = torch.arange(conditions.shape[0], device=conditions.device) + first_row
        features = self._compute_features(conditions) if with_features else conditions[:, :0]
        return ConditionBatch(features.T, self._find_categories(conditions), index)

    def make_sparse_features(self, conditions: Array) -> csr_array:
        """Return a constant and the features, without their negligible entries."""
        blocks = (
            self(conditions[rows])
            for rows in iter_row_slices(len(conditions), len(self.feature_blocks))
        )
        return sparse.vstack(
            [
                csr_array(np.c_[np.ones(len(block)), block * (np.abs(block) > 1e-3)])
                for block in blocks
            ],
            format="csr",
        )

    def _compute_features(self, conditions: Tensor) -> Tensor:
        blocks = [conditions[:, :0]]
        for k, knots in enumerate(self.columns):
            column = conditions[:, k, None]
            count = knots if isinstance(knots, int) else knots.shape[0]
            index = torch.arange(count, dtype=column.dtype, device=column.device)
            if isinstance(knots, int):
                blocks.append(2 * (column == index).to(column.dtype))
            elif knots.shape[0] > 1:
                position = (column - knots[0]) / (knots[-1] - knots[0])
                position = position.clamp(-_LINEAR_REACH, 1 + _LINEAR_REACH)
                rank = (
                    ((column - knots[:-1]) / (knots[1:] - knots[:-1]))
                    .clamp(0, 1)
                    .sum(1, keepdim=True)
                )
                # Far from its knot a bump would be a denormal, which slows some processors.
                blocks += [
                    4 * position - 2,
                    (-((rank - index) ** 2 / _BUMP_WIDTH).clamp(max=40)).exp(),
                ]
        return torch.cat(blocks, 1)

    @property
    def category_count(self) -> int:
        return self.combinations.shape[0]

    def find_categories(self, conditions: Array) -> Array:
        """Return each row's combination of categories; `category_count` for an unseen one."""
        return (
            self._find_categories(as_tensor(conditions).to(self.combinations.device)).cpu().numpy()
        )

    def _find_categories(self, conditions: Tensor) -> Tensor:
        keys, count = self._compute_keys(conditions), self.category_count
        if count == 0:
            return torch.zeros_like(keys)
        start, depth = torch.zeros_like(keys), int(count).bit_length()
        index = search_range(
            self.combinations, keys, start, start + (count - 1), depth, right=False
        ).long()
        return torch.where(self.combinations[index] == keys, index, count)

    def check_conditions(self, layout: Layout, table: Table) -> Array:
        """Return the codes of the table's conditions. Warn of an unseen combination."""
        codes = layout.encode_known_conditions(table)
        if (
            self.category_count
            and self.is_exhaustive
            and (is_new := self.find_categories(codes) == self.category_count).any()
        ):
            example = layout.describe(codes[is_new][0], np.ones(codes.shape[1], bool))
            warnings.warn(
                f"conditions has the combination {example}, expected one seen in fit. The map adds "
                "the separate effects of those categories, which ignores their interaction.",
                stacklevel=4,
            )
        return codes

    def _compute_keys(self, conditions: Tensor) -> Tensor:
        """Return each combination's number in a mixed radix, hashed if that would overflow."""
        keys = conditions[:, :0].sum(1).long()
        key_count = 1
        for k, knots in enumerate(self.columns):
            if isinstance(knots, int):
                radix, digit = knots, conditions[:, k].long()
            elif knots.shape[0] == 2:  # a number with two values is a flag
                radix, digit = 2, (conditions[:, k] > knots.mean()).long()
            else:
                continue
            key_count *= radix
            keys = (keys if key_count < 2**63 else keys % _KEY_MODULUS) * radix + digit
        return keys

    def encode(self, sample: Sample) -> EncodedConditions:
        cells, cell = find_unique_conditions(sample.conditions)
        return EncodedConditions(self(cells), self.find_categories(cells), cell)

    @property
    def feature_blocks(self) -> Array:
        """A label for each feature's block. A categorical condition's is negative."""
        blocks: list[int] = []
        for k, knots in enumerate(self.columns):
            if isinstance(knots, int):
                blocks += [-k - 1] * knots
            elif len(knots) > 1:
                blocks += [2 * k] + [2 * k + 1] * len(knots)
        return np.array(blocks, int)


def _choose_knots(column: Array, weight: Array, count: int | None) -> Array:
    values, index = np.unique(column, return_inverse=True)
    if count is None:
        count = len(values) if len(values) <= _FEW_VALUES else _KNOT_COUNT
    if len(values) in (1, count):
        return values
    levels = np.linspace(_END_LEVEL, 1 - _END_LEVEL, count) * weight.sum()
    knots = values[np.searchsorted(np.cumsum(np.bincount(index, weight)), levels)]
    if len(np.unique(knots)) == count:
        return knots
    # Ties would merge some quantiles: spread the knots over the distinct values instead.
    return np.interp(np.linspace(0, len(values) - 1, count), np.arange(len(values)), values)
