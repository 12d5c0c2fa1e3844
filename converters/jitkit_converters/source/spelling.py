"""One operator as a Python expression, the way that people write it."""

import json
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from jitkit_converters.export import nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.torch_compat import OpOverload, op_name, schema_of, size_hint

CHOICE, COMPARISON, BITS, SUM, PRODUCT, SIGN, POWER, ATOM = range(8)


@dataclass(frozen=True)
class Expression:
    text: str
    precedence: int = ATOM


Refer = Callable[[Node, int], str]
"""Gives the text for a node's value, in a place that needs at least this precedence."""

_INFIX = {
    **{name: (sign, SUM) for name, sign in (("add", "+"), ("sub", "-"))},
    **{name: (sign, PRODUCT) for name, sign in (("mul", "*"), ("div", "/"), ("truediv", "/"), ("matmul", "@"))},
    **{name: (sign, PRODUCT) for name, sign in (("floordiv", "//"), ("floor_divide", "//"), ("mod", "%"))},
    **{name: (sign, COMPARISON) for name, sign in (("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="))},
    **{name: (sign, COMPARISON) for name, sign in (("gt", ">"), ("ge", ">="))},
    **{name: (sign, BITS) for name, sign in (("__and__", "&"), ("and_", "&"), ("__or__", "|"), ("or_", "|"))},
    "pow": ("**", POWER),
}
_ON_NUMBERS: dict[Any, str] = {
    torch.sym_max: "max",
    torch.sym_min: "min",
    torch.sym_float: "float",
    torch.sym_sum: "sum",
}
_ON_NUMBERS |= {torch.sym_int: "int", math.trunc: "int", math.ceil: "math.ceil", math.floor: "math.floor"}
_ON_NUMBERS |= {torch.sym_sqrt: "math.sqrt", torch.sym_not: "torch.sym_not", operator.neg: "-", operator.abs: "abs"}
_WITH_INPLACE = {"relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu"}
_FUNCTIONAL = {"layer_norm", "group_norm", "rms_norm", "pad", "softmax", "log_softmax", "max_pool1d", "max_pool2d"}
_FUNCTIONAL |= {"max_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"}
_AS_FUNCTION = {"sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "erf", "where", "addmm", "bmm", "maximum", "minimum"}
_SPREAD = {"view", "reshape", "permute", "expand", "repeat"}
_BY_POSITION = {"bias", "weight", "start_dim", "index", "other"}
_PROPERTIES = {"numpy_T": "T", "matrix_H": "H", "mT": "mT", "mH": "mH", "real": "real", "imag": "imag"}
RESIZE_MODES = {"linear1d": "linear", "bilinear2d": "bilinear", "bicubic2d": "bicubic", "trilinear3d": "trilinear"}
RESIZE_MODES |= {f"nearest{rank}d": "nearest" for rank in "123"}


def literal(item: Any) -> str:
    if isinstance(item, str):
        # JSON's escapes are Python's, but for characters beyond the first plane.
        return json.dumps(item) if item.isascii() else ascii(item)
    if isinstance(item, float) and not math.isfinite(item):
        return f'float("{item}")'
    if isinstance(item, list | tuple):
        return bracketed(item, [literal(each) for each in item])
    if item is None or isinstance(item, int | float | complex | torch.dtype | torch.memory_format | torch.layout):
        return repr(item)
    raise CaptureError(f"it holds a {type(item).__name__}, which cannot be written as source.")


def bracketed(like: Any, parts: list[str]) -> str:
    joined = ", ".join(parts)
    return f"[{joined}]" if isinstance(like, list) else f"({joined},)" if len(parts) == 1 else f"({joined})"


class Speller:
    def __init__(self, refer: Refer, device: Callable[[], str]) -> None:
        self._refer, self._device = refer, device

    def text(self, item: Any, precedence: int = CHOICE) -> str:
        if isinstance(item, Node):
            return self._refer(item, precedence)
        if isinstance(item, list | tuple):
            return bracketed(item, [self.text(each) for each in item])
        if isinstance(item, dict):
            return f"{{{', '.join(f'{literal(key)}: {self.text(each)}' for key, each in item.items())}}}"
        if isinstance(item, torch.device):
            return self._device()
        text = literal(item)
        return f"({text})" if text.startswith("-") and precedence > SIGN else text

    def spell(self, node: Node) -> Expression:
        if isinstance(node.target, OpOverload):
            return self._operator(node, node.target)
        name, args = getattr(node.target, "__name__", ""), node.args
        if node.target is nodes.choose:
            condition, if_true, if_false = (self.text(each, COMPARISON) for each in args)
            return Expression(f"{if_true} if {condition} else {if_false}", CHOICE)
        if node.target is nodes.require:
            return Expression(f"assert {self.text(args[0])}, {self.text(args[1])}")
        if node.target is nodes.require_size:
            return Expression(
                f'assert {self.text(args[0], ATOM)}.shape[{args[1]}] == {args[2]}, "written for this size"'
            )
        if node.target is operator.getitem:
            return Expression(f"{self.text(args[0], ATOM)}[{self.text(args[1])}]")
        if name in _INFIX:
            return self._infix(name, *args)
        if node.target not in _ON_NUMBERS:
            raise CaptureError(f"it uses {name or node.target}, which cannot be written as source.")
        args = (list(args),) if node.target is torch.sym_sum and len(args) > 1 else args
        return Expression(
            f"{_ON_NUMBERS[node.target]}({', '.join(map(self.text, args))})", SIGN if name == "neg" else ATOM
        )

    def _infix(self, name: str, left: Any, right: Any) -> Expression:
        sign, level = _INFIX[name]
        chains = level in (SUM, PRODUCT)
        return Expression(f"{self.text(left, level + (not chains))} {sign} {self.text(right, level + 1)}", level)

    def _operator(self, node: Node, op: OpOverload) -> Expression:
        name, values = nodes.operator_name(node), list(node.kwargs.values())
        given = {each.name: node.kwargs[each.name] for each in schema_of(op).arguments if _matters(each, node)}
        if name in _INFIX and len(given) == 2:
            return self._infix(name, *given.values())
        if name == "rsub" and len(given) == 2:
            return self._infix("sub", values[1], values[0])
        if name in ("neg", "bitwise_not"):
            return Expression(f"{'-' if name == 'neg' else '~'}{self.text(values[0], POWER)}", SIGN)
        text = self._subscript(name, values) or self._renamed(name, dict(node.kwargs), given)
        return Expression(
            text or self._public(node, op, given) or self._call(f"torch.ops.{op}", op, node, given, exact=True)
        )

    def _subscript(self, name: str, values: list[Any]) -> str | None:
        if name == "index":
            parts = [":" if each is None else self.text(each) for each in values[1]]
        elif name in ("select", "slice"):
            index = self.text(values[2]) if name == "select" else self._slice(*values[2:])
            rank = nodes.value(values[0]).dim()
            dim = values[1] % rank
            parts = ["...", index] if dim == rank - 1 > 1 else [":"] * dim + [index]
        elif name == "sym_size":
            return f"{self.text(values[0], ATOM)}.shape[{values[1]}]"
        else:
            return f"{self.text(values[0], ATOM)}.{_PROPERTIES[name]}" if name in _PROPERTIES else None
        return f"{self.text(values[0], ATOM)}[{', '.join(parts)}]"

    def _slice(self, start: Any, end: Any, step: Any) -> str:
        endless = end is None or (isinstance(end, int) and end >= nodes.END)
        bounds = f"{self.text(start, SUM) if start else ''}:{'' if endless else self.text(end, SUM)}"
        return bounds if step == 1 else f"{bounds}:{self.text(step, SUM)}"

    def _renamed(self, name: str, every: dict[str, Any], given: dict[str, Any]) -> str | None:
        """Operators whose Python function has another name, or takes its arguments in another order."""
        x, *rest = [*every.values(), None]
        inplace = {"inplace": True} if name.endswith("_") else {}
        if name.rstrip("_") in _WITH_INPLACE:
            return self._function(f"F.{name.rstrip('_')}", [x], dict(list(given.items())[1:]) | inplace)
        if name.rstrip("_") == "dropout":
            return self._function("F.dropout", [x, every["p"], every["train"]], inplace)
        if name == "batch_norm":
            tensors = [every[key] for key in ("running_mean", "running_var", "weight", "bias", "training")]
            extra = {key: every[key] for key, usual in (("momentum", 0.1), ("eps", 1e-5)) if every[key] != usual}
            return self._function("F.batch_norm", [x, *tensors], extra)
        if name in ("item", "_local_scalar_dense"):
            return f"{self.text(x, ATOM)}.item()"
        if name.startswith("adaptive_max_pool") or (name.startswith("max_pool") and name.endswith("_with_indices")):
            window = {key: item for key, item in given.items() if key != "self"} | {"return_indices": True}
            return self._function(f"F.{name.removesuffix('_with_indices')}", [x], window)
        if name == "embedding":
            return self._function("F.embedding", [rest[0], x], dict(list(given.items())[2:]))
        if name.removeprefix("upsample_") in RESIZE_MODES and "scale_factors" in every:
            options = {"size": rest[0], "scale_factor": every["scale_factors"], "mode": RESIZE_MODES[name[9:]]}
            options["align_corners"] = every.get("align_corners") or None
            return self._function("F.interpolate", [x], {key: each for key, each in options.items() if each})
        if name in ("to", "_to_copy") and every.get("dtype") is not None:
            copies = name == "_to_copy" or every["copy"]
            return self._function(f"{self.text(x, ATOM)}.to", [every["dtype"]], {"copy": True} if copies else {})
        if name in _SPREAD and isinstance(rest[0], list | tuple) and rest[0]:
            return self._function(f"{self.text(x, ATOM)}.{name}", list(rest[0]), {})
        return None

    def _public(self, node: Node, op: OpOverload, given: dict[str, Any]) -> str | None:
        name = {"sym_numel": "numel", "split_with_sizes": "split"}.get(op_name(op), op_name(op))
        if op.namespace != "aten" or (name.startswith("_") and not name.endswith("__")):
            return None
        space, _, rest = name.partition("_")
        callees = [f"F.{name}"] if name in _FUNCTIONAL or _is_builtin(getattr(F, name, None)) else []
        if next(iter(given), None) == "self" and isinstance(given["self"], Node) and name not in _AS_FUNCTION:
            callees.append(f"Tensor.{name}")
        callees += [f"torch.{space}.{rest}"] if space in ("linalg", "fft", "special") else [f"torch.{name}"]
        for callee in callees:
            if _gives_the_same(callee, op, node, given):
                return self._call(callee, op, node, given)
        return None

    def _call(self, callee: str, op: OpOverload, node: Node, given: dict[str, Any], exact: bool = False) -> str:
        args, kwargs = _arranged(op, given, exact)
        if callee.startswith("Tensor."):
            callee = self.text(args.pop(0), ATOM) + callee.removeprefix("Tensor")
        return self._function(callee, args, kwargs)

    def _function(self, callee: str, args: list[Any], kwargs: dict[str, Any]) -> str:
        parts = [*map(self.text, args), *(f"{key}={self.text(each)}" for key, each in kwargs.items())]
        return f"{callee}({', '.join(parts)})"


def _matters(argument: torch.Argument, node: Node) -> bool:
    item = node.kwargs[argument.name]
    idle = argument.name in ("pin_memory", "layout") or (
        argument.name.startswith("cudnn") and argument.has_default_value()
    )
    return not idle and not nodes.is_default(argument, item)


def _arranged(op: OpOverload, given: dict[str, Any], exact: bool) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for index, argument in enumerate(schema_of(op).arguments):
        if argument.name in given:
            item = given[argument.name]
            if (
                not exact
                and (getattr(argument, "N", 0) or 0) > 1
                and isinstance(item, list | tuple)
                and len(set(item)) == 1
            ):
                item = item[0]
            optional = argument.has_default_value() and argument.name not in _BY_POSITION
            if argument.kwarg_only or optional or index > len(args):
                kwargs[argument.name] = item
            else:
                args.append(item)
    return args, kwargs


def _is_builtin(function: Any) -> bool:
    return type(function) is type(torch.conv2d)


def _gives_the_same(callee: str, op: OpOverload, node: Node, given: dict[str, Any]) -> bool:
    """Whether this Python function takes the operator's arguments, tried on tensors without data."""
    # Any failure means only that the next spelling is tried; the last is the operator itself.
    with suppress(Exception):
        space, *path = callee.split(".")
        function = operator.attrgetter(".".join(path))({"F": F, "Tensor": Tensor, "torch": torch}[space])
        args, kwargs = torch.fx.node.map_aggregate(_arranged(op, given, exact=False), _stand_in)
        result, expected = function(*args, **kwargs), nodes.value(node)
        if isinstance(expected, Tensor):
            return bool(result.dtype == expected.dtype and result.shape == _stand_in(node).shape)
        return isinstance(result, list | tuple) == isinstance(expected, list | tuple)
    return False


def _stand_in(item: Any) -> Any:
    if isinstance(item, Node):
        item = False if nodes.is_training_flag(item) else nodes.value(item)
    if isinstance(item, Tensor):
        return torch.empty([_stand_in(size) for size in item.shape], dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else size_hint(item)
