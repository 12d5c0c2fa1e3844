"""An image preprocessor as steps that a file can hold, and the record of such a file."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from jitkit.data.images import LUMA
from jitkit.data.split import Split
from jitkit.modalities.image.layout import Layout
from jitkit.modalities.image.normalization import PRESETS
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ImageSteps
from jitkit_converters.torch_compat import tree_map_only

if TYPE_CHECKING:
    from jitkit.modalities.image.preprocessor import ImagePreprocessor

_NOT_RESIZED = (
    "The model takes images of any size, and does not state the one that it was trained on, so the new file resizes "
    "nothing. If it should, give the size with --input-shape."
)


def embedded(own: ImagePreprocessor, resizes: bool = True) -> tuple[ImageSteps, Preprocessor]:
    layout, resize, (channels, height, width) = own.layout, own.resize, own.layout.image
    if channels not in (1, 3):
        raise JitkitError(f"The model takes {channels} channels, which an RGB image cannot give.")
    if "normalization" in own.undecided and layout.dtype.is_floating_point:
        raise JitkitError(
            "The model's file does not say how its pixels are scaled, and a guess must not be built into it. "
            "Give --normalize, or --mean and --std; or --data, on which the usual scalings are tried."
        )
    mean, std = (
        tuple(255 * value for value in (each if len(each) == channels else [sum(each) / len(each)]))
        for each in (own.normalization.mean, own.normalization.std)
    )
    any_size = layout.free and layout.pattern is not None and len(layout.sample) == 3
    invert, transpose = bool(own.reading.get("invert")), bool(own.reading.get("transpose"))
    resized = resize.uncropped((height, width)) if resize.rule != "letterbox" else (height, width)
    steps = ImageSteps(
        size=None if any_size or not resizes else (height, width),
        resized=resized,
        rule=resize.rule,
        interpolation=resize.interpolation,
        fill=resize.fill,
        centered=resize.centered,
        transpose=transpose,
        invert=invert,
        grey=LUMA if channels == 1 else None,
        bgr=own.channel_order == "bgr",
        mean=(128,) if layout.dtype == torch.int8 else mean,
        std=tuple(round(value, 9) for value in std),
        channels_last=layout.channels_last,
        reshape=None
        if len(layout.sample) == 3 and layout.sample in (layout.image, (height, width, channels))
        else layout.sample,
    )
    # Batches at the size that the graph resizes to pass that step as they are, so the answers stay the same.
    feeder = replace(
        own,
        layout=Layout((*resized, 3), (3, *resized), True, torch.uint8),
        normalization=PRESETS["raw"],
        resize=replace(resize, fraction=1.0),
        channel_order="rgb",
        doubts=(*own.doubts, *filter(None, [_NOT_RESIZED if any_size and resizes else layout.doubt])),
    )
    return steps, _Feeder(feeder, steps)


@dataclass(frozen=True)
class _Feeder(Preprocessor):
    """Feeds a file with these steps from data that is read for its source, and so is inverted or transposed already."""

    images: ImagePreprocessor
    steps: ImageSteps

    @classmethod
    def claims(cls, *evidence: Any) -> bool:
        return False

    @classmethod
    def infer(cls, *evidence: Any) -> Self:
        raise NotImplementedError("Its record makes an ordinary ImagePreprocessor.")

    def load(self, split: Split, positions: Tensor) -> Any:
        return self.images.load(split, positions)

    def __call__(self, raw: Any, draws: Draws | None = None) -> Prepared:
        prepared = self.images(raw)
        return replace(prepared, inputs=tree_map_only(Tensor, self._as_stored, prepared.inputs))

    def inputs(self, split: Split, positions: Tensor, device: torch.device) -> Inputs:
        return tuple(map(self._as_stored, self.images.inputs(split, positions, device)))

    def _as_stored(self, pixels: Tensor) -> Tensor:
        pixels = 255 - pixels if self.steps.invert else pixels
        return pixels.transpose(1, 2).contiguous() if self.steps.transpose else pixels

    def guesses(self) -> list[str]:
        return self.images.guesses()

    def config(self) -> dict[str, Any]:
        own, steps = self.images, self.steps
        stored = replace(
            own,
            resize=replace(own.resize, fill=255 - steps.fill)
            if steps.invert and steps.rule == "letterbox"
            else own.resize,
            reading={name: value for name, value in own.reading.items() if name not in ("invert", "transpose")},
        )
        shape = steps.size and (*steps.resized[:: -1 if steps.transpose else 1], 3)
        return {"input_kind": None, "input_settings": None, **stored.config(), "input_shape": shape}
