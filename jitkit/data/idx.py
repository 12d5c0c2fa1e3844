"""IDX, the format of MNIST and its relatives."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np

from jitkit.data.streams import opened, read_values
from jitkit_converters.errors import JitkitError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 4


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _DTYPES and 1 <= start[3] <= _MAX_AXES


def read_idx(path: Path) -> np.ndarray:
    with opened(path) as stream:
        magic = stream.read(4)
        if not is_idx(magic):
            raise JitkitError(f"{path} does not start as an IDX file does. Download it again.")
        sizes = stream.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise EOFError
        shape = struct.unpack(f">{magic[3]}I", sizes)
        return read_values(stream, shape, np.dtype(_DTYPES[magic[2]]), str(path), path.stat().st_size)
