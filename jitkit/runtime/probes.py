"""What a model's first calls find out: what it keeps as state, and how it takes a batch of another size.

Loading does not, so that it never runs the model. A probe that fails leaves the call to the stored code.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core import tolerances
from jitkit.core.intercept import CheckedStates
from jitkit.core.isolation import evaluating, unchanged
from jitkit.core.state import BatchMethod, ModelState, state_of
from jitkit.probing.batch import Batch
from jitkit.probing.inputs import make_inputs
from jitkit.probing.noise import draws_noise, held_noise
from jitkit.probing.running import cloned, tensors_in
from jitkit.probing.state import written_by
from jitkit.probing.values import draw
from jitkit.runtime import batching
from jitkit_converters.errors import listed
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import is_fake, size_hint, tree_leaves, tree_map_only, untraced

STORED_FORWARD = "_jitkit_stored_forward"
_FINDINGS_SECONDS = 3.0
_PLAIN = {Tensor, int, float, bool}

Forward = Callable[..., Any]
T = TypeVar("T")


def stored_forward_of(module: nn.Module) -> Forward:
    """`forward` as the file has it, with no repair of the batch size and no care for state."""
    forward: Forward = getattr(module, STORED_FORWARD, module.forward)
    return forward


def is_traced(values: Any) -> bool:
    is_flat = type(values) is tuple and _PLAIN.issuperset(map(type, values))
    return not is_flat and any(map(is_fake, tree_leaves(values)))


def probed_findings(model: nn.Module) -> list[Finding]:
    state, findings = state_of(model), []
    stored, call = state.loaded.fixed_batch, stored_forward_of(model)
    if (stored is not None and state.batch_method is None) or (
        state.loaded.may_keep_state and state.state_names is None
    ):
        # Without an input that runs, or where that takes long, the checks are left to the first call.
        with state.lock, suppress(Exception, _OutOfTime), unchanged(model):
            inputs = make_inputs(model, stored or 1)
            batch = Batch.of(inputs, state.loaded.signature.inputs, stored)
            if state.loaded.may_keep_state:
                state_names(model, call, inputs, batch, _FINDINGS_SECONDS)
            if batch is not None and stored is not None:
                method_for(model, call, batch.rows(0, stored + 2), _FINDINGS_SECONDS)
    if state.state_names:
        message = (
            f"The model keeps state between calls ({listed(state.state_names)}). Gradients end with each call, and "
            "fit, evaluate and save leave the state as it is. In ONNX it becomes further inputs and outputs."
        )
        findings.append(Finding("stateful", message))
    if stored is not None and state.batch_method is None:
        message = f"The file may be fixed at a batch of {stored}. The first call at another size checks that."
        findings.append(Finding("batch_unchecked", message))
    elif state.batch_method not in (None, "free"):
        findings.append(batching.finding_for(state.batch_method, stored or 1))
    return findings


def state_names(
    model: nn.Module, call: Forward, args: tuple[Any, ...], batch: Batch | None, seconds: float = math.inf
) -> tuple[str, ...]:
    """What a call in eval mode writes to. What changes in training alone, as statistics do, is learned."""
    state = state_of(model)

    def check() -> tuple[str, ...] | None:
        for inputs in (args, *([batch.rows(0, state.loaded.fixed_batch or 1).values] if batch else [])):
            with suppress(Exception), unchanged(model):
                return written_by(model, functools.partial(call, *cloned(inputs)))
        return None

    if state.state_names is None and not is_traced(args):
        with state.lock:
            if state.state_names is None:
                state.state_names = _apart(model, check, False, seconds)
    return state.state_names or ()


def method_for(model: nn.Module, call: Forward, batch: Batch, seconds: float = math.inf) -> BatchMethod:
    state = state_of(model)
    stored, declared = state.loaded.fixed_batch or 1, _is_declared(state, batch)
    if isinstance(batch.size, int) and batch.size == stored:
        # In training, even the stored size needs the method: it decides which statistics BatchNorm uses.
        if not model.training or state.state_names:
            return "stored"
        if not declared:
            return state.batch_method or "stored"
    traced = is_traced(batch.values)
    if traced and state.batch_method is not None:
        return state.batch_method
    # What the stored code accepts can differ from one shape to the next.
    by_shape = not declared or bool(state.state_names)
    key = tuple(tuple(map(size_hint, x.shape)) if by_shape else x.dim() for x in tensors_in(batch.values))
    if (method := state.batch_methods.get(key)) is None:
        with state.lock:
            choose = functools.partial(_choose, model, call, batch, declared)
            if (method := state.batch_methods.get(key) or _apart(model, choose, traced, seconds)) is None:
                return "stored"
            state.batch_methods[key], state.real_tensors = method, {}
    state.batch_method = method
    return method


def _is_declared(state: ModelState, batch: Batch) -> bool:
    """Whether the file declares, or was traced with, inputs of these ranks. Only then is its batch size known."""
    return state.loaded.enforces_shapes or any(
        axis is not None and isinstance(value, Tensor) and spec.shape is not None and len(spec.shape) == value.dim()
        for value, axis, spec in zip(batch.values, batch.axes, state.loaded.signature.inputs, strict=False)
    )


def _choose(model: nn.Module, call: Forward, batch: Batch, declared: bool) -> BatchMethod | None:
    state = state_of(model)
    stored, tolerance = state.loaded.fixed_batch or 1, tolerances.of_file(model)
    batch = _with_real_tensors(batch) if is_traced(batch.values) else batch
    if batch.size == stored:
        batch = batch.rows(0, stored + 2)

    def forward(*inputs: Any) -> Any:
        with unchanged(model) if state.state_names else nullcontext():
            return cloned(call(*cloned(inputs)))

    is_random = False
    with suppress(Exception):
        is_random = draws_noise(model, batch.rows(0, stored).values, call)
    with held_noise(is_random):
        if not state.loaded.enforces_shapes and batching.answer_stands(forward, batch, stored, declared):
            is_fixed = declared and stored > 1 and batching.choose_method(forward, batch, stored, tolerance) != "free"
            return "stored" if is_fixed else "free"
        if state.state_names:
            return batching.choose_for_state(forward, batch, stored, tolerance, may_be_free=declared)
        # The repair is checked once for inputs of these ranks.
        key = ("repair", *(x.dim() for x in tensors_in(batch.values)))
        method = state.batch_methods.get(key) or batching.choose_method(forward, batch, stored, tolerance)
        if method is not None:
            state.batch_methods[key] = method
        return method


def _apart(model: nn.Module, check: Callable[[], T | None], traced: bool, seconds: float) -> T | None:
    """A fresh thread is outside the caller's tracer, autocast and function modes, which are all thread-local."""

    def run() -> T | None:
        real = untraced(model, state_of(model).real_tensors) if traced else nullcontext()
        limit = _TimeLimit(seconds) if seconds < math.inf else nullcontext()
        with suppress(Exception), real, evaluating(model), CheckedStates(), limit:
            return check()
        return None

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


class _OutOfTime(BaseException):
    """No `Exception`, which a probe would take for the model's refusal of an input."""


class _TimeLimit(TorchFunctionMode):
    """In this thread's own time, so that a busy machine gives the same findings."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._end = time.thread_time() + seconds

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.thread_time() > self._end:
            self._end = math.inf  # Cleaning up takes torch calls too.
            raise _OutOfTime
        return function(*args, **(kwargs or {}))


def _with_real_tensors(batch: Batch) -> Batch:
    def real(fake: Tensor) -> Tensor:
        like = torch.empty(0, dtype=fake.dtype, device=fake.device)
        return draw([int(size_hint(size)) for size in fake.shape], like, generator, (0, 2))

    generator = torch.Generator().manual_seed(0)
    return replace(batch, values=tree_map_only(Tensor, real, batch.values), size=int(size_hint(batch.size)))
