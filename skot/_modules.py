"""Copy and pickle any torch module, including those for which torch's own methods fail."""

import copy
import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

ModuleT = TypeVar("ModuleT", bound=nn.Module)

NO_GRADIENT_MESSAGE = (
    "has no gradient in x, so the adversary cannot attack it. Remove torch.no_grad() or detach() "
    "from its forward pass. To freeze layers, call requires_grad_(False) on them."
)


def copy_module(module: ModuleT) -> ModuleT:
    """Return a deep copy whose parameters are leaves, with their `requires_grad` flags."""
    # `deepcopy` refuses a tensor with a graph, which `spectral_norm` leaves as an attribute.
    attributes = (value for part in module.modules() for value in vars(part).values())
    derived = {
        id(value): value.detach().clone()
        for value in attributes
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():  # or a scripted module's copies would be results of `clone`
        result = copy.deepcopy(module, derived)
    for duplicate, original in zip(result.parameters(), module.parameters()):
        duplicate.requires_grad = original.requires_grad
    return result


@contextmanager
def attack_mode(model: Callable[..., object]) -> Iterator[None]:
    """Disable dropout and the updates of batch norm in every module that `model` calls."""
    modes: dict[nn.Module, dict[str, object]] = {}
    thread = threading.get_ident()

    def switch_modes(module: nn.Module, _: object = None) -> None:
        if module in modes or threading.get_ident() != thread:
            return
        for part in module.modules():
            # cuDNN differentiates a recurrent layer only in training mode.
            is_recurrent = isinstance(part, nn.RNNBase)
            mode = {"training": True, "dropout": 0.0} if is_recurrent else {"training": False}
            modes.setdefault(part, {name: getattr(part, name) for name in mode})
            set_attributes(part, mode)

    def set_attributes(module: nn.Module, attributes: Mapping[str, object]) -> None:
        for name, value in attributes.items():
            setattr(module, name, value)

    try:
        if isinstance(model, nn.Module):
            switch_modes(model)
            yield
        else:
            with nn.modules.module.register_module_forward_pre_hook(switch_modes):
                yield
    finally:
        for module, mode in modes.items():
            set_attributes(module, mode)


def depends_on(output: Tensor, inputs: Tensor) -> bool:
    """Return whether autograd's graph leads from `output` to `inputs`, which is no leaf."""
    stack, visited = [output.grad_fn], set()
    while stack and inputs.grad_fn not in visited:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack += [child for child, _ in node.next_functions]
    return inputs.grad_fn in visited


def needs_packing(module: nn.Module) -> bool:
    """Return whether torch refuses to pickle the module."""
    return any(
        isinstance(part, torch.jit.ScriptModule) or parametrize.is_parametrized(part)
        for part in module.modules()
    )


def pack_module(module: nn.Module) -> object:
    """Return a picklable form: bytes for a script, and the original class for a parametrized
    layer.
    """
    if isinstance(module, torch.jit.ScriptModule):
        return module.save_to_buffer()
    kind = parametrize.type_before_parametrizations(module)
    packed: nn.Module = object.__new__(kind)
    children = {
        name: None if child is None else pack_module(child)
        for name, child in module._modules.items()
    }
    vars(packed).update(vars(module), _modules=children)
    if parametrize.is_parametrized(module):  # weight_norm's hook for old checkpoints is a closure
        packed._load_state_dict_pre_hooks = OrderedDict()
    return packed


def unpack_module(packed: object) -> nn.Module:
    """Invert `pack_module`."""
    if isinstance(packed, bytes):
        return torch.jit.load(io.BytesIO(packed))
    assert isinstance(packed, nn.Module)
    module = copy.copy(packed)
    module._modules = {
        name: None if child is None else unpack_module(child)
        for name, child in packed._modules.items()
    }
    if parametrize.is_parametrized(module):
        # Registering placeholders creates the class and its properties, which read the originals.
        originals = module._modules.pop("parametrizations")
        assert isinstance(originals, nn.ModuleDict)
        for name in originals:
            module.register_buffer(name, torch.zeros(()))
            parametrize.register_parametrization(module, name, nn.Identity())
        module.parametrizations = originals
    return module


def is_standard_module(module: nn.Module) -> bool:
    """Return whether it holds only torch's own layers, whose steps a CUDA graph can replay."""
    return all(
        type(layer).__module__.startswith("torch.nn.modules")
        and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
        and not isinstance(layer, nn.RNNBase)
        and getattr(layer, "momentum", 0) is not None  # a cumulative average reads its counter
        for layer in module.modules()
    )
