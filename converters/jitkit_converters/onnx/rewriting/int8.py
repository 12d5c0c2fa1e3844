"""A model in int8, through onnxruntime's quantizer."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.file.ir_models import is_large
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
    _untie_weights(model, transpose=bool(dynamic))
    source, large = scratch / "float.onnx", is_large(model)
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


def _untie_weights(model: ir.Model, transpose: bool) -> None:
    """Give each way of reading a weight its own copy: the quantizer takes the first reader's axis for all of them.

    With `transpose`, no Gemm keeps `transB`. The dynamic quantizer would transpose in place, once for each reader.
    """
    editor, copies = editing.Editor(model), dict[tuple[ir.Value, object], ir.Value]()
    for node in editing.nodes_of(model):
        if (weight := weight_of(node)) is None or weight.const_value is None or node.graph is not model.graph:
            continue
        key, turns = (weight, _way(node)), transpose and node.attributes.get_int("transB")
        if key not in copies and (turns or len(set(map(_way, weight.consumers()))) > 1):
            values = weight.const_value.numpy()
            copies[key] = editor.constant(values.T if turns else values, f"{weight.name}_{node.op_type}")
        if key in copies:
            node.replace_input_with(node.inputs.index(weight), copies[key])
        if turns:
            del node.attributes["transB"]
    for (old, _), new in copies.items():
        if not old.uses() and old.is_initializer():
            new.name = model.graph.initializers.pop(str(old.name)).name


def _way(reader: ir.Node) -> tuple[str, bool]:
    return reader.op_type, bool(reader.attributes.get_int("transB"))


def _is_quantizable(node: ir.Node) -> bool:
    """The quantizer looks for a weight in the node's own graph. Products must be unscaled, and by a matrix."""
    if (weight := weight_of(node)) is None or weight.graph is not node.graph:
        return False
    is_scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    return node.op_type not in PRODUCTS or (len(weight.shape or ()) == 2 and not is_scaled)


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
