"""An image preprocessor as steps that a file can hold, and the record of such a file."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from jitkit.data.images import LUMA
from jitkit.modalities.image.layout import Layout
from jitkit.modalities.image.normalization import PRESETS
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ImageSteps

if TYPE_CHECKING:
    from jitkit.modalities.image.preprocessor import ImagePreprocessor


def embedded(own: ImagePreprocessor) -> tuple[ImageSteps, dict[str, Any]]:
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
        size=None if any_size else (height, width),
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
    # jitkit itself feeds the file batches at the size that its graph resizes to, so geometry and answers stay the same.
    fed = resized[::-1] if transpose else resized
    outside = replace(
        own,
        layout=Layout((*fed, 3), (3, *fed), True, torch.uint8),
        normalization=PRESETS["raw"],
        resize=replace(resize, fraction=1.0, fill=255 - resize.fill if invert else resize.fill),
        channel_order="rgb",
        reading={name: value for name, value in own.reading.items() if name not in ("invert", "transpose")},
    )
    config = {"input_kind": None, "input_settings": None, **outside.config()}
    return steps, config | ({"input_shape": None} if any_size else {})
