"""Calls of a model that keeps state: gradients end with the call, and each row of a batch has a state of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.state import STREAMS, state_of
from jitkit.probing.state import Slots, is_untouched, put, slots_of, stamp, values_in
from jitkit_converters.torch_compat import functorch_is_active, shares_memory, tree_map_only, version_of


@dataclass(frozen=True)
class _Streams:
    kind: tuple[Any, ...]
    origin: list[tuple[Any, int | None]]
    """The model's own state when they began. Once that is written to, as by a reset method, they begin again."""
    states: list[list[Any]]


def run(model: nn.Module, forward: Callable[..., Any], pieces: Sequence[tuple[Any, ...]], size: int) -> list[Any]:
    """The outputs for each piece of a batch. A whole batch moves the model's own state, as the file's runtime would."""
    state = state_of(model)
    slots = slots_of(model, state.state_names or ())
    if len(pieces) == 1 and state.carried is None:
        rows, vars(model)[STREAMS] = vars(model).get(STREAMS), None
        if rows is None and not torch.is_grad_enabled():  # A check's direct write would look like a reset to the rows.
            return [forward(*pieces[0])]
        with _gradients_cut(slots):
            return [forward(*pieces[0])]
    own, streams = values_in(slots), vars(model).get(STREAMS)
    kind = (size, len(pieces), model.training and state.carried)
    if streams is None or streams.kind != kind or not is_untouched(own, streams.origin):
        streams = _Streams(kind, stamp(own), [own] * len(pieces))
    outputs, states = [], []
    try:
        for piece, values in zip(pieces, streams.states, strict=True):
            put(slots, copied(values))
            with _gradients_cut(slots):
                outputs.append(forward(*piece))
            states.append(values_in(slots))
    finally:
        put(slots, own)
    if state.carried is not False:
        vars(model)[STREAMS] = _Streams(kind, streams.origin, states)
    return outputs


def copied(values: Any) -> Any:
    return _each_tensor(lambda tensor: tensor.detach().clone(), values)


def _each_tensor(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    """One tensor under two names stays one."""
    done: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = tensor if isinstance(tensor, nn.Parameter) else change(tensor)
        return done[id(tensor)]

    return tree_map_only(Tensor, once, values)


@contextmanager
def _gradients_cut(slots: Slots) -> Iterator[None]:
    """The code writes to aliases of the state, so its history stays with those."""
    aliases: dict[int, tuple[Tensor, Tensor]] = {}

    def lend(tensor: Tensor) -> Tensor:
        alias = tensor.data
        aliases[id(alias)] = alias, tensor
        return alias

    def take_back(tensor: Tensor) -> Tensor:
        if id(tensor) in aliases and shares_memory(tensor, aliases[id(tensor)][1]):
            return aliases[id(tensor)][1]
        return tensor.detach().clone()

    def pack(tensor: Tensor) -> tuple[Tensor, int | None]:
        # The backward pass needs the state as it was read, and the call goes on to overwrite it.
        is_state = tensor.layout == torch.strided and any(shares_memory(tensor, each) for each, _ in aliases.values())
        saved = tensor.detach().clone() if is_state else tensor.detach()
        return saved, version_of(saved)

    def unpack(packed: tuple[Tensor, int | None]) -> Tensor:
        if version_of(packed[0]) != packed[1]:  # With hooks, autograd leaves this check out.
            raise RuntimeError("A tensor that the gradient needs has been modified by an inplace operation.")
        return packed[0]

    put(slots, _each_tensor(lend, values_in(slots)))
    records = torch.is_grad_enabled() and not functorch_is_active()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack) if records else nullcontext():
            yield
    finally:
        put(slots, _each_tensor(take_back, values_in(slots)))
