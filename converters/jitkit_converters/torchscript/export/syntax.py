"""Values and types in the subset of Python that TorchScript archives store."""

import math
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.names import is_plain
from jitkit_converters.torchscript.ops.dtypes import CODES, LAYOUTS, MEMORY_FORMATS

NUMBERS: dict[Any, int] = {**CODES, **LAYOUTS, **{each: code for code, each in enumerate(MEMORY_FORMATS)}}


def quoted(text: str) -> str:
    """A string literal that TorchScript's lexer and Python's read alike."""
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise CaptureError(f"the name {text!a} is no valid Unicode.")
    escaped = (f"\\{ord(c):03o}" if c < " " or c == "\x7f" else "\\" + c if c in '"\\' else c for c in text)
    return f'"{"".join(escaped)}"'


def declaration(name: str, kind: str) -> str:
    return f"{name} : {kind}" if is_plain(name) else f"__annotations__[{quoted(name)}] = {kind}"


def literal(item: Any) -> str:
    if isinstance(item, str):
        return quoted(item)
    if isinstance(item, float) and not math.isfinite(item):
        return "nan" if math.isnan(item) else "inf" if item > 0 else "-inf"
    if item is None or isinstance(item, bool | int | float):
        return repr(item)
    if item in NUMBERS:
        return str(NUMBERS[item])
    raise CaptureError(f"TorchScript cannot express {item!r}. Convert it to .pt2 or .py instead.")


def type_of(item: Any) -> str:
    if isinstance(item, tuple):
        return f"Tuple[{', '.join(map(type_of, item)) or '()'}]"
    if isinstance(item, list):
        return f"List[{_common_type(item)}]"
    if isinstance(item, dict):
        return f"Dict[{_common_type(list(item))}, {_common_type(list(item.values()))}]"
    for name, kinds in _TYPES.items():
        if isinstance(item, kinds):
            return name
    raise CaptureError(f"TorchScript has no type for a {type(item).__name__}.")


_TYPES: dict[str, Any] = {
    "Tensor": Tensor,
    "bool": bool | torch.SymBool,
    "int": int | torch.SymInt,
    "float": float | torch.SymFloat,
    "str": str,
    "NoneType": type(None),
}


def _common_type(items: list[Any]) -> str:
    kinds = {type_of(item) for item in items} or {"Tensor"}
    present = kinds - {"NoneType"} or {"Tensor"}
    if len(present) > 1:
        raise CaptureError(
            f"TorchScript has no list or dict that mixes {' and '.join(sorted(present))}. "
            "Return a tuple, or convert it to another format."
        )
    return f"Optional[{present.pop()}]" if "NoneType" in kinds else present.pop()
