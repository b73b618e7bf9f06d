"""The default solver: minimise the semi-dual, mean G(u) + mean G*(v).

G*(v) = ⟨u*, v⟩ − G(u*) at its maximiser u*. By the envelope theorem u* may be held fixed when
differentiating in the weights, so a step descends mean G(u) − mean G(u*): no second network,
and no second derivatives. Amos ("On amortizing convex conjugates for optimal transport")
predicts u* with a network before refining it. Here each target point remembers its own.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from skot._device import CapturedStep
from skot._training import step_optimizer
from skot.transport.brenier import conjugate
from skot.transport.brenier.batches import Batch
from skot.transport.brenier.defaults import TrainingConfig
from skot.transport.brenier.parameters import ICNNParameters, PotentialParametrization
from skot.transport.brenier.problem import LatentSample

# A step takes a fixed number of the conjugate's iterations, so that it never waits for the host.
# An inexact maximiser biases the loss downwards without limit, so the largest count is generous.
_DESCENT_COUNTS = 1, 2, 3, 4, 5, 7, 10, 14, 20, 30
_CHECK_INTERVAL = 8  # steps between reads of the residual


class SemiDual:
    def __init__(
        self,
        networks: list[ICNNParameters],
        parametrization: PotentialParametrization,
        config: TrainingConfig,
        decay_fraction: Tensor,
        target: LatentSample,
    ):
        (self.g,), self.parametrization, self.config = networks, parametrization, config
        self.optimizers = [config.make_optimizer(self.g, decay_fraction)]
        # Each target point's last maximiser, and then its step length.
        self.memory = torch.nn.functional.pad(target.latent, (0, 1), value=1.0)
        self.last_position = self.memory.new_zeros(len(self.memory), dtype=torch.int32)
        # The sums of the mean squared residuals at the next smaller count, and at the end.
        self.squared_residuals = self.memory.new_zeros(2)
        self.level, self.step_count = 3, 0
        self.captured_step = CapturedStep(self.take_step, self.optimizers[0])

    def step(self, sources: Iterator[Batch], targets: Iterator[Batch], progress: float) -> Tensor:
        loss = self.captured_step([next(sources), next(targets)], _DESCENT_COUNTS[self.level])
        self.step_count += 1
        if self.step_count % _CHECK_INTERVAL == 0:
            fewer, final = (self.squared_residuals / _CHECK_INTERVAL).sqrt().cpu().tolist()
            self.squared_residuals.zero_()
            first, last = self.config.tolerance, self.config.final_tolerance
            tolerance = first + progress * (last - first)
            change = (final > tolerance) + (final > 2 * tolerance) - (fewer < tolerance)
            self.level = min(max(self.level + change, 0), len(_DESCENT_COUNTS) - 1)
        return loss

    def take_step(self, batches: list[Batch], descent_count: int) -> Tensor:
        loss = self.compute_loss(batches[0], batches[1], descent_count)
        step_optimizer(self.optimizers[0], loss)
        return loss

    def compute_loss(self, source: Batch, target: Batch, descent_count: int) -> Tensor:
        u, v = source.latent, target.latent
        conditions = torch.cat([source.conditions, target.conditions], 1)
        G = self.parametrization.make_potential(self.g).apply_conditions(conditions)
        with torch.inference_mode():
            remembered = self.memory.index_select(0, target.rows).T.contiguous()
            on_target = G.select_points(slice(u.shape[1], None))
            iterates = conjugate.iter_descents(
                on_target,
                v,
                self.parametrization.coordinate_scale,
                remembered[:-1],
                remembered[-1:],
            )
            fewer_count = max(count for count in (0, *_DESCENT_COUNTS) if count < descent_count)
            fewer, *_, result = islice(iterates, fewer_count, descent_count + 1)
            self.squared_residuals.add_(
                torch.stack([fewer.residual, result.residual]).square().mean((1, 2))
            )
            self._store_maximizers(target.rows, torch.cat([result.u, result.step]).T)
            pairing = (result.u * v).sum(0) @ target.weight

        points = torch.cat([u, result.u], 1)
        values = (
            G.compute_value(points) if G.conditioning is None else G.compute_centered_value(points)
        )
        return values @ torch.cat([source.weight, -target.weight]) + pairing

    def _store_maximizers(self, rows: Tensor, states: Tensor) -> None:
        """A heavy row may come twice. Torch would keep either state, so give both the last."""
        positions = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        self.last_position.scatter_reduce_(0, rows, positions, "amax", include_self=False)
        self.memory.index_copy_(0, rows, states.index_select(0, self.last_position[rows]))
