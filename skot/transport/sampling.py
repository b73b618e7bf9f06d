"""Draw rows from a density: their conditions, values, labels and missing cells."""

from typing import NamedTuple

import numpy as np
import torch

from skot._arrays import Array, UserData, map_rows
from skot._table.column_types import ColumnType
from skot._table.containers import Condition, Table
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions
from skot.transport.columns.nominal import NominalModel
from skot.transport.model import DRAW_TOLERANCE, TransportMap

_MAX_ROW_COUNT = 20_000


class RowPatterns(NamedTuple):
    """The distinct conditions of a density's rows with their frequencies, and their gaps."""

    conditions: Array
    weight: Array
    missingness: NominalModel | None  # of the layout's `nan_columns`

    @classmethod
    def from_sample(cls, sample: Sample, missingness: NominalModel | None) -> "RowPatterns":
        sample = sample.subsample_rows(_MAX_ROW_COUNT)
        rows, index = find_unique_conditions(sample.conditions)
        return cls(rows, np.bincount(index, sample.weight), missingness)


def draw_rows(
    model: TransportMap,
    layout: Layout,
    patterns: RowPatterns | None,
    row_count: int,
    conditions: UserData,
    rng: np.random.RandomState,
    device: str | torch.device,
) -> Table:
    """Draw rows of the source. Models saved before format 3 have no `patterns`."""
    draws_conditions = conditions is None and patterns is not None
    columns = {} if draws_conditions else layout.read_conditions(conditions, row_count)
    row_count = len(columns[0].raw) if columns else row_count
    normal = rng.standard_normal((row_count, len(layout.movable)))
    if patterns is not None:
        index = rng.choice(len(patterns.weight), row_count, p=patterns.weight)
        for k, codes in enumerate(patterns.conditions[index].T) if draws_conditions else ():
            columns[k] = _decode_condition(layout, k, codes)
    codes = model.encoder.check_conditions(layout, Table(normal, columns))
    values = model.select_device(device, row_count).inverse(normal, codes, DRAW_TOLERANCE)

    def draw_labels(nominal: NominalModel, table: Array) -> Array:
        uniform = rng.random((row_count, len(nominal.columns)))
        return map_rows(
            lambda rows: nominal.draw_labels(
                table[rows], model.encoder(codes[rows]), uniform[rows]
            ),
            row_count,
            len(nominal.center),
        )

    if model.nominal is not None:
        values = draw_labels(model.nominal, values)
    for column, j in zip(values.T, layout.movable):
        column[:] = _round_to_type(column, layout.types[j])
    if patterns is not None and patterns.missingness is not None:
        gaps = values[:, layout.nan_columns]
        is_missing = draw_labels(patterns.missingness, np.c_[values, gaps])[:, values.shape[1] :]
        values[:, layout.nan_columns] = np.where(is_missing, np.nan, gaps)
    return Table(values, columns)


def _round_to_type(column: Array, column_type: ColumnType) -> Array:
    if column_type.content == "integer" and column_type.dtype:
        limits = np.iinfo(column_type.dtype)
        column = column.clip(limits.min, limits.max)
    return column if column_type.decimals is None else column.round(column_type.decimals)


def _decode_condition(layout: Layout, k: int, codes: Array) -> Condition:
    levels, column_type = layout.levels[k], layout.types[layout.positions[k]]
    if isinstance(levels, list):
        index = codes.astype(int)
        return Condition(column_type.write_labels(levels)[index], np.array(levels, object)[index])
    if column_type.is_time:  # a condition's time is in seconds
        times = (
            (codes * 1e6)
            .round()
            .astype("m8[us]" if column_type.content == "duration" else "M8[us]")
        )
        return Condition(times, codes)
    return Condition(codes, codes)
