"""The sizes at which a capture may stop being the model.

A tracer follows one side of `if x.shape[0] > 8`, and notes what it assumed. Most such notes come from torch's own
kernels and change no result, so they are no reason to refuse: they tell at which sizes to compare.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from jitkit_converters.export.program import Capture, Example, input_values

_USUAL_SIZES = (*range(1, 10), *(2**power for power in range(4, 17)))


def doubtful_sizes(capture: Capture) -> list[tuple[str | int, int]]:
    """For each assumption, a size that breaks it, with the name of the axis or the position of the integer input."""
    programs = [capture.program, *(path.program for path in capture.paths if path.program is not None)]
    found = dict.fromkeys(doubt for program in programs for doubt in _doubts(program, capture.example))
    return sorted(found, key=lambda each: each[1])


def _doubts(program: ExportedProgram, example: Example) -> list[tuple[str | int, int]]:
    symbols: dict[Any, tuple[str | int, Any]] = {}
    for position, (value, free) in enumerate(zip(input_values(program, example), example.free, strict=True)):
        sizes = (
            {position: value} if isinstance(value, torch.SymInt) else {name: value.shape[i] for i, name in free.items()}
        )
        symbols |= {size.node.expr: (name, size.node) for name, size in sizes.items() if size.node.expr.is_Symbol}
    found: dict[tuple[str | int, int], None] = {}
    hints = {symbol: node.hint for symbol, (_, node) in symbols.items()}
    for symbol, (name, node) in symbols.items():
        for assumption in {node.shape_env.replace(guard.expr) for guard in node.shape_env.guards}:
            if symbol in assumption.free_symbols:
                found |= {(name, size): None for size in _breaking(assumption, symbol, hints, isinstance(name, int))}
    return list(found)


def _breaking(assumption: Any, symbol: Any, hints: dict[Any, Any], signed: bool) -> list[int]:
    """The sizes nearest to the example's, one on each side, at which the assumption is false."""
    near = {abs(int(number)) + step for number in assumption.atoms() if number.is_Integer for step in (-1, 0, 1)}
    sizes = sorted(size for size in {*_USUAL_SIZES, *near, -1, 0} if (size > 0 or signed) and size < 2**24)
    sides = [size for size in sizes if size > hints[symbol]], [size for size in sizes[::-1] if size < hints[symbol]]

    def breaks(size: int) -> bool:
        try:
            return not assumption.xreplace(hints | {symbol: size})
        except (ZeroDivisionError, TypeError, ValueError, AssertionError):
            return False

    return [size for side in sides if (size := next(filter(breaks, side), None)) is not None]
