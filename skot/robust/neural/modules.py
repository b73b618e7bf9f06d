"""The models as torch modules."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from skot._arrays import Array, map_rows
from skot._modules import copy_module, depends_on
from skot._training import as_tensor, enable_autograd
from skot.robust.models import LinearModel, Model

NUMBERS_PER_FEATURE = 16  # a guess at what a user's module holds for a row


class DenseLayer(NamedTuple):
    weight: Array  # (inputs, outputs)
    bias: Array


@dataclass(frozen=True)
class Scaling:
    """A network sees (x − centre)/scale, and its answer a stands for level + unit·a."""

    center: Array
    scale: Array
    level: Array
    unit: Array


@dataclass(frozen=True)
class NetworkModel:
    """An MLP's layers, or else the user's module, between its scalings."""

    layers: list[DenseLayer]
    module: "nn.Module | None"
    scaling: Scaling
    origin: float | None = None  # a checksum of the module that the user passed, if an instance

    @classmethod
    def from_linear(cls, model: LinearModel) -> Self:
        zero, one = np.zeros(1), np.ones(1)
        return cls([DenseLayer(model.coef.T, model.intercept)], None, Scaling(zero, one, zero, one))

    @property
    def layer_sizes(self) -> list[int]:
        return [len(self.scaling.center), *(len(layer.bias) for layer in self.layers)]

    def compute_outputs(self, X: Array) -> Array:
        widths = [len(bias) for _, bias in self.layers] or [NUMBERS_PER_FEATURE * X.shape[1]]
        with enable_autograd(), torch.no_grad():
            module = ScaledModule(self)
            return map_rows(
                lambda rows: module(as_tensor(X[rows])).numpy(), len(X), max(X.shape[1], *widths)
            )

    def has_gradient(self, X: Array) -> bool:
        """Return whether autograd can differentiate the outputs in the rows."""
        with enable_autograd():
            inputs = as_tensor(X).requires_grad_().clone()
            return depends_on(ScaledModule(self)(inputs), inputs)


class MLP(nn.Module):
    """Affine layers with ELU between: noise acts through curvature, which ReLU lacks."""

    def __init__(self, layers: list[DenseLayer]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(as_tensor(weight) for weight, _ in layers)
        self.biases = nn.ParameterList(as_tensor(bias) for _, bias in layers)

    def forward(self, x: Tensor) -> Tensor:
        return self._compute_last_hidden(x) @ self.weights[-1] + self.biases[-1]

    def compute_own_outputs(self, x: Tensor, outputs: slice) -> Tensor:
        """From inputs of shape (..., outputs, rows, features), only each one's own output."""
        weight, bias = self.weights[-1][:, outputs], self.biases[-1][outputs]
        return (self._compute_last_hidden(x) * weight.T[:, None]).sum(-1) + bias[:, None]

    def _compute_last_hidden(self, x: Tensor) -> Tensor:
        for weight, bias in list(zip(self.weights, self.biases))[:-1]:
            x = elu(x @ weight + bias)
        return x

    def export_layers(self) -> list[DenseLayer]:
        return [DenseLayer(_to_array(w), _to_array(b)) for w, b in zip(self.weights, self.biases)]


class WhitenedLinear(nn.Module):
    """A linear model, trained as a step from `start` in a basis where its risk is round."""

    slopes: Tensor
    basis: Tensor

    def __init__(self, start: DenseLayer, basis: Array, fit_intercept: bool) -> None:
        super().__init__()
        self.register_buffer("slopes", as_tensor(start.weight))
        self.register_buffer("basis", as_tensor(basis))  # a matrix, or the diagonal of one
        self.step = nn.Parameter(self.slopes.new_zeros(basis.shape[-1], len(start.bias)))
        self.bias = nn.Parameter(as_tensor(start.bias), requires_grad=fit_intercept)

    def _compute_weight(self) -> Tensor:
        full = self.basis.ndim == 2
        return self.slopes + (self.basis @ self.step if full else self.basis[:, None] * self.step)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self._compute_weight() + self.bias

    def export_layers(self) -> list[DenseLayer]:
        return [DenseLayer(_to_array(self._compute_weight()), _to_array(self.bias))]


class ScaledModule(nn.Module):
    """A trained model between the scalings of its inputs and outputs, in float64.

    The output has the dtype of a floating-point input.
    """

    center: Tensor
    scale: Tensor
    level: Tensor
    unit: Tensor

    def __init__(self, network: NetworkModel) -> None:
        super().__init__()
        self.model = MLP(network.layers) if network.module is None else network.module
        for name, array in vars(network.scaling).items():
            self.register_buffer(name, as_tensor(array))

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x.to(self.center.dtype) - self.center) / self.scale
        output = self.model(
            scaled.to(
                next(
                    (p.dtype for p in self.model.parameters() if p.is_floating_point()),
                    scaled.dtype,
                )
            )
        )
        output = output * self.unit + self.level
        return output.to(x.dtype) if x.is_floating_point() else output


def draw_random_layers(widths: list[int], rng: np.random.Generator) -> list[DenseLayer]:
    """Hidden layers that keep the variance, under a last layer that starts near zero."""
    layers = [
        DenseLayer(rng.normal(0, n_in**-0.5, (n_in, n_out)), rng.normal(0, 0.3, n_out))
        for n_in, n_out in zip(widths, widths[1:])
    ]
    return [*layers[:-1], DenseLayer(0.1 * layers[-1].weight, np.zeros(widths[-1]))]


def copy_as_module(model: Model) -> ScaledModule:
    network = NetworkModel.from_linear(model) if isinstance(model, LinearModel) else model
    assert isinstance(network, NetworkModel)
    with enable_autograd():
        return copy_module(ScaledModule(network)).eval()


def _to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


class _FlatModule(nn.Module):
    """Adapts a module to flat rows and to a column for each output."""

    def __init__(self, module: nn.Module, row_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self.row_shape = module, row_shape

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.reshape(-1, *self.row_shape)).reshape(len(x), -1)


def wrap_module(module: nn.Module, row_shape: tuple[int, ...]) -> NetworkModel:
    """Return a copy of a trained module as a model, on the CPU and in evaluation mode."""
    zero, one = np.zeros(1), np.ones(1)
    with enable_autograd():
        flat = _FlatModule(copy_module(module).cpu(), row_shape).eval()
    return NetworkModel([], flat, Scaling(zero, one, zero, one))
