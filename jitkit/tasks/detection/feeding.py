"""How a detector gets its images: as its layout usually does, unless the data clearly speaks for another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from jitkit.core.progress import Progress, Silent
from jitkit.data.split import Split
from jitkit.modalities.image.layout import layout_for
from jitkit.modalities.image.normalization import PRESETS
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.tasks.detection.layouts import LAYOUTS, BoxLayout

_USUAL_SIDE, _STRIDE = 640, 64
_CLASSIFIERS_SIDES = (28, 32, 224)
_MASTERED, _TELLING, _CLEAR_LEAD = 0.9, 0.3, 0.1


def with_detectors_size(
    model: nn.Module, preprocessor: ImagePreprocessor, split: Split | None, progress: Progress
) -> ImagePreprocessor:
    """Where the model takes many sizes and not the images' own, a classifier's usual ones would lose small objects."""
    layout = preprocessor.layout
    if not layout.free:
        return preprocessor
    size, side = layout.image[1:], _USUAL_SIDE
    is_own = size[0] != size[1] or size[0] not in _CLASSIFIERS_SIDES
    if split is not None:
        sizes = split.images.sizes(split.rows)
        is_own = float((sizes == torch.tensor(size)).all(1).float().mean()) > 0.5
        side = min(-(-int(sizes.amax(1).median()) // _STRIDE) * _STRIDE, side)
    if not is_own:
        larger = layout_for(model, layout, (side, side))
        old, new = (",".join(map(str, each.sample)) for each in (layout, larger))
        layout = replace(
            larger, doubt=layout.doubt and layout.doubt.replace(old, new), stored_dtype=layout.stored_dtype
        )
        progress.chose("input shape", " x ".join(map(str, layout.sample)), "a detector needs the detail")
    return replace(preprocessor, layout=replace(layout, free=False))


def best_fed(
    preprocessor: ImagePreprocessor,
    usual: BoxLayout,
    quality: Callable[[ImagePreprocessor], float] | None,
    progress: Progress,
) -> ImagePreprocessor:
    """`quality` is from 0 to 1. On objects that the model has never seen it tells nothing, and the usual way stays."""
    chosen, reason = usual, f"usual for {usual.title}"
    if quality and "normalization" in preprocessor.undecided and preprocessor.layout.dtype.is_floating_point:
        best = first = quality(_fed(preprocessor, usual, "", Silent()))
        for way in _other_ways(usual) if first < _MASTERED else ():
            if (tried := quality(_fed(preprocessor, way, "", Silent()))) > max(best, _TELLING, first + _CLEAR_LEAD):
                best, chosen = tried, way
                reason = f"it finds the boxes of some samples with an AP50 of {best:.2f}, against {first:.2f}"
        is_sure = best >= _TELLING
    else:
        is_sure = "normalization" not in preprocessor.undecided
    fed = _fed(preprocessor, chosen, reason, progress)
    doubt = (
        f"The normalisation ({fed.normalization}) is a guess: detectors with this layout differ, and the file does not "
        "state it. If you know how the model was trained, give --normalize, or --mean and --std."
    )
    return fed if is_sure or not usual.separate else replace(fed, doubts=(*fed.doubts, doubt))


def _fed(preprocessor: ImagePreprocessor, way: BoxLayout, reason: str, progress: Progress) -> ImagePreprocessor:
    return preprocessor.preferring(
        reason, progress, normalization=PRESETS[way.normalization], resize=way.resize, channel_order=way.channel_order
    )


def _other_ways(usual: BoxLayout) -> Iterator[BoxLayout]:
    if usual.objectness:  # A YOLOX that decodes its grids looks like a YOLOv5.
        yield LAYOUTS["yolov5" if usual is LAYOUTS["yolox"] else "yolox"]
    for name in ("unit", "signed", "imagenet", "raw") if usual.separate else ("unit", "imagenet"):
        if name != usual.normalization:
            yield replace(usual, normalization=name, channel_order="rgb")
