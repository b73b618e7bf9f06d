"""Which network to keep, and when to stop.

A potential's semi-dual exceeds the optimum by at least a multiple of its map's squared error, so
the semi-dual on held-out points ranks checkpoints. The latent transform's affine map is always a
candidate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array, map_rows
from skot.transport.brenier import conjugate
from skot.transport.brenier.parameters import ICNNParameters, PotentialParametrization
from skot.transport.brenier.potential import Potential
from skot.transport.brenier.problem import LatentSample

_OPTIONS = conjugate.ConjugateSolverOptions(tolerance=3e-3, descent_count=60)
_MIN_GAIN_SCORE = 0.5  # standard errors by which a network must beat the affine map
# A network may trail for many checks while the learning rate is high.
_N_ITER_NO_CHANGE = 10


class SemiDualTerms(NamedTuple):
    """The semi-dual point by point: G on the source's, and G* on the target's."""

    direct: Array
    dual: Array


@dataclass(frozen=True)
class Checkpoint:
    networks: list[ICNNParameters] | None  # None for the affine map
    n_steps: int
    terms: SemiDualTerms
    loss: float


class ValidationEvaluator:
    """Measures the semi-dual on the held-out points."""

    def __init__(
        self, source: LatentSample, target: LatentSample, parametrization: PotentialParametrization
    ) -> None:
        self.source, self.target, self.parametrization = source, target, parametrization
        self.weights = SemiDualTerms(
            *(side.weight / side.weight.sum() for side in (source, target))
        )
        self.maximizers = target.latent.T.clone()  # the last checkpoint's

    @torch.no_grad()
    def evaluate_checkpoint(
        self, networks: list[ICNNParameters] | None, n_steps: int
    ) -> Checkpoint:
        coordinate_scale = self.parametrization.coordinate_scale
        if networks is None:
            G = Potential.make_identity(len(coordinate_scale), coordinate_scale)
        else:
            G = self.parametrization.make_potential(networks[0])

        def compute_direct_terms(rows: slice) -> Array:
            conditioned, u = (
                G.apply_conditions(self.source.get_conditions(rows)),
                self.source.latent[rows].T,
            )
            return _to_array(conditioned.compute_centered_value(u.contiguous()))

        def compute_dual_terms(rows: slice) -> Array:
            conditioned = G.apply_conditions(self.target.get_conditions(rows))
            v = self.target.latent[rows].T.contiguous()
            result, _ = conjugate.solve_maximizers(
                conditioned, v, coordinate_scale, _OPTIONS, self.maximizers[:, rows]
            )
            self.maximizers[:, rows] = result.u
            # An inexact maximiser favors the network: charge it for one more step's gain.
            unfinished = (result.step * result.residual**2).sum(0)
            return _to_array(
                conditioned.compute_origin_value(v)
                + conjugate.compute_value(conditioned, v, result.u)
                + unfinished
            )

        terms = SemiDualTerms(
            map_rows(compute_direct_terms, len(self.source.weight), G.size),
            map_rows(compute_dual_terms, len(self.target.weight), G.size),
        )
        loss = sum(weight @ term for weight, term in zip(self.weights, terms))
        return Checkpoint(networks, n_steps, terms, float(loss))


class EarlyStopping:
    """Keeps the checkpoint of least validation loss."""

    def __init__(self, affine: Checkpoint, weights: SemiDualTerms) -> None:
        self.affine = self.best = affine
        self.weights = weights
        self.losses: list[float] = []  # less the affine map's
        self.no_improvement_count = 0

    def record_checkpoint(self, new: Checkpoint) -> bool:
        """Return whether training should stop."""
        self.losses.append(new.loss - self.affine.loss)
        self.no_improvement_count += 1
        if new.loss < self.best.loss:
            self.best, self.no_improvement_count = new, 0
        return self.no_improvement_count >= _N_ITER_NO_CHANGE

    def select_checkpoint(self) -> Checkpoint:
        """Return the best checkpoint, or the affine map if its gain over that may be chance."""
        variance = 0.0
        for weight, own, other in zip(self.weights, self.best.terms, self.affine.terms):
            difference = own - other
            variance += weight**2 @ (difference - weight @ difference) ** 2
        is_chance = self.affine.loss - self.best.loss < _MIN_GAIN_SCORE * np.sqrt(variance)
        return self.affine if is_chance and self.best.n_steps > 0 else self.best


def _to_array(tensor: Tensor) -> Array:
    return tensor.cpu().double().numpy()
