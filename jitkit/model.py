"""`load`, and the `Model` that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from jitkit.core.devices import resolve_device
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import ATTRIBUTE, ModelState
from jitkit.core.state import state_of as state_of
from jitkit.runtime.fixed_batch import at_any_batch_size, batch_findings
from jitkit_converters import formats
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.protocol import Finding, Loaded, Signature

if TYPE_CHECKING:
    from jitkit.saving.same_format import Saved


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
        from jitkit.saving.same_format import save_model

        return save_model(self, Path(path), example_inputs)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Model:
    """Load a TorchScript, ONNX or .pt2 file, told by its content, as a trainable module in eval mode."""
    file, target = Path(path), resolve_device(device)
    model = adopt(formats.read(file), file)
    if target.type != "cpu":
        model.to(target)
    state = state_of(model)
    if state.loaded.fixed_batch is not None:
        state.real_tensors = dict(_named_tensors(model))
    return model


def adopt(loaded: Loaded, path: Path) -> Model:
    """Turn a reader's module into a `Model`, in place."""
    module = loaded.module
    state = ModelState(path, loaded, findings=tuple(_check_finite(module)))
    if loaded.metadata is not None:
        try:
            state.metadata = ModelMetadata.from_json(loaded.metadata)
        except JitkitError as error:
            message = f"jitkit's record in the file is ignored: {error}. Give --normalize, or upgrade jitkit."
            state.findings += (Finding("record_unreadable", message),)
    stored = type(module)
    members: dict[str, Any] = {name: _Hidden() for name in ("findings", "signature", "save") if hasattr(module, name)}
    members = {name: hidden for name, hidden in members.items() if not hasattr(stored, name)}
    if loaded.fixed_batch is not None:
        members["forward"] = at_any_batch_size(stored.forward)
    module.__class__ = type(stored.__name__, (stored, Model), {**members, "__module__": stored.__module__})
    state.module_types = frozenset(map(type, module.modules()))
    vars(module)[ATTRIBUTE] = state
    return cast(Model, module)


def findings_of(model: nn.Module) -> list[Finding]:
    state = state_of(model)
    return [*state.loaded.findings, *state.findings, *batch_findings(model)]


class _Hidden:
    """Takes a member of `Model` out of the way of a file's own attribute with the same name."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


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
