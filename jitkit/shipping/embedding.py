"""Putting a model's preprocessing into its file."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit.core.progress import Progress, Silent
from jitkit.core.state import format_of, metadata_of, name_of, state_of
from jitkit.data.reading import from_arrays
from jitkit.data.split import Split
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.modalities.options import Options
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.probing.maps import find_map, image_size
from jitkit.saving.verification import flat_outputs
from jitkit.shipping.feeding import Reading, bind_unlabelled
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ImageSteps

_COARSEST_STRIDE = 8
_SHAPES = ((1.3, 1.9), (2.1, 1.2), (0.7, 0.9))
"""Of the images that check the result, as multiples of the model's own size: wide, tall, and too small."""


def stated_preprocessor(model: nn.Module, options: Options, progress: Progress) -> tuple[Preprocessor, Reading]:
    """Without data, from what the user, the record and the configuration say."""
    if (kind := metadata_of(model).input_kind) not in (None, "image"):
        raise JitkitError(f"--embed-preprocessing is for images, and {name_of(model)} takes {kind} input.")
    picture, quiet = from_arrays(_picture(224, 224), [0], channels="last"), _Warnings(progress)
    return bind_unlabelled(model, picture, replace(options, input_kind="image"), quiet, calibrate=False)


@dataclass
class _Warnings(Progress):
    """Drops the choices, whose reasons would speak of data that the user never gave."""

    progress: Progress

    def warn(self, message: str) -> None:
        self.progress.warn(message)


def check_geometry(model: nn.Module, steps: ImageSteps, inputs: Inputs, task: str | None) -> None:
    """Boxes and maps are read as covering all of what a file is fed, and in the same orientation."""
    if steps.transpose:
        step, advice = "swaps rows and columns", "Store the images upright, and leave out --transpose"
    elif steps.size not in (None, steps.resized):
        step, advice = "keeps only the centre of the resized image", "Give another rule, such as --resize letterbox"
    else:
        return
    if task == "detection" or _returns_map(model, inputs):
        raise JitkitError(
            f"The preprocessing {step}. With that inside the file, jitkit would put its boxes or pixels in the wrong "
            f"places. {advice}; or preprocess outside the model."
        )


def _returns_map(model: nn.Module, inputs: Inputs) -> bool:
    """The coarse features of a backbone are none."""
    if size := image_size(inputs):
        with suppress(JitkitError):
            return find_map(model, inputs, size).size[0] * _COARSEST_STRIDE >= size[0]
    return False


def embed(plain: Runtime, source: Path, file: Path, preprocessor: Preprocessor) -> float:
    """Write `source`, which `plain` runs, with the preprocessing in front. Gives the largest difference of the two."""
    target, (steps, feeder) = format_of(plain.model), preprocessor.embedded()
    assert target is not None and plain.session is not None
    target.embed_preprocessing(source, file, steps, replace(metadata_of(plain.model), **feeder.config()).to_json())
    embedded, largest = open_runtime(file, target.runtime, "cpu", Silent()).session, 0.0
    assert embedded is not None
    for factors in _SHAPES if steps.size else (None,):
        size = [round(side * factor) for side, factor in zip(steps.size or (), factors or (), strict=True)]
        pixels = _picture(*size) if size else _own_picture(preprocessor, steps.transpose)
        stored = _as_split(pixels, invert=steps.invert, transpose=steps.transpose)
        expected = plain.session(*preprocessor.inputs(stored, torch.arange(1), torch.device("cpu")))
        gap = difference(flat_outputs(embedded(pixels)), flat_outputs(expected))
        if not gap.within(tolerance := _tolerance(plain.model)):
            raise JitkitError(
                f"{file.name} was not written: on an image of {pixels.shape[1]} x {pixels.shape[2]}, its outputs "
                f"differ from the model's by {gap} (allowed: {tolerance:g}). Preprocess outside the model."
            )
        largest = max(largest, gap.absolute)
    return largest


def _tolerance(model: nn.Module) -> float:
    """A model that takes integers sees a whole step where the two resizers round apart."""
    rounds = any(spec.dtype and not spec.dtype.is_floating_point for spec in state_of(model).loaded.signature.inputs)
    return max(tolerances.of_conversion(model), tolerances.THREE_DIGITS if rounds else 0)


def _own_picture(preprocessor: Preprocessor, transposed: bool) -> torch.Tensor:
    """At a size that is known to run."""
    geometry = preprocessor(preprocessor.load(_as_split(_picture(8, 8)), torch.arange(1))).geometry
    return _picture(*geometry.input_size[:: -1 if transposed else 1])


def _picture(height: int, width: int) -> torch.Tensor:
    """[1, height, width, 3] of uint8: patches of colour, with some grain."""
    generator = torch.Generator().manual_seed(0)
    patches = F.interpolate(torch.rand(1, 3, 6, 6, generator=generator), (height, width), mode="bilinear")
    return (215 * patches + 40 * torch.rand(patches.shape, generator=generator)).byte().permute(0, 2, 3, 1).contiguous()


def _as_split(pixels: torch.Tensor, **switches: Any) -> Split:
    return from_arrays(pixels, [0], channels="last", pixel_max=255, **switches)
