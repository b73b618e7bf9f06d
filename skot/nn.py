"""Martingale DRO in your own PyTorch training loop."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from skot._modules import evaluation_mode
from skot._training import enable_autograd
from skot._validation import check_limits, check_parameters, resolve_auto
from skot.robust.limits import Limits
from skot.robust.neural.adversary import (
    PENALTY_STEP_COUNT,
    Box,
    GradientAdversary,
    compute_penalized_shifts,
)

__all__ = ["MartingaleLoss"]

_DEFAULT_STEP_COUNT = 4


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
        The limit on the length of each row's mean move. If epsilon² < rho, the rest of the
        budget is noise of mean zero, and the model sees two copies of each row.
    transport_penalty : float, default=None
        A fixed Lagrange multiplier λ: each row moves to maximize loss − λ‖Δ‖² within epsilon.
    n_steps : int or "auto", default="auto"
        Gradient steps of the attack. "auto" is 4, or 5 under `transport_penalty`.
    bounds : pair of float or Tensor, default=None
        The least and greatest valid input, such as ``(0, 1)`` for images.
    generator : torch.Generator, default=None
        The source of the noise that starts the attack. None is torch's global generator.

    Examples
    --------
    >>> import torch
    >>> from skot.nn import MartingaleLoss
    >>> robust_loss = MartingaleLoss(torch.nn.MSELoss(reduction="none"), rho=0.25, epsilon=0.5)
    >>> robust_loss(torch.nn.Identity(), torch.ones(4, 1), torch.zeros(4, 1)).item()
    2.25
    """

    def __init__(
        self,
        loss_fn: Callable[[Tensor, Tensor], Tensor],
        rho: float,
        epsilon: float,
        *,
        transport_penalty: float | None = None,
        n_steps: int | Literal["auto"] = "auto",
        bounds: tuple[float | Tensor, float | Tensor] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_parameters(
            "MartingaleLoss", {"transport_penalty": transport_penalty, "n_steps": n_steps}
        )
        self.rho, self.epsilon = check_limits("MartingaleLoss", rho, epsilon)
        if bounds is not None and not bool((torch.as_tensor(bounds[0]) < bounds[1]).all()):
            raise ValueError(f"bounds must be (lower, upper) with lower < upper; got {bounds}.")
        self.loss_fn, self.transport_penalty, self.n_steps = loss_fn, transport_penalty, n_steps
        self.bounds, self.generator = bounds, generator

    def forward(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Compute the mean loss on the perturbed batch.

        Parameters
        ----------
        model : torch.nn.Module
            The model, which is called in its current mode on the perturbed inputs.
        x : Tensor of shape (batch_size, ...)
            Floating-point inputs.
        y : Tensor of shape (batch_size, ...)
            Targets.

        Returns
        -------
        loss : Tensor
            A scalar to backpropagate. Under `transport_penalty`, λ‖Δ‖² is subtracted.
        """
        moves = self._find_moves(model, x, y)
        loss = self._compute_losses(model, x, y, moves).mean()
        if self.transport_penalty is None:
            return loss
        return loss - self.transport_penalty * moves.square().sum(-1).mean()

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the perturbed batch.

        Parameters
        ----------
        model, x, y
            As in `forward`.

        Returns
        -------
        inputs : Tensor of shape (n_copies * batch_size, ...)
            One or two perturbed copies of the batch, one after the other.
        weights : Tensor of shape (n_copies * batch_size,)
            Their probabilities, which sum to 1.
        """
        inputs = _apply_moves(x, self._find_moves(model, x, y))
        return inputs, inputs.new_full((len(inputs),), 1 / len(inputs))

    def _find_moves(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Return moves of shape (copies, 1, rows, features)."""
        if not x.is_floating_point():
            raise ValueError(
                f"x must have a floating-point dtype; got {x.dtype}. Perturb embeddings, not "
                "indices."
            )
        # Only the model runs under the caller's autocast. The limits need full precision.
        device_type = "cpu" if x.is_meta else x.device.type
        is_autocast, autocast_dtype = (
            torch.is_autocast_enabled(device_type),
            torch.get_autocast_dtype(device_type),
        )
        with enable_autograd(device_type), evaluation_mode(model):
            x, y = x.detach().clone(), y.detach().clone()
            zero = torch.zeros(
                1,
                len(x),
                x[0].numel(),
                device=x.device,
                dtype=torch.promote_types(x.dtype, torch.float32),
            )
            box = None
            if self.bounds is not None:
                lower, upper = ((bound - x).reshape(zero.shape).to(zero) for bound in self.bounds)
                box = Box(lower.clamp(max=0), upper.clamp(min=0))

            def compute_losses(moves: Tensor, rows: slice) -> Tensor:
                with torch.autocast(device_type, autocast_dtype, is_autocast, cache_enabled=False):
                    return self._compute_losses(model, x[rows], y[rows], moves)

            def draw_noise() -> Tensor:
                device = x.device if self.generator is None else self.generator.device
                return torch.randn(zero.shape, generator=self.generator, device=device).to(zero)

            if self.transport_penalty is not None:
                penalty = zero.new_full((1,), self.transport_penalty)
                step_count = resolve_auto(self.n_steps, PENALTY_STEP_COUNT)
                return compute_penalized_shifts(
                    compute_losses, zero, penalty, self.epsilon, step_count, box
                )[None]
            if self.rho == 0:
                return zero[None]
            weight = zero.new_full((len(x),), 1 / len(x))
            adversary = GradientAdversary(
                compute_losses, weight, Limits(self.rho, self.epsilon), box
            )
            return adversary.attack(
                zero.shape, draw_noise, resolve_auto(self.n_steps, _DEFAULT_STEP_COUNT)
            ).stack_moves()

    def _compute_losses(self, model: nn.Module, x: Tensor, y: Tensor, moves: Tensor) -> Tensor:
        inputs = _apply_moves(x, moves)
        losses = self.loss_fn(model(inputs), y.repeat(len(inputs) // len(x), *[1] * (y.ndim - 1)))
        if losses.shape[:1] != inputs.shape[:1]:
            raise ValueError(
                f"loss_fn must return a loss for each of the {len(inputs)} rows; got shape "
                f"{tuple(losses.shape)}. Pass reduction='none'."
            )
        return losses.reshape(*moves.shape[:-1], -1).mean(-1)


def _apply_moves(x: Tensor, moves: Tensor) -> Tensor:
    return (x + moves.reshape(-1, *x.shape).to(x.dtype)).flatten(0, 1)
