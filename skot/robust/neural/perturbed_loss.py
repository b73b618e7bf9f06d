"""A model's loss on moved rows."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from skot._arrays import Array, iter_row_slices, to_dense
from skot._training import as_tensor, enable_autograd
from skot.robust.losses import Loss
from skot.robust.models import Model
from skot.robust.neural.adversary import compute_penalized_shifts
from skot.robust.neural.modules import MLP, copy_as_module
from skot.robust.problem import RobustProblem

_HIDDEN_SIZE = 64  # a guess at the numbers that a network holds for a row
_CONVERGED_STEPS = 30


@dataclass(frozen=True)
class PerturbedLoss:
    """Rows, their targets, and how a move in the cost's units changes the model's input."""

    model: nn.Module
    loss: Loss
    inputs: Tensor
    target: Tensor  # class indices, or a column for each output
    input_jacobian: Tensor  # the input's change for a unit move: a matrix, or the diagonal of one
    outputs: slice  # of a regression, whose adversaries are evaluated

    @classmethod
    def from_arrays(
        cls, model: nn.Module, X: Array, problem: RobustProblem, scale: Array | float, like: Tensor
    ) -> "PerturbedLoss":
        """`X` is the model's input, which is the user's features divided by `scale`."""
        y, cost = problem.y, problem.cost
        movable_count = int(cost.movable.sum())
        input_jacobian = (
            cost.compute_displacements(
                np.eye(movable_count) if cost.mixes_features else np.ones(movable_count)
            )
            / scale
        )
        target = as_tensor(y, like) if y.ndim == 2 else as_tensor(y).to(like.device, torch.int64)
        return cls(
            model,
            problem.loss,
            as_tensor(X, like),
            target,
            as_tensor(input_jacobian, like),
            slice(None),
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of one move for each adversary and row."""
        n_adversaries = len(self.target[0, self.outputs]) if self.target.ndim == 2 else 1
        return n_adversaries, len(self.inputs), len(self.input_jacobian)

    def select_rows(self, index: Tensor) -> "PerturbedLoss":
        return replace(self, inputs=self.inputs[index], target=self.target[index])

    def split_outputs(self) -> list["PerturbedLoss"]:
        """The outputs in groups that fit in memory, since a module gives all to each adversary."""
        n_outputs, row_count, feature_count = self.shape
        size = (
            2
            * row_count
            * max(feature_count, _HIDDEN_SIZE, 0 if isinstance(self.model, MLP) else n_outputs)
        )
        return [
            replace(self, outputs=part)
            for part in iter_row_slices(n_outputs, size // 4, min_size=1)
        ]

    def compute_losses(self, moves: Tensor) -> Tensor:
        """Return the loss after each move, whose last axes have the shape `shape`."""
        if self.input_jacobian.ndim == 2:
            moved = self.inputs + moves @ self.input_jacobian
        else:
            moved = torch.addcmul(self.inputs, moves, self.input_jacobian)
        target = self.target
        if target.ndim == 2:
            outputs, target = self._compute_own_outputs(moved)[..., None], target[:, self.outputs].T
        else:
            outputs = self.model(moved.flatten(0, -2)).unflatten(0, moved.shape[:-1])
        return self.loss.compute_tensor_values(outputs, target)

    def _compute_own_outputs(self, moved: Tensor) -> Tensor:
        """Each adversary sees its own output."""
        if isinstance(self.model, MLP):
            return self.model.compute_own_outputs(moved, self.outputs)
        output = self.model(moved.flatten(0, -2)).unflatten(0, moved.shape[:-1])
        return output[..., self.outputs].diagonal(dim1=-3, dim2=-1).transpose(-1, -2)


def compute_penalized_objective(
    network: Model, problem: RobustProblem, penalty: float, epsilon: float
) -> tuple[float, float]:
    """The fixed-λ objective, and the mean squared distance that its adversary moves a row."""
    values, squares = [], []
    with enable_autograd():
        model = copy_as_module(network)
        task = PerturbedLoss.from_arrays(model, to_dense(problem.X), problem, 1.0, model.center)
        for part in task.split_outputs():
            start = task.inputs.new_zeros(part.shape)
            shift = compute_penalized_shifts(
                part.compute_losses, start, start.new_full((1,), penalty), epsilon, _CONVERGED_STEPS
            )
            squares.append(shift.square().sum(-1))
            values.append(part.compute_losses(shift).detach() - penalty * squares[-1])
    value, budget_used = (torch.cat(rows).mean(0).numpy() for rows in (values, squares))
    return np.average(value, weights=problem.weight), np.average(
        budget_used, weights=problem.weight
    )
