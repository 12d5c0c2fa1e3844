"""The bases of translated classes, and the only ways in which stored code reaches an attribute or a method.

Stored code may read what a stored class declares and nothing else, so no chain of attributes leads into Python.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jitkit_converters.torch_compat import BUFFERS, MovingModule, has_hooks, own_buffers, own_modules, own_parameters
from jitkit_converters.torchscript.ops.dtypes import CODES, DTYPES

PREFIX = "_jitkit"


class ScriptObject:
    """An instance of a stored class that is no module."""

    _jitkit_name: ClassVar[str]
    _jitkit_fields: ClassVar[dict[str, str]]
    """From the stored names of the attributes to Python's."""
    _jitkit_methods: ClassVar[dict[str, str]]

    def __init__(self, owner: ScriptModule) -> None:
        self._jitkit_owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self, "forward", *args, **kwargs)

    def __enter__(self) -> Any:
        return call(self, "__enter__")

    def __exit__(self, *_: object) -> None:
        call(self, "__exit__", None, None, None)

    def __lt__(self, other: ScriptObject) -> Any:
        return call(self, "__lt__", other)


class ScriptModule(MovingModule):
    """A stored module. Its constants and plain tensor attributes follow `.to()` as its buffers do."""

    _jitkit_name: ClassVar[str]
    _jitkit_fields: ClassVar[dict[str, str]]
    _jitkit_methods: ClassVar[dict[str, str]]

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        vars(self).update(
            training=False,
            _jitkit_device=torch.device("cpu"),
            _jitkit_dtype=CODES[dtype],
            _jitkit_constants={},
            _jitkit_parameter_lists={},
            _jitkit_output_sizes={},
        )

    _jitkit_device: torch.device
    _jitkit_dtype: int
    """With the device, what the code reads in place of the literals that a trace fixed."""
    _jitkit_constants: dict[int, Any]
    _jitkit_parameter_lists: dict[str, list[str]]
    """Lists of the module's own parameters, by name: they stay right when a parameter is replaced."""
    _jitkit_output_sizes: dict[int, int]
    """From the number of outputs in stored shapes to that of a new head."""

    def __getattr__(self, name: str) -> Any:
        names = self.__dict__.get("_jitkit_parameter_lists", {}).get(name)
        return super().__getattr__(name) if names is None else [getattr(self, each) for each in names]

    def __getstate__(self) -> dict[str, Any]:
        # State that a call left behind is part of an autograd graph, which cannot be copied.
        state: dict[str, Any] = super().__getstate__()
        state[BUFFERS] = _mapped(state[BUFFERS], _detached)
        return {**state, **{name: _mapped(state[name], _detached) for name in self._plain_fields()}}

    def _jitkit_output_size(self, stored: int) -> int:
        return self._jitkit_output_sizes.get(stored, stored)

    def _plain_fields(self) -> list[str]:
        return [name for name in self._jitkit_fields.values() if name in self.__dict__]

    def _jitkit_move(self, fn: Callable[[Tensor], Tensor]) -> None:
        probe = fn(torch.empty(0, dtype=DTYPES[self._jitkit_dtype], device=self._jitkit_device))
        self._jitkit_device, self._jitkit_dtype = probe.device, CODES[probe.dtype]

        def moved(value: Any) -> Any:
            if isinstance(value, torch.device):
                return probe.device
            return fn(value) if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) else value

        for name in (*self._plain_fields(), "_jitkit_constants"):
            self.__dict__[name] = _mapped(self.__dict__[name], moved)


class ScriptList(ScriptModule):
    """A stored `Sequential` or `ModuleList`."""

    def __len__(self) -> int:
        return len(own_modules(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(own_modules(self).values())

    def __getitem__(self, index: int | slice) -> Any:
        picked = list(self)[index]
        return nn.Sequential(*picked) if isinstance(index, slice) else picked

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, list(own_modules(self))[index], module)


class ScriptDict(ScriptModule):
    """A stored `ModuleDict`."""

    def __len__(self) -> int:
        return len(own_modules(self))

    def __iter__(self) -> Iterator[str]:
        return (name for name, own in self._jitkit_fields.items() if own in own_modules(self))

    def __getitem__(self, key: str) -> Any:
        return own_modules(self)[self._jitkit_fields[key]]

    def __setitem__(self, key: str, module: nn.Module) -> None:
        setattr(self, self._jitkit_fields[key], module)

    def keys(self) -> list[str]:
        return list(self)

    def values(self) -> list[Any]:
        return [self[key] for key in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self]


_TAKEN = {*dir(ScriptModule), *vars(nn.Module())} - {"forward", "training"}


def python_name(stored: str) -> str:
    """The stored name, unless Python or `nn.Module` has its own use for it."""
    name = stored.replace(".", "_") or "unnamed"
    if name.startswith(("__", PREFIX)):
        return "stored" + name
    return name + "_" if name in _TAKEN else name


class Member:
    """Finds a stored submodule or tensor at once, where Python would first fail and then ask `__getattr__`."""

    def __init__(self, name: str, table: str) -> None:
        self._name, self._table = name, table

    def __get__(self, holder: nn.Module, owner: type | None = None) -> Any:
        try:
            return getattr(holder, self._table)[self._name]
        except KeyError:
            raise AttributeError(self._name) from None


def attribute(holder: Any, name: str) -> Any:
    fields = getattr(type(holder), "_jitkit_fields", None)
    if fields is not None and name in fields:
        return getattr(holder, fields[name])
    if fields is None and isinstance(holder, nn.Module) and not name.startswith("_"):
        # The user has put a module of their own here.
        value = getattr(holder, name)
        if value is None or isinstance(value, Tensor | nn.Module | int | float | str):
            return value
    raise AttributeError(f"{type(holder).__name__} has no stored attribute {name!r}")


def assign(holder: Any, name: str, value: Any) -> None:
    own = getattr(type(holder), "_jitkit_fields", {}).get(name)
    if own is None or not isinstance(holder, (ScriptModule, ScriptObject)):
        raise AttributeError(f"{type(holder).__name__} has no stored attribute {name!r} to set")
    if (own in vars(holder) and type(value) in (Tensor, int)) or isinstance(holder, ScriptObject):
        vars(holder)[own] = value
    elif isinstance(value, nn.Module):
        # Before torch 1.6 packed weights were declared as tensors.
        for registry in (vars(holder), own_parameters(holder), own_buffers(holder)):
            registry.pop(own, None)
        own_modules(holder)[own] = value
    elif own in own_parameters(holder):
        own_parameters(holder)[own] = value if value is None else as_parameter(value)
    elif own in own_buffers(holder):
        own_buffers(holder)[own] = value
    else:
        vars(holder)[own] = value


def as_parameter(tensor: Tensor) -> nn.Parameter:
    if isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, requires_grad=tensor.is_floating_point() or tensor.is_complex())


def call(holder: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    own = getattr(type(holder), "_jitkit_methods", {}).get(name)
    # A trace gives a module one method for each time that it was called.
    repeat = isinstance(holder, nn.Module) and re.fullmatch(r"forward\d+", name)
    if own is None:
        if repeat and not isinstance(holder, ScriptModule):
            return holder(*args, **kwargs)
        raise AttributeError(f"{type(holder).__name__} has no stored method {name!r}")
    if not (repeat and has_hooks(holder)):
        return getattr(holder, own)(*args, **kwargs)
    vars(holder)["forward"] = getattr(holder, own)
    try:
        return holder(*args, **kwargs)
    finally:
        del vars(holder)["forward"]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and not value.is_leaf else value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value)
