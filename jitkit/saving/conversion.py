"""Writing a model in another format, and verifying that the result is the same model."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.isolation import unchanged
from jitkit.core.state import find_state, format_of, metadata_of, name_of, state_of
from jitkit.probing.inputs import by_position
from jitkit.probing.lengths import with_free_lengths
from jitkit.probing.samples import Samples, are_separate, samples_for
from jitkit.saving.coverage import inputs_for_branches
from jitkit.saving.rewiring import State, as_stored, find_carried_state, with_explicit_state, with_fixed_inputs
from jitkit.saving.verification import required_sizes, verify
from jitkit.saving.writing import Saved, SaveOptions, write_verified
from jitkit_converters.errors import JitkitError, UnsupportedError, listed
from jitkit_converters.export.errors import CaptureError, FixedAxisError, first_line
from jitkit_converters.export.gradients import with_backward_spelled_out
from jitkit_converters.export.guards import doubtful_sizes
from jitkit_converters.export.program import Capture, capture
from jitkit_converters.export.renaming import with_safe_names
from jitkit_converters.export.samplewise import capture_samplewise
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import ExportOptions, Finding, Format

_LARGE_BATCH = 33


def convert(
    module: nn.Module, file: Path, target: Format, example_inputs: Any, how: SaveOptions, same_format: bool
) -> Saved:
    """Write a file that takes any batch size. With `same_format`, repairing the stored code is tried first."""
    if device_of(module).type != "cpu":
        module = copy.deepcopy(module).cpu()
    samples = samples_for(module, example_inputs, how.input_shapes)
    if how.free_batch and not samples.batch_axes:
        raise JitkitError(f"{name_of(module)} runs at no other batch size than its own, so there is none to free.")
    findings = []
    if same_format:
        state = state_of(module)
        write = partial(target.write_free_batch, state.loaded, metadata=state.metadata.to_json())
        try:
            return write_verified(module, file, target, write, partial(verify, module, target, samples, [], ()))
        except NotImplementedError:
            pass
        except (CaptureError, UnsupportedError):
            findings.append(Finding("rebuilt", "Repairing its shapes did not free the batch, so the graph is new."))
    cause = None
    for freer in () if how.input_shapes else with_free_lengths(module, samples):
        try:
            return _with_any_state(module, file, target, freer, how.opset, findings)
        except JitkitError as error:
            cause = first_line(error)
    if cause:
        message = f"The model runs at other lengths too, but the new file takes only {samples}, because {cause}"
        findings.append(Finding("length_kept", message))
    try:
        try:
            return _with_any_state(module, file, target, samples, how.opset, findings)
        except CaptureError:
            given = by_position(module, how.input_shapes)
            fixed = [i for i, value in enumerate(samples.inputs) if i in given and isinstance(value, int | float)]
            if not fixed:
                raise
        values = ", ".join(f"{samples.names[i]}={samples.inputs[i]}" for i in fixed)
        findings.append(Finding("input_fixed", f"The new file holds for {values} only, and has no such input."))
        twin, fewer = with_fixed_inputs(module, samples, fixed)
        return _with_any_state(twin, file, target, fewer, how.opset, findings)
    except CaptureError as error:
        if (known := find_state(module)) and known.loaded.needs_grad:
            raise JitkitError(
                f"Cannot convert {name_of(module)} to {file.name}: its forward takes gradients itself, with "
                f"autograd.grad, and with that backward pass written out, {error}"
            ) from error
        guess = f"\nIts input was guessed to be {samples}; give it with --input-shape." if samples.guessed else ""
        raise JitkitError(f"Cannot convert {name_of(module)} to {file.name}: {error}{guess}") from error


def _with_any_state(
    module: nn.Module, file: Path, target: Format, samples: Samples, opset: int | None, findings: list[Finding]
) -> Saved:
    export = partial(_export, file=file, target=target, opset=opset)
    if target.keeps_state:
        try:
            return export(*as_stored(module, samples), findings)
        except CaptureError as error:
            if state := find_carried_state(module, samples):
                raise CaptureError(
                    f"it keeps state between calls ({state}), which a graph in this format would lose. Keep the "
                    "model in its own format, or convert it to .onnx, where the state becomes inputs and outputs."
                ) from error
            raise
    if (state := find_carried_state(module, samples)) is None:
        return export(module, samples, findings)
    twin, readings = with_explicit_state(module, state)
    *free, fixed = readings
    for reading in free:
        with suppress(CaptureError):
            return export(twin, reading, [*findings, state.finding()], stream=(module, state))
    return export(twin, fixed, [*findings, state.finding()], stream=(module, state))


def _export(
    module: nn.Module,
    samples: Samples,
    findings: list[Finding],
    file: Path,
    target: Format,
    opset: int | None,
    stream: tuple[nn.Module, State] | None = None,
) -> Saved:
    findings = [*findings]
    source = format_of(module)
    named = source is not None and source.names_values
    outputs = tuple(spec.name for spec in state_of(module).loaded.signature.outputs) if named else ()
    safe, renamed = with_safe_names(module)
    if renamed:
        changes = listed([f"{old!a} is {new}" for old, new in renamed.items()])
        findings.append(Finding("renamed", f"Names that cannot stand in code were changed: {changes}."))
    with unchanged(module):
        captured, samples = _capture(safe, samples, outputs, _declares_its_batch(module))
        guards = doubtful_sizes(captured)
    if not target.declares_shapes:
        captured = replace(captured, required=required_sizes(captured, samples))
    if captured.forward is not None:
        guards += [(axis, _LARGE_BATCH) for axis in samples.batch_axes]
    branching, unreached = inputs_for_branches(captured, samples)
    findings += _caveats(captured, samples, unreached)
    options = ExportOptions(
        _metadata(module, samples), opset, keep_names=not named, notes=stream[1].notes() if stream else {}
    )

    def write(staged: Path) -> list[Finding]:
        with unchanged(module):
            return findings + target.export(captured, staged, options)

    check = partial(verify, module, target, samples, guards, branching, stream=stream)
    return write_verified(module, file, target, write, check, afresh=True)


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
            "The model runs sample by sample, or takes gradients itself, so train() changes nothing in the new file."
        )
        yield Finding("training_code_lost", message)


def _capture(module: nn.Module, samples: Samples, outputs: tuple[str, ...], declared: bool) -> tuple[Capture, Samples]:
    state = find_state(module)
    if samples.batch_axes and state is not None and state.batch_method == "mapped":
        return capture_samplewise(module, samples.example(outputs), samples.batch_axes), samples
    forward = partial(with_backward_spelled_out, type(module).forward) if state and state.loaded.needs_grad else None
    try:
        return capture(module, samples.example(outputs), forward), samples
    except FixedAxisError as error:
        if error.axis not in samples.batch_axes:
            raise
    if are_separate(module, samples):
        with suppress(CaptureError):
            return capture_samplewise(module, samples.example(outputs), samples.batch_axes), samples
    elif declared:
        # The file itself declares this size, so nothing is lost by keeping it.
        fixed = samples.without_batch()
        return capture(module, fixed.example(outputs), forward), fixed
    raise CaptureError(
        "its code loops or branches over its first axis, so no graph of it holds for every size of that. "
        "Keep the model in its own format."
    )


def _declares_its_batch(module: nn.Module) -> bool:
    state = find_state(module)
    if state is None or not FORMATS[state.format].declares_shapes:
        return False
    return isinstance(next((spec.shape[0] for spec in state.loaded.signature.inputs if spec.shape), None), int)


def _metadata(module: nn.Module, samples: Samples) -> str | None:
    """Not every format declares shapes, so the metadata keeps the one that is known here."""
    metadata, first = metadata_of(module), None if samples.guessed else next(iter(samples.inputs), None)
    is_plain = isinstance(first, Tensor) and first.is_floating_point() and list(samples.free[0]) == [0]
    if metadata.input_shape is None and is_plain:
        metadata = replace(metadata, input_shape=tuple(samples.inputs[0].shape[1:]))
    return metadata.to_json()
