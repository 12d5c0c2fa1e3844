"""`load`, and the `Model` that it gives."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from jitkit.core.devices import resolve_device
from jitkit.core.extra_files import extra_files_of, set_extra_files
from jitkit.core.locations import Location, local_file
from jitkit.core.state import state_of
from jitkit.runtime import pickling
from jitkit.runtime.adoption import adopt, named_tensors
from jitkit.runtime.probes import probed_findings
from jitkit_converters.detection import read
from jitkit_converters.protocol import Finding, Signature
from jitkit_converters.torch_compat import exclusive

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

    @property
    def extra_files(self) -> dict[str, str | bytes]:
        """An archive's extra files, or ONNX's metadata: text where it is UTF-8, else bytes. Edits are saved."""
        return extra_files_of(self)

    @extra_files.setter
    def extra_files(self, files: Mapping[str, str | bytes]) -> None:
        set_extra_files(self, files)

    def save(self, path: str | os.PathLike[str], example_inputs: Any = None, **options: Any) -> Saved:
        """`jitkit.save` of this model. The suffix picks the format; in the file's own, only weights change."""
        from jitkit.shipping.saving import save

        return save(self, path, example_inputs, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.unpickled, (load, pickling.pickled(self))

    def __copy__(self) -> nn.Module:
        return pickling.copied(self, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return pickling.copied(self, memo)


def load(path: Location, device: str | torch.device = "cpu") -> Model:
    """Load a TorchScript, ONNX or .pt2 file, told by its content, as a trainable module in eval mode.

    `path` may also be "hf://OWNER/REPO/FILE", bytes, or a binary file.
    """
    target = resolve_device(device)
    with local_file(path) as file, exclusive():  # CPython's parser, which readers use, is not thread-safe.
        model = cast(Model, adopt(read(file), file, Model))
    if target.type != "cpu":
        model.to(target)
    state = state_of(model)
    if state.loaded.fixed_batch is not None:
        state.real_tensors = dict(named_tensors(model))
    return model


def findings_of(model: nn.Module) -> list[Finding]:
    state = state_of(model)
    return [*state.loaded.findings, *state.findings, *probed_findings(model)]
