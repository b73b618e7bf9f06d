"""Martingale DRO in your own PyTorch training loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from skot._modules import NO_GRADIENT_MESSAGE, attack_mode, depends_on
from skot._training import as_tensor, enable_autograd
from skot._validation import check_limits, check_parameters, resolve_auto
from skot.robust.limits import Limits
from skot.robust.neural.adversary import (
    ASCENT_STEP_COUNT,
    PENALTY_STEP_COUNT,
    Box,
    LineAdversary,
    Perturbation,
    compute_penalized_shifts,
)

__all__ = ["MartingaleLoss"]

Model: TypeAlias = Callable[..., Any]


class MartingaleLoss(nn.Module):
    """The loss of a batch under the worst perturbation of its inputs that an ascent finds.

    Each row moves by a random Δ, with E‖Δ‖² ≤ rho over the batch and ‖E[Δ | row]‖ ≤ epsilon.
    The attack leaves the model's gradients, mode and batch-norm statistics unchanged, and never
    synchronizes with the host. For a linear model and the squared error it is exact.

    Parameters
    ----------
    loss_fn : callable
        ``loss_fn(output, y)``, with one loss for each row, as under ``reduction="none"``.
        Further dimensions are averaged.
    rho : float
        The limit on the mean squared move. `transport_penalty` replaces it.
    epsilon : float
        The limit on the length of each row's mean move. Below 8·√rho, the model
        sees two copies of each row, one of which may be distant and unlikely.
    transport_penalty : float, default=None
        A fixed Lagrange multiplier λ: each row moves to maximize loss − λ‖Δ‖² within epsilon.
    n_steps : int or "auto", default="auto"
        Gradient steps of the attack. "auto" is 3, or 5 under `transport_penalty`.
    bounds : pair of float, array-like or Tensor, default=None
        The least and greatest valid input, such as ``(0, 1)`` for images.
    generator : torch.Generator, default=None
        The source of the attack's random distances. None is torch's global generator.

    Examples
    --------
    >>> import torch
    >>> from skot.nn import MartingaleLoss
    >>> robust_loss = MartingaleLoss(torch.nn.MSELoss(reduction="none"), rho=0.25, epsilon=0.5)
    >>> robust_loss(torch.nn.Identity(), torch.ones(4, 1), torch.zeros(4, 1))
    tensor(2.2500)
    """

    lower: Tensor | None
    upper: Tensor | None

    def __init__(
        self,
        loss_fn: Callable[[Any, Tensor], Tensor],
        rho: float,
        epsilon: float,
        *,
        transport_penalty: float | None = None,
        n_steps: int | Literal["auto"] = "auto",
        bounds: tuple[ArrayLike | Tensor, ArrayLike | Tensor] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_parameters(
            "MartingaleLoss", {"transport_penalty": transport_penalty, "n_steps": n_steps}
        )
        self.rho, self.epsilon = check_limits("MartingaleLoss", rho, epsilon)
        self.loss_fn, self.transport_penalty, self.n_steps = loss_fn, transport_penalty, n_steps
        self.generator = generator
        lower, upper = (None, None) if bounds is None else map(_convert_bound, bounds)
        if lower is not None and upper is not None and not bool((lower <= upper).all()):
            raise ValueError(f"bounds must be (lower, upper) with lower <= upper; got {bounds}.")
        self.register_buffer("lower", lower, persistent=False)
        self.register_buffer("upper", upper, persistent=False)

    def forward(self, model: Model, x: Tensor, y: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the mean loss on the perturbed batch.

        Parameters
        ----------
        model : callable
            ``model(inputs, *args, **kwargs)``, such as a module. It is called in its current mode
            on the perturbed inputs, and must be differentiable in them.
        x : Tensor of shape (batch_size, ...)
            Floating-point inputs.
        y : Tensor of shape (batch_size, ...)
            Targets.
        *args, **kwargs
            Further arguments of the model, such as masks or categories. They are not perturbed.
            Each call then gets one copy of the batch, so that their rows match those of x.

        Returns
        -------
        loss : Tensor
            A scalar to backpropagate. Under `transport_penalty`, λ‖Δ‖² is subtracted.
        """
        batch = _Batch(model, self.loss_fn, x, y, args, kwargs)
        moves, probabilities = self._attack(batch, allows_noise=True)
        losses = batch.compute_losses(moves)
        if self.transport_penalty is not None:
            losses = losses - self.transport_penalty * moves.square().sum(-1)
        return (losses * probabilities).sum(0).mean()

    def perturb(
        self, model: Model, x: Tensor, y: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Return adversarial examples within the limits.

        If epsilon² ≥ rho, each row goes to one point, as in PGD. `forward` may also send a row
        far with a small probability, so its loss can be higher: train on that one.

        Parameters
        ----------
        model, x, y, *args, **kwargs
            As in `forward`.

        Returns
        -------
        inputs : Tensor of shape (n_copies * batch_size, ...)
            Perturbed copies of the batch, one after the other: two if epsilon² < rho.
        weights : Tensor of shape (n_copies * batch_size,)
            Their probabilities, which sum to 1. A row's copies need not be equally likely.
        """
        batch = _Batch(model, self.loss_fn, x, y, args, kwargs)
        moves, probabilities = self._attack(batch, self.epsilon**2 < self.rho * (1 - 1e-6))
        return batch.apply_moves(moves).flatten(0, 1), probabilities.flatten() / len(x)

    def _attack(self, batch: "_Batch", allows_noise: bool) -> Perturbation:
        x = batch.x
        if not x.is_floating_point():
            raise ValueError(
                f"x must have a floating-point dtype; got {x.dtype}. Perturb embeddings, not "
                "indices."
            )
        # Only the model runs under the caller's autocast. The limits need full precision.
        device_type = "cpu" if x.is_meta else x.device.type
        autocast = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        with enable_autograd(device_type), attack_mode(batch.model):
            batch = replace(batch, x=x.detach().clone(), y=batch.y.detach().clone())
            dtype = torch.promote_types(x.dtype, torch.float32)
            zero = x.new_zeros(1, len(x), x[0].numel(), dtype=dtype)

            def compute_losses(moves: Tensor) -> Tensor:
                with torch.autocast(device_type, *autocast, cache_enabled=False):
                    return batch.compute_losses(moves)

            box = self._make_box(batch.x.to(dtype))
            if self.transport_penalty is not None:
                penalty = zero.new_full((1,), self.transport_penalty)
                step_count = resolve_auto(self.n_steps, PENALTY_STEP_COUNT)
                return Perturbation.from_shifts(
                    compute_penalized_shifts(
                        compute_losses, zero, penalty, self.epsilon, step_count, box
                    )
                )
            if self.rho == 0:
                return Perturbation.from_shifts(zero)
            device = x.device if self.generator is None else self.generator.device
            noise = torch.randn(zero.shape[1:], generator=self.generator, device=device)
            weight = zero.new_full((len(x),), 1 / len(x))
            limits = Limits(self.rho, self.epsilon)
            adversary = LineAdversary(compute_losses, weight, limits, box, allows_noise)
            step_count = resolve_auto(self.n_steps, ASCENT_STEP_COUNT)
            return adversary.attack(zero.shape, noise.to(zero, non_blocking=True), step_count)

    def _make_box(self, x: Tensor) -> Box | None:
        """A missing cell stays where it is, and one beyond a bound may only move towards it."""
        if self.lower is None or self.upper is None:
            return None
        lower, upper = (
            ((bound.to(x, non_blocking=True) if bound.ndim else bound) - x).reshape(1, len(x), -1)
            for bound in (self.lower, self.upper)
        )
        return Box(lower.nan_to_num_().clamp_(max=0), upper.nan_to_num_().clamp_(min=0))


@dataclass(frozen=True)
class _Batch:
    """The arguments of one call, as a function from moves to losses."""

    model: Model
    loss_fn: Callable[[Any, Tensor], Tensor]
    x: Tensor
    y: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply_moves(self, moves: Tensor) -> Tensor:
        return self.x + moves.reshape(-1, *self.x.shape).to(self.x.dtype)

    def compute_losses(self, moves: Tensor) -> Tensor:
        # Other arguments, or a closure, may hold tensors with a row for each row of x.
        can_stack = isinstance(self.model, nn.Module) and not (self.args or self.kwargs)
        parts = [moves] if can_stack else moves.split(1)
        return torch.cat([self._compute_stacked_losses(part) for part in parts])

    def _compute_stacked_losses(self, moves: Tensor) -> Tensor:
        inputs = self.apply_moves(moves).flatten(0, 1)
        output = self.model(inputs, *self.args, **self.kwargs)
        if moves.requires_grad and getattr(output, "dtype", None) == torch.float16:
            output = _scale_row_gradients(moves, output)
        losses = self.loss_fn(output, self.y.repeat(len(moves), *[1] * (self.y.ndim - 1)))
        if losses.shape[:1] != inputs.shape[:1]:
            raise ValueError(
                f"loss_fn must return a loss for each of the {len(inputs)} rows; got shape "
                f"{tuple(losses.shape)}. Pass reduction='none'."
            )
        if moves.requires_grad and not depends_on(losses, moves):
            raise ValueError(f"The output of model {NO_GRADIENT_MESSAGE}")
        return losses.reshape(*moves.shape[:-1], -1).mean(-1)


def _scale_row_gradients(moves: Tensor, output: Tensor) -> Tensor:
    """Loss scaling for each row, since a confident row's gradient underflows in float16."""
    output, scales = output.float(), list[Tensor]()
    if not output.requires_grad or len(output) != moves.shape[2]:
        return output

    def normalize_rows(gradient: Tensor) -> Tensor:
        rows = gradient.reshape(len(gradient), -1)
        scales.append(rows.abs().amax(1, keepdim=True) + torch.finfo(rows.dtype).tiny)
        return (rows / scales[-1]).view_as(gradient)

    output.register_hook(normalize_rows)
    moves.register_hook(lambda gradient: gradient * scales.pop())
    return output


def _convert_bound(bound: ArrayLike | Tensor) -> Tensor:
    return bound.detach() if isinstance(bound, Tensor) else as_tensor(bound)
