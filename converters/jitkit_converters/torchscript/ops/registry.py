"""The table of the operators that jitkit implements itself."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Implementation = Callable[..., Any]
F = TypeVar("F", bound=Implementation)

_table: dict[str, dict[int, Implementation]] = defaultdict(dict)


def builtin(*operators: str, until: int = sys.maxsize) -> Callable[[F], F]:
    """Implement `operators` for archives up to version `until`. A name without a namespace is one of aten."""

    def register(function: F) -> F:
        for operator in operators:
            versions = _table[operator if "::" in operator else f"aten::{operator}"]
            if until in versions:
                raise ValueError(f"{operator} is implemented twice")
            versions[until] = function
        return function

    return register


def builtins(implementations: Mapping[str, Implementation]) -> None:
    for operator, function in implementations.items():
        builtin(operator)(function)


def find_builtin(operator: str, version: int) -> Implementation | None:
    versions = _table.get(operator, {})
    return next((versions[until] for until in sorted(versions) if version <= until), None)
