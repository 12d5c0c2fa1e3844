"""A model's checks of its input, in a format that has no way to raise an error."""

from functools import partial

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from jitkit_converters.export import nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.torch_compat import ASSERT_ASYNC

aten = torch.ops.aten


def enforce_checks(program: ExportedProgram) -> None:
    """A graph's first result becomes row 0 of a stack of one, or where a check fails row 1, which runtimes refuse."""
    for module in nodes.graph_modules(program.graph_module):
        for check in module.graph.find_nodes(op="call_function", target=ASSERT_ASYNC):
            _enforce(check)
        module.recompile()
    outputs = program.graph.output_node().args[0]
    for spec, output in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(output, Node):
            spec.arg.name = output.name


def _enforce(check: Node) -> None:
    graph, output = check.graph, check.graph.output_node()
    result = next((node for node in output.all_input_nodes if isinstance(nodes.value(node), Tensor)), None)
    if result is None:
        raise CaptureError("it checks its input and returns no tensor. Convert it to .pt2, .pt or .py instead.")

    add = partial(nodes.add_call, graph)
    with graph.inserting_before(output):
        row = add(aten.to.dtype, add(aten.logical_not.default, check.args[0]), torch.int64)
        stack = add(aten.unsqueeze.default, result, 0)
        checked = add(
            aten.squeeze.dim, add(aten.index_select.default, stack, 0, add(aten.reshape.default, row, [1])), 0
        )
    output.replace_input_with(result, checked)
    graph.erase_node(check)
