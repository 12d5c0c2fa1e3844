"""Preparing a program so that torch's exporter gets its attention right."""

import math
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from jitkit_converters.export import nodes

aten = torch.ops.aten


def prepare_attention(module: GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        users = list(node.users)
        result = _with_empty_rows_at_zero(graph, node)
        # The exporter's passes disagree on how the result lies in memory, and then a view of it fails.
        with graph.inserting_after(result):
            dense = graph.call_function(aten.clone.default, (result,), {"memory_format": torch.contiguous_format})
        dense.meta.update(node.meta)
        for user in users:
            user.replace_input_with(node, dense)
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    module.recompile()


def _with_empty_rows_at_zero(graph: Graph, node: Node) -> Node:
    """A query that may attend to nothing, as under padding on the left, gives zeros in torch and NaN in the export."""
    mask: Any = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
    if mask is None:
        return node
    is_bool = nodes.value(mask).dtype == torch.bool
    with graph.inserting_before(node):
        allowed = mask if is_bool else graph.call_function(aten.ne.Scalar, (mask, -math.inf))
        any_allowed = graph.call_function(aten.any.dim, (allowed, -1, True))
        is_empty = graph.call_function(aten.logical_not.default, (any_allowed,))
        if is_bool:
            opened = graph.call_function(aten.logical_or.default, (mask, is_empty))
        else:
            opened = graph.call_function(aten.masked_fill.Scalar, (mask, is_empty, 0))
    if len(node.args) > 3:
        node.update_arg(3, opened)
    else:
        node.update_kwarg("attn_mask", opened)
    with graph.inserting_after(node):
        return graph.call_function(aten.masked_fill.Scalar, (node, is_empty, 0))
