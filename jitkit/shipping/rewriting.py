"""Giving a saved file another dtype or its preprocessing, and checking the result against it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitkit import saving
from jitkit.core import tolerances
from jitkit.core.atomic import staged
from jitkit.core.difference import difference
from jitkit.core.progress import Silent
from jitkit.core.state import metadata_of, state_of
from jitkit.data.split import Split
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.modalities.options import Options
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.probing.inputs import working_inputs
from jitkit.probing.running import as_inputs, tensors_in
from jitkit.saving.verification import flat_outputs
from jitkit.shipping.embedding import embed
from jitkit.shipping.feeding import BoundData, bind_data
from jitkit.shipping.measuring import Figures, loss_of, side_by_side, without_noise
from jitkit_converters.errors import JitkitError, listed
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


def opened(file: Path, target: Format) -> Runtime:
    return open_runtime(file, target.runtime, "cpu", Silent())


@dataclass(frozen=True)
class Rewriting:
    target: Format
    source: Runtime
    """The model as it is, saved in the target's format."""
    data: BoundData | None
    precision: Precision | None
    example: Any

    @property
    def _path(self) -> Path:
        return state_of(self.source.model).path

    @cached_property
    def _calibrated(self) -> Precision:
        assert self.precision is not None
        if self.data is None or self.precision.dtype == "float32":
            return self.precision
        size = state_of(self.source.model).loaded.fixed_batch or _BATCH_SIZE
        batches = self.data.batches(self.data.train, size, _CALIBRATION_SAMPLES)
        return replace(self.precision, batches=[tree_leaves(batch) for batch in batches])

    def write(self, path: Path, embedded: Preprocessor | None) -> Shipped:
        with staged(path, self.target.publish) as file:
            return self._write(file, path, embedded)

    def _write(self, file: Path, path: Path, embedded: Preprocessor | None) -> Shipped:
        """Its sessions end with it: Windows does not move a file that one of them has mapped."""
        findings: list[Finding] = []
        gaps, error, figures, plain = [], 0.0, [], self.source
        if self.precision is not None:
            changed = file if embedded is None else self._path.with_name(f"changed-{path.name}")
            record = metadata_of(self.source.model).to_json()
            findings += self.target.change_dtype(self._path, changed, self._calibrated, record)
            plain = opened(changed, self.target)
            if inputs := self._compared_inputs():
                gap, error = self._compare(plain, inputs, path)
                gaps.append(gap)
                if self.data is None and self.example is None and not tensors_in(inputs)[0].is_floating_point():
                    error = 0.0  # Made-up tokens are no text, and the outputs on them tell nothing.
        if embedded is not None:
            gaps.append(embed(plain, state_of(plain.model).path, file, embedded))
        if self.data is not None:
            shipped = plain if embedded is None else opened(file, self.target)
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
            # A quantized source is noisy itself.
            is_large = error > _LARGE_ERROR + tolerances.of_file(self.source.model)
            loss = f"On {inputs}, the outputs moved by {error:.0%} of their size." if is_large else None
        if loss is None:
            return []
        if self.precision is None or not self._calibrated.batches:
            advice = "Measure both files on labelled data with --data." if self.data is None else ""
            return [Finding("precision_lost", f"{loss} {advice}".strip())]
        errors = self.target.sensitive_layers(self._path, self._calibrated)
        total = sum(errors.values()) or 1
        worst = [name for name in sorted(errors, key=lambda name: -errors[name])[:_BLAMED] if errors[name] > total / 50]
        shares = listed([f"{name} ({errors[name] / total:.0%})" for name in worst])
        blame = f" The layers most to blame, by their share of the error: {shares}." if worst else ""
        return [Finding("precision_lost", f"{loss}{blame} --keep-float NAME leaves a layer in float32.")]
