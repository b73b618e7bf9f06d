"""What a density keeps of its rows beyond the map: their conditions and missing cells."""

from typing import NamedTuple

import numpy as np
import torch

from skot._arrays import Array, UserData, iter_row_slices
from skot._table.containers import Condition, Table
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions
from skot.transport.model import DRAW_TOLERANCE, TransportMap

_MAX_ROW_COUNT = 20_000


class RowPatterns(NamedTuple):
    """The distinct combinations of conditions and missing cells, with their frequencies."""

    conditions: Array
    is_missing: Array  # for the layout's `nan_columns`
    weight: Array

    @classmethod
    def from_sample(cls, sample: Sample, layout: Layout) -> "RowPatterns":
        sample = sample.normalize_weights().subsample_rows(_MAX_ROW_COUNT)
        rows, index = find_unique_conditions(
            np.c_[sample.conditions, np.isnan(sample.values[:, layout.nan_columns])]
        )
        condition_count = len(layout.positions)
        return cls(
            rows[:, :condition_count],
            rows[:, condition_count:] > 0,
            np.bincount(index, sample.weight),
        )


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
        if draws_conditions:
            columns = {
                k: _decode_condition(layout, k, codes)
                for k, codes in enumerate(patterns.conditions[index].T)
            }
    codes = model.encoder.check_conditions(layout, Table(normal, columns))
    values = model.select_device(device, row_count).inverse(normal, codes, DRAW_TOLERANCE)
    if (nominal := model.nominal) is not None:
        uniform = rng.random((row_count, len(nominal.columns)))
        for rows in iter_row_slices(row_count, len(nominal.center)):
            values[rows] = nominal.draw_labels(
                values[rows], model.encoder(codes[rows]), uniform[rows]
            )
    if patterns is not None:
        values[:, layout.nan_columns] = np.where(
            patterns.is_missing[index], np.nan, values[:, layout.nan_columns]
        )
    return Table(values, columns)


def _decode_condition(layout: Layout, k: int, codes: Array) -> Condition:
    levels, kind = layout.levels[k], layout.kinds[layout.positions[k]]
    if isinstance(levels, list):
        labels = np.array(levels, object)[codes.astype(int)]
        return Condition(labels, labels)
    if kind in ("time", "duration"):
        spans = (codes * 1e6).round().astype("timedelta64[us]")
        return Condition(spans + np.datetime64(0, "us") if kind == "time" else spans, codes)
    return Condition(codes, codes)
