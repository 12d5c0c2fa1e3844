"""What every reader gives: a module, its signature, its findings and its source file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

Axis = int | str | None
"""The size of an axis, its name if it is free, or None if it is free and unnamed."""


@dataclass(frozen=True)
class Finding:
    """Something that was repaired, or could not be. The code is stable; the message says what to do."""

    code: str
    message: str


@dataclass(frozen=True)
class ValueSpec:
    """One input or output, as far as the file tells: None stands for what it does not say."""

    name: str
    dtype: torch.dtype | None = None
    shape: tuple[Axis, ...] | None = None
    kind: Literal["tensor", "int", "float", "bool", "other"] = "tensor"
    required: bool = True


@dataclass(frozen=True)
class Signature:
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]


class SourceFile(Protocol):
    """The file that a module came from, less its weights, and where each of the module's tensors lives in it.

    A source file never changes and holds no module, so copies of a model share it. It does not go back to the disk:
    the file may have been replaced since.
    """

    @property
    def format(self) -> str:
        """A key of `formats.FORMATS`."""

    def write(self, module: nn.Module, path: Path, metadata: str | None) -> list[Finding]:
        """Write the same file with `module`'s weights, and report whatever else had to change.

        `path` lies in an empty staging folder and has the final name; side files go beside it. A module that no
        longer fits the file is refused. `metadata` replaces jitkit's own record, unless it is None.
        """

    def resize_head(self, module: nn.Module, tensors: Mapping[str, Tensor], old: int, new: int) -> Loaded:
        """Give `module`, in place, the last layer's `tensors`, which make `new` outputs in place of `old`.

        Stored shapes that repeat the number of outputs follow. The result holds the same module.
        """

    def code(self, module: nn.Module) -> str:
        """The torch code that `module` runs."""


@dataclass(frozen=True)
class Loaded:
    """A file as a module on the CPU, in eval mode, with the file's own tensor names.

    `jitkit.Model` becomes a base of the module's class and wraps its `forward`. So that class must be an ordinary
    one, which `copy.deepcopy` keeps (that of a `torch.fx.GraphModule` is not).
    """

    module: nn.Module
    signature: Signature
    source_file: SourceFile
    findings: tuple[Finding, ...] = ()
    metadata: str | None = None
    """jitkit's own record, as stored. Formats carry it and never read it."""
    example_inputs: tuple[Any, ...] | None = None
    """Inputs that the file itself holds, as a trace does."""
    fixed_batch: int | None = None
    """The batch size that the code may depend on, or None where it surely takes any. See `batch.batch_size`."""
    tolerance: float = 1e-4
    """How far a faithful copy's outputs may be off, as a share of the largest; more for float16 and int8."""
