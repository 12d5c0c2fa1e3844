"""A new .pt2 file from any module."""

import copy
from pathlib import Path

import torch
from torch import Tensor

from jitkit_converters.export.errors import CaptureError, first_line
from jitkit_converters.export.nodes import graph_modules
from jitkit_converters.export.program import Capture, quiet
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import drop_shape_guards, tree_leaves, tree_map_only


def write(capture: Capture, path: Path, metadata: str | None) -> list[Finding]:
    program = copy.copy(capture.program)
    nodes = [node for module in graph_modules(program.graph_module) for node in module.graph.nodes]
    for node in nodes:
        for key in ("stack_trace", "from_node"):  # These hold paths of this machine.
            node.meta.pop(key, None)
    # The tracer's shape guards, such as a batch above one, would make the loader refuse good input.
    # The caller checks the file at the sizes where they fail.
    drop_shape_guards(program, tree_leaves([node.meta.get("val") for node in nodes]), capture.axis_names())
    # The caller's example may be private data; the loader needs only its shapes.
    program.example_inputs = tree_map_only(Tensor, torch.zeros_like, program.example_inputs)
    with quiet(), path.open("wb") as file:
        try:
            torch.export.save(program, file, extra_files={} if metadata is None else {"jitkit.json": metadata})
        except OSError:
            raise
        except Exception as error:  # The serializer's errors share no base class.
            raise CaptureError(f"torch.export cannot save it: {first_line(error.__cause__ or error)}") from error
    return []
