"""What every format does, and what every reader gives: a module, its signature, its findings and its source file."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

Axis = int | str | None
"""The size of an axis, its name if it is free, or None if it is free and unnamed."""

HELD_NORMAL, HELD_UNIFORM = 0.625, 0.3125
"""What a standard normal and a uniform draw give while noise is held, in torch and in a format's runtime alike."""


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
    classes: tuple[str, ...] = ()
    """The labels that the graph itself gives to its scores, as scikit-learn's exports do."""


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
    extra_files: Mapping[str, str | bytes] = field(default_factory=dict)
    """The file's own notes, such as an archive's extra files, without jitkit's record. See `text_or_bytes`."""
    enforces_shapes: bool = True
    """Whether the file's own runtime refuses any other size than `fixed_batch`. If not, its answers there count."""
    may_keep_state: bool = False
    """Whether a call may write to buffers or attributes, other than BatchNorm's statistics."""
    needs_grad: Literal["mode", "inputs"] | None = None
    """For code that takes gradients itself: it needs grad mode, or also inputs that require a gradient."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a tensor that an exporter named, such as `onnx::MatMul_787`, its name after its layer."""


@dataclass(frozen=True)
class TensorSummary:
    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    alias: str | None = None


@dataclass(frozen=True)
class NodeSummary:
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Description:
    """What is in a file, told without running it. Its names are the file's own, so they may hold control characters."""

    producer: str
    versions: Mapping[str, Any]
    signature: Signature
    operators: Mapping[str, int]
    """How often each occurs, the commonest first."""
    tensors: tuple[TensorSummary, ...]
    nodes: tuple[NodeSummary, ...] = ()
    methods: tuple[str, ...] = ()
    extra_files: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportOptions:
    metadata: str | None = None
    opset: int | None = None
    keep_names: bool = True
    """False where the tensors' names are an exporter's, such as `onnx::Conv_12`, and may be tidied."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """For the file's users, in a format that has a place for them."""


@dataclass(frozen=True)
class Precision:
    dtype: str
    batches: Sequence[Sequence[Any]] = ()
    """Real inputs, on which the ranges of values are measured."""
    keep_float: Sequence[str] = ()
    """Patterns for the names of layers that stay in float32."""


@dataclass(frozen=True)
class ImageSteps:
    """From uint8 RGB images, [N, height, width, 3], to a model's first input. The fields are in the steps' order."""

    transpose: bool
    invert: bool
    rule: str
    resized: tuple[int, int]
    """An image is squashed to this, or keeps its proportions and just covers it ("crop") or fits in ("letterbox")."""
    interpolation: str
    size: tuple[int, int] | None
    """It is then cropped or padded to this. With None, it keeps its own size throughout."""
    fill: float
    centered: bool
    grey: tuple[float, float, float] | None
    bgr: bool
    mean: tuple[float, ...]
    """Of pixels in 0..255."""
    std: tuple[float, ...]
    channels_last: bool
    reshape: tuple[int, ...] | None


class Format(Protocol):
    """A kind of model file. A subclass overrides what it can do, and imports its libraries only in those methods."""

    name: str
    suffixes: tuple[str, ...]
    runtime: str
    """What `open_runtime` runs a file in."""
    magic: tuple[bytes, ...] = ()
    """Its files are recognised by starting with one of these,"""
    archive_entries: tuple[str, ...] = ()
    """or as zip archives with an entry that matches one of these patterns below their top folder,"""
    first_bytes: bytes = b""
    """or, when they are nothing else that is known, by a first byte among these."""
    readable: bool = True
    holds_code: bool = True
    declares_shapes: bool = True
    names_values: bool = False
    """Whether it is a graph of named values and not a tree of modules; it then has `intermediates`."""
    has_sessions: bool = False
    """Whether `runtime` is independent of torch and safe for any file; it then has `open_session`."""
    keeps_state: bool = True
    """Whether its files can keep anything between calls. If not, state is converted to inputs and outputs."""
    opsets: range = range(0)
    dtypes: tuple[str, ...] = ()
    """Those that `change_dtype` writes. With any, it also has `sensitive_layers` and `embed_preprocessing`."""
    packages: tuple[str, ...] = ()
    """The distributions whose versions matter to it."""

    def read(self, path: Path) -> Loaded:
        raise self._lacking()

    def describe(self, path: Path) -> Description:
        """Also of a file that `read` refuses as unsupported."""
        raise self._lacking()

    def read_tensors(self, path: Path) -> dict[str, Tensor]:
        return dict(self.read(path).module.state_dict())

    def export(self, capture: Any, path: Path, options: ExportOptions) -> list[Finding]:
        """Write a new file from an `export.program.Capture`, into an empty staging folder."""
        raise self._lacking()

    def write_free_batch(self, loaded: Loaded, path: Path, metadata: str | None) -> list[Finding]:
        """As `SourceFile.write`, with the batch axis made free in the stored code. The caller verifies the result."""
        raise self._lacking()

    def write_with_head(self, loaded: Loaded, head: Any, path: Path) -> None:
        """As `SourceFile.write`, with a `PooledHead` whose scores become the first output."""
        raise self._lacking()

    def write_resized(self, loaded: Loaded, tensors: Mapping[str, Tensor], changes: Any, path: Path) -> None:
        """As `SourceFile.write`, with a detector's new class `tensors` and its `SizeChanges`. Uses up the module."""
        raise self._lacking()

    def change_dtype(self, source: Path, path: Path, precision: Precision, metadata: str | None) -> list[Finding]:
        """Write `source` again. That is a file that jitkit has saved, in a scratch folder."""
        raise self._lacking()

    def sensitive_layers(self, source: Path, precision: Precision) -> dict[str, float]:
        """For each layer, the squared error of the outputs if it alone has the dtype."""
        raise self._lacking()

    def embed_preprocessing(self, source: Path, path: Path, steps: ImageSteps, metadata: str | None) -> None:
        raise self._lacking()

    def holds_extra_file(self, name: str, content: str | bytes) -> bool:
        return False

    def write_extra_files(self, path: Path, files: Mapping[str, str | bytes | None]) -> None:
        """Add these to a staged file, or replace them. None removes one."""
        raise self._lacking()

    def side_files(self, path: Path) -> tuple[str, ...]:
        """The files that hold its weights, as it names them from its own folder."""
        return ()

    def stored_modes(self, loaded: Loaded) -> dict[str, bool]:
        """Whether each submodule, by its name, was saved in training mode."""
        return {}

    def check_target(self, path: Path, loaded: Loaded | None, source: Path | None) -> None:
        """Refuse a name that promises what cannot be written. The model may be `loaded` from `source`."""
        return

    def weights_file(self, path: Path) -> Path | None:
        """Where `export` puts the weights, if under a name of their own."""
        return None

    def publish(self, staged: Path, target: Path) -> None:
        rename_all(staged, target)

    def open_runtime(self, path: Path, hold_noise: bool = False) -> Callable[..., Any]:
        """The file as its users run it, with no repair. Only for a trusted file: this may run code in it.

        With `hold_noise`, a runtime that does not draw through torch gives `HELD_NORMAL` and `HELD_UNIFORM`.
        """
        return self.read(path).module

    def open_session(
        self, path: Path, device: torch.device | None, optimize: bool, outputs: Sequence[str], hold_noise: bool = False
    ) -> Any:
        """A callable with a `device`. `outputs` names values to give in place of the file's own outputs."""
        raise self._lacking()

    def check_runtime(self, installed: Mapping[str, str]) -> tuple[list[str], list[tuple[str, Any, str]]]:
        """The execution providers that work, and the name, status and message of each check of the installation."""
        return [], []

    def value_names(self, loaded: Loaded) -> dict[str, str]:
        """The values that the graph computes from its inputs, in order, each with the node that makes it."""
        raise self._lacking()

    def intermediates(self, loaded: Loaded, names: Sequence[str]) -> Callable[..., dict[str, Any]]:
        """A function of the model's inputs that gives these values by name."""
        raise self._lacking()

    def _lacking(self) -> NotImplementedError:
        return NotImplementedError(f"The format {self.name} does not have this.")


def text_or_bytes(content: str | bytes) -> str | bytes:
    """An extra file is text wherever it is UTF-8."""
    try:
        return content if isinstance(content, str) else content.decode()
    except UnicodeDecodeError:
        return content


def is_entry_name(name: str) -> bool:
    """Whether a file of this name stays in its folder when an archive is unpacked."""
    return name.isprintable() and "\\" not in name and not {"", ".", ".."} & set(name.split("/"))


def flushed(file: Path, like: Path | None = None) -> Path:
    """`file`, ready to be renamed: on the disk, and with the permissions of `like`."""
    with file.open("r+b") as handle:
        os.fsync(handle.fileno())
    if like is not None:
        shutil.copymode(like, file)
    return file


def rename_all(staged: Path, target: Path) -> None:
    """Move a staged file to the target, after the side files in its folder."""
    for written in (*(side for side in staged.parent.iterdir() if side != staged), staged):
        os.replace(written, target.parent / written.name)
