"""Holding tensors in a module under the file's own names.

Dots become submodules, as in the model that was exported. The tables of a module are filled directly, because torch
refuses names that ONNX allows, such as `training`, `a..b`, or both `a` and `a.b`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters.torch_compat import own_buffers, own_modules, own_parameters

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
        tensors = {**own_parameters(self), **own_buffers(self)}
        shown = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(CONSTANT)]
        return "\n".join(f"{name!r}: {list(tensor.shape)}" for name, tensor in shown if tensor is not None)


def path(name: str) -> tuple[str, ...]:
    # torch drops an empty first component, and walks submodules by recursion.
    return (name,) if name.startswith(".") else tuple(name.split(".", _MAX_DEPTH))


def put(root: nn.Module, name: str, tensor: Tensor) -> None:
    *parents, leaf = path(name)
    for parent in parents:
        if parent not in own_modules(root):
            own_modules(root)[parent] = Scope()
        root = own_modules(root)[parent]
    if "." in leaf:
        root.register_load_state_dict_post_hook(_accept_dotted_names)
    if isinstance(tensor, nn.Parameter):
        own_parameters(root)[leaf] = tensor
    else:
        own_buffers(root)[leaf] = tensor


def anchor(module: nn.Module) -> Tensor:
    """A tensor that is where the module is."""
    return next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0))


def _accept_dotted_names(module: nn.Module, keys: Any) -> None:
    own = tuple(name for name in (*own_parameters(module), *own_buffers(module)) if "." in name)
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not key.endswith(own)]
