"""Bytes from files that may be compressed or damaged, within limits."""

from __future__ import annotations

import bz2
import gzip
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jitkit_converters.errors import JitkitError

READABLE = "jitkit reads IDX, .npz, .npy, CSV, JSON Lines and Parquet files, and folders of images by class."
MAX_ARRAY_BYTES = 64 << 30
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 256 << 20
"""Blank images compress without bound, so the expansion limit applies only beyond this size."""

_CHUNK_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}


@contextmanager
def translate_io_errors(source: object) -> Iterator[None]:
    """Turn what the system and the decompressors raise into refusals."""
    try:
        yield
    except EOFError as error:
        raise JitkitError(f"{source} is cut short. Download or copy it again.") from error
    except MemoryError as error:
        raise JitkitError(f"{source} does not fit in memory. A folder of images can be larger: it streams.") from error
    except (OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, OSError) and error.strerror:
            raise JitkitError(f"{source} cannot be read: {error.strerror}.") from error
        raise JitkitError(f"{source} is damaged ({error}). Download or copy it again.") from error


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's content, decompressed whatever its suffix says."""
    with translate_io_errors(path), ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("rb"))
        for _ in range(2):  # Some browsers and servers gzip a gzipped file again.
            start = stream.read(8)
            stream.seek(0)
            for magic, decompressor in _DECOMPRESSORS.items():
                if start.startswith(magic):
                    stream = stack.enter_context(decompressor(stream))
        yield stream


def expansion_limit(stored: int) -> int:
    return min(MAX_ARRAY_BYTES, max(ALWAYS_ALLOWED_BYTES, stored * MAX_EXPANSION))


def read_values(stream: Any, shape: tuple[int, ...], dtype: np.dtype[Any], source: str, stored: int) -> np.ndarray:
    """The rest of `stream`, which takes `stored` bytes on disk, as an array. No second copy is made."""
    size = math.prod(shape) * dtype.itemsize
    claim = f"{source}: its header claims {' x '.join(map(str, shape)) or 1} values ({size:,} bytes)"
    if math.prod(max(axis, 1) for axis in shape) * dtype.itemsize > expansion_limit(stored):
        raise JitkitError(
            f"{claim}, more than a file of {stored:,} bytes can hold within jitkit's limits. "
            "Download it again or, if it is sound and compressed, unpack it first."
        )
    raw = np.empty(size, np.uint8)
    filled = 0
    while filled < size:
        count = stream.readinto(raw.data[filled : filled + _CHUNK_BYTES])
        if not count:
            raise JitkitError(f"{claim}, but the file holds only {filled:,}. It is cut short: download it again.")
        filled += count
    if stream.read(1):  # Reaching the end also verifies the checksum.
        raise JitkitError(f"{claim}, but the file holds more. Correct the header, so that no sample is left out.")
    values = raw.view(dtype).reshape(shape)
    return values if dtype.isnative else values.byteswap(inplace=True).view(dtype.newbyteorder())
