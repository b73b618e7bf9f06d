"""Torch networks as objectives of the directional attack."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from skot._arrays import Array, to_dense
from skot._training import as_tensor, enable_autograd
from skot.robust.evaluation.directional_attack import AttackObjective
from skot.robust.evaluation.objectives import HeadAttackObjective
from skot.robust.losses import Loss
from skot.robust.models import Model
from skot.robust.neural.modules import (
    MLP,
    NUMBERS_PER_FEATURE,
    DenseLayer,
    NetworkModel,
    copy_as_module,
)
from skot.robust.problem import RobustProblem


@dataclass
class TorchHead:
    module: nn.Module
    outputs: slice  # those that this adversary attacks
    loss: Loss
    size: int

    def compute_surrogate_and_gradient(self, inputs: Array, y: Array) -> tuple[Array, Array]:
        with enable_autograd():
            points = torch.from_numpy(inputs).requires_grad_()
            outputs = self.module(points)[:, self.outputs]
            surrogate = self.loss.compute_surrogate(outputs, as_tensor(y))
            if not surrogate.requires_grad:
                return surrogate.numpy(), np.zeros_like(inputs)
            (gradient,) = torch.autograd.grad(surrogate.sum(), points, materialize_grads=True)
        return surrogate.detach().numpy(), gradient.numpy()

    def compute_losses(self, inputs: Array, y: Array) -> Array:
        with enable_autograd(), torch.no_grad():
            outputs = self.module(torch.from_numpy(inputs))[:, self.outputs]
            return self.loss.compute_tensor_values(outputs, as_tensor(y)).numpy()


def make_network_objectives(network: Model, problem: RobustProblem) -> list[AttackObjective]:
    """Return an objective for each adversary."""
    assert isinstance(network, NetworkModel)
    X, cost, loss = to_dense(problem.X), problem.cost, problem.loss
    targets = loss.split_targets(problem.y)
    if network.module is not None:
        module: nn.Module = copy_as_module(network).requires_grad_(False)
        size = max(NUMBERS_PER_FEATURE * X.shape[1] // 4, len(targets))
        return [
            HeadAttackObjective(TorchHead(module, outputs, loss, size), X, y, cost, None)
            for outputs, y in targets
        ]

    scaling, (first, *hidden, last) = network.scaling, network.layers
    inputs = (X - scaling.center) / scaling.scale @ first.weight + first.bias
    weight, bias = last.weight * scaling.unit, last.bias * scaling.unit + scaling.level
    size = max(len(layer.bias) for layer in (first, *hidden))
    objectives: list[AttackObjective] = []
    for outputs, y in targets:
        with enable_autograd():
            layers = [*hidden, DenseLayer(weight[:, outputs], bias[outputs])]
            module = nn.Sequential(nn.ELU(), MLP(layers)).requires_grad_(False)
        head = TorchHead(module, slice(None), loss, size)
        objectives.append(
            HeadAttackObjective(head, inputs, y, cost, first.weight / scaling.scale[:, None])
        )
    return objectives
