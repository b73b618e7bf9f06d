"""The input convex network, with its gradient and Hessian written out.

Points are the *columns* of u. Each unit of layer l is a soft maximum of a few arguments,

    h_l = log Σ exp(a_l),      a_l = A_l·u + (Q_l·u)² + c_l + W_l·h_{l−1},

    G(u) = w·h_last + r·ρ(u) + ½ uᵀHu + b·u + ½ α‖u‖².

A unit with one argument takes 0 as its other, and so is a softplus.

ρ(u) holds the distances from a few centres, which the last layer's arguments gain too. Heavy
tails stretch a point by its length, and light ones shrink it: units that each see one direction
learn either slowly.

Each argument is convex in u when W and the distances' weights are non-negative, and a soft
maximum is convex and increasing. So with w, r ≥ 0 and H positive semi-definite, G is α-strongly
convex and ∇G is invertible. A maximum of convex functions is what a jump in the map needs.

Conditions only move the biases c and b, scale w by positive gates, and shift and stretch the
input. None of that touches convexity in u.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from skot._arrays import UserData

STRONG_CONVEXITY = 0.005  # α
# Softmax weights are kept above these, since denormals slow some processors.
_MIN_SOFTMAX_WEIGHT, _MIN_ARGUMENT = 1e-18, -30


class ICNNLayer(NamedTuple):
    """Row k·width + j of each weight belongs to the k-th argument of unit j."""

    linear: Tensor  # A
    quadratic: Tensor  # Q
    bias: Tensor  # c, as a column
    between: Tensor  # W; without columns in the first layer
    arity: int

    @property
    def width(self) -> int:
        return len(self.linear) // self.arity


class Distances(NamedTuple):
    """ρ_k = (softness_k + ‖u − centre_k‖²)^power_k, with powers of 1 or ½."""

    centers: Tensor
    softness: Tensor
    power: Tensor
    metric: Tensor  # the norm's weight on each coordinate
    to_last: Tensor  # their weights in the last layer's arguments
    to_output: Tensor  # r


class ConditioningNetwork(NamedTuple):
    """A tanh layer on the encoded conditions, and its read-out."""

    weight: Tensor
    bias: Tensor
    read_out: Tensor


class _Activations(NamedTuple):
    roots: list[Tensor]  # Q·z, by layer
    softmax_weights: list[
        Tensor
    ]  # the soft maximum's slope in each argument: (arity, width, points)
    last: Tensor  # the last layer's arguments, in the same shape
    squares: Tensor  # softness + ‖z − centre‖²
    distances: Tensor


@dataclass(frozen=True)
class Potential:
    """G's weights. After `apply_conditions`, those that depend on conditions have a column for
    each point.
    """

    layers: list[ICNNLayer]  # none for a quadratic G
    distances: Distances
    out: Tensor  # w, as a column
    curvature: Tensor  # H
    linear_coef: Tensor  # b, as a column
    conditioning: ConditioningNetwork | None = None
    center: Tensor | None = None
    input_scale: Tensor | None = None

    @classmethod
    def make_identity(cls, width: int, like: Tensor) -> Self:
        """½‖u‖², whose gradient leaves the latent transform's affine map as it is."""
        curvature = like.new_full((width,), 1 - STRONG_CONVEXITY).diag()
        none = like.new_zeros(0, 1)
        return cls([], Distances(*[none] * 6), none, curvature, like.new_zeros(width, 1))

    @property
    def size(self) -> int:
        """The most numbers that one step of an evaluation holds for a point."""
        return max([1, len(self.curvature), *(len(layer.linear) for layer in self.layers)])

    def apply_conditions(self, conditions: Tensor) -> Self:
        """The potential of each point, from its column of encoded conditions."""
        if self.conditioning is None:
            return self
        weight, bias, read_out = self.conditioning
        signal = read_out @ torch.addmm(bias, weight, conditions).tanh()
        sizes = (
            [len(layer.bias) for layer in self.layers]
            + [len(self.out)]
            + [len(self.linear_coef)] * 3
        )
        *offsets, gate, center, input_scale, linear_coef = signal.split(sizes)
        return replace(
            self,
            layers=[k._replace(bias=k.bias + offset) for k, offset in zip(self.layers, offsets)],
            out=self.out * gate.exp(),
            linear_coef=self.linear_coef + linear_coef,
            center=center,
            input_scale=input_scale.exp(),
        )

    def select_points(self, index: Tensor | slice) -> Self:
        """The potentials of some of the points of `apply_conditions`."""
        if self.center is None or self.input_scale is None:
            return self
        return replace(
            self,
            layers=[layer._replace(bias=layer.bias[:, index]) for layer in self.layers],
            out=self.out[:, index],
            linear_coef=self.linear_coef[:, index],
            center=self.center[:, index],
            input_scale=self.input_scale[:, index],
        )

    def compute_value(self, u: Tensor) -> Tensor:
        z = self._condition_input(u)
        linear_part = torch.add(self.linear_coef, u, alpha=STRONG_CONVEXITY / 2)
        value = torch.addcmul(linear_part * u, self.curvature @ z, z, value=0.5).sum(0)
        if not self.layers:
            return value
        activations = self._forward(z)
        units = _compute_soft_maximum(activations.last, activations.softmax_weights[-1])
        return (
            value
            + (self.out * units).sum(0)
            + self.distances.to_output[:, 0] @ activations.distances
        )

    def compute_centered_value(self, u: Tensor) -> Tensor:
        """G(u) − G(0). A term in the conditions alone would move the loss, but not the map."""
        return self.compute_value(u) - self.compute_origin_value(u)

    def compute_origin_value(self, like: Tensor) -> Tensor:
        return self.compute_value(torch.zeros_like(like[:, :1] if self.center is None else like))

    def compute_softmax_weights(self, u: Tensor) -> list[Tensor]:
        """Return each layer's weights on its arguments, of shape (arity, width, points)."""
        return self._forward(self._condition_input(u)).softmax_weights

    def compute_gradient(self, u: Tensor) -> Tensor:
        """Backpropagation by hand: quicker than autograd, and valid in `inference_mode`."""
        z = self._condition_input(u)
        gradient = self.curvature @ z
        if self.layers:
            activations = self._forward(z)
            adjoints = self._backward(activations)
            for layer, root, adjoint in zip(self.layers, activations.roots, adjoints):
                gradient = torch.addmm(gradient, layer.linear.T, adjoint)
                gradient = torch.addmm(gradient, 2 * layer.quadratic.T, adjoint * root)
            radial, centers = (
                self._compute_radial_adjoint(activations, adjoints[-1]),
                self.distances.centers,
            )
            outward = torch.addmm(z * radial.sum(0), centers.T, radial, alpha=-1)
            gradient = torch.addcmul(gradient, outward, self.distances.metric, value=2)
        if self.input_scale is not None:
            gradient = gradient * self.input_scale
        return (gradient + self.linear_coef).add_(u, alpha=STRONG_CONVEXITY)

    def compute_hessian(self, u: Tensor) -> Tensor:
        """A matrix for each point, along the first axis."""
        hessian = self.curvature.repeat(u.shape[1], 1, 1)
        if self.layers:
            self._add_network_hessian(hessian, self._condition_input(u))
        if self.input_scale is not None:
            hessian *= self.input_scale.T[:, None] * self.input_scale.T[:, :, None]
        hessian.diagonal(dim1=1, dim2=2).add_(STRONG_CONVEXITY)
        return hessian

    def _add_network_hessian(self, hessian: Tensor, z: Tensor) -> None:
        """A soft maximum's curvature is the covariance of its arguments' gradients."""
        activations, distances = self._forward(z), self.distances
        adjoints = self._backward(activations)

        # Gradients have the shape (quantities, features, points).
        square_gradients = 2 * distances.metric * (z - distances.centers[:, :, None])
        slopes = distances.power * activations.distances / activations.squares
        distance_gradients = square_gradients * slopes[:, None]
        radial = self._compute_radial_adjoint(activations, adjoints[-1])
        _add_products(
            hessian, square_gradients, radial * (distances.power - 1) / activations.squares
        )
        hessian.diagonal(dim1=1, dim2=2).addr_(radial.sum(0), distances.metric[:, 0], alpha=2)

        unit_gradients = z.new_zeros(0, *z.shape)
        for layer, root, softmax_weight, adjoint in zip(
            self.layers, activations.roots, activations.softmax_weights, adjoints
        ):
            Q = layer.quadratic[:, :, None]
            argument_terms = torch.addcmul(layer.linear[:, :, None], Q, root[:, None], value=2)
            argument_terms.flatten(1).addmm_(layer.between, unit_gradients.flatten(1))
            if layer is self.layers[-1]:
                argument_terms.flatten(1).addmm_(distances.to_last, distance_gradients.flatten(1))
            by_unit = argument_terms.unflatten(0, softmax_weight.shape[:2])
            unit_gradients = (by_unit * softmax_weight[:, :, None]).sum(0)
            if layer.arity == 1:
                _add_products(hessian, argument_terms, adjoint * (1 - softmax_weight[0]))
            else:
                _add_products(hessian, by_unit.sub_(unit_gradients).flatten(0, 1), adjoint)
            _add_fixed_products(hessian, layer.quadratic, 2 * adjoint)

    def _condition_input(self, u: Tensor) -> Tensor:
        if self.center is None or self.input_scale is None:
            return u
        return (u - self.center) * self.input_scale

    def _forward(self, z: Tensor) -> _Activations:
        centers, softness, power, metric, to_last, _ = self.distances
        offsets = z - centers[:, :, None]
        squares = (offsets * offsets * metric).sum(1) + softness
        distances = torch.where(power < 1, squares.sqrt(), squares)

        roots: list[Tensor] = []
        softmax_weights: list[Tensor] = []
        arguments = z
        for layer in self.layers:
            root = layer.quadratic @ z
            total = torch.addmm(torch.addcmul(layer.bias, root, root), layer.linear, z)
            if softmax_weights:
                total = torch.addmm(
                    total, layer.between, _compute_soft_maximum(arguments, softmax_weights[-1])
                )
            if layer is self.layers[-1]:
                total = torch.addmm(total, to_last, distances)
            arguments = total.unflatten(0, (layer.arity, layer.width))
            if layer.arity == 1:
                arguments = arguments.clamp(min=_MIN_ARGUMENT)
            roots.append(root)
            softmax_weights.append(
                arguments.sigmoid()
                if layer.arity == 1
                else arguments.softmax(0) + _MIN_SOFTMAX_WEIGHT
            )
        return _Activations(roots, softmax_weights, arguments, squares, distances)

    def _backward(self, activations: _Activations) -> list[Tensor]:
        """G's derivative in each layer's arguments."""
        adjoints = [(self.out * activations.softmax_weights[-1]).flatten(0, 1)]
        for above, softmax_weight in zip(self.layers[:0:-1], activations.softmax_weights[-2::-1]):
            adjoints.append((above.between.T @ adjoints[-1] * softmax_weight).flatten(0, 1))
        return adjoints[::-1]

    def _compute_radial_adjoint(self, activations: _Activations, last_adjoint: Tensor) -> Tensor:
        """G's derivative in the squared distances."""
        adjoint = torch.addmm(self.distances.to_output, self.distances.to_last.T, last_adjoint)
        return adjoint * self.distances.power * activations.distances / activations.squares


class _SoftMaximum(torch.autograd.Function):
    """log Σ exp over the first axis, from the proportions that are its own derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return _compute_soft_maximum(*inputs)

    @staticmethod
    def setup_context(context: UserData, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context, *gradients: Tensor) -> tuple[Tensor, None]:  # type: ignore[no-untyped-def]
        return gradients[0] * context.saved_tensors[0], None


def _compute_soft_maximum(arguments: Tensor, softmax_weights: Tensor) -> Tensor:
    if arguments.requires_grad and torch.is_grad_enabled():
        return _SoftMaximum.apply(arguments, softmax_weights)
    if len(arguments) == 1:
        return arguments[0] - softmax_weights[0].log()
    return arguments.amax(0) - softmax_weights.amax(0).log()


def _add_products(hessian: Tensor, vectors: Tensor, weight: Tensor) -> None:
    """Add Σ_k weight_k·v_k·v_kᵀ at each point, for vectors of shape (k, features, points)."""
    by_point = vectors.permute(2, 1, 0).contiguous()
    hessian.baddbmm_(by_point * weight.T[:, None], by_point.mT)


def _add_fixed_products(hessian: Tensor, vectors: Tensor, weight: Tensor) -> None:
    """The same, for vectors of shape (k, features) that all points share."""
    if vectors.shape[1] < len(hessian):  # tabulate the products, if that takes less memory
        products = vectors[:, :, None] * vectors[:, None]
        hessian.flatten(1).addmm_(weight.T, products.flatten(1))
    else:
        hessian += (vectors.T * weight.T[:, None]) @ vectors
