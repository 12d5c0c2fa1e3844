"""A loaded model's classes exist only in the process that made them, so a pickle holds its file and reads it again."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.extra_files import extra_files_of, set_extra_files
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import state_of
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import has_hooks


@dataclass(frozen=True)
class Pickled:
    path: Path
    files: dict[str, bytes]
    tensors: dict[str, Tensor]
    """As the model has them: the file may round them, and between processes these are shared."""
    frozen: frozenset[str]
    training: frozenset[str]
    metadata: ModelMetadata
    device: Any
    extra_files: dict[str, str | bytes]


def pickled(model: nn.Module) -> Pickled:
    state, parts = state_of(model), dict(model.named_modules())
    if hooked := [name for name, part in parts.items() if name and has_hooks(part)]:
        raise JitkitError(f"Cannot pickle {state.path.name}: {hooked[0]} has a hook, which would be lost. Remove it.")
    with tempfile.TemporaryDirectory() as folder:
        state.loaded.source_file.write(model, Path(folder, state.path.name), None)
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    frozen = frozenset(name for name, parameter in model.named_parameters() if not parameter.requires_grad)
    training = frozenset(name for name, part in parts.items() if part.training)
    tensors, extra = dict(model.state_dict()), dict(extra_files_of(model))
    return Pickled(state.path, files, tensors, frozen, training, state.metadata, device_of(model), extra)


def unpickled(load: Callable[[Path], nn.Module], stored: Pickled) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in stored.files.items():
            Path(folder, Path(name).name).write_bytes(data)
        model = load(Path(folder, stored.path.name))
    # `map_location` has moved the tensors, and the rest goes where they are.
    model.to(next((tensor.device for tensor in stored.tensors.values()), stored.device))
    dtypes = {tensor.dtype for tensor in stored.tensors.values() if tensor.is_floating_point()}
    if len(dtypes) == 1 and dtypes.isdisjoint(tensor.dtype for tensor in model.state_dict().values()):
        model.to(dtypes.pop())
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = stored.tensors.get(name, tensor.data)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in stored.frozen)
    for name, part in model.named_modules():
        part.training = name in stored.training
    state = state_of(model)
    state.path, state.metadata = stored.path, stored.metadata
    set_extra_files(model, stored.extra_files)
    return model


def copied(model: nn.Module, memo: dict[int, Any] | None) -> nn.Module:
    """The copy, deep if there is a `memo`, that `copy` would make if the model did not pickle in its own way."""
    twin = object.__new__(type(model))
    if memo is not None:
        memo[id(model)] = twin
    twin.__setstate__(model.__getstate__() if memo is None else copy.deepcopy(model.__getstate__(), memo))
    return twin
