"""Whether jitkit computes what the format's own runtime does, and where the two part."""

from __future__ import annotations

from typing import Any

from torch import nn

from jitkit.checks.doctor.verdict import Outcome, Status
from jitkit.checks.values import intermediates
from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating
from jitkit.core.state import state_of
from jitkit.probing.noise import draws_noise, held_noise, held_outputs
from jitkit.probing.precision import is_rounding
from jitkit.runtime.sessions import SessionForward
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.protocol import Format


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
    if is_rounding(gap, model, inputs, expected):
        message = f"They differ from {own.runtime}'s by {gap}{noise}, and about as much from those in float64."
        status: Status = "passed" if gap.within(tolerances.THREE_DIGITS) else "note"
        return status, f"The outputs are sensitive to rounding. {message}"
    return "failed", (
        f"The outputs differ from {own.runtime}'s by {gap}. "
        f"{_first_difference(model, inputs, own, hold)} Do not train this file with jitkit; report that operator."
    )


def _first_difference(model: nn.Module, inputs: tuple[Any, ...], own: Format, hold: bool) -> str:
    state = state_of(model)
    nodes = own.value_names(state.loaded)
    try:
        theirs = SessionForward(state.path, state, optimize=False, outputs=list(nodes), hold_noise=hold)(*inputs)
    except JitkitError as error:
        return f"The values inside cannot be compared ({first_line(error)})."
    with evaluating(model), held_noise(hold):
        _, ours = intermediates(model, list(nodes), *inputs)
    for name, expected in zip(nodes, theirs if len(nodes) > 1 else [theirs], strict=True):
        gap = difference(ours[name], expected)
        if not gap.within(tolerances.of_file(model)):
            return f"The first node that differs is {nodes[name]}, by {gap.absolute:.3g} in its output {name!r}."
    return "No single node differs, so the cause lies in how jitkit combines them."
