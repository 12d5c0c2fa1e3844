"""Changing the number of a model's outputs: the last layer's tensors, and every shape that repeats that number."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from onnx import ModelProto
from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.file import protos
from jitkit_converters.onnx.file.signature import signature_of
from jitkit_converters.onnx.ops import dtypes
from jitkit_converters.onnx.passes import quantized
from jitkit_converters.onnx.passes.graph import Node
from jitkit_converters.onnx.passes.plan import Plan


def resize(
    plan: Plan, model: ModelProto, tensors: Mapping[str, Tensor], old: int, new: int
) -> tuple[Plan, dict[tuple[int, int], Tensor]]:
    """The new plan, and the constants that change with it. The shapes that `model` declares change in place."""
    affected = plan.graph.varying(tensors)
    resizer = _Resizer(plan, affected, old, new)
    graph = plan.graph.rewrite(resizer.node) if old != new else plan.graph
    _resize_declarations(model, affected, tensors, old, new)
    qparams = {
        name: replace(each, scale=resizer.channels(each.scale), zero_point=resizer.channels(each.zero_point))
        for name, each in plan.roles.qparams.items()
        if name in tensors
    }
    roles = replace(plan.roles, qparams={**plan.roles.qparams, **qparams})
    plan = replace(plan, graph=graph, signature=signature_of(model.graph), constants=resizer.constants, roles=roles)
    return plan, resizer.new_inputs


class _Resizer:
    def __init__(self, plan: Plan, affected: set[str], old: int, new: int) -> None:
        self.constants = dict(plan.constants)
        self.new_inputs: dict[tuple[int, int], Tensor] = {}
        self._affected, self._old, self._new = affected, old, new
        self._shape_parts = set()
        producers = plan.graph.producers()
        for node in plan.graph.walk():
            maker = producers.get(node.input(1)) if node.op_type in ("Reshape", "Expand") else None
            while maker and maker.op_type in ("Cast", "Identity"):
                maker = producers.get(maker.inputs[0])
            if maker and maker.op_type == "Concat" and node.inputs[0] in affected:
                self._shape_parts.add(maker.outputs[0])

    def node(self, node: Node) -> list[Node]:
        for index, value in list(self._changes(node)):
            if node.site is None:
                raise refusal(f"{node.label} repeats the number of outputs inside a function")
            self.new_inputs[node.site, index] = value
            if index < len(node.inputs):
                name = f"{node.outputs[0]}\0head{index}"
                self.constants[name], node = value, node.with_input(index, name)
            else:
                node = replace(node, attributes={"shape": value.tolist()})
        return [node]

    def channels(self, values: Tensor) -> Tensor:
        """A scale or zero point for each new output, where there was one for each old: the largest of those."""
        if values.numel() == 1 or self._old == self._new or self._old not in values.shape:
            return values
        if values.numel() != self._old:
            raise refusal("its last layer is quantized in blocks")
        shape = [self._new if size == self._old else 1 for size in values.shape]
        return dtypes.narrow(dtypes.widen(values).max().expand(shape).contiguous(), values.dtype)

    def _changes(self, node: Node) -> Iterator[tuple[int, Tensor]]:
        stored = [(index, self.constants[name]) for index, name in enumerate(node.inputs) if name in self.constants]
        if self._shape_parts.intersection(node.outputs):
            yield from [(index, self._shape(part)) for index, part in stored if self._old in part.tolist()][-1:]
        elif self._affected.isdisjoint(node.inputs):
            return
        elif node.op_type in ("Reshape", "Expand"):
            shapes = [(1, torch.tensor(node.attributes["shape"]))] if "shape" in node.attributes else stored
            yield from (
                (1, self._shape(shape)) for index, shape in shapes if index == 1 and self._old in shape.tolist()
            )
        elif quantized.operands(node) or node.op_type == "QuantizeLinear":
            yield from ((index, self.channels(part)) for index, part in stored if part.shape == (self._old,) != (1,))

    def _shape(self, shape: Tensor) -> Tensor:
        return torch.tensor(_with_last_replaced(shape.tolist(), self._old, self._new), dtype=shape.dtype)


def _resize_declarations(
    model: ModelProto, affected: set[str], tensors: Mapping[str, Tensor], old: int, new: int
) -> None:
    for graph in protos.scopes(model):
        declared = [
            *graph.value_info,
            *(value for value in (*graph.input, *graph.output) if not isinstance(value, str)),
        ]
        for value in (value for value in declared if value.name in affected):
            axes = value.type.tensor_type.shape.dim
            sizes = [axis.dim_value for axis in axes]
            resized = tensors[value.name].shape if value.name in tensors else _with_last_replaced(sizes, old, new)
            for axis, before, after in zip(axes, sizes, resized, strict=False):
                if before != after:
                    axis.dim_value = after


def _with_last_replaced(sizes: list[int], old: int, new: int) -> list[int]:
    places = [index for index, size in enumerate(sizes) if size == old]
    # Of a single output, the axis is the one after the batch.
    chosen = (1 if old == 1 and 1 in places else places[-1]) if places else None
    return [new if index == chosen else size for index, size in enumerate(sizes)]


def refusal(cause: str) -> JitkitError:
    return JitkitError(f"This ONNX model cannot be given a new head: {cause}.\nConvert it to .pt2, and tune that.")
