"""Writing a model so that nothing unchecked, and nothing half written, ever has the target's name."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.atomic import check_writable, rename_all, staged
from jitkit.core.devices import device_of
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating
from jitkit.core.state import ModelState, state_of
from jitkit.model import adopt
from jitkit.probing.inputs import working_inputs
from jitkit_converters import formats
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import tree_map_only


@dataclass(frozen=True)
class Saved:
    path: Path
    format: str
    runtime: str | None
    """What loaded the file again and ran it; None if no input could be made up to check with."""
    max_abs_diff: float | None
    findings: tuple[Finding, ...] = ()


def check_target(model: nn.Module, path: Path) -> None:
    """Refuse, before any training, a target that `model` could not be saved to."""
    state = state_of(model)
    check_writable(path)
    mobile = getattr(state.loaded.source_file, "mobile", False)
    if path.suffix.lower() == ".ptl" and not mobile and state.path.suffix.lower() != ".ptl":
        raise JitkitError(f"Cannot write {path}: {state.path.name} holds no mobile bytecode to keep. Save it as .pt.")


def save_model(model: nn.Module, path: Path, example_inputs: Any = None) -> Saved:
    state = state_of(model)
    check_target(model, path)
    if formats.target_format(path, state.format) != state.format:
        saved: Saved = importlib.import_module("jitkit.saving.conversion").save(model, path, example_inputs)
        return saved
    inputs = _as_inputs(example_inputs, model) if example_inputs is not None else working_inputs(model)
    checked = model
    if inputs is None and _precision(model) not in (None, torch.float32):
        # After .double() or .half() the model refuses the file's inputs, and the file keeps its own precision.
        checked = copy.deepcopy(model).float()
        inputs = working_inputs(checked)
    with staged(path, publish) as file:
        findings = state.loaded.source_file.write(model, file, state.metadata.to_json())
        runtime, reloaded = _reload(file, state, findings)
        if inputs is None:
            message = (
                "No input could be made up, so the saved file was loaded again but not run. "
                "Give --input-shape, or example inputs, to have its outputs checked."
            )
            return Saved(path, state.format, None, None, (*findings, Finding("unverified", message)))
        if isinstance(reloaded, nn.Module) and _precision(reloaded) != _precision(checked):
            reloaded.to(_precision(checked))
        gap = _compare(checked, reloaded, inputs, f"{path} was not written: in {runtime}")
    return Saved(path, state.format, runtime, gap, tuple(findings))


def _as_inputs(example: Any, model: nn.Module) -> tuple[Any, ...]:
    inputs = tuple(example) if isinstance(example, tuple | list) else (example,)
    return tuple(tree_map_only(Tensor, lambda tensor: tensor.to(device_of(model)), inputs))


def _reload(file: Path, state: ModelState, findings: list[Finding]) -> tuple[str, Callable[..., Any]]:
    if state.format == "onnx":
        from jitkit.runtime.sessions import onnxruntime_forward

        try:
            return "onnxruntime", onnxruntime_forward(file, state, optimize=False)
        except JitkitError as refusal:
            try:
                onnxruntime_forward(state.path, state, optimize=False)
            except JitkitError:
                message = f"jitkit's own reader checked the file, as the original fails there too: {refusal}"
                findings.append(Finding("not_in_onnxruntime", message))
            else:
                raise JitkitError(f"{refusal}\nThe original loads there, so the new file was not kept.") from refusal
    return "jitkit", adopt(formats.read(file), file)


def _compare(model: nn.Module, reloaded: Callable[..., Any], inputs: tuple[Any, ...], failure: str) -> float:
    tolerance = state_of(model).loaded.tolerance
    if _precision(model) in (torch.float16, torch.bfloat16) or device_of(model).type != "cpu":
        tolerance = max(tolerance, 2e-2)  # Half precision, and the TF32 convolutions of a GPU, keep three digits.
    with evaluating(model):
        gap = difference(reloaded(*tree_map_only(Tensor, Tensor.cpu, inputs)), model(*inputs))
    if not gap.within(tolerance):
        raise JitkitError(
            f"{failure} its outputs differ from the model's by {gap.absolute:.3g}, which is {gap.relative:.3g} of the "
            f"largest (allowed: {tolerance:g}). Saving keeps weights only: remove hooks and changed code, "
            "or run `jitkit doctor` on the original."
        )
    return gap.absolute


def _precision(model: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), None)


def publish(file: Path, target: Path) -> None:
    if len(list(file.parent.iterdir())) > 1 and formats.target_format(target, "onnx") == "onnx":
        importlib.import_module("jitkit_converters.onnx").publish(file, target)
    else:
        rename_all(file, target)
