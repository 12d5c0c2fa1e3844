"""Opening, editing and writing a whole model. Its file is one that jitkit has just written and verified."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.export.names import unused
from jitkit_converters.onnx.export.portability import omit_usual_beta
from jitkit_converters.onnx.file import protos
from jitkit_converters.onnx.file.ir_models import values_of, write_model
from jitkit_converters.onnx.ops.dtypes import from_numpy, to_numpy

_FIRST_IR_WITHOUT_WEIGHT_INPUTS = 4
_MAP_TYPE = "~map"
"""onnx-ir has no type for maps, which skl2onnx's classifiers return, so a note on the value holds it meanwhile."""


def load(path: Path) -> ir.Model:
    """With functions expanded, and every stored tensor an initializer that no input can override."""
    proto = protos.parse(path)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if "map_type" in str(value.type):
            value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.parent)
    ir.external_data.load_to_model(model)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITHOUT_WEIGHT_INPUTS)
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    passes.TopologicalSortPass()(model)
    return model


def save(model: ir.Model, path: Path) -> None:
    omit_usual_beta(model)  # onnxruntime writes out every default.
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)
    write_model(model, path)
    if any(_MAP_TYPE in value.metadata_props for value in values_of(model)):
        proto = protos.parse(path)
        for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
            if value.metadata_props and value.metadata_props[-1].key == _MAP_TYPE:
                value.type.ParseFromString(bytes.fromhex(value.metadata_props.pop().value))
        path.write_bytes(proto.SerializeToString())


def at_least(model: ir.Model, opset: int, purpose: str) -> ir.Model:
    """The model in this opset, unless it has a newer one."""
    if (own := model.opset_imports.setdefault("", opset)) >= opset:
        return model
    try:
        raised = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
        raise JitkitError(
            f"{purpose} needs opset {opset}, and ONNX cannot raise this model from {own}: {first_line(error)}\n"
            f"Add --opset {opset}, which writes the graph afresh."
        ) from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    raised.ir_version = max(raised.ir_version, needed)
    raised.metadata_props.update(model.metadata_props)
    return raised


def nodes_of(model: ir.Model) -> list[ir.Node]:
    return list(ir.traversal.RecursiveGraphIterator(model.graph))


def stored(value: ir.Value | None) -> Tensor | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else from_numpy(np.array(tensor.numpy()))


def is_stored(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


class Editor:
    """Adds nodes and tensors to a model, under names that no graph of it has."""

    def __init__(self, model: ir.Model, prefix: str = "") -> None:
        self.model, self._prefix = model, prefix
        self.anchor = model.graph[0]
        """New nodes go before this one."""
        self._taken = {str(value.name) for value in values_of(model)} | {str(node.name) for node in nodes_of(model)}
        self._count = itertools.count()

    def name(self, stem: str) -> str:
        self._taken.add(name := unused(stem, self._taken))
        return name

    def constant(self, value: Any, stem: str | None = None, dtype: Any = None) -> ir.Value:
        name = self.name(stem or f"{self._prefix}constant_{next(self._count)}")
        tensor = ir.tensor(to_numpy(value.contiguous()) if isinstance(value, Tensor) else np.array(value, dtype))
        made = ir.Value(
            name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
        )
        self.model.graph.register_initializer(made)
        return made

    def node(self, op_type: str, inputs: Sequence[Any], attributes: Any = None, **fields: Any) -> ir.Node:
        fields.setdefault("name", self.name(f"{self._prefix}{op_type}_{next(self._count)}"))
        node = ir.node(op_type, inputs, attributes, **fields)
        for value in node.outputs:
            value.name = self.name(f"{node.name or op_type}_output")
        assert self.anchor.graph is not None
        self.anchor.graph.insert_before(self.anchor, node)
        return node

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes).outputs[0]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """All that read `old` read `new`. An output keeps its name."""
        if old.is_graph_output():
            self.anchor = old.producer() or self.anchor
            last = new if self._can_be_output(new, old) else self.op("Identity", new)
            last.type, last.shape = old.type, old.shape
            last.name, old.name = old.name, last.name
            new = last
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    @staticmethod
    def _can_be_output(new: ir.Value, old: ir.Value) -> bool:
        return new.producer() is not None and new.graph is old.graph and not new.is_graph_output()
