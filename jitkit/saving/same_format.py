"""Writing a loaded model's weights back into its own kind of file."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core import tolerances
from jitkit.core.devices import device_of
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating
from jitkit.core.state import ModelState, state_of
from jitkit.core.tolerances import precision_of
from jitkit.probing.inputs import GivenShapes, runnable_inputs, working_inputs
from jitkit.probing.running import as_inputs
from jitkit.runtime.adoption import adopt
from jitkit.runtime.sessions import SessionForward
from jitkit.saving.writing import Saved, Verified, write_verified
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Finding, Format
from jitkit_converters.torch_compat import tree_map_only

_UNVERIFIED = Finding(
    "unverified",
    "No input could be made up, so the saved file was loaded again but not run. "
    "Give --input-shape, or example inputs, to have its outputs checked.",
)


def write_back(model: nn.Module, path: Path, target: Format, example: Any, input_shapes: GivenShapes) -> Saved:
    state, checked = state_of(model), model
    if example is not None:
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device_of(model)), as_inputs(example))
    else:
        inputs = runnable_inputs(model, input_shapes) if input_shapes else working_inputs(model)
    if inputs is None and precision_of(model) not in (None, torch.float32):
        # After .double() or .half() the model refuses the file's inputs, and the file keeps its own precision.
        checked = copy.deepcopy(model).float()
        inputs = working_inputs(checked)

    def verify(file: Path) -> Verified:
        runtime, reloaded, findings = _reload(file, target, state)
        if inputs is None:
            return None, None, [*findings, _UNVERIFIED]
        if isinstance(reloaded, nn.Module) and precision_of(reloaded) != precision_of(checked):
            reloaded.to(precision_of(checked))
        with evaluating(checked):
            gap = difference(reloaded(*tree_map_only(Tensor, Tensor.cpu, inputs)), checked(*inputs))
        if not gap.within(tolerance := tolerances.of_saving(checked)):
            raise JitkitError(
                f"{path} was not written: in {runtime} its outputs differ from the model's by {gap} (allowed: "
                f"{tolerance:g}). Saving keeps weights only: remove hooks and changed code, "
                "or run `jitkit doctor` on the original."
            )
        return runtime, gap.absolute, findings

    write = partial(state.loaded.source_file.write, model, metadata=state.metadata.to_json())
    return write_verified(path, target, write, verify)


def _reload(file: Path, target: Format, state: ModelState) -> tuple[str, Callable[..., Any], list[Finding]]:
    """Not with `open_runtime`: the file holds the original's code, which may be anybody's."""
    findings = []
    if target.has_sessions:
        try:
            return target.runtime, SessionForward(file, state, optimize=False), []
        except JitkitError as refusal:
            try:
                SessionForward(state.path, state, optimize=False)
            except JitkitError:
                message = f"jitkit's own reader checked the file, as the original fails there too: {refusal}"
                findings.append(Finding("not_in_onnxruntime", message))
            else:
                raise JitkitError(f"{refusal}\nThe original loads there, so the new file was not kept.") from refusal
    return "jitkit", adopt(target.read(file), file), findings
