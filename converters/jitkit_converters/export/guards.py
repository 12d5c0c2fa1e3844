"""Shape guards: the sizes at which a capture may stop being the model.

A tracer follows one side of `if x.shape[0] > 8`, and records that as a guard. Most guards come from torch's own
kernels and change no result, so they are no reason to refuse: they tell at which sizes to compare.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from jitkit_converters.export.program import Capture, Example, input_values
from jitkit_converters.torch_compat import shape_guards, size_expr, size_hint

_USUAL_SIZES = (*range(1, 10), *(2**power for power in range(4, 17)))


def doubtful_sizes(capture: Capture) -> list[tuple[str | int, int]]:
    """For each guard, a size that breaks it, with the name of the axis or the position of the integer input."""
    programs = [capture.program, *(path.program for path in capture.paths if path.program is not None)]
    found = dict.fromkeys(each for program in programs for each in _guard_failures(program, capture.example))
    return sorted(found, key=lambda each: each[1])


def _guard_failures(program: ExportedProgram, example: Example) -> Iterator[tuple[str | int, int]]:
    symbols: dict[Any, tuple[str | int, torch.SymInt]] = {}
    for position, (value, free) in enumerate(zip(input_values(program, example), example.free, strict=True)):
        sizes = {position: value} if isinstance(value, torch.SymInt) else {n: value.shape[i] for i, n in free.items()}
        symbols |= {size_expr(size): (name, size) for name, size in sizes.items() if size_expr(size).is_Symbol}
    hints = {symbol: size_hint(size) for symbol, (_, size) in symbols.items()}
    for symbol, (name, size) in symbols.items():
        for guard in shape_guards(size):
            if symbol in guard.free_symbols:
                yield from ((name, each) for each in _breaking(guard, symbol, hints, isinstance(name, int)))


def _breaking(guard: Any, symbol: Any, hints: dict[Any, Any], signed: bool) -> list[int]:
    """The sizes nearest to the example's, one on each side, at which the guard is false."""
    near = {abs(int(number)) + step for number in guard.atoms() if number.is_Integer for step in (-1, 0, 1)}
    sizes = sorted(size for size in {*_USUAL_SIZES, *near, -1, 0} if (size > 0 or signed) and size < 2**24)
    sides = [size for size in sizes if size > hints[symbol]], [size for size in sizes[::-1] if size < hints[symbol]]

    def breaks(size: int) -> bool:
        try:
            return not guard.xreplace(hints | {symbol: size})
        except (ZeroDivisionError, TypeError, ValueError, AssertionError):
            return False

    return [size for side in sides if (size := next(filter(breaks, side), None)) is not None]
