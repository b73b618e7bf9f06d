"""The one torch training loop: device, batches, schedule, progress and failure."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from tqdm.auto import tqdm

from skot._arrays import Array

_T = TypeVar("_T")
_WARM_UP = 50  # steps, in which Adam's second moments converge
_CONVERGENCE_RTOL = 0.02  # of the total decrease; a smaller one in the last third is convergence


@dataclass(frozen=True)
class Schedule:
    """Adam steps whose rate warms up, then falls to zero along a cosine."""

    n_steps: int
    learning_rate: float
    check_every: int
    verbose: bool

    def compute_learning_rate(self, step: int) -> float:
        warm_up = min(1.0, (step + 1) / min(_WARM_UP, 1 + self.n_steps / 10))
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.n_steps)) / 2


class Progress(NamedTuple):
    loss_curve: list[float]  # the mean loss between checks
    n_iter: int


def as_tensor(array: ArrayLike, like: Tensor | None = None) -> Tensor:
    """Copy an array, read-only or reversed too, to the dtype and device of `like`."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    # The dtype changes first, since some devices have no float64.
    return tensor if like is None else tensor.to(like.dtype).to(like.device)


def map_tensors(function: Callable[[Tensor], Tensor], value: _T) -> _T:
    """A copy of nested dataclasses, named tuples and lists, with each tensor replaced."""
    if isinstance(value, Tensor):
        return cast(_T, function(value))
    if isinstance(value, list):
        return cast(_T, [map_tensors(function, item) for item in value])
    if not (is_dataclass(value) or hasattr(value, "_fields")):
        return value
    return type(value)(*(map_tensors(function, part) for part in _get_fields(value)))


def iter_tensors(value: object) -> Iterator[Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list) or is_dataclass(value) or hasattr(value, "_fields"):
        for part in _get_fields(value):
            yield from iter_tensors(part)


def _get_fields(value: object) -> Sequence[object]:
    if is_dataclass(value):
        return [getattr(value, name) for name in value.__dataclass_fields__]
    return cast(Sequence[object], value)


@contextmanager
def enable_autograd(device_type: str = "cpu") -> Iterator[None]:
    """Record gradients in full precision, inside a caller's `no_grad` or autocast too."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device_type, enabled=False),
    ):
        yield


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def make_adam(*groups_of_tensors: list[Tensor]) -> torch.optim.AdamW:
    """Adam whose steps do not depend on the gradient's scale, however small."""
    groups = [{"params": tensors} for tensors in groups_of_tensors]
    is_real = not any(tensor.is_complex() for tensors in groups_of_tensors for tensor in tensors)
    # A captured step reads its rate from the device.
    device = groups_of_tensors[0][0].device
    is_cuda = device.type == "cuda" and is_real
    rate = torch.zeros((), dtype=torch.float32, device=device if is_cuda else "cpu")
    return torch.optim.AdamW(
        groups,
        rate,
        foreach=False,
        betas=(0.9, 0.99),
        eps=1e-15,
        weight_decay=0,
        fused=is_real,
    )


def draw_systematic_sample(weight: Array, size: int, offset: Array | float = 0.5) -> Array:
    """Indices in proportion to the weights, as evenly as `size` draws allow."""
    if weight.min() == weight.max():
        return ((np.arange(size) + offset) * (len(weight) / size)).astype(int)
    total = np.cumsum(weight)
    return np.searchsorted(total, (np.arange(size) + offset) * (total[-1] / size))


def iter_batches(
    weight: Array, size: int, rng: np.random.Generator, like: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, without end, row indices and their weights, which sum to 1.

    A sample that fits in one batch comes whole. From a larger one rows are drawn by
    weight, so that a few heavy rows add no noise; under equal weights, each once an epoch.
    """
    row_count = len(weight)
    if row_count <= size:
        whole = torch.arange(row_count, device=like.device), as_tensor(weight / weight.sum(), like)
        while True:
            yield whole
    equal = like.new_full((size,), 1 / size)
    while True:
        epoch = rng.permutation(draw_systematic_sample(weight, row_count, rng.uniform(0.01, 0.99)))
        for index in as_tensor(epoch[: row_count - row_count % size]).to(like.device).split(size):
            yield index, equal


def run_training_loop(
    step: Callable[[int], Tensor],
    optimizers: Sequence[torch.optim.Optimizer],
    schedule: Schedule,
    should_stop: Callable[[int], bool] = lambda step_count: False,
) -> Progress:
    """Call `step` until the schedule ends or `should_stop` says so.

    The loss leaves the device only at a check.
    """
    curve, losses = [], []
    with tqdm(total=schedule.n_steps, disable=not schedule.verbose, unit="step") as bar:
        for step_count in range(1, schedule.n_steps + 1):
            for optimizer in optimizers:
                optimizer.defaults["lr"].fill_(schedule.compute_learning_rate(step_count - 1))
            losses.append(step(step_count).detach())
            bar.update()
            if step_count % schedule.check_every and step_count < schedule.n_steps:
                continue
            curve.append(torch.stack(losses).mean().item())
            losses.clear()
            if not math.isfinite(curve[-1]):
                raise ValueError(
                    f"The loss became NaN or infinite by step {step_count}. Lower learning_rate "
                    f"(now {schedule.learning_rate:g}), and check the module if you passed one."
                )
            bar.set_postfix(loss=f"{curve[-1]:.4g}", refresh=False)
            if should_stop(step_count):
                break
    return Progress(curve, step_count)


def warn_if_not_converged(losses: Sequence[float], max_iter: int, planned: int) -> bool:
    """Warn when `max_iter` allowed fewer steps than planned, and the loss was still falling."""
    late_fall = losses[len(losses) * 2 // 3 - 1] - losses[-1]
    is_falling = len(losses) < 6 or late_fall > _CONVERGENCE_RTOL * (losses[0] - losses[-1])
    if is_truncated := max_iter < planned and is_falling:
        warnings.warn(
            f"Training reached max_iter={max_iter} steps before the loss had converged. "
            f"Raise max_iter; 'auto' allows {planned} steps on these data.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return is_truncated


def gather_entries(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view_as(index)


def search_range(
    table: Tensor, values: Tensor, start: Tensor, stop: Tensor, depth: int, right: bool
) -> Tensor:
    """`searchsorted` in table[start:stop], for a range that may differ between the values."""
    index, stop = start.int(), stop.int()  # half the memory traffic of int64
    for exponent in reversed(range(depth)):
        probe = gather_entries(table, torch.minimum(index + (2**exponent - 1), stop))
        is_passed = probe <= values if right else probe < values
        index = torch.add(index, is_passed.int(), alpha=2**exponent)
    return torch.minimum(index, stop).expand_as(values)
