"""A model in half precision, through onnxruntime's converter."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from jitkit_converters.errors import listed
from jitkit_converters.onnx.file.ir_models import values_of
from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.onnx.rewriting.calibration import Feed, ranges_of
from jitkit_converters.onnx.rewriting.layers import matching, named
from jitkit_converters.onnx.rewriting.preprocessing import PREFIX
from jitkit_converters.protocol import Finding

_LARGEST = float(np.finfo(np.float16).max)
_MASKS = 1e8  # From here on a value only stands for infinity, and may be clipped.


def to_float16(
    model: ir.Model, feeds: Sequence[Feed], keep_float: Sequence[str], scratch: Path
) -> tuple[ir.Model, list[Finding]]:
    kept, source = matching(named(model), keep_float), scratch / "float.onnx"
    kept.update(node for node in model.graph if str(node.name).startswith(PREFIX))
    editing.save(model, source)
    ranges = ranges_of(source, feeds) if feeds else {}
    wide = {value for value in values_of(model) if _overflows(value, ranges.get(str(value.name), ()))}
    nodes = [node for node in editing.nodes_of(model) if not wide.isdisjoint((*node.inputs, *node.outputs))]
    # The converter puts the casts around a node that it leaves out into the main graph, wherever that node lies.
    nested = {node.op_type for node in editing.nodes_of(model) if node.graph is not model.graph}
    halved = convert_float_to_float16(
        str(source),
        keep_io_types=True,
        op_block_list=[name for name in DEFAULT_OP_BLOCK_LIST if name not in nested],
        node_block_list=[node.name for node in (*kept, *nodes)],
    )
    # onnxruntime 1.27 writes a value's cast once for each float32 node that reads it.
    distinct = list({tuple(node.output): node for node in halved.graph.node}.values())
    del halved.graph.node[:]
    halved.graph.node.extend(distinct)
    onnx.save(halved, scratch / "half.onnx", save_as_external_data=True)
    result = editing.load(scratch / "half.onnx")
    _drop_round_trips(result)
    _part_transposes(result)
    message = f"These nodes stay in float32, as they have values beyond float16: {listed([n.name for n in nodes])}."
    return result, [Finding("kept_in_float32", message)] if nodes else []


def _overflows(value: ir.Value, measured: Sequence[float]) -> bool:
    stored = value.const_value if value.dtype == ir.DataType.FLOAT else None
    sizes = np.abs(measured if stored is None else stored.numpy())
    is_weight = stored is not None and stored.size > 1 and stored.numpy().min() > -_MASKS
    return bool(((sizes > _LARGEST) & (sizes < (np.inf if is_weight else _MASKS))).any())


def _part_transposes(model: ir.Model) -> None:
    """onnxruntime 1.32 can crash on the CPU as it fuses a float16 Transpose into a linear layer. A Sum of one stays."""
    editor = editing.Editor(model)
    for node in editing.nodes_of(model):
        x = node.inputs[0] if node.op_type == "MatMul" and editing.is_stored(node.inputs[1]) else None
        if x is not None and (source := x.producer()) and source.op_type == "Transpose":
            editor.anchor = node
            node.replace_input_with(0, editor.op("Sum", x))


def _drop_round_trips(model: ir.Model) -> None:
    """The converter passes values between two float32 nodes through float16, where they would overflow after all."""

    def source(value: ir.Value | None, to: ir.DataType) -> ir.Value | None:
        node = value and value.producer()
        return node.inputs[0] if node and node.op_type == "Cast" and node.attributes["to"].value == to else None

    editor = editing.Editor(model)
    for node in editing.nodes_of(model):
        first = source(source(node.outputs[0], ir.DataType.FLOAT), ir.DataType.FLOAT16)
        if first is not None and first.dtype == ir.DataType.FLOAT:
            editor.replace(node.outputs[0], first)
