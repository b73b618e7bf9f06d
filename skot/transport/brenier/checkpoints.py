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
# A checkpoint is close to the best within half a standard error. But heavy tails let a network's
# own errors inflate that, so never by more than this fraction of the best one's gain.
_MAX_LOST_GAIN_FRACTION = 1 / 20
NEGLIGIBLE_LOSS = 0.005  # on a scale where each coordinate has unit variance
_MIN_GAIN_SCORES = 0.25, 2.0  # standard errors, for a late checkpoint and for an early one
_N_ITER_NO_CHANGE = 3  # checks in a row that are clearly worse than the best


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
    """Follows the checkpoints of a run.

    Few held-out points make the least loss a noisy choice, while training more is seldom harmful
    unless it shows. So the latest network that is close to the best is kept.
    """

    def __init__(self, affine: Checkpoint, weights: SemiDualTerms) -> None:
        self.affine = self.best = self.latest_close = affine
        self.weights = weights
        self.losses: list[float] = []  # less the affine map's
        self.no_improvement_count = 0

    def record_checkpoint(self, new: Checkpoint) -> None:
        self.losses.append(new.loss - self.affine.loss)
        if new.loss < self.best.loss:
            self.best = new
        gain = self.affine.loss - self.best.loss
        margin = min(
            self._compute_standard_error(new, self.best) / 2,
            max(_MAX_LOST_GAIN_FRACTION * gain, NEGLIGIBLE_LOSS),
        )
        margin += _OPTIONS.tolerance**2  # the loss's own error, which equal networks differ by
        if new.loss < self.affine.loss and new.loss <= self.best.loss + margin:
            self.latest_close, self.no_improvement_count = new, 0
        else:
            self.no_improvement_count += 1

    @property
    def overfits(self) -> bool:
        """Return whether the loss is rising. At a high learning rate a plateau may be noise."""
        if self.no_improvement_count < _N_ITER_NO_CHANGE:
            return False
        *recent, latest = self.losses[-_N_ITER_NO_CHANGE:]
        return latest > recent[0] or (
            self.no_improvement_count >= 2 * _N_ITER_NO_CHANGE and latest > min(recent)
        )

    def select_checkpoint(self, is_complete: bool) -> Checkpoint:
        """Return the checkpoint to keep. An early one must clearly beat the affine map."""
        chosen = self.latest_close if is_complete else self.best
        is_early = self.no_improvement_count > len(self.losses) / 2
        # Among many noisy checks, some beat the affine map by chance.
        min_gain = _MIN_GAIN_SCORES[is_early] * self._compute_standard_error(chosen, self.affine)
        is_chance = chosen.n_steps > 0 and self.affine.loss - chosen.loss < min_gain
        return self.affine if is_chance else chosen

    def _compute_standard_error(self, first: Checkpoint, second: Checkpoint) -> float:
        """Return the standard error of the difference of two losses on the same points."""
        variance = 0.0
        for weight, own, other in zip(self.weights, first.terms, second.terms):
            difference = own - other
            variance += weight**2 @ (difference - weight @ difference) ** 2
        return float(np.sqrt(variance))


def _to_array(tensor: Tensor) -> Array:
    return tensor.cpu().double().numpy()
