"""The minimax solver of Makkuva, Taghvaei, Oh and Lee (ICML 2020), Algorithm 1.

A second convex network f stands for the target's potential, and ∇g for the maximiser in f*:

    max over f   min over g   J = mean[f(∇g(u)) − ⟨u, ∇g(u)⟩] − mean f(v).

f's weights are projected to stay non-negative. g's are only penalised when negative, which
converges faster, until the last steps project them too.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from skot._training import step_optimizer
from skot.transport.brenier import conjugate
from skot.transport.brenier.batches import Batch
from skot.transport.brenier.defaults import TrainingConfig
from skot.transport.brenier.parameters import ICNNParameters, PotentialParametrization
from skot.transport.brenier.potential import Potential

_PROJECT_FROM = 0.8  # of the steps, which leaves steps to recover from the projection
_GAP_OPTIONS = conjugate.ConjugateSolverOptions(tolerance=1e-4, descent_count=200)


class Minimax:
    def __init__(
        self,
        networks: list[ICNNParameters],
        parametrization: PotentialParametrization,
        config: TrainingConfig,
        decay_fraction: Tensor,
    ) -> None:
        (self.g, self.f), self.parametrization, self.config = networks, parametrization, config
        self.optimizers = [config.make_optimizer(network, decay_fraction) for network in networks]

    def step(self, sources: Iterator[Batch], targets: Iterator[Batch], progress: float) -> Tensor:
        g_optimizer, f_optimizer = self.optimizers
        with torch.no_grad():
            f = self.parametrization.make_potential(self.f)
        for _ in range(self.config.n_inner):
            step_optimizer(g_optimizer, self.compute_g_loss(f, next(sources)))
            if progress > _PROJECT_FROM:
                self.g.project()
        loss = self.compute_f_loss(next(sources), next(targets))
        step_optimizer(f_optimizer, loss)
        self.f.project()
        return loss

    def compute_g_loss(self, f: Potential, source: Batch) -> Tensor:
        """J's part in g, and the penalty on g's negative weights."""
        _, u, conditions, weight = source
        moved = (
            self.parametrization.make_potential(self.g)
            .apply_conditions(conditions)
            .compute_gradient(u)
        )
        terms = f.apply_conditions(conditions).compute_value(moved) - (u * moved).sum(0)
        penalty = sum(weights.clamp(max=0).square().sum() for weights in self.g.positive)
        return terms @ weight + self.config.convexity_penalty * penalty

    def compute_f_loss(self, source: Batch, target: Batch) -> Tensor:
        """−J, which estimates the semi-dual."""
        with torch.no_grad():
            moved = (
                self.parametrization.make_potential(self.g)
                .apply_conditions(source.conditions)
                .compute_gradient(source.latent)
            )
        conditions = torch.cat([source.conditions, target.conditions], 1)
        f, points = (
            self.parametrization.make_potential(self.f).apply_conditions(conditions),
            torch.cat([moved, target.latent], 1),
        )
        values = (
            f.compute_value(points) if f.conditioning is None else f.compute_centered_value(points)
        )
        pairing = (source.latent * moved).sum(0) @ source.weight
        return values @ torch.cat([-source.weight, target.weight]) + pairing


@torch.no_grad()
def compute_minimization_gaps(
    f: Potential, g: Potential, u: Tensor, coordinate_scale: Tensor
) -> Tensor:
    """f(∇g(u)) + f*(u) − ⟨u, ∇g(u)⟩ at each point. The mean is ε₁, how far g is from min J."""
    best = conjugate.solve_maximizers(f, u, coordinate_scale, _GAP_OPTIONS).result.u
    return (
        conjugate.compute_value(f, u, best) - conjugate.compute_value(f, u, g.compute_gradient(u))
    ).clamp(min=0)
