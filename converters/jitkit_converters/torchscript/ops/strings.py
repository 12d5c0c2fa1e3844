"""TorchScript's strings are UTF-8 bytes: lengths and positions count bytes, and only ASCII has letters and cases.

They are held as Python's own. A byte that was cut from its character is a surrogate, as with "surrogateescape".
"""

import re
from typing import Any

from jitkit_converters.torchscript.ops.registry import Implementation, builtin

_PRIVATE_USE = 0xF700
_TO_PRIVATE = {byte: _PRIVATE_USE + byte for byte in range(128, 256)}
_FROM_PRIVATE = {code: byte for byte, code in _TO_PRIVATE.items()}


def _spread(value: Any) -> Any:
    """One character, which is no letter, for each byte."""
    if type(value) is list:
        return [_spread(item) for item in value]
    return _encoded(value).decode("latin-1").translate(_TO_PRIVATE) if type(value) is str else value


def _gathered(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_gathered, value))
    return _decoded(value.translate(_FROM_PRIVATE).encode("latin-1")) if type(value) is str else value


def _encoded(text: str) -> bytes:
    return str.encode(text, "utf-8", "surrogateescape")


def _decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def bytewise(function: Implementation) -> Implementation:
    """`function` as it acts on bytes, where its first argument is a string."""

    def run(holder: Any, *args: Any, **options: Any) -> Any:
        if type(holder) is not str:
            return function(holder, *args, **options)
        return _gathered(function(_spread(holder), *map(_spread, args), **options))

    return run


def whole(text: str) -> str:
    """Bytes that have come together again, as their characters."""
    return text if text.isascii() else _decoded(_encoded(text))


def unescaped(literal: str) -> str:
    """Old files spell a character's bytes as octal escapes, each of which Python reads as a character."""
    if literal.isascii() or re.search(r"[^\x00-\xff]", literal):
        return literal
    text = _decoded(literal.encode("latin-1"))
    return literal if re.search("[\udc80-\udcff]", text) else text


@builtin("__getitem__", "prim::StringIndex")
def item(holder: Any, index: Any) -> Any:
    return _gathered(_spread(holder)[index]) if type(holder) is str else holder[index]


builtin("ord")(lambda text: ord(_encoded(text)))
builtin("chr")(lambda code: _decoded(bytes([code])) if 128 <= code < 256 else chr(code))
