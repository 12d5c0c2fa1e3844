"""Files of named tensors with no model: safetensors, and what `torch.save` makes of a state dict."""

from __future__ import annotations

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Format

_PRODUCER = {"format": "pt", "producer": "jitkit"}
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights", "params")


class Safetensors(Format):
    name = runtime = "safetensors"
    suffixes = (".safetensors",)
    readable = holds_code = False


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The state dict, with its parameters as such and without any extra state."""
    return _named_tensors(module.state_dict(keep_vars=True))


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """All parameters and buffers, a tied one under each of its names."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def write(tensors: Mapping[str, Tensor], path: Path, metadata: str | None) -> None:
    # safetensors refuses tensors that share memory, so tied weights are stored once under each name.
    seen: set[int] = set()
    apart = {}
    for name, tensor in tensors.items():
        if tensor.is_meta or tensor.layout != torch.strided:
            raise JitkitError(f"Cannot write {path.name}: {name} is sparse or has no data. Make it a plain tensor.")
        tensor = tensor.detach().cpu().contiguous()
        apart[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(apart, path, _PRODUCER | ({} if metadata is None else {"jitkit": metadata}))
    except safetensors.SafetensorError as error:
        raise JitkitError(f"Cannot write {path.name}: {error}. An existing file is left as it was.") from error
    except KeyError as error:
        raise JitkitError(f"Cannot write {path.name}: safetensors has no type {error}. Save it as .pt2.") from error
    path.chmod(mode)  # safetensors makes a file that only its owner can read.


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and not any(head[5:8])


def read_weights(path: Path) -> dict[str, Tensor] | None:
    """The tensors of a safetensors file or of a state dict; None for any other file."""
    with path.open("rb") as file:
        head = file.read(9)
    if is_safetensors(head):
        return read_safetensors(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return read_state_dict(path) if head.startswith(b"\x80") else None
    return read_state_dict(path) if "data.pkl" in names and "constants.pkl" not in names else None


def header(path: Path) -> dict[str, str]:
    """The metadata of a safetensors file, or nothing if it is none."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def written_by_jitkit(path: Path) -> bool:
    return _PRODUCER.items() <= header(path).items()


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise JitkitError(f"{path} is a truncated or damaged safetensors file ({error}). Fetch it again.") from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Also from a training checkpoint that holds one under a usual key. Nothing in the file is run."""
    try:
        _check_checksums(path)
        with warnings.catch_warnings(action="ignore"):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            raise JitkitError(
                f"{path} has the format of torch 1.5 and before, which this torch opens only by running its code.\n"
                "If you trust it, load it with torch.load(path, weights_only=False) and save it again."
            ) from error
        raise JitkitError(
            f"{path} is no plain state dict: it holds other objects, and opening those can run any code.\n"
            "If you trust it, load it with torch.load and save module.state_dict() alone."
        ) from error
    except Exception as error:  # torch raises many unrelated types on damaged input.
        raise JitkitError(f"{path} is truncated, damaged or no file of weights. Copy or download it again.") from error
    candidates = [stored.get(key) for key in _CHECKPOINT_KEYS] if isinstance(stored, Mapping) else []
    for candidate in (*candidates, stored):
        if tensors := _named_tensors(candidate):
            return tensors
    raise JitkitError(f"{path} holds no tensors with names. Save the weights with torch.save(module.state_dict()).")


def _check_checksums(path: Path) -> None:
    """torch's loader checks none, and zipfile does when an entry is read to its end. Some writers leave them zero."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return
    with zipfile.ZipFile(path) as archive:
        for info in (info for info in archive.infolist() if info.CRC):
            with archive.open(info) as entry:
                while entry.read(1 << 24):
                    pass


def _named_tensors(stored: Any) -> dict[str, Tensor]:
    items = stored.items() if isinstance(stored, Mapping) else ()
    return {name: value for name, value in items if isinstance(name, str) and isinstance(value, Tensor)}
