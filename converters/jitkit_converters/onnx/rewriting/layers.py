"""The layers of a model that a smaller dtype applies to."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import onnx_ir as ir
from onnxruntime import GraphOptimizationLevel

from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.onnx.rewriting.calibration import open_session

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("Gemm", "MatMul")
_WEIGHT_INPUTS = dict.fromkeys((*CONVOLUTIONS, *PRODUCTS, "LSTM", "Attention"), 1)
_WEIGHT_INPUTS |= {"Gather": 0, "EmbedLayerNormalization": 2}
_SMALLEST_TABLE = 1024  # Below this, a Gather looks up anchors or sizes, not embeddings.


def folded(model: ir.Model, scratch: Path) -> ir.Model:
    """With constants computed, BatchNorm folded and dropout gone, so that each layer is one node with its weight."""
    editing.save(model, scratch / "plain.onnx")
    open_session(scratch / "plain.onnx", GraphOptimizationLevel.ORT_ENABLE_BASIC, scratch / "optimized.onnx")
    return named(editing.load(scratch / "optimized.onnx"))


def named(model: ir.Model) -> ir.Model:
    """onnxruntime's tools pick nodes by name, and a file need not give them any."""
    editor, seen = editing.Editor(model), set()
    for node in editing.nodes_of(model):
        if not node.name or node.name in seen:
            node.name = editor.name(node.name or node.op_type)
        seen.add(node.name)
    return model


def weight_of(node: ir.Node) -> ir.Value | None:
    weight = node.inputs[_WEIGHT_INPUTS[node.op_type]] if node.op_type in _WEIGHT_INPUTS else None
    tensor = weight.const_value if weight else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    return None if node.op_type == "Gather" and tensor.size < _SMALLEST_TABLE else weight


def matching(model: ir.Model, patterns: Sequence[str]) -> set[ir.Node]:
    """By a node's own name, or by that of a tensor that it stores."""
    names = {
        node: [str(node.name), *(str(each.name) for each in node.inputs if each and each.is_initializer())]
        for node in editing.nodes_of(model)
    }
    found: set[ir.Node] = set()
    for pattern in patterns:
        nodes = [node for node in names if any(name == pattern or fnmatchcase(name, pattern) for name in names[node])]
        if not nodes:
            layers = [str(node.name) for node in names if weight_of(node)]
            close = difflib.get_close_matches(pattern, layers, cutoff=0)
            raise JitkitError(f"--keep-float {pattern} matches no layer. The closest are {listed(close)}.")
        found.update(nodes)
    return found
