"""The convex conjugate G*(v) = max over u of ⟨u, v⟩ − G(u), whose maximiser is ∇G⁻¹(v).

Each point takes gradient steps of its own length, by Barzilai and Borwein's two-point rule
(1988). In few dimensions each may instead keep a BFGS estimate of its inverse Hessian. Where those
steps are too slow for the tolerance, damped Newton steps finish.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from skot._arrays import iter_row_slices
from skot.transport.brenier.potential import STRONG_CONVEXITY, Potential

# A step's length is an inverse curvature. Beyond these the estimate is rounding, or too local.
_SHORTEST_STEP, _LONGEST_STEP = 1e-5, 30.0
_WOLFE_C2 = 0.2  # of a Newton step's first slope
_MAX_BISECTIONS = 40  # enough to resolve a kink of width 1e-12
_MIN_DROPPED_POINT_COUNT = 128  # finished points: fewer cost less to carry along than to remove


class Iterate(NamedTuple):
    u: Tensor
    residual: Tensor  # ∇G(u) − v
    step: (
        Tensor  # each point's step length, as a row; or its inverse Hessian, of shape (d·d, points)
    )


class ConjugateSolverOptions(NamedTuple):
    """Tolerance and limits. A point's error is the mean square of its residual, over `scale`."""

    tolerance: float
    descent_count: int
    newton_count: int = 0


class MaximizerResult(NamedTuple):
    result: Iterate
    unconverged_count: int


def compute_value(G: Potential, v: Tensor, u: Tensor) -> Tensor:
    """⟨u, v⟩ − G(u), which is G*(v) at the maximiser."""
    return (u * v).sum(0) - G.compute_value(u)


def solve_maximizers(
    G: Potential,
    v: Tensor,
    coordinate_scale: Tensor,
    options: ConjugateSolverOptions,
    guess: Tensor | None = None,
    step: Tensor | None = None,
) -> MaximizerResult:
    """Iterate from `guess`, on the points that have not converged."""
    u = v if guess is None else guess
    current = Iterate(
        u, G.compute_gradient(u).sub_(v), torch.ones_like(v[:1]) if step is None else step
    )
    descend = _take_gradient_step if len(current.step) == 1 else _take_bfgs_step
    if len(v) == 0:
        return MaximizerResult(current, 0)
    limit = _compute_step_limit(G, coordinate_scale)
    # Low-variance coordinates count as much as the others, and far points are rounded more.
    scale = coordinate_scale * (v / coordinate_scale).abs().amax(0).clamp(min=1)
    allowed = len(v) * options.tolerance**2
    result, active = current, None

    for step_count in range(options.descent_count + options.newton_count + 1):
        is_open = ~((current.residual / scale).square().sum(0) <= allowed)
        active_count = int(is_open.sum())
        if active_count == 0 or step_count == options.descent_count + options.newton_count:
            break

        descending, n_finished = step_count < options.descent_count, v.shape[1] - active_count
        if n_finished > (max(_MIN_DROPPED_POINT_COUNT, active_count // 3) if descending else 0):
            result = _merge_iterates(result, active, current)
            kept = is_open.nonzero()[:, 0]
            active = kept if active is None else active[kept]
            current = Iterate(*(part[:, kept] for part in current))
            G, v, scale = G.select_points(kept), v[:, kept], scale[:, kept]
            limit = _compute_step_limit(G, coordinate_scale)
        current = descend(G, v, current, limit) if descending else _take_newton_step(G, v, current)
    return MaximizerResult(_merge_iterates(result, active, current), active_count)


def iter_descents(
    G: Potential, v: Tensor, coordinate_scale: Tensor, guess: Tensor, step: Tensor
) -> Iterator[Iterate]:
    """Yield the guess and then each gradient step's iterate, without reading any value."""
    current, limit = (
        Iterate(guess, G.compute_gradient(guess).sub_(v), step),
        _compute_step_limit(G, coordinate_scale),
    )
    while True:
        yield current
        current = _take_gradient_step(G, v, current, limit)


def _merge_iterates(all_rows: Iterate, active: Tensor | None, part: Iterate) -> Iterate:
    if active is None:
        return part
    return Iterate(*(old.index_copy(1, active, new) for old, new in zip(all_rows, part)))


def _compute_step_limit(G: Potential, coordinate_scale: Tensor) -> Tensor:
    """Low-variance coordinates have little effect on a point's step length, so cap it for them."""
    curvature = G.curvature.diagonal()[:, None] + STRONG_CONVEXITY
    if G.input_scale is not None:
        curvature = curvature * G.input_scale**2
    variance_deficit = (1 - coordinate_scale**2).clamp(min=1e-3)
    return 1 / (curvature * variance_deficit)


def _take_gradient_step(G: Potential, v: Tensor, old: Iterate, limit: Tensor) -> Iterate:
    """One gradient step. A point that it would make worse stays, and halves its step."""
    move = torch.minimum(old.step, limit).mul_(old.residual)
    u = old.u - move
    residual = G.compute_gradient(u).sub_(v)
    change = old.residual - residual

    curvature = _dot_columns(move, change)
    secant = (curvature / _dot_columns(change, change).add_(1e-30)).clamp_(
        _SHORTEST_STEP, _LONGEST_STEP
    )
    # By the trapezoid rule on the slopes at both ends, which cost less than G's value.
    better = curvature <= _dot_columns(move, old.residual).mul_(2)
    return Iterate(
        torch.where(better, u, old.u),
        torch.where(better, residual, old.residual),
        torch.where(better, secant, torch.minimum(secant, old.step / 2)),
    )


def make_inverse_hessians(G: Potential, v: Tensor, coordinate_scale: Tensor) -> Tensor:
    """Return each point's first BFGS estimate, which is diagonal."""
    diagonal = _compute_step_limit(G, coordinate_scale).clamp(max=1).expand_as(v)
    return torch.diag_embed(diagonal.T, dim1=0, dim2=1).flatten(0, 1).contiguous()


def _take_bfgs_step(G: Potential, v: Tensor, old: Iterate, limit: Tensor) -> Iterate:
    """One quasi-Newton step. A point that it would make worse stays, and keeps the update."""
    inverse = old.step.unflatten(0, (len(v), len(v)))
    move = (inverse * old.residual).sum(1)
    u = old.u - move
    residual = G.compute_gradient(u).sub_(v)
    change = old.residual - residual

    curvature, image = _dot_columns(move, change), (inverse * change).sum(1)
    # A pair that rounding dominates would ruin the estimate.
    is_sound = curvature > _dot_columns(move, move) / _LONGEST_STEP**2
    factor = torch.where(is_sound, 1 / curvature, 0.0)
    term = factor * ((1 + factor * _dot_columns(change, image)) / 2 * move - image)
    inverse = torch.addcmul(inverse, term[:, None], move).addcmul_(move[:, None], term)
    better = curvature <= _dot_columns(move, old.residual).mul_(2)
    return Iterate(
        torch.where(better, u, old.u),
        torch.where(better, residual, old.residual),
        inverse.flatten(0, 1),
    )


def _take_newton_step(G: Potential, v: Tensor, old: Iterate) -> Iterate:
    """One Newton step, bisected for each point until the slope along it has nearly vanished.

    The iterate then stops at a kink, whose curvature the next Hessian includes.
    """
    move = torch.empty_like(v)
    for part in iter_row_slices(v.shape[1], len(v) * G.size, min_size=1):
        hessian = G.select_points(part).compute_hessian(old.u[:, part])
        move[:, part] = torch.linalg.solve_ex(hessian, old.residual[:, part].T)[0].T
    u, residual = old.u.clone(), old.residual.clone()
    first_slope = _dot_columns(move, old.residual)[0]
    active_indices = torch.arange(v.shape[1], device=v.device)
    length = torch.ones_like(first_slope)

    for n_bisections in range(_MAX_BISECTIONS):
        trial = old.u[:, active_indices] - length * move[:, active_indices]
        left = G.select_points(active_indices).compute_gradient(trial).sub_(v[:, active_indices])
        slope = _dot_columns(move[:, active_indices], left)[0] / first_slope[active_indices]
        improved = slope >= 0  # still short of the maximum along the step
        done = improved & (slope <= _WOLFE_C2)
        if n_bisections == 0:  # near the maximiser, the whole step shrinks the residual
            improved = done = (
                improved | (_dot_columns(left, left) < _dot_columns(residual, residual) / 16)[0]
            )
        u[:, active_indices[improved]] = trial[:, improved]
        residual[:, active_indices[improved]] = left[:, improved]
        length = length + (improved.to(length.dtype) - 0.5) / 2**n_bisections
        active_indices, length = active_indices[~done], length[~done]
        if len(active_indices) == 0:
            break
    return Iterate(u, residual, old.step)


def _dot_columns(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0, keepdim=True)
