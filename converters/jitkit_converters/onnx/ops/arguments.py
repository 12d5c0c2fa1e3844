"""Static inputs, which exporters write as scalars or as vectors of one value without regard to the specification."""

from typing import Any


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
