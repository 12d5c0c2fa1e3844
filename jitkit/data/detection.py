"""What kind of data a file holds, told by its content."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from jitkit.data import idx, npz, pictures
from jitkit.data.csv.rows import is_text
from jitkit.data.folders import has_image_suffix
from jitkit.data.streams import first_bytes
from jitkit_converters.errors import JitkitError

READABLE = "jitkit reads IDX, .npz, .npy and CSV files, and folders of images by class."

_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data itself. Fetch that with git lfs pull.",
    b"<!doctype html": "is a web page, not data. Download the raw file instead of the page that shows it.",
    b"<html": "is a web page, not data. Download the raw file instead of the page that shows it.",
    b"\x89hdf": "is an HDF5 file. Save its arrays with numpy.savez(path, x_train=..., y_train=...).",
    b"matlab": "is a MATLAB file. Save its arrays with numpy.savez(path, x_train=..., y_train=...).",
    b"par1": "is a Parquet file. Save it as CSV, or its images in a folder for each class.",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet or another Office file. Save it as CSV.",
    b"\x80": "is a pickle, which could run code. Save its arrays with numpy.savez(path, x_train=..., y_train=...).",
}


def kind_of(path: Path) -> Literal["arrays", "table", "picture"]:
    start = first_bytes(path)
    if not start:
        raise JitkitError(f"{path} is empty. Download or save it again.")
    if idx.is_idx(start) or npz.is_npy(start) or npz.is_zip(start):
        return "arrays"
    for magic, explanation in _FOREIGN.items():
        if start.lstrip().lower().startswith(magic):
            raise JitkitError(f"{path} {explanation}")
    if start[257:262] == b"ustar":
        raise JitkitError(f"{path} is a tar archive. Unpack it and pass the folder.")
    if has_image_suffix(path.name) or pictures.is_picture(str(path)):
        return "picture"
    if is_text(start):
        return "table"
    raise JitkitError(f"{path} is damaged, or of a kind that jitkit does not know. {READABLE}")
