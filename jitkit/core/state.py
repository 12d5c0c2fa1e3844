"""What jitkit knows about a loaded module, kept apart from the attributes that the file itself defines."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit_converters.errors import JitkitError
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import Finding, Format, Loaded

ATTRIBUTE = "_jitkit"
BatchMethod = Literal["free", "stored", "repaired", "mapped", "looped"]
"""The code runs unrepaired where it is "free" after all, and as "stored" where its first axis is no batch."""


@dataclass
class ModelState:
    path: Path
    loaded: Loaded
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    findings: tuple[Finding, ...] = ()
    """Those that jitkit adds to the reader's."""
    module_types: frozenset[type] = frozenset()
    """The classes that came from the file. A submodule of another class is the user's own Python code."""
    batch_method: BatchMethod | None = None
    """How other batch sizes than `loaded.fixed_batch` run; None until that has been checked."""
    real_tensors: dict[str, Tensor] = field(default_factory=dict)
    """Until then, the module's tensors: the first call may come from a tracer, which swaps them for fakes."""

    @property
    def format(self) -> str:
        return self.loaded.source_file.format

    @property
    def runs_whole_batches(self) -> bool:
        return self.loaded.fixed_batch is None or self.batch_method in ("free", "repaired")

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelState:
        loaded = replace(self.loaded, module=copy.deepcopy(self.loaded.module, memo))
        return replace(self, loaded=loaded, real_tensors=copy.deepcopy(self.real_tensors, memo))


def find_state(module: nn.Module) -> ModelState | None:
    """None for a module that `jitkit.load` did not make."""
    state: ModelState | None = vars(module).get(ATTRIBUTE)
    return state


def state_of(module: nn.Module) -> ModelState:
    state = find_state(module)
    if state is None:
        raise JitkitError(f"This needs a model from jitkit.load, not a {type(module).__name__}.")
    return state


def format_of(module: nn.Module) -> Format | None:
    state = find_state(module)
    return FORMATS[state.format] if state else None


def metadata_of(module: nn.Module) -> ModelMetadata:
    state = find_state(module)
    return state.metadata if state else ModelMetadata()


def name_of(module: nn.Module) -> str:
    """What messages call this module."""
    state = find_state(module)
    return state.path.name if state else "the model"
