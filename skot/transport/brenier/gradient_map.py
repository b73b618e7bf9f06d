"""The map ∇g in working coordinates: a latent transform, and a convex network inside it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from skot._training import map_tensors
from skot.transport.brenier import conjugate
from skot.transport.brenier.conjugate import MaximizerResult
from skot.transport.brenier.latent_transform import LatentTransform
from skot.transport.brenier.potential import Potential
from skot.transport.context import ConditionBatch

_MAX_NEWTON_STEPS = 200
# A Newton step costs about as much as a gradient step for each dimension. On a few points the
# calls cost more than their arithmetic, and Newton's method needs far fewer.
_MIN_DESCENTS, _DESCENTS_PER_DIMENSION, _ENTRIES_PER_CALL = 4, 6, 300
_MANY_POINTS, _FLOAT32_DESCENT_COUNT, _FLOAT32_TOLERANCE = 500, 64, 1e-5
_BFGS_DIMENSIONS, _FLOAT64_BFGS_COUNT = 24, 12  # beyond the first, an update costs over a gradient


class ConjugateResult(NamedTuple):
    result: Tensor
    unconverged_count: int  # points whose maximiser missed its tolerance


@dataclass(frozen=True)
class GradientMap:
    """g(x) = unit²·G(u) + m_y·(x − m_x), for the latent point u of x. Points are columns."""

    coordinates: LatentTransform
    G: Potential

    def drop_network(self) -> "GradientMap":
        """Return the affine map of the latent transform."""
        std = self.coordinates.std
        return replace(self, G=Potential.make_identity(len(std), std))

    def forward(self, x: Tensor, context: ConditionBatch) -> Tensor:
        coordinates, G = self.coordinates, self.G.apply_conditions(context.features)
        v = G.compute_gradient(coordinates.source.to_latent(x, context))
        moved = coordinates.to_target(v, context)
        return coordinates.add_remainder(moved, x, context, coordinates.source)

    def compute_potential(
        self, x: Tensor, context: ConditionBatch, origin: Tensor | float = 0.0
    ) -> Tensor:
        """g, for the problem in which both samples are measured from `origin`."""
        source, target = self.coordinates.source, self.coordinates.target
        curved = self.G.apply_conditions(context.features).compute_centered_value(
            source.to_latent(x, context)
        )
        slope = target.mean - origin + target.compute_offsets(context)
        flat = (slope * source.compute_residuals(x, context)).sum(0)
        remainder = self.coordinates.compute_remainder_value(x, context, source)
        return self.coordinates.get_squared_unit(context) * curved + flat + remainder

    def compute_hessian(self, x: Tensor, context: ConditionBatch) -> Tensor:
        basis = self.coordinates.source.basis
        matrices = basis @ self._compute_latent_hessian(x, context) @ basis.T
        if (subspace := self.coordinates.subspace) is not None:
            matrices += subspace.compute_hessian()
        return (matrices + matrices.mT) / 2

    def compute_log_det_hessian(self, x: Tensor, context: ConditionBatch) -> Tensor:
        basis, log_scale = self.coordinates.source.basis, x.new_zeros(())
        if (subspace := self.coordinates.subspace) is not None:
            basis = subspace.axes.T @ (subspace.target_scale * basis)
            log_scale = subspace.source_scale.log().sum()
        if basis.shape[1] < len(basis):
            return torch.full_like(x[0], -torch.inf)
        latent = torch.linalg.slogdet(self._compute_latent_hessian(x, context))[1]
        return latent + 2 * (torch.linalg.slogdet(basis)[1] + log_scale)

    def _compute_latent_hessian(self, x: Tensor, context: ConditionBatch) -> Tensor:
        source = self.coordinates.source
        hessian = self.G.apply_conditions(context.features).compute_hessian(
            source.to_latent(x, context)
        )
        if source.correction is not None:
            matrices = source.correction.expand_matrices(hessian.shape[1], context.category)
            hessian = matrices @ hessian @ matrices
        factor = self.coordinates.get_squared_unit(context) * source.compute_scale(context) ** 2
        return hessian * factor[:, None, None]

    def inverse(self, y: Tensor, context: ConditionBatch, tolerance: float) -> ConjugateResult:
        G, v = (
            self.G.apply_conditions(context.features),
            self.coordinates.target.to_latent(y, context),
        )
        result, unconverged_count = self._solve_maximizers(G, v, tolerance)
        x = self.coordinates.to_source(result.u, context)
        x = self.coordinates.add_remainder(x, y, context, self.coordinates.target)
        return ConjugateResult(x, unconverged_count)

    def compute_conjugate(
        self, y: Tensor, context: ConditionBatch, origin: Tensor, tolerance: float
    ) -> ConjugateResult:
        """g*, for the problem in which both samples are measured from `origin`."""
        G, v = (
            self.G.apply_conditions(context.features),
            self.coordinates.target.to_latent(y, context),
        )
        result, unconverged_count = self._solve_maximizers(G, v, tolerance)
        curved = G.compute_origin_value(v) + conjugate.compute_value(G, v, result.u)
        slope = (
            self.coordinates.source.mean - origin + self.coordinates.source.compute_offsets(context)
        )
        flat = (slope * (y - origin)).sum(0)
        flat += self.coordinates.compute_remainder_value(y, context, self.coordinates.target)
        return ConjugateResult(
            self.coordinates.get_squared_unit(context) * curved + flat, unconverged_count
        )

    def _solve_maximizers(self, G: Potential, v: Tensor, tolerance: float) -> MaximizerResult:
        feature_count = len(v)
        worthwhile = min(
            _DESCENTS_PER_DIMENSION * feature_count, v.numel() * feature_count // _ENTRIES_PER_CALL
        )
        descent_count, coordinate_scale = (
            _MIN_DESCENTS + worthwhile,
            self.coordinates.coordinate_scale,
        )
        guess = step = None
        if v.shape[1] >= _MANY_POINTS:  # most of the way in float32, at a third of the cost
            rough = conjugate.ConjugateSolverOptions(
                max(0.9 * tolerance, _FLOAT32_TOLERANCE), _FLOAT32_DESCENT_COUNT
            )
            single = map_tensors(Tensor.float, G), v.float(), coordinate_scale.float()
            if 1 < feature_count <= _BFGS_DIMENSIONS:
                step, descent_count = conjugate.make_inverse_hessians(*single), _FLOAT64_BFGS_COUNT
            first = conjugate.solve_maximizers(*single, rough, step=step)
            if first.unconverged_count == 0 and tolerance > _FLOAT32_TOLERANCE:
                return map_tensors(Tensor.double, first)
            guess, step = first.result.u.double(), first.result.step.double()
            guess = torch.where(guess.isfinite(), guess, v)
        options = conjugate.ConjugateSolverOptions(tolerance, descent_count, _MAX_NEWTON_STEPS)
        return conjugate.solve_maximizers(G, v, coordinate_scale, options, guess, step)

    @property
    def origin(self) -> Tensor:
        """Zero, but for a column like a timestamp, whose square would round the score away."""
        coordinates = self.coordinates
        spread = coordinates.squared_units[-1] * (coordinates.target.basis * coordinates.std).norm(
            dim=1
        )
        mean = coordinates.source.mean
        return torch.where(mean.abs() > 1e4 * spread[:, None], mean, 0.0)
