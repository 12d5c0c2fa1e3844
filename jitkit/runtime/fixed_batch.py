"""The `forward` of a model whose file is fixed at one batch size, and the check that it makes once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core import tolerances
from jitkit.core.intercept import CheckedStates
from jitkit.core.isolation import evaluating
from jitkit.core.state import BatchMethod, state_of
from jitkit.probing.batch import Batch
from jitkit.probing.inputs import make_inputs
from jitkit.probing.values import draw
from jitkit.runtime import batching
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import is_fake, size_hint, tree_leaves, tree_map_only, untraced


def batch_findings(model: nn.Module) -> list[Finding]:
    state = state_of(model)
    stored = state.loaded.fixed_batch
    if stored is None:
        return []
    if state.batch_method is None:
        # Without an input that runs, the check is left to the first call.
        with suppress(Exception), evaluating(model):
            batch = Batch.of(make_inputs(model, stored), state.loaded.signature.inputs, stored)
            if batch is not None:
                _choose_method(model, inspect.unwrap(type(model).forward), batch)
    if state.batch_method is None:
        message = f"The file may be fixed at a batch of {stored}. The first call at another size checks its repair."
        return [Finding("batch_unchecked", message)]
    return [] if state.batch_method == "free" else [batching.finding_for(state.batch_method, stored)]


def at_any_batch_size(stored_forward: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stored_forward)

    @functools.wraps(stored_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        stored = state.loaded.fixed_batch or 1
        if kwargs:
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[1:], bound.kwargs
        call = functools.partial(stored_forward, self, **kwargs)
        batch = Batch.of(args, state.loaded.signature.inputs, stored)
        if batch is None or (isinstance(batch.size, int) and batch.size == 0):
            return call(*args)
        # In training, even the stored size needs the method: it decides which statistics BatchNorm uses.
        if isinstance(batch.size, int) and batch.size == stored and not self.training:
            return batching.run("stored", call, batch, stored)
        method = state.batch_method or _choose_method(self, functools.partial(stored_forward, **kwargs), batch)
        return batching.run(method or "stored", call, batch, stored)

    return forward


def _choose_method(model: nn.Module, stored_forward: Callable[..., Any], batch: Batch) -> BatchMethod | None:
    """Check the batch repair, once. Loading does not, so that it never runs the model."""
    state = state_of(model)
    traced = any(map(is_fake, tree_leaves(batch.values)))

    def check() -> BatchMethod | None:
        example = _with_real_tensors(batch) if traced else batch
        with untraced(model, state.real_tensors) if traced else nullcontext(), evaluating(model), CheckedStates():
            forward = functools.partial(stored_forward, model)
            return batching.choose_method(forward, example, state.loaded.fixed_batch or 1, tolerances.of_file(model))

    # A fresh thread is outside the caller's tracer, autocast and function modes, which are all thread-local.
    with ThreadPoolExecutor(1) as pool:
        state.batch_method = pool.submit(check).result()
    if state.batch_method is not None:
        state.real_tensors = {}
    return state.batch_method


def _with_real_tensors(batch: Batch) -> Batch:
    def real(fake: Tensor) -> Tensor:
        like = torch.empty(0, dtype=fake.dtype, device=fake.device)
        return draw([int(size_hint(size)) for size in fake.shape], like, generator, (0, 2))

    generator = torch.Generator().manual_seed(0)
    return Batch(tree_map_only(Tensor, real, batch.values), batch.axes, int(size_hint(batch.size)))
