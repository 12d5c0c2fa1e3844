"""A model in int8, through onnxruntime's quantizer."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.onnx.rewriting.calibration import Feed, Reader
from jitkit_converters.onnx.rewriting.layers import CONVOLUTIONS, PRODUCTS, folded, matching, weight_of
from jitkit_converters.protocol import Finding

CALIBRATED = (*CONVOLUTIONS, *PRODUCTS, "Gather")
ACTIVATIONS = ("Relu", "Clip")
WEIGHT_LIMIT = 64
"""Weights keep seven bits: on x86 without VNNI, onnxruntime's sums of two products overflow with eight."""

_PER_CHANNEL_OPSET = 13
_BETWEEN_CONVOLUTIONS = {*ACTIVATIONS, "Add", "Mul", "Concat", "Split", "Resize", "Pad", "Sigmoid", "LeakyRelu"}
_BETWEEN_CONVOLUTIONS |= {"MaxPool", "AveragePool", "GlobalAveragePool"}


def prepared(model: ir.Model, scratch: Path) -> ir.Model:
    return folded(editing.at_least(model, _PER_CHANNEL_OPSET, "int8"), scratch)


def to_int8(
    model: ir.Model, feeds: Sequence[Feed], keep_float: Sequence[str], scratch: Path
) -> tuple[ir.Model, list[Finding]]:
    model = prepared(model, scratch)
    kept = matching(model, keep_float)
    layers = [node for node in editing.nodes_of(model) if node not in kept and _is_quantizable(node)]
    if not layers:
        raise JitkitError("The model has no convolution, linear layer, LSTM or embedding left for int8 to apply to.")
    # The calibrator sees neither into subgraphs nor into recurrent and fused layers.
    static = [node for node in layers if feeds and node.op_type in CALIBRATED and node.graph is model.graph]
    dynamic = [node for node in layers if node not in static]
    source, large = scratch / "float.onnx", editing.is_large(model)
    editing.save(model, source)
    if static:
        nodes = _with_those_between(model, static, kept)
        quantize_static(
            source,
            source := scratch / "static.onnx",
            Reader(feeds),
            op_types_to_quantize=list({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            use_external_data_format=large,
            extra_options={
                "OpTypesToExcludeOutputQuantization": list(PRODUCTS),
                "DefaultTensorType": ir.DataType.FLOAT,
            },
        )
    convolves = any(node.op_type == "Conv" for node in dynamic)
    if dynamic:
        quantize_dynamic(
            source,
            source := scratch / "dynamic.onnx",
            op_types_to_quantize=list({node.op_type for node in dynamic} | {"MatMul"}),
            # The quantizer first turns each Gemm into a MatMul, under this name.
            nodes_to_quantize=[f"{node.name}{end}" for node in dynamic for end in ("", "_MatMul")],
            per_channel=True,
            reduce_range=not convolves,
            weight_type=QuantType.QUInt8 if convolves else QuantType.QInt8,  # All that most ConvInteger kernels take.
            use_external_data_format=large,
            extra_options={"EnableSubgraph": True, "DefaultTensorType": ir.DataType.FLOAT},
        )
    message = "Without --data, convolutions are quantized on each call, which makes them smaller but seldom faster."
    return editing.load(source), [Finding("dynamic_convolutions", message)] if convolves and not feeds else []


def _is_quantizable(node: ir.Node) -> bool:
    """The quantizer looks for a weight in the node's own graph."""
    weight = weight_of(node)
    return weight is not None and weight.graph is node.graph


def _with_those_between(model: ir.Model, layers: Sequence[ir.Node], kept: set[ir.Node]) -> set[ir.Node]:
    """Values stay integers from one convolution to the next. What decodes the last one's output stays in float."""
    convolutions = {node for node in layers if node.op_type in CONVOLUTIONS}
    after, before = set(convolutions), set(convolutions)
    for node in model.graph:
        if node.op_type in _BETWEEN_CONVOLUTIONS and node not in kept:
            operands = node.inputs if node.op_type in ("Add", "Mul", "Concat") else node.inputs[:1]
            after.update([node] if all(each and each.producer() in after for each in operands) else ())
    for node in reversed(model.graph):
        pools = node.op_type in ("GlobalAveragePool", "MaxPool", "AveragePool", *ACTIVATIONS)
        if node in after and (pools or not before.isdisjoint(node.successors())):
            before.add(node)
    return {*layers, *before}
