"""Coordinates in which the best affine map is the identity, and the problem is unchanged.

Take u = Pᵀ(x − m_x)/unit and v = Qᵀ(y − m_y)/unit, with PᵀQ = I. Inner products survive, so
∇G is optimal from u to v exactly when x ↦ m_y + unit·P·∇G(u) is optimal from x to y. With
PPᵀ the map between the Gaussians of the same moments, u and v have one diagonal covariance.
(Standardising each column would change the optimal map.)

P has a column for each dimension of the target's affine span, so the map's image lies in that span.
Under conditions, m_x and m_y are regressions on them, and each category repeats the whole step
with its own moments. Points are columns, as for the network.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from skot.transport.brenier.subspace import Subspace
from skot.transport.context import ConditionBatch

_UNIT_SCALE_STD = 0.3  # a latent standard deviation, of which the root mean square is 1


class CategoryTransform(NamedTuple):
    """Each category's own part of a side. The last is that of an unseen one, and does nothing."""

    shift: Tensor  # of the mean
    leading: Tensor  # a symmetric matrix on the first latent coordinates
    rest: Tensor  # a factor on the others

    def apply(self, latent: Tensor, category: Tensor) -> Tensor:
        leading_count = self.leading.shape[1]
        head = (self.leading[category] * latent[:leading_count].T[:, None]).sum(2).T
        return torch.cat([head, latent[leading_count:] * self.rest[category]])

    def expand_matrices(self, feature_count: int, category: Tensor) -> Tensor:
        leading_count = self.leading.shape[1]
        matrices = torch.diag_embed(self.rest[category, None].expand(-1, feature_count))
        matrices[:, :leading_count, :leading_count] = self.leading[category]
        return matrices


@dataclass(frozen=True)
class AffineTransform:
    """One sample's half of the change of coordinates."""

    mean: Tensor  # as a column
    trend: Tensor  # the regression on the conditions' features; its last column is the constant
    basis: Tensor  # P or Q, divided by the unit
    correction: CategoryTransform | None
    log_scale: Tensor | None = None  # a regression like `trend`, of a factor on the latent point
    factors: list[Tensor] | None = None  # a factor model of the residuals, beside a subspace

    def compute_scale(self, context: ConditionBatch) -> Tensor | float:
        if self.log_scale is None:
            return 1.0
        return (self.log_scale[0, :-1] @ context.features + self.log_scale[0, -1]).exp()

    def compute_offsets(self, context: ConditionBatch) -> Tensor:
        """The mean given the conditions, less the overall mean."""
        if context.features.shape[0] == 0:
            return self.trend
        offsets = torch.addmm(self.trend[:, -1:], self.trend[:, :-1], context.features)
        if self.correction is None:
            return offsets
        return offsets + self.correction.shift[context.category].T

    def compute_residuals(self, points: Tensor, context: ConditionBatch) -> Tensor:
        return points - self.mean - self.compute_offsets(context)

    def to_latent(self, points: Tensor, context: ConditionBatch) -> Tensor:
        return self.apply_category_transform(
            self.basis.T @ self.compute_residuals(points, context), context
        )

    def apply_category_transform(self, latent: Tensor, context: ConditionBatch) -> Tensor:
        if self.log_scale is not None:
            latent = latent * self.compute_scale(context)
        if self.correction is None:
            return latent
        return self.correction.apply(latent, context.category)


@dataclass(frozen=True)
class LatentTransform:
    source: AffineTransform
    target: AffineTransform
    squared_units: Tensor  # unit², for each category; g = unit²·G
    std: Tensor  # of each latent coordinate, in both samples
    subspace: Subspace | None = None  # None if P spans all directions in which the target varies

    @property
    def coordinate_scale(self) -> Tensor:
        """1 for the directions that carry the variance, and in proportion for the others."""
        return (self.std[:, None] / _UNIT_SCALE_STD).clamp(max=1)

    def get_squared_unit(self, context: ConditionBatch) -> Tensor:
        units = self.squared_units
        units = units if units.shape[0] == 1 else units[context.category]
        if self.source.log_scale is None and self.target.log_scale is None:
            return units
        return units / (self.source.compute_scale(context) * self.target.compute_scale(context))

    def compute_remainder_value(
        self, points: Tensor, context: ConditionBatch, side: AffineTransform
    ) -> Tensor | float:
        """Return the term of g outside the subspace; for the target's `side`, that of g*."""
        if self.subspace is None:
            return 0.0
        residuals = side.compute_residuals(points, context)
        return self.subspace.compute_value(residuals, self.subspace.get_scale(side is self.target))

    def add_remainder(
        self, moved: Tensor, points: Tensor, context: ConditionBatch, side: AffineTransform
    ) -> Tensor:
        """Add that term's gradient at `points` to their images within the subspace."""
        if self.subspace is None:
            return moved
        residuals = side.compute_residuals(points, context)
        scale = self.subspace.get_scale(side is self.target)
        return moved + self.subspace.compute_gradient(residuals, scale)

    def to_target(self, v: Tensor, context: ConditionBatch) -> Tensor:
        return self._from_latent(v, context, self.source, self.target)

    def to_source(self, u: Tensor, context: ConditionBatch) -> Tensor:
        return self._from_latent(u, context, self.target, self.source)

    def _from_latent(
        self, latent: Tensor, context: ConditionBatch, dual: AffineTransform, side: AffineTransform
    ) -> Tensor:
        """Each side's change of coordinates is undone by the transpose of the other's."""
        scaled = dual.apply_category_transform(latent, context) * self.get_squared_unit(context)
        return torch.addmm(side.compute_offsets(context), dual.basis, scaled) + side.mean
