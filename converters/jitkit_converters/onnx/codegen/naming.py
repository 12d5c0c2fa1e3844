"""Holding tensors in a module under the file's own names.

Dots become submodules, as in the model that was exported. The tables of a module are filled directly, because torch
refuses names that ONNX allows, such as `training`, `a..b`, or both `a` and `a.b`.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from jitkit_converters.errors import JitkitError, printable
from jitkit_converters.torch_compat import (
    forward_pre_hooks,
    has_hooks,
    hook_count,
    own_buffers,
    own_modules,
    own_parameters,
)

CONSTANT = "_onnx_constant_"
"""How the names of buffers start that are no part of the model's state."""

Scopes = dict[str, "Scopes"]

_MAX_DEPTH = 32
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
_ONE_GRAPH = "An ONNX model runs as one graph, and its submodules only hold its tensors."
_WAYS_OUT = (
    "Use --new-head (new_head=True) for another last layer, jitkit.intermediates for inner values, and "
    "torch.nn.utils.parametrize to change a weight; or convert the model to .py, whose layers are real modules."
)


class Scope(nn.Module):
    """The tensors whose names share a prefix."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # torch would take this for an assignment to a tensor of that name.
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        _refuse("A submodule cannot be called")

    def extra_repr(self) -> str:
        tensors = {**own_parameters(self), **own_buffers(self)}
        shown = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(CONSTANT)]
        return "\n".join(f"{name!r}: {list(tensor.shape)}" for name, tensor in shown if tensor is not None)


def path(name: str) -> tuple[str, ...]:
    # torch drops an empty first component, and walks submodules by recursion.
    return (name,) if name.startswith(".") else tuple(name.split(".", _MAX_DEPTH))


def scopes_of(names: Iterable[str]) -> Scopes:
    """The tree of submodules that hold these tensors."""
    tree: Scopes = {}
    for name in names:
        level = tree
        for parent in path(name)[:-1]:
            level = level.setdefault(parent, {})
    return tree


def prepare_scopes(holder: nn.Module, scopes: Scopes, prefix: str = "") -> None:
    """Run the hooks that only compute a weight, and refuse whatever else the graph would pass by."""
    children = own_modules(holder)
    for name, inner in scopes.items():
        scope = children.get(name)
        if not isinstance(scope, Scope) or "forward" in vars(scope):
            _refuse(f"{printable(prefix + name)} has been replaced, and the replacement would never run")
        if has_hooks(scope):
            hooks = [hook for hook in forward_pre_hooks(scope).values() if isinstance(hook, _WEIGHT_HOOKS)]
            if len(hooks) < hook_count(scope):
                _refuse(f"{printable(prefix + name)} has a hook, which would never run")
            for hook in hooks:
                hook(scope, ())
        if inner:
            prepare_scopes(scope, inner, f"{prefix}{name}.")


def _refuse(problem: str) -> NoReturn:
    raise JitkitError(f"{problem}. {_ONE_GRAPH}\n{_WAYS_OUT}")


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
