"""Lists, dicts, strings and the rest of the language. Many of the names are also operators on tensors."""

import builtins as python
import operator
import re
import warnings
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.errors import printable
from jitkit_converters.torchscript.ops.numbers import Number, as_tensor
from jitkit_converters.torchscript.ops.registry import Implementation, builtin, builtins
from jitkit_converters.torchscript.ops.strings import bytewise
from jitkit_converters.torchscript.ops.strings import item as item_of

aten = torch.ops.aten
_WHOLE: tuple[Any, ...] = (0, None, None, 1)
_ALL, _PLAIN_BOUNDS = slice(None), {int, type(None)}

ERRORS = {
    f"builtins.{error.__name__}": error
    for error in (AssertionError, IndexError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError)
}


def _method(name: str, *types: type) -> Implementation:
    def run(holder: Any, *args: Any) -> Any:
        # The check keeps stored code from calling the method of the same name on anything else.
        if not isinstance(holder, types):
            raise TypeError(f"TorchScript has no {name} of a {type(holder).__name__}")
        return getattr(holder, name)(*args)

    return run


def _tensor_or(name: str, otherwise: Implementation) -> Implementation:
    on_tensors = getattr(aten, name)

    def run(holder: Any, *args: Any, **options: Any) -> Any:
        if isinstance(holder, Tensor | Number):
            return on_tensors(holder, *args, **options)
        return otherwise(holder, *args, **options)

    return run


def _search(name: str) -> Implementation:
    # In TorchScript a negative end includes its letter, so the default of -1 is the end of the string.
    search = getattr(str, name)
    return lambda text, part, start=0, end=-1: search(text, part, start, end if end >= 0 else end + 1 or None)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or bool(torch.equal(a, b) if isinstance(a, Tensor) else a == b)


def _index(holder: Any, item: Any, *span: int) -> int:
    if isinstance(holder, str):
        return int(_search("index")(holder, item, *span))
    return [_is_same(each, item) for each in holder].index(True)


def _count(holder: Any, item: Any, *span: int) -> int:
    if isinstance(holder, str):
        return int(_search("count")(holder, item, *span))
    return sum(_is_same(each, item) for each in holder)


_STRING_METHODS = (
    "capitalize center expandtabs isalnum isalpha isdecimal isdigit isidentifier islower isnumeric "
    "isprintable isspace istitle isupper join ljust lower lstrip partition replace rjust rpartition rsplit rstrip "
    "splitlines strip swapcase title upper zfill"
)
builtins({name: bytewise(_method(name, str)) for name in _STRING_METHODS.split()})
builtins({name: bytewise(_search(name)) for name in ("endswith", "find", "rfind", "rindex", "startswith")})
builtins({name: _method(name, list) for name in ("extend", "insert", "reverse")})
builtins({name: _method(name, dict) for name in ("get", "setdefault", "update")})
builtins({name: _method(name, list, dict) for name in ("clear", "pop")})
builtins({name: getattr(python, name) for name in ("bin", "dict", "hex", "oct", "sorted")})
builtins(
    {
        "all": _tensor_or("all", all),
        "any": _tensor_or("any", any),
        "sum": _tensor_or("sum", sum),
        "copy": _tensor_or("copy", _method("copy", list, dict)),
        "index": _tensor_or("index", bytewise(_index)),
        "sort": _tensor_or("sort", lambda items, reverse=False: list.sort(items, reverse=reverse)),
        "split": _tensor_or("split", bytewise(_method("split", str))),
        "values": _tensor_or("values", lambda mapping: list(dict.values(mapping))),
        "keys": lambda mapping: list(dict.keys(mapping)),
        "items": lambda mapping: list(dict.items(mapping)),
        "count": bytewise(_count),
        "list": bytewise(list),
        "remove": lambda items, item: list.__delitem__(items, _index(items, item)),
        "hash": hash,
        "__contains__": operator.contains,
        "Delete": operator.delitem,
        "__is__": operator.is_,
        "__isnot__": operator.is_not,
        "__not__": operator.not_,
        "__range_length": lambda start, stop, step: len(range(start, stop, step)),
        "__derive_index": lambda index, start, step: start + index * step,
        "prim::rangelist": lambda count: list(range(count)),
        "prim::id": lambda value: 0 if value is None else id(value),
        "prim::TupleIndex": operator.getitem,
        "prim::ModuleContainerIndex": operator.getitem,
    }
)

# `fork` and `awaitable` run their function at once, so a future is its value.
builtin("wait", "prim::awaitable_wait", "prim::awaitable_nowait", "prim::unchecked_unwrap_optional")(lambda x: x)
builtin("profiler::_record_function_enter", "profiler::_record_function_enter_new")(lambda name, args=None: name)
builtin("profiler::_record_function_exit")(lambda record: None)
builtin("profiler::_call_end_callbacks_on_jit_fut")(lambda record, future: future)


@builtin("len")
def length(holder: Any) -> Any:
    return (
        holder.shape[0] if isinstance(holder, Tensor) else bytewise(len)(holder) if type(holder) is str else len(holder)
    )


@builtin("append")
def append(items: list[Any], item: Any) -> list[Any]:
    list.append(items, item)
    return items


@builtin("_set_item")
def set_item(holder: Any, key: Any, value: Any) -> Any:
    (list if isinstance(holder, list) else dict).__setitem__(holder, key, value)
    return holder


@builtin("slice")
def slice_of(holder: Any, *args: Any, **options: Any) -> Any:
    if type(holder) is Tensor and not options and _PLAIN_BOUNDS.issuperset(map(type, args)):
        # Indexing is the same operator, without the cost of a call by schema.
        dim, start, end, step = args + _WHOLE[len(args) :]
        if start is None and end is None and step == 1:
            return holder[...]
        index: Any = slice(start, end, step)
        return holder[(*(_ALL,) * dim, index) if dim >= 0 else (..., index, *(_ALL,) * ~dim)]
    if isinstance(holder, Tensor):
        return aten.slice.Tensor(holder, *args, **options)
    start, end, step = (*args, None, None, None)[:3]
    return item_of(holder, slice(start, end, step))


@builtin("select")
def select(holder: Any, *args: int) -> Any:
    return holder[args[0]] if isinstance(holder, list) else torch.select(holder, *args)


@builtin("_unwrap_optional")
def unwrap(value: Any) -> Any:
    if value is None:
        raise RuntimeError("Unwrapping null optional")
    return value


@builtin("str")
def text_of(value: Any) -> str:
    """As TorchScript prints it, which differs from Python for floats and inside containers."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e10:
        return f"{value:.0f}."
    if isinstance(value, float):
        return f"{value:.17g}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(text_of, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{text_of(key)}: {text_of(item)}" for key, item in value.items()) + "}"
    return str(as_tensor(value))


@builtin("format")
def fill(template: str, *values: Any) -> str:
    # Not `str.format`, whose fields can read attributes.
    first, *rest = str.split(template, "{}")
    return first + "".join(text_of(values[i]) + piece for i, piece in enumerate(rest))


@builtin("percentFormat")
def fill_percent(template: str, *values: Any) -> str:
    """Its fields have no width or precision, and `%s` prints as TorchScript does."""
    rest = list(values[0] if len(values) == 1 and isinstance(values[0], tuple) else values)

    def field(found: re.Match[str]) -> str:
        if (kind := found[1]) == "%":
            return "%"
        if not rest or kind not in set("dieEfFcs"):
            raise RuntimeError(f"Too few arguments for the format string, or it has the unknown field {found[0]!a}")
        value = rest.pop(0)
        if kind in "eEfF" and isinstance(value, int):
            value = torch.tensor(value, dtype=torch.float32).item()
        return text_of(value) if kind == "s" else found[0] % value

    text = re.sub("%(.?)", field, template, flags=re.DOTALL)
    if rest:
        raise RuntimeError("Too many arguments for the format string")
    return text


@builtin("popitem")
def pop_first(mapping: dict[Any, Any]) -> tuple[Any, Any]:
    """Python's takes the last."""
    for key in dict.keys(mapping):
        return key, dict.pop(mapping, key)
    raise KeyError("popitem(): dictionary is empty")


def _harmless(text: str) -> str:
    return "\n".join(printable(line, 10_000) for line in text.split("\n"))


@builtin("prim::Print")
def show(*values: Any) -> None:
    print(_harmless(" ".join(map(text_of, values))))


@builtin("warn")
def warn(message: str, stacklevel: int = 2) -> None:
    warnings.warn(_harmless(message), stacklevel=2)


@builtin("prim::RaiseException")
def raise_error(message: str = "", kind: str | None = None) -> None:
    if kind is None and str.startswith(message, "AssertionError: "):
        raise AssertionError(_harmless(message.removeprefix("AssertionError: ")))
    raise ERRORS.get(kind or "", RuntimeError)(_harmless(message))


def is_instance(value: Any, kind: Any) -> bool:
    """`kind` is a class, or a tuple of "Union", "List", "Tuple" or "Dict" and such kinds."""
    if not isinstance(kind, tuple):
        if kind is int:
            return isinstance(value, int | torch.SymInt) and not isinstance(value, bool | Enum)
        return isinstance(value, kind) or (kind is Tensor and type(value) is Number)
    form, *inner = kind
    if form == "List":
        return isinstance(value, list) and all(is_instance(item, inner[0]) for item in value)
    if form == "Tuple":
        return isinstance(value, tuple) and len(value) == len(inner) and all(map(is_instance, value, inner))
    if form == "Dict":
        return isinstance(value, dict) and all(is_instance(item, ("Tuple", *inner)) for item in value.items())
    return any(is_instance(value, option) for option in inner)
