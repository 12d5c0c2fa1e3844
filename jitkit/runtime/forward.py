"""The `forward` of a model whose file fixes its batch size, keeps state, or takes gradients itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.intercept import StoredStatistics
from jitkit.core.state import STREAMS, state_of
from jitkit.probing.batch import Batch
from jitkit.runtime import batching, streams
from jitkit.runtime.probes import STORED_FORWARD, is_traced, method_for, state_names
from jitkit_converters.protocol import Loaded
from jitkit_converters.torch_compat import own_buffers, tree_map_only

Forward = Callable[..., Any]


def forward_members(loaded: Loaded) -> dict[str, Forward]:
    """What the class of the reader's module gains."""
    stored = type(loaded.module).forward
    members = {"forward": _with_gradients(stored, loaded.needs_grad == "inputs")} if loaded.needs_grad else {}
    if loaded.fixed_batch is not None or loaded.may_keep_state:
        stored = members.get("forward", stored)
        members = {"forward": _widened(stored), STORED_FORWARD: stored}
    return members


def _with_gradients(stored: Forward, of_inputs: bool) -> Forward:
    def prepared(x: Tensor) -> Tensor:
        x = x.clone() if x.is_inference() else x
        return x.detach().requires_grad_().clone() if of_inputs and x.is_floating_point() and not x.requires_grad else x

    @functools.wraps(stored)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        wanted = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            args, kwargs = tree_map_only(Tensor, prepared, (args, kwargs))
            outputs = stored(self, *args, **kwargs)
        return outputs if wanted else tree_map_only(Tensor, Tensor.detach, outputs)

    return forward


def _widened(stored_forward: Forward) -> Forward:
    signature = inspect.signature(stored_forward)
    # The kinds of arguments that a stateful model takes as they are. A stream's calls are too small to ask each time.
    whole: set[tuple[Any, ...]] = set()

    @functools.wraps(stored_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        is_inference = state.carried is None and not (kwargs or self.training or torch.is_grad_enabled())
        kind = _kind_of(args) if is_inference and state.state_names else None
        if kind in whole and vars(self).get(STREAMS) is None:
            with state.lock:
                return stored_forward(self, *args)
        stored = state.loaded.fixed_batch or 1
        if kwargs:
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[1:], bound.kwargs
        call = functools.partial(stored_forward, self, **kwargs)
        batch = Batch.of(args, state.loaded.signature.inputs, state.loaded.fixed_batch)
        if state.loaded.may_keep_state and state_names(self, call, args, batch):
            if kind and batch and batch.size and method_for(self, call, batch) != "looped":
                whole.add(kind)
            if is_traced(args):
                return call(*args)
            with state.lock:
                return _with_state(self, call, args, batch, stored)
        if state.loaded.fixed_batch is None or batch is None or (isinstance(batch.size, int) and batch.size == 0):
            return call(*args)
        method = method_for(self, call, batch)
        try:
            with _norms_in_eval_mode(self) if self.training and method in ("mapped", "looped") else nullcontext():
                return batching.run(method, call, batch, stored)
        except Exception:
            # The repair was checked at other sizes of the further axes, and the file itself may take these.
            if not state.loaded.enforces_shapes and method not in ("free", "stored") and not is_traced(args):
                with suppress(Exception):
                    return batching.run("stored", call, batch, stored)
            raise

    return forward


def _kind_of(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if torch.compiler.is_compiling() or not {Tensor, int, float, bool}.issuperset(map(type, args)):
        return None
    return tuple([value.shape if type(value) is Tensor else None for value in args])


def _with_state(model: nn.Module, call: Forward, args: tuple[Any, ...], batch: Batch | None, stored: int) -> Any:
    if batch is None or not batch.size or method_for(model, call, batch) != "looped":
        return streams.run(model, call, [args], batch.size if batch else 0)[0]
    pieces = [batch.rows(start, stored).values for start in range(0, batch.size, stored)]
    with _norms_in_eval_mode(model), StoredStatistics():
        return batching.join(streams.run(model, call, pieces, batch.size), stored, batch.size)


@contextmanager
def _norms_in_eval_mode(model: nn.Module) -> Iterator[None]:
    """In training, a scripted BatchNorm refuses a single sample before it calls the operator."""
    norms = [part for part in model.modules() if part.training and own_buffers(part).get("running_mean") is not None]
    norms = [part for part in norms if next(part.children(), None) is None]
    for part in norms:
        part.training = False
    try:
        yield
    finally:
        for part in norms:
            part.training = True
