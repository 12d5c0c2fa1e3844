"""A quantized or half-precision model as a plain one.

Each quantized operator is first spelled as DequantizeLinear, its float operator, and QuantizeLinear. Then each
DequantizeLinear is replaced by the floats that its integers came from. What fits neither step stays as it is.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from jitkit_converters.errors import listed
from jitkit_converters.onnx.file.ir_models import values_of
from jitkit_converters.onnx.ops.dtypes import integer_range, torch_dtype, widen
from jitkit_converters.onnx.ops.microsoft_quantization import dequantize_n_bits
from jitkit_converters.onnx.ops.quantization import dequantize_linear, quantize_linear
from jitkit_converters.onnx.passes.graph import VIEWS
from jitkit_converters.onnx.passes.plan import TYPE_ATTRIBUTES
from jitkit_converters.onnx.rewriting.editing import Editor, is_stored, nodes_of, stored
from jitkit_converters.protocol import Finding

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MOVES_VALUES = VIEWS | {
    "Gather",
    "GatherElements",
    "Split",
    "MaxPool",
    "DepthToSpace",
    "SpaceToDepth",
    "Resize",
    "Pad",
}
_KEEPS_RANGE = _MOVES_VALUES | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Concat", "Cast"}
_BOUNDED = {"Clip", "Sigmoid", "HardSigmoid", "Tanh", "Softmax"}
_QUANTIZED = ("Q", "DynamicQuantize", "MatMulInteger", "ConvInteger", "MatMulNBits")
_MICROSOFT = "com.microsoft"

Value = Any  # An ir.Value, or None for an omitted input.


def to_float32(model: ir.Model) -> list[Finding]:
    """In place."""
    _widen(model)
    editor = _Dequantizer(model)
    for step in (editor.expand, editor.dissolve):
        for node in nodes_of(model):
            editor.anchor = node
            step(node)
        passes.RemoveUnusedNodesPass()(model)
    left = [node for node in nodes_of(model) if node.op_type.startswith(_QUANTIZED) and node.op_type != "QuickGelu"]
    names = listed([node.name or node.op_type for node in left])
    message = f"These nodes still compute with integers, since no float form of them is known: {names}."
    return [Finding("still_quantized", message)] if left else []


def _widen(model: ir.Model) -> None:
    """A model in float64 is narrowed. In any other, a double is there for its precision."""
    in_double = any(value.dtype == ir.DataType.DOUBLE for value in model.graph.inputs)
    others = (*_HALVES, ir.DataType.DOUBLE) if in_double else _HALVES
    halves = {value for value in values_of(model) if value.dtype in others}
    for value in values_of(model):
        if value.const_value is not None and value.const_value.dtype in others:
            value.const_value = _widened(value.const_value)
            halves.add(value)
    for value in halves:
        value.dtype = ir.DataType.FLOAT
    for node in nodes_of(model):
        for name, attribute in list(node.attributes.items()):
            if name in TYPE_ATTRIBUTES and attribute.value in others:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in others:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
    if halves:
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        editor = Editor(model)
        for node in nodes_of(model):
            x: Value = node.inputs[0] if node.op_type == "Cast" else None
            if x is not None and x.dtype == node.attributes["to"].value == ir.DataType.FLOAT:
                editor.replace(node.outputs[0], x)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _attributes(node: ir.Node, *without: str) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if name not in without}


def _inputs(node: ir.Node, count: int) -> list[Value]:
    return [*node.inputs, *[None] * count][:count]


def _only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == op_type and not value.is_graph_output() else None


class _Dequantizer(Editor):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._known: dict[tuple[Any, ...], Value] = {}

    def expand(self, node: ir.Node) -> None:
        rule: Callable[[ir.Node], Any] | None = getattr(self, f"_expand_{node.op_type}", None)
        if rule is None and node.op_type.startswith("QLinear"):
            rule = self._expand_elementwise
        if rule is not None and (results := rule(node)) is not None:
            for old, new in zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=False):
                self.replace(old, new)

    def dissolve(self, node: ir.Node) -> None:
        if node.op_type == "DequantizeLinear":
            codes, scale, zero = _inputs(node, 3)
            if (floats := self._floats(codes, scale, zero, _attributes(node, "output_dtype"))) is not None:
                self.replace(node.outputs[0], floats)

    def _floats(self, codes: ir.Value, scale: ir.Value, zero: Value, layout: dict[str, Any]) -> Value:
        """What the integers `codes` stand for, if that can be had without them."""
        source, step, offset = codes.producer(), stored(scale), stored(zero)
        if source is not None and source.op_type == "DynamicQuantizeLinear":
            return source.inputs[0] if (scale, zero) == tuple(source.outputs[1:]) else None
        if step is None or (zero is not None and offset is None):
            return None
        layout = layout if step.numel() > 1 else {}
        key = (codes, scale, zero, *layout.items())
        if key not in self._known:
            self._known[key] = self._traced_back(codes, scale, zero, layout, step, offset)
        return self._known[key]

    def _traced_back(
        self, codes: ir.Value, scale: ir.Value, zero: Value, layout: dict[str, Any], step: Tensor, offset: Tensor | None
    ) -> Value:
        if (whole := stored(codes)) is not None:
            return self._weight(dequantize_linear(whole, step, offset, **layout), codes)
        if (source := codes.producer()) is None:
            return None
        first, own_scale, own_zero = _inputs(source, 3)
        if source.op_type == "QuantizeLinear":
            if not (_same(stored(own_scale), step) and _same(stored(own_zero), offset)):
                return None
            if (weight := stored(first)) is not None:
                whole = quantize_linear(weight, step, offset, **_attributes(source))
                return self._weight(dequantize_linear(whole, step, offset, **layout), first)
            self.anchor = source
            return self._with_activation(first, step, offset, source)
        if source.op_type not in _MOVES_VALUES or step.numel() > 1:
            return None
        inputs = [self._floats(first, scale, zero, {}), *source.inputs[1:]]
        if source.op_type == "Pad" and _attributes(source).get("mode", "constant") == "constant":
            inputs[2:3] = [own_zero and self._floats(own_zero, scale, zero, {})]
            if inputs[2] is None and (own_zero is not None or (offset is not None and offset.any())):
                return None
        if inputs[0] is None:
            return None
        self.anchor = source
        twin = self.node(source.op_type, inputs, dict(source.attributes), num_outputs=len(source.outputs))
        self._known |= {(old, scale, zero): new for old, new in zip(source.outputs, twin.outputs, strict=True)}
        return twin.outputs[codes.index() or 0]

    def _with_activation(self, x: ir.Value, step: Tensor, offset: Tensor | None, quantize: ir.Node) -> ir.Value:
        """Quantizers drop a ReLU or a Clip that their range makes idle. Only that range tells that it was there."""
        named = _attributes(quantize).get("output_dtype")
        dtype = offset.dtype if offset is not None else torch_dtype(named) if named else torch.uint8
        origins = list(_origins(x))
        if step.numel() > 1 or dtype.is_floating_point or None in origins:
            return x
        zero = 0 if offset is None else int(widen(offset))
        low, high = ((limit - zero) * float(step) for limit in integer_range(dtype))
        # A measured range has no whole number as its width; that of ReLU6 or Hardtanh has.
        is_round = 1 <= round(high - low) <= 6 and abs(high - low - round(high - low)) < 1e-5
        if is_round and not all(node and node.op_type in _BOUNDED for node in origins):
            if self.model.opset_imports[""] < 11:
                return self.op("Clip", x, min=low, max=high)
            return self.op("Clip", x, *(self.constant(limit, dtype=np.float32) for limit in (low, high)))
        return self.op("Relu", x) if low == 0 and not all(map(_is_never_negative, origins)) else x

    def _weight(self, values: Tensor, old: ir.Value) -> ir.Value:
        return self.constant(values.float(), str(old.name).removesuffix("_quantized").removesuffix("_Q4"))

    def _real(self, codes: Value, scale: Value, zero: Value, *, axis: int = 1) -> Value:
        if codes is None:
            return None
        step = stored(scale)
        layout = {"axis": axis} if step is not None and step.numel() > 1 else {}  # Before opset 13 there is no axis.
        return self.op("DequantizeLinear", codes, scale, zero, **layout)

    def _float_op(self, node: ir.Node, op_type: str, inputs: list[Value], *without: str, domain: str = "") -> Any:
        """`node` as a float operator, with its name and attributes."""
        fields = {"name": node.name, "domain": domain, "num_outputs": len(node.outputs)}
        outputs = self.node(op_type, inputs, _attributes(node, *without), **fields).outputs
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _rounded(self, y: ir.Value, scale: Value, zero: Value) -> ir.Value:
        return y if scale is None else self.op("QuantizeLinear", y, scale, zero)

    def _bias(self, bias: Value, *scales: Value, factor: float = 1.0) -> Value:
        whole, first, second = map(stored, (bias, *scales))
        if whole is not None and first is not None and second is not None:
            return self._weight(whole.double() * first.double().squeeze() * second.double() * factor, bias)
        scale = self.op("Mul", self.op("Mul", *scales), self.constant(factor, dtype=np.float32)) if bias else None
        return self._real(bias, scale, None, axis=-1)

    def _expand_QLinearConv(self, node: ir.Node) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = _inputs(node, 9)
        if _attributes(node).get("channels_last"):
            return None
        inputs = [
            self._real(x, x_scale, x_zero),
            self._real(w, w_scale, w_zero, axis=0),
            self._bias(bias, x_scale, w_scale),
        ]
        return self._rounded(self._float_op(node, "Conv", inputs, "channels_last"), y_scale, y_zero)

    def _expand_QLinearMatMul(self, node: ir.Node) -> Value:
        given = _inputs(node, 8)
        inputs = [self._real(*given[:3], axis=-2), self._real(*given[3:6], axis=-1)]
        return self._rounded(self._float_op(node, "MatMul", inputs), *given[6:])

    def _expand_QGemm(self, node: ir.Node) -> Value:
        given, attributes = _inputs(node, 9), _attributes(node)
        bias = self._bias(given[6], given[1], given[4], factor=attributes.get("alpha", 1.0))
        inputs = [self._real(*given[:3]), self._real(*given[3:6], axis=0 if attributes.get("transB") else 1), bias]
        return self._rounded(self._float_op(node, "Gemm", inputs), *given[7:])

    def _expand_elementwise(self, node: ir.Node) -> Value:
        op_type, attributes = node.op_type.removeprefix("QLinear"), _attributes(node)
        given = _inputs(node, {"Add": 8, "Mul": 8, "Where": 9, "Concat": len(node.inputs)}.get(op_type, 5))
        older_softmax = op_type == "Softmax" and (attributes["opset"] < 13) != (self.model.opset_imports[""] < 13)
        if attributes.get("channels_last") or older_softmax:
            return None
        result, triples = (given[:2], given[2:]) if op_type == "Concat" else (given[-2:], given[:-2])
        inputs = [triples.pop(0)] if op_type == "Where" else []
        inputs += [self._real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
        return self._rounded(self._float_op(node, op_type, inputs, "channels_last", "opset"), *result)

    def _expand_MatMulInteger(self, node: ir.Node) -> None:
        """The integer sums are cast, and multiplied by the product of both scales."""
        cast = _only_reader(node.outputs[0], "Cast")
        product = _only_reader(cast.outputs[0], "Mul") if cast else None
        if cast is None or product is None:
            return
        x, w, x_zero, w_zero = _inputs(node, 4)
        factor: Value = product.inputs[product.inputs[0] is cast.outputs[0]]
        quantize, scales = x.producer(), factor.producer()
        if quantize is None or scales is None or scales.op_type != "Mul" or "QuantizeLinear" not in quantize.op_type:
            return
        x_scale = (quantize.outputs if quantize.op_type == "DynamicQuantizeLinear" else quantize.inputs)[1]
        if x_scale in scales.inputs:
            is_conv, w_scale = node.op_type == "ConvInteger", scales.inputs[scales.inputs[0] is x_scale]
            self.anchor = product
            inputs = [self._real(x, x_scale, x_zero), self._real(w, w_scale, w_zero, axis=0 if is_conv else -1)]
            self.replace(product.outputs[0], self._float_op(node, "Conv" if is_conv else "MatMul", inputs))

    _expand_ConvInteger = _expand_MatMulInteger

    def _product(self, node: ir.Node, a: ir.Value, b: ir.Value, bias: Value) -> ir.Value:
        product = self.node("MatMul", [a, b], name=node.name).outputs[0]
        return product if bias is None else self.op("Add", product, bias)

    def _expand_MatMulIntegerToFloat(self, node: ir.Node) -> Value:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = _inputs(node, 7)
        return self._product(node, self._real(a, a_scale, a_zero), self._real(b, b_scale, b_zero, axis=-1), bias)

    def _expand_DynamicQuantizeMatMul(self, node: ir.Node) -> Value:
        a, b, scale, zero, bias = _inputs(node, 5)
        return self._product(node, a, self._real(b, scale, zero, axis=-1), bias)

    def _expand_MatMulNBits(self, node: ir.Node) -> Value:
        a, *packed, bias = _inputs(node, 6)
        if not all(each is None or is_stored(each) for each in packed):
            return None
        tensors: Any = map(stored, packed)
        matrix = dequantize_n_bits(*tensors, **_attributes(node, "accuracy_level", "weight_prepacked"))
        return self._product(node, a, self._weight(matrix.T, packed[0]), bias)

    def _expand_QAttention(self, node: ir.Node) -> Any:
        x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _inputs(node, 9)
        inputs = [self._real(x, x_scale, x_zero), self._real(w, w_scale, w_zero, axis=-1), bias, mask, past]
        return self._float_op(node, "Attention", inputs, domain=_MICROSOFT)

    def _expand_QEmbedLayerNormalization(self, node: ir.Node) -> Any:
        given = _inputs(node, 18)
        tables = [self._real(*each) for each in zip(given[2:7], given[8:13], given[13:], strict=True)]
        return self._float_op(node, "EmbedLayerNormalization", [*given[:2], *tables, given[7]], domain=_MICROSOFT)

    def _expand_DynamicQuantizeLSTM(self, node: ir.Node) -> Any:
        given, matrices = _inputs(node, 12), []
        for codes, *parameters in ((given[1], *given[8:10]), (given[2], *given[10:])):
            whole, scale, zero = map(stored, (codes, *parameters))
            if whole is None or scale is None or zero is None:
                return None
            step, offset = (each.float().reshape(len(whole), 1, -1) for each in (scale, zero))
            matrices.append(self._weight(((whole.float() - offset) * step).mT, codes))
        return self._float_op(node, "LSTM", [given[0], *matrices, *given[3:8]])


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    """An omitted zero point is 0."""
    a, b = (torch.zeros(()) if each is None else widen(each).float().squeeze() for each in (first, second))
    return a.shape == b.shape and torch.equal(a, b)


def _origins(value: Value) -> Iterator[ir.Node | None]:
    """The nodes whose results reach `value` with their range intact; None stands for an input of the graph."""
    node = value.producer()
    if node is None or node.op_type not in _KEEPS_RANGE:
        yield node
    else:
        for each in node.inputs if node.op_type == "Concat" else node.inputs[:1]:
            yield from _origins(each)


def _is_never_negative(node: ir.Node | None) -> bool:
    if node is not None and node.op_type in ("Add", "Mul"):
        return all(_is_never_negative(origin) for each in node.inputs for origin in _origins(each))
    if node is not None and node.op_type == "Clip":
        low = stored(_inputs(node, 2)[1])
        return float(_attributes(node).get("min", -1) if low is None else low) >= 0
    return node is not None and node.op_type in ("Relu", "Sigmoid", "HardSigmoid", "Softmax")
