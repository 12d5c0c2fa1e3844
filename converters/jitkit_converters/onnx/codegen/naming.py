"""Holding tensors in a module under the file's own names.

Dots become submodules, as in the model that was exported. The tables of a module are filled directly, because torch
refuses names that ONNX allows, such as `training`, `a..b`, or both `a` and `a.b`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

CONSTANT = "_onnx_constant_"
"""How the names of buffers start that are no part of the model's state."""

_MAX_DEPTH = 32


class Scope(nn.Module):
    """The tensors whose names share a prefix."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # torch would take this for an assignment to a tensor of that name.
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        tensors = {**self._parameters, **self._buffers}
        shown = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(CONSTANT)]
        return "\n".join(f"{name!r}: {list(tensor.shape)}" for name, tensor in shown if tensor is not None)


def path(name: str) -> tuple[str, ...]:
    # torch drops an empty first component, and walks submodules by recursion.
    return (name,) if name.startswith(".") else tuple(name.split(".", _MAX_DEPTH))


def put(root: nn.Module, name: str, tensor: Tensor) -> None:
    *parents, leaf = path(name)
    for parent in parents:
        if parent not in root._modules:
            root._modules[parent] = Scope()
        root = root._modules[parent]  # type: ignore[assignment]
    if "." in leaf:
        root.register_load_state_dict_post_hook(_accept_dotted_names)
    if isinstance(tensor, nn.Parameter):
        root._parameters[leaf] = tensor
    else:
        root._buffers[leaf] = tensor


def fetch(module: Any, path: tuple[str, ...]) -> Tensor:
    for parent in path[:-1]:
        module = module._modules[parent]
    tensor = module._parameters.get(path[-1])
    if tensor is None:
        tensor = module._buffers.get(path[-1])
    # A parametrization, such as LoRA, turns the name into a property.
    return getattr(module, path[-1]) if tensor is None else tensor


def anchor(module: nn.Module) -> Tensor:
    """A tensor that is where the module is."""
    return next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0))


def _accept_dotted_names(module: nn.Module, keys: Any) -> None:
    own = tuple(name for name in (*module._parameters, *module._buffers) if "." in name)
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not key.endswith(own)]
