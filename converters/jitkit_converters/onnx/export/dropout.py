"""Dropout in a new file: as a node that only training uses, or as plain noise where it is on by design."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram
from torch.fx import Node

from jitkit_converters.export.nodes import add_call, graph_modules

aten = torch.ops.aten


def spell_out_active_dropout(program: ExportedProgram) -> list[Node]:
    """Gives the dropout that is off. onnxruntime's optimizer removes a Dropout node even where it is on."""
    idle = []
    for module in graph_modules(program.graph_module):
        for node in list(module.graph.nodes):
            if node.target in (aten.dropout.default, aten.dropout_.default) and 0 < node.args[1] < 1:
                if node.args[2]:
                    _spell_out(node)
                else:
                    idle.append(node)
        module.recompile()
    return idle


def _spell_out(node: Any) -> None:
    graph, (x, rate, _) = node.graph, node.args
    with graph.inserting_before(node):
        kept = add_call(graph, aten.lt.Scalar, add_call(graph, aten.rand_like.default, x), 1 - rate)
        scale = add_call(graph, aten.div.Tensor, add_call(graph, aten.type_as.default, kept, x), 1 - rate)
    node.target, node.args = aten.mul.Tensor if node.target is aten.dropout.default else aten.mul_.Tensor, (x, scale)


@contextmanager
def switched_on(idle: list[Node]) -> Iterator[None]:
    """The exporter removes dropout that is off, and then the file would train without it."""

    def switch(on: bool) -> None:
        for node in idle:
            node.target = aten.dropout.default  # Switched on, the in-place form would be spelled out with noise.
            node.update_arg(2, on)
        for module in filter(None, {node.graph.owning_module for node in idle}):
            module.recompile()

    switch(True)
    try:
        yield
    finally:
        switch(False)


def switch_off(model: ir.Model) -> None:
    """Without its third input, a Dropout node is an identity in every runtime."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_type == "Dropout":
            node.resize_inputs(2)
    passes.RemoveUnusedNodesPass()(model)
