"""External data: weights that lie in files beside the model."""

import functools
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

import torch
from onnx import ModelProto, TensorProto
from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.file import protos, tensors
from jitkit_converters.onnx.file.protos import DamageError

MAX_OVERLAP = 64
"""How often over the tensors may cover an external data file. Layers that share weights point at the same bytes."""

_ALIGNMENT = 64
_PAGE = 2**16  # Runtimes map large tensors into memory, and Windows needs this alignment for that.


def is_external(slot: protos.Slot) -> bool:
    return isinstance(slot, TensorProto) and slot.data_location == TensorProto.EXTERNAL


def locations(model: ModelProto) -> list[str]:
    """The external data files that a model names."""
    external = [slot for slot in protos.tensor_slots(model) if is_external(slot)]
    return list(dict.fromkeys(_entries(slot).get("location", "") for slot in external))


def relocate(model: ModelProto, renamed: dict[str, str]) -> None:
    for slot in protos.tensor_slots(model):
        for entry in slot.external_data:
            if entry.key == "location":
                entry.value = renamed.get(entry.value, entry.value)


def locate(model_path: Path, location: str) -> Path:
    """The external data file that a model names, if it lies in the model's folder."""
    relative = PurePosixPath(location.replace("\\", "/"))
    outside = JitkitError(
        f"{model_path} names the side file {location!r}, which lies outside the model's folder.\n"
        "jitkit reads no such file. Save the model again with its side file beside it."
    )
    if not location or "\0" in location:
        raise DamageError("a tensor is stored in a side file that has no name")
    if relative.is_absolute() or PureWindowsPath(location).drive or ".." in Path(os.path.normpath(relative)).parts:
        raise outside
    # In a Hugging Face cache, the model and its data file are both links into one folder of blobs.
    folders = [model_path.parent.resolve(), model_path.resolve().parent]
    found = next((folder / relative for folder in folders if (folder / relative).is_file()), None)
    if found is None:
        raise JitkitError(
            f"{model_path} keeps its weights in the side file {location!r}, which is missing.\n"
            f"Put that file into {folders[0]}; it comes from wherever the model came from."
        )
    if not any(found.resolve().is_relative_to(folder) for folder in folders):
        raise outside
    return found


class Reader:
    """Reads the tensors of one model from its external data."""

    def __init__(self, model_path: Path) -> None:
        self._model_path = model_path
        self._locate = functools.cache(functools.partial(locate, model_path))
        self._bytes_read: Counter[Path] = Counter()

    def load(self, proto: TensorProto) -> Tensor:
        entries = _entries(proto)
        path = self._locate(entries.get("location", ""))
        size = tensors.byte_count(proto)
        offset, length = entries.get("offset") or "0", entries.get("length") or str(size)
        if not (offset.isdecimal() and length.isdecimal()) or int(length) != size:
            raise DamageError(f"the tensor {proto.name!r} of {size:,} bytes claims {length!r} at offset {offset!r}")
        try:
            return tensors.from_bytes(proto, self._read(path, int(offset), size))
        except OSError as error:
            raise JitkitError(f"Cannot read the side file {path}: {error.strerror}.\nCheck its permissions.") from error

    def _read(self, path: Path, offset: int, size: int) -> Tensor:
        available = path.stat().st_size
        if available < offset + size:
            raise _too_short(self._model_path, path, offset + size)
        self._bytes_read[path] += size
        if self._bytes_read[path] > MAX_OVERLAP * available:
            raise DamageError(f"its tensors claim more than {MAX_OVERLAP} times the bytes of {path.name!r}")
        data = torch.empty(size, dtype=torch.uint8)
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) != size:
                raise _too_short(self._model_path, path, offset + size)
        return data


def write(path: Path, contents: Iterable[tuple[TensorProto, Tensor]]) -> None:
    """Write one external data file, and point each proto at its part of it."""
    with path.open("wb") as file:
        for proto, tensor in contents:
            data = tensors.to_bytes(tensor, proto.data_type)
            file.write(bytes(-file.tell() % (_PAGE if data.nbytes >= 16 * _PAGE else _ALIGNMENT)))
            tensors.strip(proto)
            proto.ClearField("raw_data")
            proto.dims[:] = tensor.shape
            proto.data_location = TensorProto.EXTERNAL
            del proto.external_data[:]
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", data.nbytes)):
                proto.external_data.add(key=key, value=str(value))
            file.write(data)


def _entries(proto: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.external_data}


def _too_short(model_path: Path, path: Path, needed: int) -> JitkitError:
    with path.open("rb") as file:
        pointer = file.read(64).startswith(b"version https://git-lfs")
    problem = "is a Git LFS pointer" if pointer else "is cut short"
    return JitkitError(
        f"The side file {path} {problem}: it has {path.stat().st_size:,} bytes, and {model_path.name} needs at least "
        f"{needed:,}.\n" + ("Fetch it with: git lfs pull" if pointer else "Download or copy it again.")
    )
