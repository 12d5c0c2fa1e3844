"""Numbers that tensor operators compute from fixed sizes and constants alone.

Traces and ONNX graphs compute a padding or a size with tensors. A tracer takes each such number for one that depends
on the input's values, and then knows no shape after it. Here it is computed for real when the code asks for it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from jitkit_converters.export.errors import CaptureError

_QUESTIONS = {"item", "tolist", "is_nonzero", "__bool__", "__int__", "__float__", "__index__"}
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_MOST_STEPS = 200
_TRACED_TOLIST = FakeTensor.tolist
_current: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def with_known_numbers(forward: Callable[..., Any], original: nn.Module) -> Callable[..., Any]:
    """`forward`, for the tracer's stand-in of `original`. Nothing in the state dict counts as a constant."""
    buffers = {
        f"{path}.{name}".removeprefix("."): part._buffers[name]
        for path, part in original.named_modules()
        for name in part._non_persistent_buffers_set
        if part._buffers.get(name) is not None
    }

    def recorded(module: nn.Module, *inputs: Any) -> Any:
        recorder, before = _Recorder(), {name: module.get_buffer(name) for name in buffers}
        for name, tensor in before.items():
            recorder.note(tensor, _Recipe(None, (buffers[name], tensor, _version(tensor))))
        token = _current.set(recorder)
        try:
            with recorder, patch.object(FakeTensor, "tolist", _tolist):
                result = forward(module, *inputs)
        finally:
            _current.reset(token)
        replaced = {id(tensor) for name, tensor in before.items() if module.get_buffer(name) is not tensor}
        if any(_version(tensor) != version or id(tensor) in replaced for tensor, version in recorder.consulted):
            raise CaptureError("it keeps state between calls. Pass the state in and out.")
        return result

    return recorded


def is_known(tensor: Tensor) -> bool:
    recorder = _current.get()
    return recorder is not None and recorder.value(tensor) is not None


def _tolist(tensor: FakeTensor) -> Any:
    """The tracer's tensors have their own `tolist`, which no mode sees."""
    recorder = _current.get()
    value = None if recorder is None else recorder.value(tensor)
    return _TRACED_TOLIST(tensor) if value is None else _really(Tensor.tolist, value)


@dataclass(eq=False)
class _Recipe:
    function: Callable[..., Any] | None
    arguments: Any
    """With recipes in place of tensors. For a constant: its value, what the tracer sees, and the version of that."""
    position: int = 0
    """Which of the function's results is meant."""
    depth: int = 0


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.consulted: list[tuple[Tensor, int | None]] = []
        """The constants whose values have become part of the graph."""
        self._recipes = WeakIdKeyDictionary()
        self._values: dict[_Recipe, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its sides, and this method with them.
            return func(*args, **(kwargs or {}))
        if not all(issubclass(each, Tensor) for each in types):
            return NotImplemented  # A stand-in for a tensor calls the function again, with the tensor.
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _QUESTIONS and args and isinstance(args[0], Tensor) and (value := self.value(args[0])) is not None:
            return _really(func, value)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        recipes = [(self._recipe(leaf) or leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        result = func(*args, **kwargs)
        if all(isinstance(each, _Recipe) or _is_literal(each) for each in recipes):
            depth = 1 + max((each.depth for each in recipes if isinstance(each, _Recipe)), default=0)
            for position, each in enumerate(pytree.tree_leaves(result)):
                if isinstance(each, Tensor) and not each.requires_grad and depth <= _MOST_STEPS:
                    self.note(each, _Recipe(func, structure.unflatten(recipes), position, depth))
        return result

    def note(self, tensor: Tensor, recipe: _Recipe) -> None:
        self._recipes[tensor] = recipe, _version(tensor)

    def value(self, tensor: Tensor) -> Tensor | None:
        recipe = self._recipe(tensor)
        return None if recipe is None else _really(self._unless_random, recipe)

    def _recipe(self, tensor: Tensor) -> _Recipe | None:
        """None also once the tensor has been written to, through any view of it."""
        is_real = type(tensor) is Tensor and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        if is_real and tensor not in self._recipes and not tensor.requires_grad:
            self.note(tensor, _Recipe(None, (tensor, tensor, _version(tensor))))
        recipe, version = self._recipes.get(tensor, (None, None))
        return recipe if version is not None and version == _version(tensor) else None

    def _unless_random(self, recipe: _Recipe) -> Tensor | None:
        known, consulted = dict(self._values), len(self.consulted)
        with torch.random.fork_rng([]):
            state = torch.get_rng_state()
            value = self._computed(recipe)
            if torch.equal(state, torch.get_rng_state()):
                return value
        self._values = known
        del self.consulted[consulted:]
        return None

    def _computed(self, recipe: _Recipe) -> Tensor:
        if recipe not in self._values:
            if recipe.function is None:
                self._values[recipe], seen, version = recipe.arguments
                self.consulted.append((seen, version))
            else:
                args, kwargs = pytree.tree_map_only(_Recipe, self._computed, recipe.arguments)
                self._values[recipe] = pytree.tree_leaves(recipe.function(*args, **kwargs))[recipe.position]
        return self._values[recipe].clone()


def _really(function: Callable[..., Any], argument: Any) -> Any:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), temporarily_clear_interpreter_stack():
        return function(argument)


def _version(tensor: Tensor) -> int | None:
    """None for a tensor that does not count the writes to it."""
    with torch._C.DisableTorchFunction():
        return None if tensor.is_inference() else tensor._version


def _is_literal(value: Any) -> bool:
    if isinstance(value, slice):
        return all(map(_is_literal, (value.start, value.stop, value.step)))
    return all(map(_is_literal, value)) if isinstance(value, torch.Size) else isinstance(value, _LITERALS)
