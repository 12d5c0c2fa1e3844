"""Writing a model in another format, and proving that the result is the same model."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.isolation import unchanged
from jitkit.core.state import find_state, metadata_of, name_of, state_of
from jitkit.probing.inputs import GivenShapes, working_inputs
from jitkit.probing.samples import Samples, are_separate, samples_for
from jitkit.saving import same_format as saving
from jitkit.saving import targets
from jitkit.saving.coverage import inputs_for_branches
from jitkit.saving.same_format import Saved
from jitkit.saving.verification import ShapeGuards, prove, required_sizes
from jitkit.saving.weights import load_weights as load_weights
from jitkit_converters import formats, weights
from jitkit_converters.errors import JitkitError, UnsupportedError, listed
from jitkit_converters.export.errors import CaptureError, FixedAxisError, first_line
from jitkit_converters.export.guards import doubtful_sizes
from jitkit_converters.export.program import Capture, capture
from jitkit_converters.export.renaming import with_safe_names
from jitkit_converters.export.samplewise import capture_samplewise
from jitkit_converters.protocol import Finding

OPSETS = range(11, 24)
_LARGE_BATCH = 33


def save(
    module: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    input_shapes: GivenShapes = None,
    opset: int | None = None,
    free_batch: bool = False,
    rebuild: bool = False,
) -> Saved:
    """Write a loaded model, or any module, in the format that the suffix names. The result takes any batch size.

    The file is loaded again and compared with `module` before it gets its name. `example_inputs` is a tensor, or
    a tuple or dict of arguments; `input_shapes` gives sizes where there are none, and names for further free axes.

    A loaded model that stays in its own format changes only its weights, unless `free_batch` asks to repair its
    batch size too, or `opset` or `rebuild` asks for a file that is written afresh.
    """
    file, state = Path(path), find_state(module)
    target = _target_format(module, file, opset)
    if target == "safetensors":
        return _save_weights(module, file)
    same_format = state is not None and state.format == target and opset is None and not rebuild
    if same_format and not free_batch:
        if example_inputs is None and input_shapes:
            example_inputs = samples_for(module, None, input_shapes).inputs
        return saving.save_model(module, file, example_inputs)
    if device_of(module).type != "cpu":
        module = copy.deepcopy(module).cpu()
    samples = samples_for(module, example_inputs, input_shapes)
    if free_batch and not samples.batch_axes:
        raise JitkitError(f"{name_of(module)} runs at no other batch size than its own, so there is none to free.")
    findings = []
    if same_format and target == "onnx":
        try:
            return _free_batch(module, file, samples)
        except (CaptureError, UnsupportedError):
            findings.append(Finding("rebuilt", "Repairing its shapes did not free the batch, so the graph is new."))
    try:
        return _convert(module, file, target, samples, opset, findings)
    except CaptureError as error:
        guess = f"\nIts input was guessed to be {samples}; give it with --input-shape." if samples.guessed else ""
        raise JitkitError(f"Cannot convert {name_of(module)} to {file.name}: {error}{guess}") from error


def check_target(model: nn.Module, path: str | os.PathLike[str], example_inputs: Any = None) -> None:
    """Refuse now, before any training, a target that `model` cannot be converted to."""
    file, state = Path(path), find_state(model)
    target = _target_format(model, file, None)
    if target == "safetensors" or (state is not None and state.format == target):
        return
    if example_inputs is not None or working_inputs(model) is not None:
        with tempfile.TemporaryDirectory(prefix=".jitkit-", dir=file.parent) as folder:
            save(model, Path(folder) / file.name, example_inputs)


def _target_format(module: nn.Module, file: Path, opset: int | None) -> str:
    if not isinstance(module, nn.Module):
        raise JitkitError(f"Only a torch.nn.Module can be saved, not a {type(module).__name__}. It comes first.")
    if any(type(each).__name__.endswith(("ScriptModule", "TracedModule")) for each in module.modules()):
        raise JitkitError("A ScriptModule cannot be captured. Save it with its own save(), and jitkit.load that file.")
    state = find_state(module)
    target = formats.target_format(file, state.format if state else None)
    saving.check_writable(file)
    if file.suffix.lower() == ".ptl" and (state is None or state.format != target):
        raise JitkitError(f"Cannot write {file}: jitkit makes no mobile bytecode. Save it as .pt.")
    if opset is not None and target != "onnx":
        raise JitkitError(f"An opset belongs to ONNX, and {file.name} is no .onnx file. Leave out --opset.")
    if opset is not None and opset not in OPSETS:
        raise JitkitError(f"jitkit writes the opsets {OPSETS[0]} to {OPSETS[-1]}, not {opset}. Give one of those.")
    beside = weights.beside(file)
    if target == "source" and beside.exists() and not _is_replaceable(beside, file, module):
        raise JitkitError(f"The weights of {file.name} would replace {beside}. Move that, or choose another name.")
    return target


def _is_replaceable(beside: Path, source: Path, module: nn.Module) -> bool:
    """Weights with no source file of their own may be the only copy of a training run."""
    if not weights.written_by_jitkit(beside):
        return False
    return source.exists() or not _changed(weights.read_safetensors(beside), weights.tensors_of(module))


def _convert(
    module: nn.Module, file: Path, target: str, samples: Samples, opset: int | None, findings: list[Finding]
) -> Saved:
    state = find_state(module)
    outputs = tuple(spec.name for spec in state.loaded.signature.outputs) if state and state.format == "onnx" else ()
    safe, renamed = with_safe_names(module)
    if renamed:
        changes = listed([f"{old!a} is {new}" for old, new in renamed.items()])
        findings.append(Finding("renamed", f"Names that cannot stand in code were changed: {changes}."))
    with unchanged(module):
        captured, samples = _capture(safe, samples, outputs, _declares_its_batch(module))
        doubts = doubtful_sizes(captured)
    if target in ("torchscript", "source"):
        captured = replace(captured, required=required_sizes(captured, samples))
    if captured.forward is not None:
        doubts += [(axis, _LARGE_BATCH) for axis in samples.batch_axes]
    branching, unreached = inputs_for_branches(captured, samples)
    findings += _caveats(captured, samples, unreached)
    record, source = _record(module, samples), state.format if state else None

    def write(staged: Path) -> list[Finding]:
        with unchanged(module):
            return findings + targets.write(target, captured, staged, record, opset, source)

    return _write_proven(module, file, target, samples, doubts, write, branching)


def _caveats(captured: Capture, samples: Samples, unreached: int) -> Iterator[Finding]:
    if unreached:
        message = (
            f"The model branches on its input's values. Every branch is kept, but no input was found that takes "
            f"{unreached} of them, so those were not compared. `jitkit compare --data` runs both files on your own."
        )
        yield Finding("branch_unchecked", message)
    if failures := list(dict.fromkeys(repr(path.failure) for path in captured.paths if path.program is None)):
        message = (
            f"The model fails on some values of inputs like {samples}, and so does the new file: {listed(failures)}."
        )
        yield Finding("input_checked", message)
    if samples.guessed:
        message = (
            f"The file does not say what it takes, so it was converted for {samples}. --input-shape gives another."
        )
        yield Finding("input_shape_guessed", message)
    if not samples.batch_axes:
        yield Finding("batch_kept", "The model has no axis of separate samples, so its shapes are kept.")
    if captured.forward is not None:
        message = (
            "The model runs sample by sample. The new file takes a whole batch, and train() changes nothing in it."
        )
        yield Finding("training_code_lost", message)


def _capture(module: nn.Module, samples: Samples, outputs: tuple[str, ...], declared: bool) -> tuple[Capture, Samples]:
    state = find_state(module)
    if samples.batch_axes and state is not None and state.batch_method == "mapped":
        return capture_samplewise(module, samples.example(outputs), samples.batch_axes), samples
    try:
        return capture(module, samples.example(outputs)), samples
    except FixedAxisError as error:
        if error.axis not in samples.batch_axes:
            raise
    if are_separate(module, samples):
        with suppress(CaptureError):
            return capture_samplewise(module, samples.example(outputs), samples.batch_axes), samples
    elif declared:
        # The file itself declares this size, so nothing is lost by keeping it.
        fixed = samples.without_batch()
        return capture(module, fixed.example(outputs)), fixed
    raise CaptureError(
        "its code loops or branches over its first axis, so no graph of it holds for every size of that. "
        "Keep the model in its own format."
    )


def _declares_its_batch(module: nn.Module) -> bool:
    state = find_state(module)
    if state is None or state.format == "torchscript":
        return False
    return isinstance(next((spec.shape[0] for spec in state.loaded.signature.inputs if spec.shape), None), int)


def _free_batch(module: nn.Module, file: Path, samples: Samples) -> Saved:
    from jitkit_converters.onnx import write_free_batch

    state = state_of(module)
    write = partial(write_free_batch, state.loaded, metadata=state.metadata.to_json())
    return _write_proven(module, file, "onnx", samples, [], write)


def _write_proven(
    module: nn.Module,
    file: Path,
    target: str,
    samples: Samples,
    doubts: ShapeGuards,
    write: Callable[[Path], list[Finding]],
    more: Sequence[Any] = (),
) -> Saved:
    with saving.staged(file, saving.publish) as staged:
        findings = write(staged)
        try:
            converted = targets.open_written(target, staged)
        except Exception as error:  # Each runtime has its own errors.
            raise CaptureError(f"the result does not load: {first_line(error)}") from error
        with torch.random.fork_rng([]):
            gap, caveats = prove(module, converted, samples, doubts, more)
        del converted  # Windows renames no file that a runtime holds open.
    return Saved(file, target, targets.RUNTIMES[target], gap, (*findings, *caveats))


def _record(module: nn.Module, samples: Samples) -> str | None:
    """TorchScript and source declare no shapes, so the record keeps the one that is known here."""
    record, first = metadata_of(module), None if samples.guessed else next(iter(samples.inputs), None)
    if (
        record.input_shape is None
        and isinstance(first, Tensor)
        and first.is_floating_point()
        and list(samples.free[0]) == [0]
    ):
        record = replace(record, input_shape=tuple(first.shape[1:]))
    return record.to_json()


def _save_weights(module: nn.Module, file: Path) -> Saved:
    tensors = weights.tensors_of(module)
    if not tensors:
        raise JitkitError(f"{name_of(module)} has no weights to write to {file.name}. Choose a format that holds code.")
    with saving.staged(file, saving.publish) as staged:
        weights.write(tensors, staged, metadata_of(module).to_json())
        if changed := _changed(tensors, weights.read_safetensors(staged)):
            raise JitkitError(f"{file} was not written: {listed(changed)} came back changed. Check the disk.")
    return Saved(file, "safetensors", "safetensors", 0.0)


def _changed(before: dict[str, Tensor], after: dict[str, Tensor]) -> list[str]:
    return [name for name in before if name not in after or not torch.equal(_bytes(before[name]), _bytes(after[name]))]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
