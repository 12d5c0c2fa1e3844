"""Making a reader's module into one that jitkit knows."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import ATTRIBUTE, ModelState
from jitkit.runtime.forward import forward_members
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.protocol import Finding, Loaded


def adopt(loaded: Loaded, path: Path, base: type[nn.Module] = nn.Module) -> nn.Module:
    """Give a reader's module, in place, its state, any batch size and the base class `base`."""
    module = loaded.module
    metadata, unreadable = read_metadata(loaded.metadata, "the file")
    state = ModelState(path, loaded, metadata or ModelMetadata(), (*_check_finite(module), *unreadable))
    stored = type(module)
    added = [name for name in vars(base) if not name.startswith("_") and not hasattr(stored, name)]
    members: dict[str, Any] = {name: _Hidden() for name in added if hasattr(module, name)}
    members |= forward_members(loaded)
    module.__class__ = type(stored.__name__, (stored, base), {**members, "__module__": stored.__module__})
    state.module_types = frozenset(map(type, module.modules()))
    vars(module)[ATTRIBUTE] = state
    return module


def read_metadata(text: str | None, where: str) -> tuple[ModelMetadata | None, list[Finding]]:
    try:
        return None if text is None else ModelMetadata.from_json(text), []
    except JitkitError as error:
        message = f"jitkit's record in {where} is ignored: {error}. Give --normalize, or upgrade jitkit."
        return None, [Finding("record_unreadable", message)]


class _Hidden:
    """Takes a member of the base class out of the way of a file's own attribute with the same name."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))


@torch.no_grad()
def _check_finite(module: nn.Module) -> Iterator[Finding]:
    # A sum is the cheapest test. Buffers may be masks, which hold infinities by design.
    suspects = [(name, t) for name, t in named_tensors(module) if t.dtype in _SUMMABLE and not t.sum().isfinite()]
    names = [name for name, t in suspects if (~t.isfinite() if isinstance(t, nn.Parameter) else t.isnan()).any()]
    if names:
        yield Finding(
            "weights_not_finite",
            f"Some weights are not finite (NaN or infinity): {listed(names)}. The training that made this file "
            "diverged, or the file is damaged; its outputs cannot be trusted.",
        )


_SUMMABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
