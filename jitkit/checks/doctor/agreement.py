"""Whether jitkit computes what the format's own runtime does, and where the two part."""

from __future__ import annotations

from typing import Any

from torch import nn

from jitkit.checks.doctor.verdict import Outcome
from jitkit.checks.values import intermediates
from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating
from jitkit.core.state import state_of
from jitkit.probing.running import outputs_of
from jitkit.runtime.sessions import SessionForward
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.protocol import Format


def check_against_runtime(model: nn.Module, inputs: tuple[Any, ...], own: Format) -> Outcome:
    """`model` is on the CPU, with the weights of its file."""
    state = state_of(model)
    try:
        expected = SessionForward(state.path, state, optimize=False)(*inputs)
    except JitkitError as error:
        return "note", f"There is nothing to compare with: {first_line(error)}"
    gap = difference(outputs_of(model, inputs), expected)
    if gap.within(tolerances.of_file(model)):
        return "passed", f"The outputs equal {own.runtime}'s (largest difference {gap.absolute:.1e})."
    return "failed", (
        f"The outputs differ from {own.runtime}'s by {gap}. "
        f"{_first_difference(model, inputs, own)} Do not train this file with jitkit; please report that operator."
    )


def _first_difference(model: nn.Module, inputs: tuple[Any, ...], own: Format) -> str:
    state = state_of(model)
    nodes = own.value_names(state.loaded)
    try:
        theirs = SessionForward(state.path, state, optimize=False, outputs=list(nodes))(*inputs)
    except JitkitError as error:
        return f"The values inside cannot be compared ({first_line(error)})."
    with evaluating(model):
        _, ours = intermediates(model, list(nodes), *inputs)
    for name, expected in zip(nodes, theirs if len(nodes) > 1 else [theirs], strict=True):
        gap = difference(ours[name], expected)
        if not gap.within(tolerances.of_file(model)):
            return f"The first node that differs is {nodes[name]}, by {gap.absolute:.3g} in its output {name!r}."
    return "No single node differs, so the cause lies in how jitkit combines them."
