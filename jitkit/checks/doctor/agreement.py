"""Whether jitkit computes what onnxruntime does, and where the two part."""

from __future__ import annotations

from typing import Any

from torch import nn

from jitkit.checks.doctor.behaviour import outputs_of
from jitkit.checks.doctor.verdict import Outcome, reason_of
from jitkit.checks.values import intermediates
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating
from jitkit.core.state import state_of
from jitkit.runtime.sessions import OnnxruntimeForward, onnxruntime_forward
from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx import value_names
from jitkit_converters.onnx.runtime import Session


def check_against_onnxruntime(model: nn.Module, inputs: tuple[Any, ...]) -> Outcome:
    """`model` is on the CPU, with the weights of its file."""
    state = state_of(model)
    try:
        expected = onnxruntime_forward(state.path, state, optimize=False)(*inputs)
    except JitkitError as error:
        return "note", f"There is nothing to compare with: {reason_of(error)}."
    gap = difference(outputs_of(model, inputs), expected)
    if gap.within(state.loaded.tolerance):
        return "passed", f"The outputs equal onnxruntime's (largest difference {gap.absolute:.1e})."
    return "failed", (
        f"The outputs differ from onnxruntime's by {gap.absolute:.3g}, which is {gap.relative:.2g} of the largest. "
        f"{_first_difference(model, inputs)} Do not train this file with jitkit; please report that operator."
    )


def _first_difference(model: nn.Module, inputs: tuple[Any, ...]) -> str:
    state = state_of(model)
    nodes = value_names(state.loaded)
    try:
        theirs = OnnxruntimeForward(Session(state.path, optimize=False, outputs=list(nodes)), state)(*inputs)
    except JitkitError as error:
        return f"The values inside cannot be compared: {reason_of(error)}."
    with evaluating(model):
        _, ours = intermediates(model, list(nodes), *inputs)
    for name, expected in zip(nodes, theirs if len(nodes) > 1 else [theirs], strict=True):
        gap = difference(ours[name], expected)
        if not gap.within(state.loaded.tolerance):
            return f"The first node that differs is {nodes[name]}, by {gap.absolute:.3g} in its output {name!r}."
    return "No single node differs, so the cause lies in how jitkit combines them."
