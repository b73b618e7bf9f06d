"""The user's own module: build or copy it, check it, and prepare it for inference."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skot._arrays import Array
from skot._modules import NO_GRADIENT_MESSAGE, attack_mode, copy_module, depends_on
from skot.robust.neural.modules import NetworkModel
from skot.robust.problem import RobustProblem
from skot.robust.settings import UserModule

_PROBE_SCALES = 1e2, 1e4  # of the random parameters that reveal the range of the output


class OutputRange(NamedTuple):
    """The bounds that a module's architecture puts on each output."""

    lower: Array
    upper: Array


def compute_checksum(module: "UserModule | None") -> float | None:
    """Return a number that distinguishes one instance's weights from another's."""
    if not isinstance(module, nn.Module):
        return None
    parameters = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
    return float(sum(p.detach().cpu().abs().double().sum() for p in parameters))


def build_user_module(module: UserModule, problem: RobustProblem, rows: Tensor) -> nn.Module:
    """Return a float32 copy on the CPU, after a trial on `rows`. Submodules keep their mode."""
    with torch.device("cpu"):
        model = (
            module if isinstance(module, nn.Module) else module(rows.shape[1], problem.n_outputs)
        )
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise ValueError(
            "module must be a torch.nn.Module with trainable parameters, or a callable "
            f"(n_features, n_outputs) that returns one; got {model!r}."
        )
    model = copy_module(model).cpu().float()
    with attack_mode(model):
        _check_module(model, problem, rows)
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()  # fused Adam ignores strides
    return model


def resume_user_module(model: nn.Module, module: UserModule, start: NetworkModel) -> nn.Module:
    """Return a copy of the previous fit's module, if `module` still describes it."""
    assert start.module is not None
    if _describe_structure(model) != _describe_structure(start.module) or start.origin not in (
        None,
        compute_checksum(module),
    ):
        raise ValueError(
            "warm_start=True requires the module of the previous fit, but module is now "
            f"another one, a {type(model).__name__}. "
            "Set warm_start=False to start from the new module."
        )
    resumed = copy_module(start.module).float()
    for part, original in zip(resumed.modules(), model.modules()):
        part.training = original.training
    return resumed


def is_frozen(module: nn.Module) -> bool:
    """Return whether the module has parameters of its own, none of which is trainable."""
    flags = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
    return bool(flags) and not any(flags)


def set_training_mode(model: nn.Module) -> None:
    """Like `train()`, except for frozen layers and those that the user put in evaluation mode."""
    is_root_training = model.training
    for part in model.modules():
        part.training = (part.training or not is_root_training) and not is_frozen(part)


@torch.no_grad()
def find_output_range(model: nn.Module, rows: Tensor) -> OutputRange:
    """Find the bounds beyond which no large random parameters move the outputs."""
    probe, extremes = copy_module(model).eval(), []
    generator = torch.Generator().manual_seed(0)
    parameters = [p for p in probe.parameters() if p.requires_grad and p.is_floating_point()]
    for scale in _PROBE_SCALES:
        outputs = []
        for sign in (1, -1) * 4:
            for parameter in parameters:
                if sign > 0:
                    parameter.copy_(
                        scale * torch.randn(parameter.shape, generator=generator, device="cpu")
                    )
                else:
                    parameter.neg_()
            outputs.append(probe(rows[:16].clone()).double().numpy())
        stacked = np.vstack(outputs)
        extremes.append([np.fmin.reduce(stacked), np.fmax.reduce(stacked)])
    (low, high), (lower, upper) = extremes
    # A bound is where the extreme stays when the parameters grow.
    tolerance = 1e-2 * np.minimum(high - low, 1 + np.minimum(np.abs(low), np.abs(high)))
    with np.errstate(invalid="ignore"):
        return OutputRange(
            np.where(
                (np.abs(lower - low) <= tolerance) & (low < high), np.minimum(low, lower), -np.inf
            ),
            np.where(
                (np.abs(upper - high) <= tolerance) & (low < high), np.maximum(high, upper), np.inf
            ),
        )


def prepare_for_inference(model: nn.Module, rows: Tensor) -> nn.Module:
    """Move the module to the CPU, in float64 unless its own code requires float32."""
    model.zero_grad()
    model.cpu().double().eval()
    with torch.no_grad():  # this pass also replaces weights that hooks derive, and their graphs
        try:
            model(rows.double())
        except (RuntimeError, ValueError):
            model.float()(rows.clone())
    return model


def _describe_structure(model: nn.Module) -> list[object]:
    return [
        [type(part).__name__ for part in model.modules()],
        [p.shape for p in model.parameters()],
    ]


def _check_module(model: nn.Module, problem: RobustProblem, rows: Tensor) -> None:
    rows = rows.clone().requires_grad_().clone()
    try:
        output = model(rows.clone())  # an in-place layer may modify its input
    except RuntimeError as error:
        raise ValueError(f"module fails on rows of {rows.shape[1]} features: {error}") from error
    shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if shape not in [(len(rows), problem.n_outputs), (len(rows), problem.linear_output_count)]:
        raise ValueError(
            f"module has the wrong output shape: for {len(rows)} rows it gave {shape}, "
            f"expected ({len(rows)}, {problem.n_outputs})."
        )
    if (output != output[0]).any() and not depends_on(output, rows):
        raise ValueError(f"The output of module {NO_GRADIENT_MESSAGE}")
    (gradient,) = torch.autograd.grad(output.sum(), rows, materialize_grads=True)
    if invalid_count := int((~gradient.isfinite()).any(1).sum()):
        raise ValueError(
            "module must have a finite gradient in its input; it is NaN or infinite on "
            f"{invalid_count} of {len(rows)} rows. "
            "Look for a sqrt, log, norm or division at zero, even in a masked branch."
        )
    if problem.loss.is_classification and output.min() >= 0 and output.max() <= 1:
        lower, upper = find_output_range(model, rows.detach())
        if lower.min() >= 0 and upper.max() <= 1:
            raise ValueError(
                "module must return logits; its outputs are probabilities in [0, 1]. Remove "
                "its last Softmax or Sigmoid."
            )
