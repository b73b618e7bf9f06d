"""The torch device: its availability, its settings during a fit, and CUDA graphs."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from skot._training import enable_autograd, iter_tensors, map_tensors

_Inputs = TypeVar("_Inputs")
_Variant = TypeVar("_Variant", bound=Hashable)
_EAGER_CALL_COUNT = 3  # before a capture, to create the optimizer's state and library handles


@contextmanager
def use_device(name: str | torch.device) -> Iterator[torch.device]:
    """Check the device, record gradients and allow TF32 on it, and name it if memory runs out."""
    device, precision = check_device(name), None
    try:
        if device.type == "cuda":
            precision = torch.backends.cuda.matmul.fp32_precision
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        with enable_autograd(device.type), enable_autograd():
            yield device
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"device={name!r} ran out of memory; it must hold the rows in float32 and one batch's "
            "activations. Lower batch_size or hidden_layer_sizes, pass fewer rows, or use "
            "device='cpu'."
        ) from error
    finally:
        if precision is not None:
            torch.backends.cuda.matmul.fp32_precision = precision


class CapturedStep(Generic[_Inputs, _Variant]):
    """Calls `function(inputs, variant)`; on CUDA, by replaying a graph for each variant.

    The function must not read a tensor's value on the host or change Python state, and the tensors
    in `inputs` must keep their shapes.
    """

    def __init__(
        self,
        function: Callable[[_Inputs, _Variant], Tensor],
        optimizer: torch.optim.Optimizer,
        can_capture: bool = True,
    ) -> None:
        self.function, self.optimizer, self.call_count = function, optimizer, 0
        self.device = device = optimizer.defaults["lr"].device  # CUDA only if Adam is fused there
        self.stream = torch.cuda.Stream(device) if can_capture and device.type == "cuda" else None
        self.graphs: dict[_Variant, tuple[torch.cuda.CUDAGraph, _Inputs, Tensor]] = {}

    def __call__(self, inputs: _Inputs, variant: _Variant) -> Tensor:
        if self.stream is None:
            return self.function(inputs, variant).detach()
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= _EAGER_CALL_COUNT:
                torch.cuda.synchronize()
                with torch.cuda.stream(self.stream):
                    output = self.function(inputs, variant).detach()
                torch.cuda.synchronize()
                return output
            if variant not in self.graphs:
                if not self.graphs:  # collecting an earlier fit's graph would break a capture
                    gc.collect()
                for group in self.optimizer.param_groups:  # torch warns if this is set earlier
                    group["capturable"] = True
                graph, buffers = torch.cuda.CUDAGraph(), map_tensors(Tensor.clone, inputs)
                with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.graphs[variant] = graph, buffers, self.function(buffers, variant).detach()
            graph, buffers, output = self.graphs[variant]
            for buffer, tensor in zip(iter_tensors(buffers), iter_tensors(inputs)):
                buffer.copy_(tensor)
            graph.replay()
            return output.clone()


def check_device(name: str | torch.device) -> torch.device:
    """Return the torch device of that name, if this machine has it."""
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"device={name!r} is not available here ({error}). Use device='cpu'."
        ) from error
