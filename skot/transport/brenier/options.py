"""The user's settings for training the potential."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class PotentialTrainingOptions:
    solver: Literal["semidual", "minimax"] = "semidual"
    widths: tuple[int, ...] | Literal["auto"] = "auto"
    max_iter: int | Literal["auto"] = "auto"
    batch_size: int | Literal["auto"] = "auto"
    learning_rate: float | Literal["auto"] = "auto"
    n_inner: int = 4
    convexity_penalty: float = 0.1
    device: "str | torch.device" = "cpu"
    verbose: bool = False
    step_count_fraction: float = 1.0  # 0 gives the affine map
