"""What the tasks share whose answer is a map over the image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.adapt.head import required_head
from jitkit.core.state import name_of
from jitkit.data.split import Split
from jitkit.modalities.image.geometry import Geometry
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.modalities.protocol import Inputs
from jitkit.probing.maps import MapSpec, Size, find_map, image_size
from jitkit.tasks.protocol import Batch, Context, Drawing, MetricAccumulator
from jitkit_converters.errors import JitkitError

_WORST = 6


class Maps(NamedTuple):
    """A batch's targets."""

    carried: Any
    """Over the inputs, as one tensor."""
    own: Any
    """Each in its own pixels."""
    geometry: Geometry | None = None
    covered: Tensor | None = None


@dataclass(frozen=True)
class PixelTask(Drawing):
    column: ClassVar[str]
    layout: ClassVar[str]
    """The folders that hold such data, for messages."""
    of_classes: ClassVar[bool]

    output: MapSpec
    size: Size
    """Of the model's input."""
    function: Callable[[Any, Any], Tensor] | None = None
    """The user's loss."""
    training: bool = False
    batch_size: int = 4
    images: ImagePreprocessor | None = field(default=None, compare=False)

    @classmethod
    def has_targets(cls, context: Context) -> bool:
        return any(isinstance(source, Split) and cls.column in source.columns for source in context.sources)

    @classmethod
    def found_in(cls, context: Context) -> Self:
        for source in context.sources:
            if isinstance(source, Split) and cls.column not in source.columns:
                raise JitkitError(
                    f"{source.source} has no {cls.column}s. Put them in {cls.layout}, paired by their stems; or name "
                    "another --task."
                )
        images = context.preprocessor if isinstance(context.preprocessor, ImagePreprocessor) else None
        size, options = input_size(context), context.options
        output = find_map(context.model, context.probe, size, context.asked_output, of_classes=cls.of_classes)
        context.tell_of(output)
        if images and images.reading.get("transpose"):
            raise JitkitError(f"--transpose would turn the images and not their {cls.column}s. Leave it out.")
        samples = len(first) if isinstance(first := next(iter(context.sources), None), Split) else 0
        batch_size = 4 if samples < 1024 else 8 if samples < 8192 else 16
        function = options.loss if callable(options.loss) else None
        return cls(output, size, function, batch_size=batch_size, images=images)

    def rebound(self, model: nn.Module, probe: Inputs, *, training: bool = False) -> Self:
        output = find_map(model, probe, self.size, self.output.output, of_classes=self.of_classes, training=training)
        return replace(self, output=output, training=training)

    def targets(self, split: Split, positions: Tensor) -> Any:
        return split.columns[self.column].take(split.rows[positions])

    def weight(self, targets: Any) -> float:
        """Each image counts alike."""
        return float(len(targets.own if isinstance(targets, Maps) else targets))

    def head(self, model: nn.Module, probe: Inputs) -> set[str]:
        return set(required_head(model, probe, self.output).axes)

    def config(self) -> dict[str, Any]:
        return {"output": self.output.output if self.output.outputs > 1 else None}


def unasked_map(context: Context) -> MapSpec | None:
    """Without data or a record: the model's map, if that is all it gives and it is too fine for features."""
    if context.sources or context.saved.loss or not isinstance(context.preprocessor, ImagePreprocessor):
        return None
    try:
        if context.output.rank == 2:
            return None
    except JitkitError:
        pass  # It may return decisions alone.
    try:
        found = find_map(context.model, context.probe, size := input_size(context), context.options.output_index)
    except JitkitError:
        return None
    return found if found.size[0] * 8 >= size[0] and found.num_classes < 256 else None


def input_size(context: Context) -> Size:
    if isinstance(context.preprocessor, ImagePreprocessor):
        return context.preprocessor.layout.image[1:]
    if (size := image_size(context.probe)) is None:
        raise JitkitError(f"This task needs batches of images, with four axes, and {name_of(context.model)} gets none.")
    return size


def resized(maps: Tensor, size: Any) -> Tensor:
    return maps if maps.shape[2:] == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")


def as_picture(pixels: Tensor) -> Image.Image:
    """From [C, H, W] in 0..1."""
    values: np.ndarray = (pixels.nan_to_num().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(values[..., 0] if len(pixels) == 1 else values)


class Worst(NamedTuple):
    score: float
    position: int
    views: Any


class KeepingWorst(MetricAccumulator):
    """Its records are the images with the lowest scores, for the report."""

    def offer(self, batch: Batch, index: int, score: float, views: Callable[[], Any]) -> None:
        if batch.positions is None or not batch.counted:
            return
        rank = score, int(batch.positions[index])
        if len(self.records) < _WORST or rank < self.records[-1][:2]:
            self.records.append(Worst(*rank, views()))
            self.records = self.worst()

    def worst(self) -> list[Worst]:
        return sorted(self.records, key=lambda record: record[:2])[:_WORST]
