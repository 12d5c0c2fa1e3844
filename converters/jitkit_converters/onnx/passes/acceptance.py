"""Whether an operator's function implements all that a node asks of it."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from torch import Tensor

from jitkit_converters.onnx.ops.registry import Operator

FILLED_IN = frozenset({"num_results", "training", "device", "carry"})
"""Keywords that the lowering gives, and that no file can."""


@dataclass(frozen=True)
class Interface:
    """What a function's signature says."""

    required_inputs: int
    most_inputs: float
    keywords: Mapping[str, Any]
    """The annotation of each."""
    required_keywords: frozenset[str]
    gives_one_tensor: bool


@cache
def interface(function: Callable[..., Any]) -> Interface:
    signature = inspect.signature(function, eval_str=True)
    parameters = signature.parameters.values()
    inputs = [item for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    keywords = [item for item in parameters if item.kind == item.KEYWORD_ONLY]
    return Interface(
        required_inputs=sum(item.default is item.empty for item in inputs),
        most_inputs=float("inf") if any(item.kind == item.VAR_POSITIONAL for item in parameters) else len(inputs),
        keywords={item.name: item.annotation for item in keywords},
        required_keywords=frozenset(item.name for item in keywords if item.default is item.empty) - FILLED_IN,
        gives_one_tensor=signature.return_annotation is Tensor,
    )


def objection(operator: Operator, input_count: int, attributes: dict[str, Any]) -> str | None:
    """What the operator does not implement about a node, as words that follow its name."""
    takes = interface(operator.function)
    if not takes.required_inputs <= input_count <= takes.most_inputs:
        return f"with {input_count} inputs"
    if absent := takes.required_keywords - attributes.keys():
        return f"without the attribute {min(absent)!r}"
    for name, value in attributes.items():
        if name not in takes.keywords or name in FILLED_IN:
            return f"with the attribute {name!r}"
        if not _allows(takes.keywords[name], value):
            return f"with {name}={value!r}"
    problem = operator.check(attributes) if operator.check else None
    return f"({problem})" if problem else None


def _allows(annotation: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return not isinstance(value, Tensor) and value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_allows(argument, value) for argument in arguments if argument is not types.NoneType)
    if arguments and isinstance(value, list):
        return all(_allows(arguments[0], item) for item in value)
    return True
