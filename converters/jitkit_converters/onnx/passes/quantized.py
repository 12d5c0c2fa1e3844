"""Training a quantized file: its integer weights become floats, which are fake-quantized on every call.

Between the nodes, whole numbers travel as floats wherever every reader takes them so, because only a float
can carry a gradient.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from onnx import TensorProto
from torch import Tensor

from jitkit_converters.onnx.ops import dtypes
from jitkit_converters.onnx.ops.shapes import along
from jitkit_converters.onnx.passes import control
from jitkit_converters.onnx.passes.graph import VIEWS, Graph, Node, reachable

_INTEGERS = {TensorProto.INT2, TensorProto.UINT2, TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8}
_INTEGERS |= {TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16, TensorProto.INT32}
INTEGERS = frozenset(dtypes.DTYPES[number] for number in _INTEGERS)
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_KEEPS_VALUES = VIEWS | {"Gather", "Split", "MaxPool", "DepthToSpace", "SpaceToDepth"}


@dataclass(frozen=True)
class Operand:
    """An input that takes quantized values, and the inputs that say what they stand for."""

    scales: tuple[int, ...]
    zero_point: int | None
    axis: int = 0
    is_weight: bool = False


_FIRST = Operand((1,), 2)
_OPERANDS: dict[str, dict[int, Operand]] = {
    "DequantizeLinear": {0: _FIRST},
    "QLinearConv": {0: _FIRST, 3: Operand((4,), 5, 0, True), 8: Operand((1, 4), None, 0, True)},
    "QLinearMatMul": {0: Operand((1,), 2, -2, True), 3: Operand((4,), 5, -1, True)},
    "QGemm": {0: _FIRST, 3: Operand((4,), 5, -1, True), 6: Operand((1, 4), None, -1, True)},
    "ConvInteger": {0: Operand((), 2), 1: Operand((), 3, 0, True)},
    "MatMulInteger": {0: Operand((), 2, -2, True), 1: Operand((), 3, -1, True)},
    "MatMulIntegerToFloat": {0: Operand((2,), 4), 1: Operand((3,), 5, -1, True)},
    "DynamicQuantizeMatMul": {1: Operand((2,), 3, -1, True)},
    "QAttention": {0: Operand((3,), 6), 1: Operand((4,), 7, -1, True)},
    "DynamicQuantizeLSTM": {1: Operand((8,), 9, 0, True), 2: Operand((10,), 11, 0, True)},
    "QEmbedLayerNormalization": {index: Operand((index + 6,), index + 11, 0, True) for index in range(2, 7)},
    "QLinearWhere": {1: Operand((2,), 3), 4: Operand((5,), 6)},
    "QLinearAdd": {0: _FIRST, 3: Operand((4,), 5)},
    "QLinearMul": {0: _FIRST, 3: Operand((4,), 5)},
}


def operands(node: Node) -> dict[int, Operand]:
    if node.op_type == "QLinearConcat":
        return {index: Operand((index + 1,), index + 2) for index in range(2, len(node.inputs), 3)}
    return _OPERANDS.get(node.op_type, {0: _FIRST} if node.op_type.startswith("QLinear") else {})


def rounds(node: Node) -> bool:
    """Whether the node rounds activations to integers."""
    return node.op_type.startswith(("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm"))


@dataclass(frozen=True)
class QuantParams:
    """How a weight is quantized. Both tensors broadcast against it."""

    scale: Tensor
    zero_point: Tensor
    dtype: torch.dtype

    def to_floats(self, stored: Tensor) -> Tensor:
        return (dtypes.widen(stored).float() - self.zero_point) * self.scale

    def to_stored(self, weight: Tensor) -> Tensor:
        # Divided in float32 as in training, so that a weight halfway between two steps takes the same one.
        whole = (weight.float() / self.scale).round().double() + self.zero_point
        return dtypes.narrow(whole.clamp(*dtypes.integer_range(self.dtype)).long(), self.dtype)


def quantize_straight_through(weight: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """The integers that would be saved, as floats. The gradient passes as if nothing were rounded or clipped."""
    exact = weight / scale
    return (exact.detach().round() + zero_point).clamp(low, high) + (exact - exact.detach())


def carried(graph: Graph) -> set[str]:
    """The integers that may travel as floats: those that no reader, however indirect, needs in their own type."""
    if not any(operands(node) or node.op_type == "Cast" for node in graph.walk()):
        return set()
    strict, sources = set(graph.outputs), defaultdict(list)
    for source, target in _flows(graph):
        if target is None:
            strict.add(source)
        else:
            sources[target].append(source)
    values = {name for node in graph.walk() for name in (*node.inputs, *node.outputs)}
    return values - reachable(strict, sources)


def widening_casts(graph: Graph) -> set[str]:
    """The results of casts from quantized values to int32, which leave the numbers as they are."""
    whole: set[str] = set()
    found: set[str] = set()
    for node in graph.walk():
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") or node.op_type.startswith("QLinear"):
            whole.update(node.outputs[:1])
        elif node.op_type in _KEEPS_VALUES and node.inputs[0] in whole:
            whole.update(node.outputs[:1] if node.op_type == "MaxPool" else node.outputs)
        elif node.op_type == "Cast" and node.attributes["to"] == TensorProto.INT32 and node.inputs[0] in whole:
            found.update(node.outputs)
    return found


def _flows(graph: Graph) -> Iterator[tuple[str, str | None]]:
    """Each value with one that would be a float if it were, or with None if a reader does not take floats."""
    sums = widening_casts(graph)
    for node in graph.walk():
        yield from (*control.arguments_of(node), *control.results_of(node))
        computes = node.op_type in ("Add", "Sub", "Mul") and not sums.isdisjoint(node.inputs)
        if computes or node.op_type in ("MatMulInteger", "ConvInteger"):
            sums.update(node.outputs)
        for index, name in enumerate(() if node.bodies else node.inputs):
            widens = node.op_type == "Cast" and not sums.isdisjoint(node.outputs)
            if computes or widens or node.op_type == "Concat" or (index == 0 and node.op_type in _KEEPS_VALUES):
                yield from ((name, output) for output in node.outputs)
            elif not (index in operands(node) or _ignores_type(node)):
                yield name, None


def _ignores_type(node: Node) -> bool:
    return node.op_type in ("Shape", "Size") or (node.op_type == "Cast" and node.attributes["to"] in _FLOATS)


class QuantParamsFinder:
    """Finds the scale and zero point of each quantized weight."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        self._consumers, self._producers, self._tensors = graph.consumers(), graph.producers(), tensors

    def of(self, name: str) -> QuantParams:
        """Any scale gives the file's own results; the true one makes the parameter the weight that it stands for."""
        stored, value = self._tensors[name], name
        while (node := self._reader(value)) and node.op_type in _KEEPS_VALUES and node.outputs:
            value = node.outputs[0]
        scale, zero_point, axis, block = torch.tensor(1 / 128), torch.tensor(0.0), 0, 0
        if node and (operand := operands(node).get(node.inputs.index(value))):
            factors = [self._tensors.get(node.input(index)) for index in operand.scales] or [self._later_scale(node)]
            if all(factor is not None and (factor.float() > 0).all() for factor in factors):
                scale = torch.stack(torch.broadcast_tensors(*factors)).float().prod(0)
            if operand.zero_point is not None:
                zero_point = dtypes.widen(self._tensors.get(node.input(operand.zero_point), zero_point)).float()
            axis = node.attributes.get("axis", 1) if node.op_type == "DequantizeLinear" else operand.axis
            axis, block = 0 if node.attributes.get("transB") else axis, node.attributes.get("block_size", 0)
        elif node and (factor := self._stored_factor(self._product_after(node))) is not None and (factor > 0).all():
            scale = factor.float().squeeze()
            axis = next((index - factor.ndim for index, size in enumerate(factor.shape) if size > 1), 0)
        if value != name:  # The axes have moved on the way.
            scale, zero_point = scale.mean(), zero_point.mean()
        return QuantParams(
            _spread(scale, stored, axis, block), _spread(zero_point, stored, axis, block).round(), stored.dtype
        )

    def _reader(self, value: str) -> Node | None:
        return next((node for node in self._consumers[value] if node.op_type not in ("Shape", "Size")), None)

    def _later_scale(self, node: Node) -> Tensor | None:
        """Dynamic quantization multiplies the integer sums by the product of the input's scale and the weight's."""
        product = self._product_after(self._reader(node.outputs[0]))
        factors = [self._stored_factor(self._producers.get(name)) for name in (product.inputs if product else ())]
        return next((factor.squeeze() for factor in factors if factor is not None), None)

    def _product_after(self, cast: Node | None) -> Node | None:
        return self._reader(cast.outputs[0]) if cast and cast.op_type == "Cast" else None

    def _stored_factor(self, product: Node | None) -> Tensor | None:
        names = product.inputs if product and product.op_type == "Mul" else ()
        return next((self._tensors[name] for name in names if name in self._tensors), None)


def _spread(values: Tensor, stored: Tensor, axis: int, block: int) -> Tensor:
    """`values`, one for each slice or block along `axis`, in a shape that broadcasts against `stored`."""
    if values.numel() > 1 and -stored.ndim <= axis < stored.ndim:
        if block and values.ndim == stored.ndim:
            return values.index_select(axis, torch.arange(stored.shape[axis]) // block)
        if stored.ndim == 3 and values.shape == stored.shape[::2]:  # An LSTM's, by direction and column.
            return values[:, None]
        if values.shape == (stored.shape[axis],):
            return along(values, axis, stored.ndim)
    return values.mean()
