"""Arithmetic on shapes, done with Python ints.

ONNX computes shapes as tensors. Done so here, that would cost a kernel for each step, stall a GPU at every Reshape,
and hide the batch axis from `torch.export`.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from jitkit_converters.onnx.ops.creation import range_of_numbers
from jitkit_converters.onnx.ops.indexing import backward_end
from jitkit_converters.onnx.passes.graph import Graph, Node

MAX_LENGTH = 64
_TYPES = {TensorProto.INT64: torch.int64, TensorProto.INT32: torch.int32}

Size = Any
"""An int, a symbolic int or a bool, a list of those, or a list of such lists."""


@dataclass(frozen=True)
class Kind:
    """The tensor that a Python value stands for."""

    rank: int
    dtype: torch.dtype = torch.int64


def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Size:
    return list(x.shape[start:end])


def count(x: Tensor) -> Size:
    return x.numel()


def length(sizes: Size) -> Size:
    return [len(sizes)]


def pick(sizes: Size, index: Size) -> Size:
    return [sizes[item] for item in index] if isinstance(index, list) else sizes[index]


def cut(sizes: Size, starts: Size, ends: Size, axes: Size = None, steps: Size = None) -> Size:
    step = steps[0] if steps else 1
    return sizes[max(starts[0], -len(sizes)) : ends[0] if step > 0 else backward_end(ends[0]) : step]


def cut_by_attributes(sizes: Size, *, starts: Size, ends: Size) -> Size:
    return cut(sizes, starts, ends)


def join(*parts: Size) -> Size:
    return [size for part in parts for size in (part if isinstance(part, list) else [part])]


def single(sizes: Size) -> Size:
    (size,) = join(sizes)
    return size


def product(sizes: Size) -> Size:
    return math.prod(sizes)


def listed_product(sizes: Size) -> Size:
    return [math.prod(sizes)]


def same(sizes: Size) -> Size:
    return sizes


def repeated(sizes: Size, *, value: int) -> Size:
    return [value] * single(sizes)


def in_pairs(sizes: Size) -> Size:
    return [list(pair) for pair in zip(sizes[::2], sizes[1::2], strict=True)]


def transposed(rows: Size) -> Size:
    return [list(column) for column in zip(*rows, strict=True)]


def flattened(rows: Size) -> Size:
    return join(*rows)


def positions(start: Size, limit: Size, delta: Size, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    return range_of_numbers(single(start), single(limit), single(delta), dtype=dtype, device=device)


def _divide(a: Size, b: Size) -> Size:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS: dict[str, Callable[..., Size]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "Not": operator.not_,
}

_KEEPING_SHORT = {*_ELEMENTWISE, "Cast", "Ceil", "Floor", "Round", "Clip", "Sqrt", "Pow", "Identity"}
_KEEPING_SHORT |= {"Concat", "Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze"}


def elementwise(*operands: Size, name: str) -> Size:
    function = _ELEMENTWISE.get(name) or _COMPARISONS[name]
    lengths = {len(operand) for operand in operands if isinstance(operand, list)}
    if not lengths:
        return function(*operands)
    columns = [join(operand) for operand in operands]
    size = max(lengths - {1}, default=1)
    rows = zip(*(column * size if len(column) == 1 else column for column in columns), strict=True)
    return [function(*row) for row in rows]


def with_python_sizes(graph: Graph, constants: Mapping[str, Tensor]) -> tuple[Graph, dict[str, Kind]]:
    """The graph with its shape arithmetic replaced, and the values that are now Python's."""
    sizes: dict[str, Kind] = {}
    kinds = {
        name: Kind(tensor.ndim, tensor.dtype)
        for name, tensor in constants.items()
        if tensor.ndim <= 1 and tensor.numel() <= MAX_LENGTH and tensor.dtype in (*_TYPES.values(), torch.bool)
    }
    lengths: set[str] = set()
    short = {name for name, tensor in constants.items() if tensor.numel() <= MAX_LENGTH}

    def rule(node: Node) -> list[Node]:
        if node.op_type in _KEEPING_SHORT and all(name in short or name in sizes for name in node.inputs if name):
            short.update(node.outputs)
            if node.operator and (kind := _joined_kind(node, sizes)):
                sizes[node.outputs[0]] = kinds[node.outputs[0]] = kind
                return [replace(node, step=join, attributes={}, step_static=range(len(node.inputs)))]
        if node.op_type == "Range" and node.operator and all(name in kinds for name in node.inputs):
            dtype = kinds[node.inputs[0]].dtype
            return [replace(node, step=positions, step_static=(0, 1, 2), attributes={"dtype": dtype})]
        if node.domain or node.step or len(node.outputs) != 1 or not (found := _step(node, kinds, constants, lengths)):
            return [node]
        rewritten, kind = found
        sizes[node.outputs[0]] = kinds[node.outputs[0]] = kind
        if _is_length(rewritten, lengths, constants):
            lengths.add(node.outputs[0])
        return [rewritten]

    return graph.rewrite(rule), sizes


def _joined_kind(node: Node, sizes: Mapping[str, Kind]) -> Kind | None:
    """A size that went through floats, as in a Resize by a factor, joins the others as a Python value again."""
    kind = next((sizes[name] for name in node.inputs if name in sizes), None)
    return kind if node.op_type == "Concat" and kind == Kind(1) else None


def _is_length(node: Node, lengths: set[str], constants: Mapping[str, Tensor]) -> bool:
    """Whether the result counts the entries of a list, so that a list of that length stays short."""
    if node.step is length:
        return True
    return node.op_type in ("Gather", "Sub", "Unsqueeze", "Reshape", "Cast", "Identity") and all(
        name in lengths or (name in constants and bool(constants[name].double().abs().le(MAX_LENGTH).all()))
        for name in node.inputs
    )


def _table_step(node: Node, constants: Mapping[str, Tensor]) -> tuple[Callable[..., Size], int] | None:
    """torch's legacy exporter reorders the amounts of a Pad as a table of pairs. This gives a step and its rank."""
    given = [constants[name].tolist() if name in constants else None for name in node.inputs]
    match node.op_type, given:
        case "Slice", [_, [int()], [int()], [0], [int()]]:
            return cut, 2
        case "Transpose", _ if node.attributes.get("perm", [1, 0]) == [1, 0]:
            return transposed, 2
        case "Reshape", [_, [-1]]:
            return flattened, 1
    return None


def _step(
    node: Node, kinds: Mapping[str, Kind], constants: Mapping[str, Tensor], lengths: set[str]
) -> tuple[Node, Kind] | None:
    def using(step: Callable[..., Size], kind: Kind, inputs: int | None = None, **attributes: Any) -> tuple[Node, Kind]:
        static = () if step in (shape, count) else range(len(node.inputs))
        return replace(node, step=step, inputs=node.inputs[:inputs], attributes=attributes, step_static=static), kind

    name, given, first = node.op_type, node.attributes, kinds.get(node.input(0))
    if name == "Shape":
        if first == Kind(1) and not given:
            return using(length, Kind(1))
        return using(shape, Kind(1), **given)
    if name == "Size":
        return using(count, Kind(0))
    if first is None or not all(item in kinds for item in node.inputs if item):
        return None
    if any(kinds[item].rank == 2 for item in node.inputs if item):
        table = _table_step(node, constants)
        return table and using(table[0], replace(first, rank=table[1]), None if table[0] is cut else 1)
    second = constants[node.inputs[1]].tolist() if node.input(1) in constants else None
    axes = given.get("axes", second)
    match name, first.rank:
        case "Identity", _:
            return using(same, first)
        case "Cast", _ if given["to"] in _TYPES and first.dtype != torch.bool and node.inputs[0] not in constants:
            return using(same, Kind(first.rank, _TYPES[given["to"]]))
        case "Gather", 1:
            return using(pick, replace(first, rank=kinds[node.inputs[1]].rank))
        case "Slice", 1 if "starts" in given:
            return using(cut_by_attributes, first, starts=given["starts"], ends=given["ends"])
        case "Slice", 1:
            return using(cut, first)
        case "Concat", 1:
            return using(join, first)
        case "Unsqueeze", 0 if axes in ([0], [-1], 0):
            return using(join, replace(first, rank=1), 1)
        case "Squeeze", 1 if axes in ([0], [-1]):
            return using(single, replace(first, rank=0), 1)
        case "Reshape", _ if second in ([-1], [1]):
            return using(join, replace(first, rank=1), 1)
        case "Reshape", 1 if second == [-1, 2]:
            return using(in_pairs, replace(first, rank=2), 1)
        case "Reshape", _ if second == []:
            return using(single, replace(first, rank=0), 1)
        case "ReduceProd", 1 if not given.get("noop_with_empty_axes"):
            keep = given.get("keepdims", 1)
            return using(listed_product if keep else product, replace(first, rank=keep), 1)
        case "ConstantOfShape", _ if (
            node.inputs[0] in lengths and getattr(given.get("value"), "dtype", 0) == torch.int64
        ):
            return using(repeated, Kind(1), value=given["value"].item())
    if (name in _ELEMENTWISE or name in _COMPARISONS) and not any(given.values()):
        if name in ("Min", "Max") and len(node.inputs) != 2:
            return None
        dtype = torch.bool if name in _COMPARISONS else kinds[node.inputs[-1]].dtype
        return using(elementwise, Kind(max(kinds[item].rank for item in node.inputs), dtype), name=name)
    return None
