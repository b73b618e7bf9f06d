"""The fitted map as a torch module."""

import itertools
import warnings

import torch
from torch import Tensor, nn

from skot._table.layout import Layout
from skot._training import iter_tensors, map_tensors
from skot.transport.columns.column_maps import insert_rows
from skot.transport.model import TransportMap


class TransportModule(nn.Module):
    """What `transform` does, in torch operations that can be traced. Weights are buffers."""

    def __init__(self, fitted: TransportMap, layout: Layout, keep_conditions: bool) -> None:
        super().__init__()
        self.movable, self.positions = layout.movable, layout.positions
        self.nan_columns, self.keep_conditions = layout.nan_columns, keep_conditions
        keys = {layout.movable[j]: labels for j, labels in layout.labels.items()}
        keys |= {
            j: item for j, item in zip(layout.positions, layout.levels) if isinstance(item, list)
        }
        self.labels = {j: layout.types[j].write_labels(item).tolist() for j, item in keys.items()}
        self.structure = map_tensors(lambda tensor: tensor.new_empty(0), fitted)
        for k, tensor in enumerate(iter_tensors(fitted)):
            self.register_buffer(f"weights{k}", tensor.clone())

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            return self._transform(x)
        # Only the shapes of the weights are read as Python values, and those are constants.
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return self._transform(x)

    def _transform(self, x: Tensor) -> Tensor:
        buffers = (getattr(self, f"weights{k}") for k in itertools.count())
        fitted = map_tensors(lambda _: next(buffers), self.structure)
        table = x.to(fitted.gradient.coordinates.std.dtype)
        conditions = table[:, self.positions] if self.positions else table[:, :0]
        context = fitted.encoder.make_batch(conditions)
        moved = fitted.map_points(table[:, self.movable].T, context, self.nan_columns)
        if self.keep_conditions:
            moved = insert_rows(moved, table.T, self.movable)
        return moved.T.to(x.dtype if x.is_floating_point() else table.dtype)
