"""Older opsets. torch's exporter starts at 18, and keeps that without a word where it fails to go lower."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from jitkit_converters.export.errors import CaptureError

EXPORTED = 18


def lower(model: ir.Model, opset: int) -> None:
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        since, expand = _EXPANSIONS.get(node.op_type, (0, None))
        # OpenCV 4 passes over the bounds of a Shape, so they become a Slice in any opset.
        if expand is not None and (opset < since or (node.op_type == "Shape" and node.attributes)):
            tape = ir.tape.Tape()
            result = expand(tape, node)
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs[:1], [result])
    passes.NameFixPass()(model)
    if opset >= EXPORTED:
        return
    missing = {node.op_type for node in ir.traversal.RecursiveGraphIterator(model.graph) if not _respell(node, opset)}
    if missing:
        raise CaptureError(f"opset {opset} cannot express its {', '.join(sorted(missing))}. Give a higher --opset.")
    for graph in model.graphs():
        graph.opset_imports[""] = opset
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def _respell(node: ir.Node, opset: int) -> bool:
    """Fit a node to its older schema: inputs become the attributes of the same name, and idle attributes go."""
    node.version = None
    if not onnx.defs.has(node.op_type, opset):
        return False
    old, new = onnx.defs.get_schema(node.op_type, opset), onnx.defs.get_schema(node.op_type, EXPORTED)
    if len(node.inputs) > old.max_input:
        for formal, value in list(zip(new.inputs, node.inputs, strict=False))[old.max_input :]:
            if value is not None:
                tensor = ir.convenience.get_const_tensor(value)
                if tensor is None or formal.name not in old.attributes:
                    return False
                values = tensor.numpy().reshape(-1).tolist()
                is_float = tensor.dtype.is_floating_point()
                node.attributes.add(
                    ir.AttrFloat32(formal.name, *values) if is_float else ir.AttrInt64s(formal.name, values)
                )
        node.resize_inputs(old.max_input)
    for name in [name for name in node.attributes if name not in old.attributes]:
        attribute = node.attributes.pop(name)
        if (node.op_type, name) not in _IDLE and not _is_default(attribute.value, new.attributes[name].default_value):
            return False
    if node.op_type == "Resize" and opset < 13:
        _fill_resize_inputs(node)
    return True


# The first matters only to empty tensors; the second repeats the number of outputs.
_IDLE = {("Reshape", "allowzero"), ("Split", "num_outputs")}


def _is_default(value: Any, default: onnx.AttributeProto) -> bool:
    if not default.name:
        return isinstance(value, tuple | list) and all(each == 1 for each in value)  # Dilations.
    return bool((value.encode() if isinstance(value, str) else value) == onnx.helper.get_attribute_value(default))


def _fill_resize_inputs(node: ir.Node) -> None:
    assert node.graph is not None
    empty = ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, np.float32))})
    node.graph.insert_before(node, empty)
    for index in (1, 2):
        if node.inputs[index] is None:
            node.replace_input_with(index, empty.outputs[0])


def _constant(tape: ir.tape.Tape, value: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value, (dtype or ir.DataType.FLOAT).numpy()))})


def _layer_norm(tape: ir.tape.Tape, node: ir.Node) -> ir.Value:
    x, scale, *bias = node.inputs
    assert x is not None
    axis = node.attributes.get_int("axis", -1)
    axes = {"axes": list(range(axis, 0 if axis < 0 else len(x.shape or ())))}
    centred = tape.op("Sub", [x, tape.op("ReduceMean", [x], axes)])
    variance = tape.op("ReduceMean", [tape.op("Pow", [centred, _constant(tape, 2, x.dtype)])], axes)
    epsilon = _constant(tape, node.attributes.get_float("epsilon", 1e-5), x.dtype)
    scaled = tape.op("Mul", [tape.op("Div", [centred, tape.op("Sqrt", [tape.op("Add", [variance, epsilon])])]), scale])
    return tape.op("Add", [scaled, *bias]) if any(bias) else scaled


def _hard_swish(tape: ir.tape.Tape, node: ir.Node) -> ir.Value:
    return tape.op("Mul", [node.inputs[0], tape.op("HardSigmoid", node.inputs, {"alpha": 1 / 6, "beta": 0.5})])


def _shape(tape: ir.tape.Tape, node: ir.Node) -> ir.Value:
    bounds = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**62)
    return tape.op("Slice", [tape.op("Shape", node.inputs), *(_constant(tape, [each]) for each in bounds)])


def _softmax(tape: ir.tape.Tape, node: ir.Node) -> ir.Value:
    """Before opset 13, all axes from `axis` on count as one, so only the last means the same."""
    x, axis = node.inputs[0], node.attributes.get_int("axis", -1)
    assert x is not None
    order = list(range(len(x.shape or ())))
    if axis in (-1, len(order) - 1):
        return tape.op(node.op_type, [x], {"axis": axis})
    order[axis], order[-1] = order[-1], order[axis]
    result = tape.op(node.op_type, [tape.op("Transpose", [x], {"perm": order})], {"axis": -1})
    return tape.op("Transpose", [result], {"perm": order})


def _or_equal(strict: str) -> Callable[[ir.tape.Tape, ir.Node], ir.Value]:
    return lambda tape, node: tape.op("Or", [tape.op(strict, node.inputs), tape.op("Equal", node.inputs)])


_EXPANSIONS: dict[str, tuple[int, Callable[[ir.tape.Tape, ir.Node], ir.Value] | None]] = {
    "LayerNormalization": (17, _layer_norm),
    "Shape": (15, _shape),
    "HardSwish": (14, _hard_swish),
    "Softmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "GreaterOrEqual": (12, _or_equal("Greater")),
    "LessOrEqual": (12, _or_equal("Less")),
}
