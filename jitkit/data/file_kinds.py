"""What kind of data a file holds, told by its content."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from jitkit.data import pictures
from jitkit.data.arrays import idx
from jitkit.data.folders import has_image_suffix
from jitkit.data.streams import opened
from jitkit_converters.errors import JitkitError

Kind = Literal["idx", "npy", "npz", "picture", "table"]
ARRAY_KINDS = ("idx", "npy", "npz")

_UNSUPPORTED = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data itself. Fetch that with git lfs pull.",
    b"<!doctype html": "is a web page, not data. Download the raw file instead of the page that shows it.",
    b"<html": "is a web page, not data. Download the raw file instead of the page that shows it.",
    b"\x89hdf": "is an HDF5 file. Save its arrays with numpy.savez(path, x_train=..., y_train=...).",
    b"matlab": "is a MATLAB file. Save its arrays with numpy.savez(path, x_train=..., y_train=...).",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet or another Office file. Save it as CSV.",
    b"\x80": "is a pickle, which could run code. Save its arrays with numpy.savez(path, x_train=..., y_train=...).",
}


def kind_of(path: Path) -> Kind:
    """What is nothing else is a table, whose reader refuses what is not text."""
    with opened(path) as stream:
        start = stream.read(512)
    if not start:
        raise JitkitError(f"{path} is empty. Download or save it again.")
    if idx.MAGIC.match(start):
        return "idx"
    if start.startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")):
        return "npz" if start.startswith(b"PK") else "npy"
    for magic, explanation in _UNSUPPORTED.items():
        if start.lstrip().lower().startswith(magic):
            raise JitkitError(f"{path} {explanation}")
    if start[257:262] == b"ustar":
        raise JitkitError(f"{path} is a tar archive. Unpack it and pass the folder.")
    return "picture" if has_image_suffix(path.name) or pictures.is_image_file(str(path)) else "table"
