"""Editing the metadata of a staged model."""

from collections.abc import Mapping
from pathlib import Path

from jitkit_converters.onnx.file import protos
from jitkit_converters.onnx.writeback.edits import set_metadata


def write_extra_files(path: Path, files: Mapping[str, str | bytes | None]) -> None:
    model = protos.parse(path)
    for index, entry in reversed(list(enumerate(model.metadata_props))):
        if files.get(protos.text(entry.key), "") is None:
            del model.metadata_props[index]
    for key, value in files.items():
        if value is not None:
            set_metadata(model, key, protos.text(value))
    path.write_bytes(model.SerializeToString())
