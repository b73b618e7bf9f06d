"""The adversary of training: a table of losses along one line through each row.

1. Gradient steps find, for each row, a direction in which its loss is high.
2. The loss is tabulated at a few distances along it.
3. A row's candidates are the points within epsilon, and the pairs of points whose mean is epsilon.
   A pair may send the row far with a small probability, as the worst case of the log-loss does.
4. The budget rho goes to the candidates that add the most loss for their cost.

The attack is feasible, so its risk is a lower bound on the worst case. For a linear model under
the squared error it is exact. No shape and no branch depends on a tensor's value, so a GPU never
waits for the host.

Moves have the shape (copies, outputs, rows, features), since each output has its own adversary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from skot._arrays import iter_row_slices
from skot.robust.limits import Limits

# The loss of each copy of each row, after its move.
LossFunction = Callable[[Tensor], Tensor]

ASCENT_STEP_COUNT, PENALTY_STEP_COUNT = 3, 5  # gradient steps, under a budget and under a fixed λ
# Distances are in units of √rho. A gradient taken near the row misses the direction of the far
# moves, and those are farther when epsilon is small.
_PROBE_DISTANCE, _NOISE_PROBE_DISTANCE, _SIGN_DISTANCE = 2.0, 3.0, 3.0
_FORWARD_DISTANCES = 0.5, 1.0, 2.0, 4.0, 8.0
# If epsilon² < rho, most of the budget is noise, whose far point may lie behind the row.
_BACKWARD_DISTANCES = -0.4, -1.5, -5.0
_HUGE_SLOPE = 1e30  # times any positive distance from a bound, it exceeds any gradient


class Box(NamedTuple):
    """Bounds on each entry of a move."""

    lower: Tensor
    upper: Tensor


class Perturbation(NamedTuple):
    """Each row's moves, and their probabilities given the row."""

    moves: Tensor
    probabilities: Tensor

    @classmethod
    def from_shifts(cls, shifts: Tensor) -> "Perturbation":
        return cls(shifts[None], shifts.new_ones(1, *shifts.shape[:-1]))


class _Candidates(NamedTuple):
    """Distributions on a line: `far` with this `probability`, and else one nearer point."""

    mean: Tensor
    far: Tensor
    probability: Tensor
    cost: Tensor
    loss: Tensor


@dataclass(frozen=True)
class LineAdversary:
    compute_losses: LossFunction
    weight: Tensor  # of each row, with a sum of 1
    limits: Limits
    box: Box | None = None
    allows_noise: bool = True  # or else each row goes to one point

    def attack(self, shape: tuple[int, ...], noise: Tensor, step_count: int) -> Perturbation:
        """`noise` holds a standard normal for each row and feature."""
        direction, slope, clean_loss = self._find_directions(shape, noise, step_count)
        # The distances vary at random, so that the model cannot fit them.
        jitter = 2 ** (torch.special.ndtr(noise[:, 0]) - 0.5)
        near, inner, far = self._choose_distances(jitter, slope)
        distances = torch.stack([*near, *inner, *far])
        with torch.no_grad():
            columns = [
                self.compute_losses(self._clip(distances[1:][part, ..., None] * direction))
                for part in iter_row_slices(len(distances) - 1, 2 * direction.numel(), min_size=1)
            ]
        table = torch.cat([clean_loss[None], *columns])
        sizes = [len(near), len(inner), len(far)]
        candidates = self._list_candidates(distances.split(sizes), table.to(slope).split(sizes))
        return self._make_perturbation(self._allocate_budget(candidates), direction, bool(far))

    def _find_directions(
        self, shape: tuple[int, ...], noise: Tensor, step_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a unit direction for each row, and the gradient's norm and the loss at the row."""
        unit = math.sqrt(self.limits.rho)
        # A gradient that points out of the box would use budget on no move.
        cone = None if self.box is None else [bound * _HUGE_SLOPE for bound in self.box]

        def evaluate_at(move: Tensor) -> tuple[Tensor, Tensor]:
            loss, gradient = _compute_loss_gradient(self.compute_losses, move)
            return loss, gradient if cone is None else gradient.clamp_(*cone)

        clean_loss, gradient = evaluate_at(noise.new_zeros(shape))
        slope, total = _compute_norms(gradient), _normalize(gradient)
        # A row without a gradient starts in a random direction.
        direction = torch.addcmul(total, noise, ((slope == 0) / _compute_norms(noise))[..., None])
        with torch.no_grad():  # the loss may be higher beyond a kink behind the row
            probes = torch.stack([direction, -direction]).mul_(_SIGN_DISTANCE * unit)
            ahead, behind = self.compute_losses(self._clip(probes))
        sign = torch.where(behind > ahead, -1.0, 1.0)[..., None]
        total, direction = total.mul_(sign), direction.mul_(sign)
        distance = _PROBE_DISTANCE if self.limits.epsilon > 1.1 * unit else _NOISE_PROBE_DISTANCE
        for _ in range(step_count - 1):
            total += _normalize(evaluate_at(self._clip(distance * unit * direction))[1])
            direction = _normalize(total)
        return direction, slope, clean_loss

    def _choose_distances(self, jitter: Tensor, slope: Tensor) -> list[list[Tensor]]:
        """Return each row's distances: from zero backward, up to epsilon, and beyond it."""
        rho, epsilon = self.limits
        unit, limit = (math.sqrt(rho) * jitter).expand_as(slope), epsilon / math.sqrt(rho)
        backward = _BACKWARD_DISTANCES if limit < 1 else ()
        inner = [(k * unit).clamp(max=epsilon) for k in _FORWARD_DISTANCES if k < limit]
        if limit > 1:  # these take the place of the shortest distance
            inner[0] = self._solve_linearized_shifts(slope)
        if 0 < limit < _FORWARD_DISTANCES[-1]:
            inner.append(torch.full_like(slope, epsilon))
        far = [(k * unit).clamp(min=1.1 * epsilon) for k in _FORWARD_DISTANCES if k > limit]
        if not (far and self.allows_noise):
            return [[0 * unit], inner, []]
        return [[k * unit for k in (0.0, *backward)], inner, far]

    def _solve_linearized_shifts(self, slope: Tensor) -> Tensor:
        """Return min(epsilon, slope/multiplier), at the multiplier that uses the budget.

        These are the worst moves under the squared error. Capping the k steepest rows gives a
        multiplier for each k, and the right one is the least.
        """
        rho, epsilon = self.limits.rho, min(self.limits.epsilon, 1e6 * math.sqrt(self.limits.rho))
        ordered, order = slope.sort(descending=True)
        weight = self.weight[order]
        uncapped = pad((weight * ordered**2).flip(-1).cumsum(-1).flip(-1), (0, 1))
        slack = rho - epsilon**2 * pad(weight.cumsum(-1), (1, 0))
        multiplier = torch.where(slack > 0, uncapped / slack, math.inf).amin(-1, keepdim=True)
        return (slope / multiplier.sqrt().clamp(min=_get_min_norm(slope))).clamp(max=epsilon)

    def _list_candidates(
        self, distances: tuple[Tensor, ...], losses: tuple[Tensor, ...]
    ) -> _Candidates:
        """Return the points within epsilon, and each near point's mixture with each far one."""
        (near, inner, far), (near_loss, inner_loss, far_loss) = distances, losses
        epsilon = self.limits.epsilon
        point, loss = torch.cat([near[:1], inner]), torch.cat([near_loss[:1], inner_loss])
        singles = point, point, torch.full_like(point, 0.5), point**2, loss

        first = int(epsilon == 0)  # no mixture of zero with a far point has a mean of zero
        near, near_loss = near[first:, None], near_loss[first:, None]
        probability = (epsilon - near) / (far - near)
        pairs = (
            torch.full_like(probability, epsilon),
            far.expand_as(probability),
            probability,
            torch.lerp(near**2, far**2, probability),
            torch.lerp(near_loss, far_loss, probability),
        )
        return _Candidates(*(torch.cat([a, b.flatten(0, 1)]) for a, b in zip(singles, pairs)))

    def _allocate_budget(self, candidates: _Candidates) -> _Candidates:
        """Return each row's best response to the greatest multiplier λ that uses up the budget.

        That response maximizes loss − λ·cost. As λ falls, a row moves on to a costlier candidate
        once that beats all cheaper ones, so the budget goes to these steps in the order of their λ.
        """
        cost, order = candidates.cost.sort(dim=0, stable=True)
        loss, count = candidates.loss.gather(0, order), len(cost)
        gain, extra_cost = loss[1:, None] - loss[:-1], cost[1:, None] - cost[:-1]
        is_costlier = torch.ones(count - 1, count - 1, dtype=torch.bool, device=cost.device).triu(1)
        ratio = gain.div_(extra_cost.clamp_(min=torch.finfo(cost.dtype).tiny))
        ratio = ratio.masked_fill_(is_costlier[..., None, None], math.inf).amin(1).nan_to_num(-1)
        multipliers = ratio.flip(0).cummax(0).values.flip(0)

        ordered, steps = multipliers.transpose(0, 1).flatten(1).sort(descending=True)
        spent = (cost.diff(dim=0) * self.weight).transpose(0, 1).flatten(1).gather(1, steps)
        budget = self.limits.rho * (1 - 100 * torch.finfo(cost.dtype).eps)
        last = (spent.cumsum(1) < budget).sum(1, keepdim=True).clamp(max=ordered.shape[1] - 1)
        is_taken = (multipliers >= ordered.gather(1, last)) & (multipliers >= 0)
        choice = order.gather(0, is_taken.sum(0, keepdim=True))
        return _Candidates(*(part.gather(0, choice)[0] for part in candidates))

    def _make_perturbation(
        self, chosen: _Candidates, direction: Tensor, has_pairs: bool
    ) -> Perturbation:
        """The last step overshoots the budget, so shorten the noise and then the mean moves."""
        rho, tiny = self.limits.rho, torch.finfo(direction.dtype).tiny
        shift_cost = (chosen.mean**2 @ self.weight)[:, None]
        mean = chosen.mean * (rho / shift_cost).clamp(max=1).sqrt()
        shift = self._clip(mean[..., None] * direction)
        if not has_pairs:
            return Perturbation.from_shifts(shift)

        odds = chosen.probability / (1 - chosen.probability)
        length = chosen.far - chosen.mean
        noise_cost = ((odds * length**2) @ self.weight)[:, None]
        length = length * ((rho - shift_cost) / (noise_cost + tiny)).clamp(0, 1).sqrt()
        forward, odds = length[..., None] * direction, odds.clamp(min=tiny)[..., None]
        if self.box is not None:  # both points must fit, with the same mean
            below, above = (bound - shift for bound in self.box)
            forward = forward.clamp(below, above).clamp(-above / odds, -below / odds)
        return Perturbation(
            torch.stack([shift - odds * forward, shift + forward]),
            torch.stack([1 - chosen.probability, chosen.probability]),
        )

    def _clip(self, moves: Tensor) -> Tensor:
        """Clip to the box, in place."""
        return moves if self.box is None else moves.clamp_(*self.box)


def compute_penalized_shifts(
    compute_losses: LossFunction,
    start: Tensor,
    penalty: Tensor,
    epsilon: float,
    step_count: int,
    box: Box | None = None,
) -> Tensor:
    """Maximize loss(x + Δ) − penalty·‖Δ‖² over ‖Δ‖ ≤ epsilon, for each row by itself.

    The maximizer is a fixed point of Δ ← gradient / (2·penalty), clipped to epsilon. A row whose
    step overshoots returns to its best Δ and halves its step.
    """
    trial = best = fixed_point = start
    best_value, rate = start.new_full(start.shape[:-1], -math.inf), start.new_ones(start.shape[:-1])
    for _ in range(step_count):
        loss, gradient = _compute_loss_gradient(compute_losses, trial)
        value = loss - penalty[:, None] * _compute_norms(trial) ** 2
        if box is not None:
            gradient = gradient.clamp(*((bound - trial).mul_(_HUGE_SLOPE) for bound in box))
        is_better = (value >= best_value)[..., None]
        length = (_compute_norms(gradient) / (2 * penalty[:, None])).clamp(max=epsilon)
        fixed_point = torch.where(is_better, _normalize(gradient) * length[..., None], fixed_point)
        best = torch.where(is_better, trial, best)
        best_value, rate = value.maximum(best_value), torch.where(is_better[..., 0], rate, rate / 2)
        trial = best.lerp(fixed_point, rate[..., None])
        trial = trial if box is None else trial.clamp(*box)
    return trial


def _compute_loss_gradient(compute_losses: LossFunction, move: Tensor) -> tuple[Tensor, Tensor]:
    move = move.detach().requires_grad_()
    loss = compute_losses(move[None])[0]
    (gradient,) = torch.autograd.grad(loss.sum(), move, materialize_grads=True)
    return loss.detach(), gradient.detach().nan_to_num(0, 0, 0)


def _compute_norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1)


def _normalize(vectors: Tensor) -> Tensor:
    return vectors / _compute_norms(vectors).clamp(min=_get_min_norm(vectors))[..., None]


def _get_min_norm(like: Tensor) -> float:
    """The least length whose square does not underflow."""
    return math.sqrt(torch.finfo(like.dtype).tiny)
