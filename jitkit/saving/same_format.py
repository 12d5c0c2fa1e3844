"""Writing a loaded model's weights back into its own kind of file."""

import copy
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jitkit.core import tolerances
from jitkit.core.devices import device_of
from jitkit.core.difference import Difference, difference
from jitkit.core.state import state_of
from jitkit.core.tolerances import precision_of
from jitkit.core.transfer import sent
from jitkit.probing.inputs import GivenShapes, check_runs, runnable_inputs, seen_inputs, working_inputs
from jitkit.probing.noise import draws_noise, held_noise, held_outputs
from jitkit.probing.precision import is_rounding
from jitkit.probing.running import as_inputs, outputs_of
from jitkit.probing.selection import selects
from jitkit.runtime.adoption import adopt
from jitkit.runtime.sessions import SessionForward
from jitkit.saving.writing import Saved, Verified, write_verified
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Finding, Format

_UNVERIFIED = Finding(
    "unverified",
    "No input could be made up, so the saved file was loaded again but not run. "
    "Give --input-shape, or example inputs, to have its outputs checked.",
)


def write_back(model: nn.Module, path: Path, target: Format, example: Any, input_shapes: GivenShapes) -> Saved:
    state, checked = state_of(model), model
    inputs = _inputs(model, example, input_shapes)
    if inputs is None and precision_of(model) not in (None, torch.float32):
        # After .double() or .half() the model refuses the file's inputs, and the file keeps its own precision.
        checked = copy.deepcopy(model).float()
        inputs = _inputs(checked, None, None)
    write = partial(state.loaded.source_file.write, model, metadata=state.metadata.to_json())
    return write_verified(model, path, target, write, partial(_verify, checked, inputs, target, path))


def _inputs(model: nn.Module, example: Any, input_shapes: GivenShapes) -> tuple[Any, ...] | None:
    if example is not None:
        return check_runs(model, sent(as_inputs(example), device_of(model)), "Check the example inputs.")
    if input_shapes:
        return runnable_inputs(model, input_shapes)
    return seen_inputs(model) or working_inputs(model)


def _verify(model: nn.Module, inputs: tuple[Any, ...] | None, target: Format, path: Path, file: Path) -> Verified:
    """Not with `open_runtime`: the file holds the original's code, which may be anybody's."""
    state, tolerance = state_of(model), tolerances.of_saving(model)
    hold = inputs is not None and draws_noise(model, inputs)
    with held_noise(hold):
        expected = None if inputs is None else outputs_of(model, inputs)
    on_cpu = sent(inputs, torch.device("cpu"))

    def in_runtime(which: Path) -> Any:
        session = SessionForward(which, state, optimize=False, hold_noise=hold)
        return None if on_cpu is None else session(*on_cpu)

    gap, findings = None, []
    if target.has_sessions:
        try:
            gap = difference(in_runtime(file), expected)
        except JitkitError as refusal:
            try:
                in_runtime(state.path)
            except JitkitError:
                message = f"jitkit's own reader checked the file, as the original fails there too: {refusal}"
                findings.append(Finding("not_in_onnxruntime", message))
            else:
                raise JitkitError(f"{refusal}\nThe original works there, so the new file was not kept.") from refusal
    if gap is not None and gap.within(tolerance):
        return (None, None, [_UNVERIFIED]) if inputs is None else (target.runtime, gap.absolute, [])
    reloaded = adopt(target.read(file), file)
    if inputs is None or on_cpu is None:
        return None, None, [*findings, _UNVERIFIED]
    if precision_of(reloaded) != precision_of(model):
        reloaded.to(precision_of(model))
    # Here the same kernels compute both, so rounding hides no error, however deep the model is.
    with held_noise(hold):
        own_gap = difference(outputs_of(reloaded, on_cpu), expected)
    if not own_gap.within(tolerance):
        raise JitkitError(
            f"{path} was not written: loaded again, its outputs differ from the model's by {own_gap} (allowed: "
            f"{tolerance:g}). Saving keeps weights only: remove hooks and changed code."
        )
    if gap is None:
        return "jitkit", own_gap.absolute, findings
    before = Difference(0.0, 0.0)
    with suppress(Exception):  # The original may be gone, or be another model by now.
        before = difference(in_runtime(state.path), held_outputs(adopt(target.read(state.path), state.path), on_cpu))
    # Where a model picks among its results, as NMS does, the least rounding can change which come out.
    explained = gap.within(tolerances.TIMES_ROUNDING * before.relative) or selects(model, inputs)
    if not explained and not is_rounding(gap, model, inputs):
        raise JitkitError(
            f"{path} was not written: in {target.runtime} its outputs differ from torch's by {gap}, and those of the "
            f"original by only {before}. The file holds the model's weights, so the two runtimes treat these "
            "differently. Save the weights as .safetensors, and run `jitkit doctor` on the original."
        )
    message = (
        f"The file holds the model's weights. {target.runtime} and torch differ on it by {gap}; on the original by "
        f"{before}. `jitkit doctor` tells whether that is rounding."
    )
    return target.runtime, gap.absolute, [Finding("runtimes_differ", message)]
