"""In TorchScript a dtype, a layout and a memory format are integers."""

import torch

DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    8: torch.complex32,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    25: torch.float8_e5m2fnuz,
    26: torch.float8_e4m3fnuz,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
HALVES = (torch.float16, torch.bfloat16)
LAYOUTS = {torch.strided: 0, torch.sparse_coo: 1, torch.sparse_csr: 2}
MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


def dtype_of(code: int | torch.dtype | None) -> torch.dtype | None:
    """A caller from Python may pass a real dtype where the code expects its number."""
    return DTYPES[code] if isinstance(code, int) else code
