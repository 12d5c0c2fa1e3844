"""The table of ONNX operators: plain functions, with inputs positional and attributes as keywords."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """One version of an operator.

    An omitted optional input arrives as None, a sequence as a list. Attributes arrive as int, float, str, Tensor
    or lists of those. A node is refused at load if it has an attribute that the function does not take, or a value
    outside that keyword's `Literal` annotation. Four keyword names are no attributes, and are filled in where a
    function has them: `num_results` (how many outputs the node has), `training` (the module's mode), `device`
    (where the module is) and `carry` (whether the first result, integers by the specification, may be a float
    tensor of whole numbers, which can carry a gradient). Several results are a tuple, which may be longer than the
    node asks for.
    """

    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    weights: tuple[int, ...] = ()
    """Inputs at which a stored float tensor is a weight. Elementwise arithmetic is judged by its context instead."""
    statistics: tuple[int, ...] = ()
    """Inputs at which a stored tensor is a buffer that the function updates in training."""
    static: tuple[int, ...] = ()
    """Inputs that arrive as `Tensor.tolist()` gives them (shapes, axes, scales); their ints may be symbolic."""
    scalars: tuple[int, ...] = ()
    """Inputs that may arrive as a Python number in place of a constant of rank 0, which selects a faster kernel."""
    learned: tuple[str, ...] = ()
    """Attributes, lists of floats in the file, that are weights. They arrive as vectors."""
    check: Callable[[dict[str, Any]], str | None] | None = None
    """Given a node's attributes, says what is not implemented about them, where `Literal` cannot."""


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def op(name: str, *, since: int, domain: str = "", **roles: Any) -> Callable[[_Function], _Function]:
    """Register a function for `name` from opset `since` until the next registered version."""

    def register(function: _Function) -> _Function:
        versions = OPERATORS.setdefault((domain, name), {})
        if since in versions:
            raise ValueError(f"{name} is registered twice for opset {since}")
        versions[since] = Operator(domain, name, since, function, **roles)
        return function

    return register


def attributes_of(source: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Declare that a function hands its `**` keywords on to `source`, and so takes the same attributes."""

    def declare(function: _Function) -> _Function:
        signature = inspect.signature(function)
        own = [item for item in signature.parameters.values() if item.kind != item.VAR_KEYWORD]
        keywords = (item for item in inspect.signature(source).parameters.values() if item.kind == item.KEYWORD_ONLY)
        more = [item for item in keywords if item.name not in signature.parameters]
        function.__signature__ = signature.replace(parameters=own + more)  # type: ignore[attr-defined]
        return function

    return declare


def find(domain: str, name: str, opset: int) -> Operator | None:
    """The version of an operator that a file of this opset means."""
    versions = OPERATORS.get((domain, name), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]
