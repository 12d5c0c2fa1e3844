"""Attributes and static inputs. Exporters write a scalar or a vector of one value, whatever the specification says."""

from collections.abc import Sequence
from typing import Any

Ints = Sequence[int] | None
Floats = Sequence[float] | None


def only(value: Any) -> Any:
    """The single number in a static input."""
    while isinstance(value, list | tuple):
        (value,) = value
    return value


def listed(value: Any) -> list[Any]:
    """The numbers in a static input, none if it is omitted."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
