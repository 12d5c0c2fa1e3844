"""`load`, and the `Model` that it gives."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_leaves, tree_map_only

from jitkit import batching
from jitkit.devices import resolve_device
from jitkit.isolation import evaluating
from jitkit.probes import make_inputs
from jitkit.record import Record
from jitkit.state import ATTRIBUTE, ModelState
from jitkit.state import state_of as state_of
from jitkit_converters import detection, formats
from jitkit_converters.errors import JitkitError
from jitkit_converters.hub import Finding, Loaded, Signature

if TYPE_CHECKING:
    from jitkit.saving import Saved


class Model(nn.Module):
    """A model file as an ordinary module, with the file's own submodules, names and methods."""

    @property
    def findings(self) -> list[Finding]:
        """What was repaired, or could not be."""
        return findings_of(self)

    @property
    def signature(self) -> Signature:
        """The inputs and outputs, as far as the file declares them."""
        return state_of(self).loaded.signature

    def save(self, path: str | os.PathLike[str], example_inputs: Any = None) -> Saved:
        """Write, check and rename into place. The suffix picks the format; in the file's own, only weights change."""
        from jitkit.saving import save_model

        return save_model(self, Path(path), example_inputs)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Model:
    """Load a TorchScript, ONNX or .pt2 file, told by its content, as a trainable module in eval mode."""
    file, target = Path(path), resolve_device(device)
    model = adopt(formats.read(file), file)
    if target.type != "cpu":
        model.to(target)
    state = state_of(model)
    state.mobile = state.format == "torchscript" and detection.holds_bytecode(file)
    if state.loaded.fixed_batch is not None:
        state.real_tensors = dict(_named_tensors(model))
    return model


def adopt(loaded: Loaded, path: Path) -> Model:
    """Turn a reader's module into a `Model`, in place."""
    module = loaded.module
    state = ModelState(path, loaded, findings=tuple(_check_finite(module)))
    if loaded.metadata is not None:
        try:
            state.record = Record.from_json(loaded.metadata)
        except JitkitError as error:
            message = f"jitkit's record in the file is ignored: {error}. Give --normalize, or upgrade jitkit."
            state.findings += (Finding("record_unreadable", message),)
    stored = type(module)
    members: dict[str, Any] = {name: _Hidden() for name in ("findings", "signature", "save") if hasattr(module, name)}
    members = {name: hidden for name, hidden in members.items() if not hasattr(stored, name)}
    if loaded.fixed_batch is not None:
        members["forward"] = _at_any_batch_size(stored.forward)
    module.__class__ = type(stored.__name__, (stored, Model), {**members, "__module__": stored.__module__})
    state.module_types = frozenset(map(type, module.modules()))
    vars(module)[ATTRIBUTE] = state
    return cast(Model, module)


def findings_of(model: nn.Module) -> list[Finding]:
    state = state_of(model)
    findings = [*state.loaded.findings, *state.findings]
    stored = state.loaded.fixed_batch
    if stored is None:
        return findings
    if state.batch_method is None:
        # Without an input that runs, the check is left to the first call.
        with suppress(Exception), evaluating(model):
            batch = batching.Batch.of(make_inputs(model, stored), state.loaded.signature.inputs, stored)
            if batch is not None:
                _settle(model, inspect.unwrap(type(model).forward), batch)
    if state.batch_method is None:
        message = f"The file may be fixed at a batch of {stored}. The first call at another size checks its repair."
        return [*findings, Finding("batch_unchecked", message)]
    return [*findings, *batching.findings_for(state.batch_method, stored)]


class _Hidden:
    """Takes a member of `Model` out of the way of a file's own attribute with the same name."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


def _at_any_batch_size(stored_forward: Callable[..., Any]) -> Callable[..., Any]:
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
        batch = batching.Batch.of(args, state.loaded.signature.inputs, stored)
        if batch is None or (isinstance(batch.size, int) and batch.size == 0):
            return call(*args)
        # In training, even the stored size needs the method: it decides which statistics BatchNorm uses.
        if isinstance(batch.size, int) and batch.size == stored and not self.training:
            return batching.run("stored", call, batch, stored)
        method = state.batch_method or _settle(self, functools.partial(stored_forward, **kwargs), batch)
        return batching.run(method or "stored", call, batch, stored)

    return forward


def _settle(model: nn.Module, stored_forward: Callable[..., Any], batch: batching.Batch) -> batching.Method | None:
    """Check the batch repair, once. Loading does not, so that it never runs the model."""
    state = state_of(model)
    traced = any(type(leaf).__name__ in ("FakeTensor", "FunctionalTensor") for leaf in tree_leaves(batch.values))

    def check() -> batching.Method | None:
        example = _with_real_tensors(batch) if traced else batch
        with _reparametrize_module(model, state.real_tensors if traced else {}), evaluating(model):
            forward = functools.partial(stored_forward, model)
            return batching.choose_method(forward, example, state.loaded.fixed_batch or 1, state.loaded.tolerance)

    # A fresh thread is outside the caller's tracer, autocast and function modes, which are all thread-local.
    with ThreadPoolExecutor(1) as pool:
        state.batch_method = pool.submit(check).result()
    if state.batch_method is not None:
        state.real_tensors = {}
    return state.batch_method


def _with_real_tensors(batch: batching.Batch) -> batching.Batch:
    def hint(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.hint)

    def real(fake: Tensor) -> Tensor:
        return (torch.rand([hint(size) for size in fake.shape]) * 2).to(fake.device, fake.dtype)

    with torch.random.fork_rng([]):
        return batching.Batch(tree_map_only(Tensor, real, batch.values), batch.axes, hint(batch.size))


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))


@torch.no_grad()
def _check_finite(module: nn.Module) -> Iterator[Finding]:
    # A sum is the cheapest test. Buffers may be masks, which hold infinities by design.
    suspects = [(name, t) for name, t in _named_tensors(module) if t.dtype in _SUMMABLE and not t.sum().isfinite()]
    names = [name for name, t in suspects if (~t.isfinite() if isinstance(t, nn.Parameter) else t.isnan()).any()]
    if names:
        yield Finding(
            "weights_not_finite",
            f"Some weights are not finite (NaN or infinity): {listed(names)}. The training that made this file "
            "diverged, or the file is damaged; its outputs cannot be trusted.",
        )


_SUMMABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def listed(names: Sequence[str], limit: int = 8) -> str:
    """Names for a message, cut short where they are many."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
