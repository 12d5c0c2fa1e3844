"""Whether jitkit computes what the format's own runtime does, and where the two part."""

from __future__ import annotations

from typing import Any

from torch import nn

from jitkit.checks.doctor.verdict import Outcome, Status
from jitkit.checks.values import intermediates
from jitkit.core import tolerances
from jitkit.core.difference import Difference, difference
from jitkit.core.isolation import evaluating
from jitkit.core.state import state_of
from jitkit.probing.noise import draws_noise, held_noise, held_outputs
from jitkit.probing.precision import is_rounding
from jitkit.runtime.sessions import SessionForward
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.protocol import Format

_JUMP = 30


def check_against_runtime(model: nn.Module, inputs: tuple[Any, ...], own: Format) -> Outcome:
    """`model` is on the CPU, with the weights of its file."""
    state, hold = state_of(model), draws_noise(model, inputs)
    try:
        expected = SessionForward(state.path, state, optimize=False, hold_noise=hold)(*inputs)
    except JitkitError as error:
        return "note", f"There is nothing to compare with: {first_line(error)}"
    gap, noise = difference(held_outputs(model, inputs), expected), ", with the noise held equal" if hold else ""
    if gap.within(tolerances.of_file(model)):
        return "passed", f"The outputs equal {own.runtime}'s{noise} (largest difference {gap.absolute:.1e})."
    if not is_rounding(gap, model, inputs, expected) and (fault := _first_fault(model, inputs, own, hold, gap)):
        return "failed", (
            f"The outputs differ from {own.runtime}'s by {gap}. {fault} "
            "Do not train this file with jitkit; please report that operator."
        )
    status: Status = "passed" if gap.within(tolerances.THREE_DIGITS) else "note"
    return status, f"The outputs differ from {own.runtime}'s by {gap}{noise}, as the model magnifies rounding errors."


def _first_fault(model: nn.Module, inputs: tuple[Any, ...], own: Format, hold: bool, final: Difference) -> str | None:
    """None where the gap only grows by degrees, as rounding does. A wrong operator makes it jump."""
    state, tolerance = state_of(model), tolerances.of_conversion(model, tolerances.NEW_FILE)
    nodes = own.value_names(state.loaded)
    try:
        theirs = SessionForward(state.path, state, optimize=False, outputs=list(nodes), hold_noise=hold)(*inputs)
    except JitkitError as error:
        return f"The values inside cannot be compared ({first_line(error)})."
    with evaluating(model), held_noise(hold):
        _, ours = intermediates(model, list(nodes), *inputs)
    largest = 0.0
    for name, expected in zip(nodes, theirs if len(nodes) > 1 else [theirs], strict=True):
        gap = difference(ours[name], expected)
        if not gap.within(max(tolerance, _JUMP * largest)):
            return f"The first node that differs is {nodes[name]}, by {gap.absolute:.3g} in its output {name!r}."
        largest = max(largest, gap.relative)
        if largest > tolerance:  # From here on a division or a phase may jump, too.
            return None
    if final.within(_JUMP * largest):
        return None
    return "No single node differs, so the cause lies in how jitkit combines them."
