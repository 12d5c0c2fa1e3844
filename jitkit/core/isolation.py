"""Running a module and leaving no trace of it."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of, forked_random
from jitkit.core.state import ATTRIBUTE, STREAMS, find_state
from jitkit_converters.torch_compat import has_hooks, own_buffers, tree_leaves

_NO_STATE = frozenset({*vars(nn.Module()), ATTRIBUTE, STREAMS})


def attributes(module: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """All that a call can write to, parameters aside: its dotted name, the table that holds it, and its key there."""
    tables = [(path, table) for path, part in module.named_modules() for table in (own_buffers(part), vars(part))]
    seen = set()
    for path, table in tables:
        for key, value in list(table.items()):
            name = f"{path}.{key}".removeprefix(".")
            if hasattr(type(value), "_jitkit_methods"):  # An object of a class that the file defines.
                if not isinstance(value, nn.Module) and id(value) not in seen:
                    seen.add(id(value))
                    tables.append((name, vars(value)))
            elif key not in _NO_STATE:
                yield name, table, key


@contextmanager
def unchanged(module: nn.Module) -> Iterator[None]:
    """Afterwards the modes, buffers and attributes of `module`, and the random state, are as they were before."""
    own, held = [vars(part) for part in module.modules()], list(attributes(module))
    values = [table[key] for _, table, key in held]
    tables = [*own, *(value for table in own for value in table.values()), *(table for _, table, _ in held), *values]
    containers = list({id(each): each for each in tables if isinstance(each, list | dict)}.values())
    contents = [container.copy() for container in containers]
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)]
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors if not tensor.requires_grad]
    try:
        with forked_random(device_of(module)):
            yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            _restore(container, content)
        for tensor, before in copies:
            # Writing an equal value would still invalidate a backward pass that the caller has under way.
            if tensor.layout == torch.strided and not torch.equal(tensor, before):
                tensor.data = before


def _restore(container: Any, content: Any) -> None:
    """Never empty on the way, since another thread may be reading it."""
    if isinstance(container, list):
        container[:] = content
        return
    for key in container.keys() - content.keys():
        del container[key]
    if list(container) != list(content):
        container.clear()
    container.update(content)


def apart_from_threads(module: nn.Module) -> nn.Module:
    """Where other threads may be calling `module`: a copy with the same parameters, which tracing may change freely.

    Hooks and functions would still refer to the original, so a module that holds some is given as it is.
    """
    parts = list(module.modules())
    functions = (isinstance(value, FunctionType) for part in parts for value in vars(part).values())
    if threading.active_count() == 1 or any(map(has_hooks, parts)) or any(functions):
        return module
    state = find_state(module)
    with suppress(Exception), state.lock if state else nullcontext():  # A user's module may hold anything.
        return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    return module


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and nothing changed afterwards."""
    with unchanged(module), torch.no_grad():
        module.eval()
        yield


@contextmanager
def state_kept(module: nn.Module, carried: bool = False) -> Iterator[None]:
    """Calls leave the state of a loaded model alone, while its weights and statistics may train.

    Each call starts from the state as it is now. With `carried`, for batches that come in the order of time, each
    goes on from the one before, until the batch size or the mode changes.
    """
    state = find_state(module)
    if state is None or not state.loaded.may_keep_state:
        yield
        return
    before, streams = state.carried, vars(module).get(STREAMS)
    state.carried, vars(module)[STREAMS] = carried, None
    try:
        yield
    finally:
        state.carried, vars(module)[STREAMS] = before, streams
