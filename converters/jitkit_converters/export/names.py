"""Names from models as identifiers. Generated code holds a foreign name only in this form or as a quoted string."""

import builtins
import keyword
import re
from collections.abc import Callable, Iterable

_RESERVED = frozenset(
    {*keyword.kwlist, *dir(builtins), "self", "torch", "nn", "F", "math"}
    | {"ops", "inf", "nan", "annotate", "uninitialized", "fork", "CONSTANTS", "Tensor", "NoneType"}
) - {"input"}


def is_plain(name: str) -> bool:
    """Whether `name` can follow a dot and still mean itself: Python mangles `__x` and normalises other scripts."""
    return re.fullmatch(r"(?!__)[A-Za-z_]\w*", name, re.ASCII) is not None and not keyword.iskeyword(name)


def attribute(owner: str, name: str, quoted: Callable[[str], str] = ascii) -> str:
    return f"{owner}.{name}" if is_plain(name) else f"getattr({owner}, {quoted(name)})"


def identifier(name: str, fallback: str = "x") -> str:
    """The variable name that is nearest to `name`."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60] or fallback
    if plain[0].isdigit():
        plain = f"{fallback}_{plain}"
    return f"{plain}_" if plain in _RESERVED else plain


def unused(name: str, taken: Iterable[str], joiner: str = "_") -> str:
    """`name`, or failing that the first of `name_2`, `name_3`, ... that is not taken."""
    names = taken if isinstance(taken, set | frozenset | dict) else set(taken)
    candidate, number = name, 1
    while candidate in names:
        number += 1
        candidate = f"{name}{joiner}{number}"
    return candidate


def identifiers(names: Iterable[str]) -> list[str]:
    result: list[str] = []
    for name in names:
        result.append(unused(identifier(name), result))
    return result
