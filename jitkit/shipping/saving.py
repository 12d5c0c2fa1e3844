"""`save` with all its options. The model is first saved as it is, and that file is then rewritten."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit import saving
from jitkit.core import tolerances
from jitkit.core.atomic import scratch_folder, staged
from jitkit.core.difference import difference
from jitkit.core.progress import Progress, Silent
from jitkit.core.state import find_state, metadata_of, set_metadata, state_of
from jitkit.data.sources import DataLike
from jitkit.data.split import Split
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.modalities.options import Options
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.probing.inputs import GivenShapes, input_specs, working_inputs
from jitkit.probing.running import as_inputs, tensors_in
from jitkit.saving.tokenizer import with_tokenizer
from jitkit.saving.verification import flat_outputs
from jitkit.shipping.embedding import embed, stated_preprocessor
from jitkit.shipping.feeding import BoundData, bind_data
from jitkit.shipping.measuring import Figures, loss_of, side_by_side, without_noise
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import Finding, Format, Precision
from jitkit_converters.torch_compat import tree_leaves

_CALIBRATION_SAMPLES, _COMPARED_SAMPLES, _BATCH_SIZE = 256, 32, 8
_LARGE_ERROR = 0.2
_BLAMED = 5


@dataclass(frozen=True)
class Shipped(saving.Saved):
    before: Figures | None = None
    """With data: those of the source, in the target's format."""
    after: Figures | None = None

    @property
    def source_metrics(self) -> dict[str, float] | None:
        return self.before.evaluation.metrics if self.before and self.before.evaluation else None

    @property
    def metrics(self) -> dict[str, float] | None:
        return self.after.evaluation.metrics if self.after and self.after.evaluation else None


def save(
    module: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    input_shapes: GivenShapes = None,
    opset: int | None = None,
    free_batch: bool = False,
    rebuild: bool = False,
    dtype: str | torch.dtype | None = None,
    data: DataLike | None = None,
    keep_float: str | Sequence[str] = (),
    embed_preprocessing: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> saving.Saved:
    """Write a loaded model, or any module, in the format that the suffix names. The result takes any batch size.

    The file is loaded again and compared with `module` before it gets its name. `example_inputs` is a tensor, or
    a tuple or dict of arguments; `input_shapes` gives sizes where there are none, and names for further free axes.

    A loaded model that stays in its own format changes only its weights, unless `free_batch` asks to repair its
    batch size too, or `opset` or `rebuild` asks for a file that is written afresh.

    `dtype` is "int8", "float16" or "float32", for all layers but those that match `keep_float`. With
    `embed_preprocessing` the file takes uint8 RGB images of any size. `data` calibrates int8 and measures both files;
    `options` say how it meets the model, as in `evaluate`.
    """
    how: dict[str, Any] = {"input_shapes": input_shapes, "opset": opset, "free_batch": free_batch, "rebuild": rebuild}
    if unknown := options.keys() - {field.name for field in fields(Options)}:
        raise TypeError(f"save() got an unexpected keyword argument {min(unknown)!r}")
    file, patterns = Path(path), (keep_float,) if isinstance(keep_float, str) else tuple(keep_float)
    precision = None if dtype is None else Precision(str(dtype).removeprefix("torch."), keep_float=patterns)
    if patterns and (precision is None or precision.dtype == "float32"):
        raise JitkitError("--keep-float goes with --dtype int8 or float16.")
    if precision is None and not embed_preprocessing:
        if data is not None or Options(**options) != Options():
            raise JitkitError(
                "--data, and the flags on how it meets the model, go with --dtype or --embed-preprocessing. "
                "To measure two files on data, use `jitkit compare --data`."
            )
        return saving.save(module, file, example_inputs, **how)
    target, progress = _checked_target(module, file, precision, opset), progress or Progress()
    asked = Options(**{"input_shape": _example_shape(example_inputs) or input_shapes, **options})
    bound = None if data is None else bind_data(module, data, asked, progress)
    preprocessor, reading, feeder = bound.preprocessor if bound else None, bound.reading if bound else {}, None
    if embed_preprocessing:
        if preprocessor is None:
            preprocessor, reading = stated_preprocessor(module, asked, progress)
        _, feeder = preprocessor.embedded()
        steps = ", ".join(f"{flag} {value}" for flag, value in preprocessor.choices().items())
        progress.chose("embedded", steps, "the file takes uint8 RGB images, [N, height, width, 3]")
    if example_inputs is None and not input_shapes and preprocessor is not None:
        example_inputs = _example_for(module, preprocessor, bound)
    with scratch_folder(file.parent) as scratch:
        first = _save_plain(module, Path(scratch, file.name), example_inputs, how, embed_preprocessing)
        if first.runtime not in (target.runtime, None):  # The stored graph is too old for its runtime's tools.
            how["rebuild"] = True
            first = saving.save(module, first.path, example_inputs, **how)
        source = _opened(first.path, target)
        if preprocessor is not None:
            found = {name: value for name, value in reading.items() if value is not None}
            set_metadata(source.model, replace(metadata_of(source.model), **preprocessor.config(), **found))
        job = _Job(target, source, bound, precision and _calibrated(precision, source, bound), example_inputs)
        write = partial(job.write, file, preprocessor if embed_preprocessing else None)
        result = with_tokenizer(source.model, file, write)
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


def _save_plain(module: nn.Module, file: Path, example: Any, how: dict[str, Any], any_batch: bool) -> saving.Saved:
    if any_batch and (state := find_state(module)) and state.loaded.fixed_batch is not None:
        with suppress(JitkitError):  # Then the file keeps its batch size, as it would without the flag.
            freed: dict[str, Any] = {**how, "free_batch": True}
            return saving.save(module, file, example, **freed)
    return saving.save(module, file, example, **how)


def _opened(file: Path, target: Format) -> Runtime:
    return open_runtime(file, target.runtime, "cpu", Silent())


def _calibrated(precision: Precision, source: Runtime, data: BoundData | None) -> Precision:
    if data is None or precision.dtype == "float32":
        return precision
    size = state_of(source.model).loaded.fixed_batch or _BATCH_SIZE
    batches = data.batches(data.train, size, _CALIBRATION_SAMPLES)
    return replace(precision, batches=[tree_leaves(batch) for batch in batches])


@dataclass(frozen=True)
class _Job:
    target: Format
    source: Runtime
    """The model as it is, saved in the target's format."""
    data: BoundData | None
    precision: Precision | None
    example: Any

    @property
    def _path(self) -> Path:
        return state_of(self.source.model).path

    def write(self, path: Path, embedded: Preprocessor | None) -> Shipped:
        findings: list[Finding] = []
        gaps, error, figures, plain = [], 0.0, [], self.source
        with staged(path, self.target.publish) as file:
            if self.precision is not None:
                changed = file if embedded is None else self._path.with_name(f"changed-{path.name}")
                record = metadata_of(self.source.model).to_json()
                findings += self.target.change_dtype(self._path, changed, self.precision, record)
                plain = _opened(changed, self.target)
                if inputs := self._compared_inputs():
                    gap, error = self._compare(plain, inputs, path)
                    gaps.append(gap)
                    if self.data is None and self.example is None and not tensors_in(inputs)[0].is_floating_point():
                        error = 0.0  # Made-up tokens are no text, and the outputs on them tell nothing.
            if embedded is not None:
                gaps.append(embed(plain, state_of(plain.model).path, file, embedded))
            if self.data is not None:
                shipped = plain if embedded is None else _opened(file, self.target)
                figures = side_by_side(self.source, shipped, self.data, self._data_for(shipped, embedded))
            findings += self._losses(figures, error)
        runtime = self.target.runtime if gaps else None
        return Shipped(path, self.target.name, runtime, max(gaps, default=None), tuple(findings), *figures)

    def _data_for(self, shipped: Runtime, embedded: Preprocessor | None) -> BoundData:
        assert self.data is not None
        if embedded is None:
            return self.data
        steps, feeder = embedded.embedded()
        if steps.size is None and self.data.task is not None and not (steps.invert or steps.transpose):
            # A task that takes images at their own size lays them out itself, so it has to meet the new file.
            assert isinstance(self.data.test, Split)
            return bind_data(shipped.model, self.data.test, Options(), Silent())
        return replace(self.data, preprocessor=feeder)

    def _compared_inputs(self) -> list[Inputs]:
        if self.data is not None:
            return self.data.batches(self.data.test, _BATCH_SIZE, _COMPARED_SAMPLES)
        inputs = working_inputs(self.source.model) if self.example is None else as_inputs(self.example)
        return [] if inputs is None else [inputs]

    def _compare(self, changed: Runtime, batches: list[Inputs], path: Path) -> tuple[float, float]:
        """The largest difference, and the largest root mean square error of an output as a share of its own."""
        assert self.precision is not None
        runs = without_noise((self.source, changed), batches[0])
        largest, errors, sizes = 0.0, torch.zeros(()), torch.zeros(())
        for inputs in batches:
            expected, actual = (flat_outputs(run(*tree_leaves(inputs))) for run in runs)
            pairs = [(a, b) for a, b in zip(actual, expected, strict=False) if isinstance(b, Tensor)]
            if any(b.isfinite().all() and not a.isfinite().all() for a, b in pairs):
                raise JitkitError(
                    f"{path} was not written: in {self.precision.dtype} the model's outputs are not finite. "
                    "Give --data, so that the ranges of its values are measured, or leave layers out with --keep-float."
                )
            # How many boxes or samples a model returns may depend on the values; then all of it counts as error.
            pairs = [(a if a.shape == b.shape else torch.zeros_like(b), b) for a, b in pairs if b.is_floating_point()]
            pairs = [(a * mask, b * mask) for a, b in pairs for mask in [self._unpadded(inputs, b)]]
            largest = max([largest, *(difference(a, b).absolute for a, b in pairs)])
            errors = errors + torch.tensor([(a.double() - b).nan_to_num(0, 0, 0).square().sum() for a, b in pairs])
            sizes = sizes + torch.tensor([b.double().nan_to_num(0, 0, 0).square().sum() for _, b in pairs])
        return largest, max((errors / sizes.clamp(min=1e-12)).sqrt().tolist(), default=0.0)

    def _unpadded(self, inputs: Inputs, output: Tensor) -> Tensor | int:
        """What a text model makes of padding is arbitrary, and nobody reads it."""
        for spec, value in zip(state_of(self.source.model).loaded.signature.inputs, tree_leaves(inputs), strict=False):
            if "mask" in spec.name.lower() and output.dim() == 3 and getattr(value, "shape", ()) == output.shape[:2]:
                return value[..., None] != 0
        return 1

    def _losses(self, figures: list[Figures], error: float) -> list[Finding]:
        results = [each.evaluation for each in figures if each.evaluation is not None]
        if len(results) == 2:
            loss = loss_of(*results)
        else:
            inputs = "made-up inputs" if self.data is None else "the data"
            is_large = error > _LARGE_ERROR + tolerances.of_file(
                self.source.model
            )  # A quantized source is noisy itself.
            loss = f"On {inputs}, the outputs moved by {error:.0%} of their size." if is_large else None
        if loss is None:
            return []
        if self.precision is None or not self.precision.batches:
            advice = "Measure both files on labelled data with --data." if self.data is None else ""
            return [Finding("precision_lost", f"{loss} {advice}".strip())]
        errors = self.target.sensitive_layers(self._path, self.precision)
        total = sum(errors.values()) or 1
        worst = [name for name in sorted(errors, key=lambda name: -errors[name])[:_BLAMED] if errors[name] > total / 50]
        shares = listed([f"{name} ({errors[name] / total:.0%})" for name in worst])
        blame = f" The layers most to blame, by their share of the error: {shares}." if worst else ""
        return [Finding("precision_lost", f"{loss}{blame} --keep-float NAME leaves a layer in float32.")]
