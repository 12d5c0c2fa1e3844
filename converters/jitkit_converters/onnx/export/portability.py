"""Spellings of the legacy exporter, in place of valid ones that OpenCV refuses or gets wrong."""

import onnx_ir as ir
import torch
from torch.fx import GraphModule

aten = torch.ops.aten


def pool_by_mean(module: GraphModule) -> None:
    """On channels-last memory, the exporter spells a global pooling with strides, as a gather of computed indices."""
    for node in module.graph.find_nodes(op="call_function", target=aten.adaptive_avg_pool2d.default):
        if all(size == 1 for size in node.args[1]):
            node.target, node.args = aten.mean.dim, (node.args[0], [-2, -1], True)
    module.recompile()


def omit_usual_beta(model: ir.Model) -> None:
    """OpenCV takes any product with a HardSigmoid that states its beta for a HardSwish, and drops the other factor."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_type == "HardSigmoid" and node.attributes.get_float("beta") == 0.5:
            del node.attributes["beta"]
