"""Saving in another dtype, or with the preprocessing inside."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit import saving
from jitkit.core.atomic import check_writable, scratch_folder
from jitkit.core.devices import device_of
from jitkit.core.isolation import apart_from_threads
from jitkit.core.progress import Progress
from jitkit.core.state import find_state, metadata_of, set_metadata
from jitkit.data.sources import DataLike
from jitkit.modalities.options import Options
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.probing.inputs import input_specs, working_inputs
from jitkit.saving.tokenizer import with_tokenizer
from jitkit.shipping.embedding import check_geometry, stated_preprocessor
from jitkit.shipping.feeding import BoundData, bind_data
from jitkit.shipping.rewriting import Rewriting, opened
from jitkit_converters.errors import JitkitError
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import Format, Precision
from jitkit_converters.torch_compat import exclusive, tree_leaves


@exclusive()
def save_changed(
    module: nn.Module,
    file: Path,
    example_inputs: Any,
    how: saving.SaveOptions,
    precision: Precision | None,
    embed_preprocessing: bool,
    data: DataLike | None,
    options: dict[str, Any],
    progress: Progress | None,
) -> saving.Saved:
    """`how` is for the plain save, and `options` say how `data` meets the model."""
    target, progress = _checked_target(module, file, precision, how.opset), progress or Progress()
    asked = Options(**{"input_shape": _example_shape(example_inputs) or how.input_shapes, **options})
    check_writable(file, sparing=[Path(x) for x in (data, asked.tokenizer) if isinstance(x, str | os.PathLike)])
    module = apart_from_threads(module)
    bound = None if data is None else bind_data(module, data, asked, progress)
    preprocessor, reading, feeder = bound.preprocessor if bound else None, bound.reading if bound else {}, None
    if embed_preprocessing:
        if preprocessor is None:
            preprocessor, reading = stated_preprocessor(module, asked, progress)
        steps, feeder = preprocessor.embedded()
        probe = preprocessor.probe(bound and bound.train, device_of(module))
        check_geometry(module, steps, probe, reading.get("task") or metadata_of(module).task)
        choices = ", ".join(f"{flag} {value}" for flag, value in preprocessor.choices().items())
        progress.chose("embedded", choices, "the file takes uint8 RGB images, [N, height, width, 3]")
    if example_inputs is None and not how.input_shapes and preprocessor is not None:
        example_inputs = _example_for(module, preprocessor, bound)
    with scratch_folder(file.parent) as scratch:
        first = _save_plain(module, Path(scratch, file.name), example_inputs, how, embed_preprocessing)
        if first.runtime not in (target.runtime, None):  # The stored graph is too old for its runtime's tools.
            first = saving.save(module, first.path, example_inputs, replace(how, rebuild=True))
        if preprocessor is not None and not first.runnable:
            raise JitkitError(
                f"{file.name} would take other inputs than the model, as its state is passed in or a number is fixed, "
                "so no data can be fed to it. Leave out --data and --embed-preprocessing; int8 is then dynamic."
            )
        job = Rewriting(
            target, opened(first.path, target), bound, precision, example_inputs if first.runnable else None
        )
        if preprocessor is not None:
            found = {name: value for name, value in reading.items() if value is not None}
            set_metadata(job.source.model, replace(metadata_of(job.source.model), **preprocessor.config(), **found))
        result = with_tokenizer(job.source.model, file, partial(job.write, file, preprocessor if feeder else None))
        del job  # Windows does not remove a file that a session has mapped.
    for guess in (feeder or preprocessor).guesses() if preprocessor else ():
        progress.warn(guess)
    earlier = [finding for finding in first.findings if finding.code != "tokenizer_saved"]
    return replace(result, findings=(*earlier, *result.findings))


def _checked_target(module: nn.Module, file: Path, precision: Precision | None, opset: int | None) -> Format:
    target = saving.check_target(module, file, opset)
    if not target.dtypes:
        flag = "--dtype" if precision else "--embed-preprocessing"
        able = " or ".join(each.suffixes[0] for each in FORMATS.values() if each.dtypes)
        raise JitkitError(f"{flag} is for {able} files, and {file.name} is none. Give the target that suffix.")
    if precision and precision.dtype not in target.dtypes:
        raise JitkitError(f"jitkit does not write {precision.dtype}. Use one of {', '.join(target.dtypes)}.")
    return target


def _example_shape(example: Any) -> list[tuple[int, ...]] | None:
    leaves = [] if example is None else tree_leaves(example)
    return [tuple(leaves[0].shape)] if len(leaves) == 1 and isinstance(leaves[0], Tensor) else None


def _example_for(module: nn.Module, preprocessor: Preprocessor, data: BoundData | None) -> Inputs | None:
    """Inputs as the preprocessor makes them, where the model does not tell its own."""
    specs = input_specs(module)
    is_silent = not specs or any(spec.kind == "tensor" and spec.shape is None for spec in specs)
    if (is_silent and preprocessor.uniform) or working_inputs(module) is None:
        return preprocessor.probe(data and data.train, torch.device("cpu"))
    return None


def _save_plain(module: nn.Module, file: Path, example: Any, how: saving.SaveOptions, any_batch: bool) -> saving.Saved:
    if any_batch and (state := find_state(module)) and state.loaded.fixed_batch is not None:
        with suppress(JitkitError):  # Then the file keeps its batch size, as it would without the flag.
            return saving.save(module, file, example, replace(how, free_batch=True))
    return saving.save(module, file, example, how)
