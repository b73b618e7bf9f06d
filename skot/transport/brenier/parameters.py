"""The trainable form of a potential, in which every parameter is of size 1.

One large learning rate then suits them all. A learned sharpness for each unit scales its
arguments up and its output down, so that a unit can turn from a gentle bend into a kink.

The scales here are part of the saved format, since a warm start reads saved parameters.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from skot._training import as_tensor, iter_tensors, map_tensors
from skot.transport.brenier.potential import ConditioningNetwork, Distances, ICNNLayer, Potential

_SHARPNESS = 3.0  # a fresh unit bends within a third of a standard deviation
_FIRST_WEIGHT = 0.7  # spreads the units' bends over the bulk of the data
_LOG_DISTANCE_WEIGHT = -1.5  # so that a unit first sees its own direction, and little of the length
_CORRECTION_SCALE = (
    0.3  # the first size of what only corrects the affine map, which is near the answer
)
_LINEAR_COEF_SCALE = 0.2  # smaller still, since the latent transform has matched the means
_MAX_MIXED = 128  # leading coordinates get a full quadratic form; its cost is their cube
_CONDITIONING_UNITS = 32
_CONDITIONING_SCALE = 0.5  # encoded conditions are of size 2
# Gates start at a factor of about 1.5, so that units can specialise where conditions differ.
_GATE_SCALE, _FIRST_GATE = 6, 4
_N_CENTERS = 4  # of distances that grow linearly; one more, at the origin, is squared


class Architecture(NamedTuple):
    widths: tuple[int, ...]
    arities: tuple[int, ...]
    condition_count: int  # encoded
    raw: bool  # weights that must be positive are stored as they are, not as logarithms


class LayerParameters(NamedTuple):
    linear: Tensor
    quadratic: Tensor
    bias: Tensor
    between: Tensor
    log_sharpness: Tensor  # one for each unit


class ParameterGroups(NamedTuple):
    """The parameters, by how training regularises them."""

    input_weights: list[Tensor]
    offsets: list[Tensor]
    free: list[Tensor]


@dataclass(frozen=True)
class ICNNParameters:
    layers: list[LayerParameters]
    centers: Tensor
    log_softness: Tensor
    log_to_last: Tensor
    log_to_output: Tensor
    out: Tensor
    factor: Tensor  # H = FFᵀ, for F = the diagonal below plus this, scaled, in its leading corner
    log_diagonal: Tensor
    linear_coef: Tensor
    conditioning: ConditioningNetwork | None
    raw: bool

    @classmethod
    def initialize(
        cls, shape: Architecture, coordinate_scale: Tensor, rng: np.random.Generator
    ) -> Self:
        """A potential near ½‖u‖²."""
        d = len(coordinate_scale)

        def draw_normal(*size: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
            return as_tensor(rng.normal(mean, scale, size), coordinate_scale)

        def make_zeros(*size: int) -> Tensor:
            return coordinate_scale.new_zeros(size)

        layers = []
        for below, width, arity in zip((0, *shape.widths), shape.widths, shape.arities):
            size = arity * width
            log_between = draw_normal(size, below, mean=-1)
            layer = LayerParameters(
                linear=draw_normal(size, d, scale=_FIRST_WEIGHT),
                quadratic=draw_normal(size, d, scale=_CORRECTION_SCALE),
                bias=draw_normal(size, 1, scale=_FIRST_WEIGHT),
                between=log_between.exp() if shape.raw else log_between,
                log_sharpness=make_zeros(width, 1),
            )
            # A unit starts as a softplus, and its other arguments start inactive.
            layer.linear[width:], layer.quadratic[width:] = 0, 0
            layers.append(layer)
        conditioning = None
        if shape.condition_count:
            n_signals = sum(len(layer.bias) for layer in layers) + shape.widths[-1] + 3 * d
            hidden = (
                draw_normal(_CONDITIONING_UNITS, shape.condition_count),
                draw_normal(_CONDITIONING_UNITS, 1),
            )
            conditioning = ConditioningNetwork(*hidden, make_zeros(n_signals, _CONDITIONING_UNITS))
            gates = slice(-3 * d - shape.widths[-1], -3 * d)
            conditioning.read_out[gates] = draw_normal(
                shape.widths[-1], _CONDITIONING_UNITS, scale=_FIRST_GATE
            )
        return cls(
            layers,
            centers=draw_normal(_N_CENTERS, d, scale=_CORRECTION_SCALE),
            log_softness=make_zeros(_N_CENTERS, 1),
            log_to_last=draw_normal(
                len(layers[-1].bias), 1 + _N_CENTERS, mean=_LOG_DISTANCE_WEIGHT
            ),
            log_to_output=make_zeros(_N_CENTERS, 1) - 1,
            out=make_zeros(shape.widths[-1], 1) + shape.raw,
            factor=make_zeros(min(d, _MAX_MIXED), min(d, _MAX_MIXED)),
            log_diagonal=-0.2 * coordinate_scale[:, 0] ** 2,  # leaves room for the units' curvature
            linear_coef=make_zeros(d, 1),
            conditioning=conditioning,
            raw=shape.raw,
        )

    @property
    def architecture(self) -> Architecture:
        widths = tuple(len(layer.log_sharpness) for layer in self.layers)
        arities = tuple(len(layer.bias) // width for layer, width in zip(self.layers, widths))
        condition_count = 0 if self.conditioning is None else self.conditioning.weight.shape[1]
        return Architecture(widths, arities, condition_count, self.raw)

    @property
    def groups(self) -> ParameterGroups:
        groups = ParameterGroups(
            [], [*(self.conditioning or ())], [self.log_to_last, self.log_to_output]
        )
        groups.offsets.extend([self.centers, self.log_softness])
        groups.free.extend([self.out, self.factor, self.log_diagonal, self.linear_coef])
        for layer in self.layers:
            groups.input_weights.extend([layer.linear, layer.quadratic])
            groups.offsets.extend([layer.bias, layer.log_sharpness])
            groups.free.append(layer.between)
        return groups

    @property
    def positive(self) -> list[Tensor]:
        """The raw weights that convexity needs to be non-negative."""
        return [self.out, *(layer.between for layer in self.layers[1:])] if self.raw else []

    def copy(self) -> Self:
        return map_tensors(lambda tensor: tensor.detach().clone(), self)

    @torch.no_grad()
    def move_towards(self, other: Self, fraction: float) -> None:
        for own_tensor, other_tensor in zip(iter_tensors(self), iter_tensors(other)):
            own_tensor.lerp_(other_tensor, fraction)

    @torch.no_grad()
    def project(self) -> Self:
        """Make the potential convex, if raw weights have turned negative."""
        for weight in self.positive:
            weight.clamp_(min=0)
        return self


class PotentialParametrization:
    """Turns parameters into their potential, in the coordinates of one latent transform.

    A coordinate's scale is 1 if the data vary much along it, and near 0 if they barely do.
    The loss hardly sees those, so their weights shrink, or noise would swamp them.
    """

    def __init__(self, coordinate_scale: Tensor) -> None:
        self.coordinate_scale = coordinate_scale
        self.root_width = math.sqrt(len(coordinate_scale))
        self.fan_in = coordinate_scale.T / self.root_width
        self.metric = coordinate_scale**2
        self.factor_scale = _CORRECTION_SCALE * coordinate_scale * self.fan_in
        self.power = as_tensor([[1.0]] + [[0.5]] * _N_CENTERS, coordinate_scale)
        # The square of a length is about d, and the length itself about √d.
        self.distance_scale = self.root_width ** (-2 * self.power.T)

    def make_potential(self, p: ICNNParameters) -> Potential:
        def compute_mean_weights(weight: Tensor, count: int) -> Tensor:
            return (weight if p.raw else weight.exp()) / max(count, 1)

        layers: list[ICNNLayer] = []
        sharpness = self.coordinate_scale[:0]
        argument_terms = []
        for layer in p.layers:
            below, sharpness = sharpness, _SHARPNESS * layer.log_sharpness.exp()
            arity = len(layer.bias) // len(sharpness)
            scale = sharpness.repeat(arity, 1)
            linear = layer.linear * self.fan_in
            between = layer.between
            if layers:
                between = compute_mean_weights(between, len(below)) * (scale / below.T)
            quadratic = layer.quadratic * (scale.sqrt() * self.fan_in)
            layers.append(ICNNLayer(linear * scale, quadratic, layer.bias * scale, between, arity))
            argument_terms.append(scale)

        return Potential(
            layers,
            self._make_distances(p, argument_terms[-1]),
            out=compute_mean_weights(p.out, len(p.out))
            * (_CORRECTION_SCALE * self.root_width / sharpness),
            curvature=self._make_curvature(p),
            linear_coef=p.linear_coef * (_LINEAR_COEF_SCALE * self.coordinate_scale),
            conditioning=None
            if p.conditioning is None
            else self._make_conditioning(p, p.conditioning, argument_terms),
        )

    def _make_curvature(self, p: ICNNParameters) -> Tensor:
        n_mixed, diagonal = len(p.factor), p.log_diagonal.exp()
        if n_mixed == len(diagonal):
            factor = torch.addcmul(diagonal.diag(), p.factor, self.factor_scale)
            return factor @ factor.T
        corner = torch.addcmul(
            diagonal[:n_mixed].diag(), p.factor, self.factor_scale[:n_mixed, :n_mixed]
        )
        return torch.block_diag(corner @ corner.T, diagonal[n_mixed:].square().diag())

    def _make_distances(self, p: ICNNParameters, last_scale: Tensor) -> Distances:
        def prepend_row(tensor: Tensor, value: float) -> Tensor:
            return torch.nn.functional.pad(tensor, (0, 0, 1, 0), value=value)

        to_output = p.log_to_output.exp() * (_CORRECTION_SCALE * self.root_width / _N_CENTERS)
        return Distances(
            centers=prepend_row(p.centers, 0.0),
            softness=prepend_row(p.log_softness.exp() + 1e-6, 1.0),
            power=self.power,
            metric=self.metric,
            to_last=p.log_to_last.exp() * (last_scale * self.distance_scale),
            to_output=prepend_row(to_output, 0.0),
        )

    def _make_conditioning(
        self, p: ICNNParameters, conditioning: ConditioningNetwork, argument_terms: list[Tensor]
    ) -> ConditioningNetwork:
        gate, input_scale = (
            _GATE_SCALE * torch.ones_like(p.out),
            torch.ones_like(self.coordinate_scale),
        )
        scales = torch.cat(
            [*argument_terms, gate, self.coordinate_scale, input_scale, self.coordinate_scale]
        )
        read_out = conditioning.read_out * (_CORRECTION_SCALE / _CONDITIONING_UNITS * scales)
        return ConditioningNetwork(
            _CONDITIONING_SCALE * conditioning.weight,
            _CONDITIONING_SCALE * conditioning.bias,
            read_out,
        )
