"""A new .pt2 file from any module."""

from __future__ import annotations

import copy
from pathlib import Path

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from jitkit_converters.export.errors import CaptureError, first_line
from jitkit_converters.export.nodes import graph_modules
from jitkit_converters.export.program import Capture, quiet
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import tree_leaves, tree_map_only

_SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def write(capture: Capture, path: Path, metadata: str | None) -> list[Finding]:
    program = copy.copy(capture.program)
    symbols: set[object] = set()
    for module in graph_modules(program.graph_module):
        for node in module.graph.nodes:
            values = tree_leaves(node.meta.get("val"))
            symbols.update(free_symbols([value for value in values if isinstance(value, _SYMBOLIC)]))
            for key in ("stack_trace", "from_node"):  # These hold paths of this machine.
                node.meta.pop(key, None)
    # The tracer's own assumptions about sizes, such as a batch above one, would make the loader refuse good input.
    # The caller checks the file at the sizes where they fail.
    program._guards_code = []
    free = capture.axis_names()
    program._range_constraints = {
        symbol: ValueRanges(min(bounds.lower, 2), int_oo) if str(symbol) in free else bounds
        for symbol, bounds in program.range_constraints.items()
        if symbol in symbols  # The loader warns of any other.
    }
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
