"""IDX, the format of MNIST and its relatives."""

from __future__ import annotations

import re
import struct
from pathlib import Path

import numpy as np

from jitkit.data.streams import opened, read_values

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAGIC = re.compile(b"\0\0[%b][\1-\4]" % bytes(_DTYPES))
"""Two zeros, the dtype, and the number of axes."""


def axes_of(path: Path) -> int:
    with opened(path) as stream:
        return int(stream.read(4)[3])


def read_idx(path: Path) -> np.ndarray:
    with opened(path) as stream:
        magic = stream.read(4)
        sizes = stream.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise EOFError
        shape = struct.unpack(f">{magic[3]}I", sizes)
        return read_values(stream, shape, np.dtype(_DTYPES[magic[2]]), str(path), path.stat().st_size)
