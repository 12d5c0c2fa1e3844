"""What jitkit knows about a loaded module, kept apart from the attributes that the file itself defines."""

from __future__ import annotations

import copy
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit_converters.errors import JitkitError
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import Finding, Format, Loaded
from jitkit_converters.torch_compat import tree_map_only

ATTRIBUTE = "_jitkit"
_METADATA = "_jitkit_metadata"
STREAMS = "_jitkit_streams"
"""The attribute with the states of a batch's rows, where the file's own state has room for one."""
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
    """How the latest batch of another size than `loaded.fixed_batch` ran; None until one has."""
    batch_methods: dict[Hashable, BatchMethod] = field(default_factory=dict)
    """The same for each kind of inputs that has been checked."""
    real_tensors: dict[str, Tensor] = field(default_factory=dict)
    """Until then, the module's tensors: the first call may come from a tracer, which swaps them for fakes."""
    state_names: tuple[str, ...] | None = None
    """The buffers and attributes that a call in eval mode writes to; None until one has shown that."""
    carried: bool | None = None
    """Set within `isolation.state_kept`."""
    seen_inputs: tuple[Any, ...] | None = None
    """A batch that training saw, on which saving verifies the file."""
    lock: threading.RLock = field(default_factory=threading.RLock, init=False, repr=False, compare=False)
    """Held by probes, which roll the module back, and by calls that move its state."""

    @property
    def format(self) -> str:
        return self.loaded.source_file.format

    @property
    def runs_whole_batches(self) -> bool:
        return self.loaded.fixed_batch is None or self.batch_method in ("free", "repaired")

    @property
    def is_pure(self) -> bool:
        """Whether a call is known to keep no state and to take no gradients itself."""
        return not self.loaded.needs_grad and (not self.loaded.may_keep_state or self.state_names == ())

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelState:
        loaded = replace(self.loaded, module=copy.deepcopy(self.loaded.module, memo))
        tensors = copy.deepcopy(self.real_tensors, memo)
        return replace(self, loaded=loaded, real_tensors=tensors, batch_methods=dict(self.batch_methods), carried=None)


def find_state(module: nn.Module) -> ModelState | None:
    """None for a module that `jitkit.load` did not make."""
    state: ModelState | None = vars(module).get(ATTRIBUTE)
    return state


def state_of(module: nn.Module) -> ModelState:
    state = find_state(module)
    if state is None:
        raise JitkitError(f"This needs a model from jitkit.load, not a {type(module).__name__}.")
    return state


def remember_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Keep a small batch of real inputs, for saving to verify with. It goes into no file."""
    if state := find_state(module):
        state.seen_inputs = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), tuple(inputs))


def format_of(module: nn.Module) -> Format | None:
    state = find_state(module)
    return FORMATS[state.format] if state else None


def metadata_of(module: nn.Module) -> ModelMetadata:
    state = find_state(module)
    return state.metadata if state else vars(module).get(_METADATA) or ModelMetadata()


def set_metadata(module: nn.Module, metadata: ModelMetadata) -> None:
    if state := find_state(module):
        state.metadata = metadata
    else:
        vars(module)[_METADATA] = metadata


def name_of(module: nn.Module) -> str:
    """What messages call this module."""
    state = find_state(module)
    return state.path.name if state else "the model"
