"""Constant folding: numbers that tensor operators compute from fixed sizes and constants alone.

Traces and ONNX graphs compute a padding or a size with tensors. A tracer takes each such number for one that depends
on the input's values, and then knows no shape after it. Here it is computed for real when the code asks for it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from jitkit_converters import torch_compat
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.torch_compat import tree_flatten, tree_leaves, tree_map_only

_TO_PYTHON = {"item", "tolist", "is_nonzero", "__bool__", "__int__", "__float__", "__index__"}
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_MOST_STEPS = 200
_current: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def with_constant_folding(forward: Callable[..., Any], original: nn.Module) -> Callable[..., Any]:
    """`forward`, for the tracer's stand-in of `original`. Nothing in the state dict counts as a constant."""
    buffers = {
        f"{path}.{name}".removeprefix("."): torch_compat.own_buffers(part)[name]
        for path, part in original.named_modules()
        for name in torch_compat.non_persistent_buffers(part)
        if torch_compat.own_buffers(part).get(name) is not None
    }

    def recorded(module: nn.Module, *inputs: Any) -> Any:
        recorder, before = _Recorder(), {name: module.get_buffer(name) for name in buffers}
        for name, tensor in before.items():
            recorder.note(tensor, _Expression(None, (buffers[name], tensor, torch_compat.version_of(tensor))))
        token = _current.set(recorder)
        try:
            with recorder, torch_compat.answering_tolist(_tolist):
                result = forward(module, *inputs)
        finally:
            _current.reset(token)
        replaced = {id(tensor) for name, tensor in before.items() if module.get_buffer(name) is not tensor}
        if any(
            torch_compat.version_of(tensor) != version or id(tensor) in replaced
            for tensor, version in recorder.consulted
        ):
            raise CaptureError("it keeps state between calls. Pass the state in and out.")
        return result

    return recorded


def folded_value(tensor: Tensor) -> Tensor | None:
    """None for a tensor that is no constant."""
    recorder = _current.get()
    return None if recorder is None else recorder.value(tensor)


def _tolist(tensor: Tensor) -> Any:
    value = folded_value(tensor)
    return None if value is None else _eager(Tensor.tolist, value)


@dataclass(eq=False)
class _Expression:
    function: Callable[..., Any] | None
    arguments: Any
    """With expressions for tensors. For a constant: its value, what the tracer sees, and the latter's version."""
    position: int = 0
    """Which of the function's results is meant."""
    depth: int = 0


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.consulted: list[tuple[Tensor, int | None]] = []
        """The constants whose values have become part of the graph."""
        self._expressions = WeakIdKeyDictionary()
        self._values: dict[_Expression, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its sides, and this method with them.
            return func(*args, **(kwargs or {}))
        if not all(issubclass(each, Tensor) for each in types):
            return NotImplemented  # A stand-in for a tensor calls the function again, with the tensor.
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _TO_PYTHON and args and isinstance(args[0], Tensor) and (value := self.value(args[0])) is not None:
            return _eager(func, value)
        leaves, structure = tree_flatten((args, kwargs))
        expressions = [(self._expression(leaf) or leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        result = func(*args, **kwargs)
        if all(isinstance(each, _Expression) or _is_literal(each) for each in expressions):
            depth = 1 + max((each.depth for each in expressions if isinstance(each, _Expression)), default=0)
            for position, each in enumerate(tree_leaves(result)):
                if isinstance(each, Tensor) and not each.requires_grad and depth <= _MOST_STEPS:
                    self.note(each, _Expression(func, structure.unflatten(expressions), position, depth))
        return result

    def note(self, tensor: Tensor, expression: _Expression) -> None:
        self._expressions[tensor] = expression, torch_compat.version_of(tensor)

    def value(self, tensor: Tensor) -> Tensor | None:
        expression = self._expression(tensor)
        return None if expression is None else _eager(self._unless_random, expression)

    def _expression(self, tensor: Tensor) -> _Expression | None:
        """None also once the tensor has been written to, through any view of it."""
        is_real = type(tensor) is Tensor and not torch_compat.is_functorch_wrapped(tensor)
        if is_real and tensor not in self._expressions and not tensor.requires_grad:
            self.note(tensor, _Expression(None, (tensor, tensor, torch_compat.version_of(tensor))))
        expression, version = self._expressions.get(tensor, (None, None))
        return expression if version is not None and version == torch_compat.version_of(tensor) else None

    def _unless_random(self, expression: _Expression) -> Tensor | None:
        before, consulted = dict(self._values), len(self.consulted)
        with torch.random.fork_rng([]):
            state = torch.get_rng_state()
            value = self._computed(expression)
            if torch.equal(state, torch.get_rng_state()):
                return value
        self._values = before
        del self.consulted[consulted:]
        return None

    def _computed(self, expression: _Expression) -> Tensor:
        if expression not in self._values:
            if expression.function is None:
                self._values[expression], seen, version = expression.arguments
                self.consulted.append((seen, version))
            else:
                args, kwargs = tree_map_only(_Expression, self._computed, expression.arguments)
                self._values[expression] = tree_leaves(expression.function(*args, **kwargs))[expression.position]
        return self._values[expression].clone()


@torch_compat.eagerly()
def _eager(function: Callable[..., Any], argument: Any) -> Any:
    return function(argument)


def _is_literal(value: Any) -> bool:
    if isinstance(value, slice):
        return all(map(_is_literal, (value.start, value.stop, value.step)))
    return all(map(_is_literal, value)) if isinstance(value, torch.Size) else isinstance(value, _LITERALS)
