"""Names after their layers, for the weights that an exporter only numbered."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from onnx import NodeProto

from jitkit_converters.onnx.file.protos import Site, text
from jitkit_converters.onnx.passes.graph import VIEWS, Graph, Node

_NUMBERED = re.compile(r"(onnx::\w+?_|_v_|val_|[a-z]+_(?=\d+$)|)\d+(_\w+|@\d+)*|.*/Constant(_\d+)?_output_0.*")
_PASSES_ON = VIEWS | {"Cast", "DequantizeLinear", "QuantizeLinear"}
_RESCALES = {"Cast", "Mul", "QuantizeLinear", "DequantizeLinear"}
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias"}
_BIASES = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "FusedConv": 2, "FusedGemm": 2, "QLinearConv": 8, "QGemm": 6}
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def layer_names(graph: Graph, sites: Sequence[Site], names: Collection[str]) -> dict[str, str]:
    """For each numbered tensor among `names`, the name that it had, or would have had, in the exported module."""
    consumers, taken, found = graph.consumers(), set(names), {}
    for name in filter(_NUMBERED.fullmatch, names):
        if not consumers[name]:
            continue
        value, node = name, consumers[name][0]
        while node.op_type in _PASSES_ON and node.outputs and consumers[node.outputs[0]]:
            value, node = node.outputs[0], consumers[node.outputs[0]][0]
        role = _role(node, node.inputs.index(value))
        layer = _layer_of_bias(node, consumers, names) if role == "weight" else ""
        layer = layer or ("" if node.site is None else _scope(sites[node.site][1]))
        if layer:
            alias, count = f"{layer}.{role}", 0
            while alias in taken:
                alias = f"{layer}.{role}_{(count := count + 1)}"
            taken.add(alias)
            found[name] = alias
    return found


def _role(node: Node, index: int) -> str:
    if node.op_type.endswith(("LSTM", "GRU", "RNN")):
        return _RECURRENT.get(index, "state")
    bias = 2 if node.op_type.endswith("Normalization") else _BIASES.get(node.op_type)
    return "bias" if node.op_type in ("Add", "Sub") or index == bias else "weight"


def _layer_of_bias(node: Node, consumers: Mapping[str, list[Node]], names: Collection[str]) -> str:
    """A matrix loses its name when it is transposed, and the bias that is added next does not."""
    if "MatMul" not in node.op_type:
        return ""
    while len(after := consumers[node.outputs[0]]) == 1 and after[0].op_type in _RESCALES:
        node = after[0]
    added = [name for each in after if each.op_type == "Add" and len(after) == 1 for name in each.inputs]
    return next((name.removesuffix(".bias") for name in added if name in names and name.endswith(".bias")), "")


def _scope(proto: NodeProto) -> str:
    """The module that made a node, as either of torch's exporters notes it."""
    for entry in proto.metadata_props:
        if entry.key == _SCOPES_KEY:
            with suppress(ValueError, SyntaxError, LookupError, TypeError):
                return str(ast.literal_eval(entry.value)[-2])
    parts: list[str] = []
    for part in filter(None, text(proto.name).split("/")[:-1]):
        # A container's child repeats the container's name: /layer1/layer1.0/conv1/Conv.
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)
