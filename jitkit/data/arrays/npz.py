"""NumPy's .npy and .npz files, read with their sizes checked first and with no pickle."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jitkit.data.streams import opened, read_values, translate_io_errors
from jitkit_converters.errors import JitkitError


def read_npy(path: Path) -> np.ndarray:
    with opened(path) as stream:
        return _read_array(stream, str(path), path.stat().st_size)


def array_names(path: Path) -> list[str]:
    with _archive(path) as archive:
        members = archive.namelist()
    names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if "xl/workbook.xml" in members or "content.xml" in members:
        raise JitkitError(f"{path} is a spreadsheet. Save it as CSV.")
    if any(member.endswith("data.pkl") for member in members):
        raise JitkitError(f"{path} is a PyTorch file, not data. The model comes first, then the data.")
    if not names:
        raise JitkitError(f"{path} is a zip archive with no NumPy arrays. Unpack it and pass the folder.")
    return names


def read_member(path: Path, name: str) -> np.ndarray:
    with _archive(path) as archive, archive.open(f"{name}.npy") as stream:
        stored = min(archive.getinfo(f"{name}.npy").compress_size, path.stat().st_size)
        return _read_array(stream, f"{path} [{name}]", stored)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with translate_io_errors(path):
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except (RuntimeError, ValueError) as error:  # Encrypted entries, unknown methods, undecodable names.
            raise zipfile.BadZipFile(str(error)) from error


def _read_array(stream: Any, source: str, stored: int) -> np.ndarray:
    shape, fortran_order, dtype = _read_header(stream, source)
    if dtype.hasobject:
        raise JitkitError(
            f"{source} holds pickled Python objects, which could run code. "
            "Save it again as numbers or text, for example with array.astype(str)."
        )
    if dtype.kind not in "buifUS" or not dtype.itemsize or min(shape, default=0) < 0 or len(shape) > 8:
        raise JitkitError(f"{source} holds {dtype} values of shape {shape}, which are neither numbers nor text.")
    values = read_values(stream, shape[::-1] if fortran_order else shape, dtype, source, stored)
    if dtype.kind == "U" and values.size and values.reshape(-1).view(np.uint32).max() > 0x10FFFF:
        raise JitkitError(f"{source} holds damaged text. Save it again.")
    return values.T if fortran_order else values


def _read_header(stream: Any, source: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of files from Python 2, and reads them.
            major, _ = npy.read_magic(stream)
            return npy.read_array_header_1_0(stream) if major == 1 else npy.read_array_header_2_0(stream)
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, TokenError) as error:
        raise JitkitError(f"{source} has a damaged NumPy header. Save or download it again.") from error
