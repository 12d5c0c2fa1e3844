"""What the user, the record and a model's configuration state about its images, in this order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import find_state, name_of
from jitkit.modalities.configuration import documents_of
from jitkit.modalities.image.layout import Layout
from jitkit.modalities.image.normalization import PRESETS, Normalization, asked_normalization, named_normalization
from jitkit.modalities.image.resize import CHANNEL_ORDERS, Resize, Size
from jitkit.modalities.options import PreprocessOptions
from jitkit.probing.inputs import GivenShapes
from jitkit_converters.errors import JitkitError

MAX_SIDE = 4096
_BICUBIC = (3, "bicubic")


@dataclass(frozen=True)
class Statement:
    source: str
    """Empty for the user's own flags."""
    normalization: Normalization | None = None
    resize: Resize | None = None
    channel_order: str | None = None
    size: Size | None = None
    channels: int | None = None
    binding: bool = False
    """Whether it is surely about this model. A file beside a model may belong to another."""

    def contradiction(self, layout: Layout) -> str | None:
        if self.channels in (None, layout.image[0]):
            return None
        return f"it describes images of {self.channels} channel(s), and the model takes {layout.image[0]}"

    def doubts(self, layout: Layout) -> tuple[str, ...]:
        if self.size is None or self.size == layout.image[1:]:
            return ()
        stated, taken = ("{} x {}".format(*size) for size in (self.size, layout.image[1:]))
        return (
            f"All but the size was taken from {self.source}, which is for images of {stated}, not {taken}. If it "
            "belongs to another model, pass --no-config.",
        )


def statements_on(
    model: nn.Module, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
) -> tuple[list[Statement], GivenShapes]:
    """And the input's shape, where the user gives it or a wrapper cannot tell it."""
    order = None if options.channel_order == "auto" else options.channel_order
    asked = Statement("", asked_normalization(options.normalize, options.mean, options.std), None, order, binding=True)
    shapes = options.shapes
    if find_state(model) is None and saved.input_shape:
        shapes = shapes or [(None, *saved.input_shape)]
    if saved.normalization:
        return [asked, _recorded(saved, name_of(model))], shapes
    statements = [asked]
    for source, document in documents_of(model, progress) if options.config else ():
        try:
            statements.append(_configured(source, document))
        except (JitkitError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            progress.warn(f"Passed over {source}, whose preprocessing cannot be read: {error}")
    return statements, shapes


def _recorded(saved: ModelMetadata, model: str) -> Statement:
    """What a record leaves out is the default, whatever a configuration says."""
    settings = saved.input_settings or {}
    try:
        resize, order = Resize(**settings.get("resize", {})), _order(settings.get("channel_order", "rgb"))
    except (JitkitError, TypeError, ValueError) as error:
        raise JitkitError(f"jitkit's record in {model} is damaged, or from a newer jitkit: {error}") from error
    return Statement("the file's record", Normalization(**saved.normalization or {}), resize, order, binding=True)


def _configured(source: str, document: Mapping[str, Any]) -> Statement:
    """In the words of Hugging Face's image processors, of timm, of ONNX's image metadata, or of Ultralytics."""
    inner = document.get("pretrained_cfg") or document.get("image_processor")
    values = {**document, **inner} if isinstance(inner, dict) else document
    normalization, size = _normalization(values), _size(values)
    lists = [values.get(key) for key in ("image_mean", "image_std", "mean", "std")]
    counts = [len(each) for each in lists if isinstance(each, list) and len(each) > 1]
    if len(set(counts)) > 1:
        raise ValueError("its mean and std differ in length.")
    shape = values.get("input_size")
    counts += [int(shape[0])] if isinstance(shape, list) and len(shape) == 3 and shape[0] in (1, 3) else []
    order = _first(values, "channel_order", "Image.BitmapPixelFormat")
    if values.get("do_flip_channel_order") or values.get("do_flip_channels"):
        order = "bgr"
    order = str(order).lower()[:3]
    statement = Statement(source, normalization, _resize(values, size), size=size, channels=max(counts, default=None))
    return replace(statement, channel_order=order) if order in CHANNEL_ORDERS else statement


def _normalization(values: Mapping[str, Any]) -> Normalization | None:
    mean, std = _first(values, "image_mean", "mean"), _first(values, "image_std", "std")
    if mean is None or std is None or values.get("do_normalize") is False:
        ranges = {"nominalrange_0_255": "raw", "normalized_0_1": "unit", "normalized_1_1": "signed"}
        if not values.keys() & {"do_rescale", "do_normalize", "rescale_factor"}:
            unit = "unit" if values.keys() >= {"imgsz", "stride", "task"} else ""
            return PRESETS.get(ranges.get(str(values.get("Image.NominalPixelRange")).lower(), unit))
        if values.get("do_normalize"):
            return None  # The numbers are in the code of its processor.
        mean, std = 0, 1
    means, stds = ([float(v) for v in (each if isinstance(each, list) else [each])] for each in (mean, std))
    factor = 1.0 if values.get("do_rescale") is False else float(values.get("rescale_factor") or 1 / 255)
    if min(means) > 1 and "rescale_factor" not in values:
        factor = 1.0
    if values.get("rescale_offset") and factor > 1 / 255 + 1e-6:
        means = [value + 1 for value in means]
    if values.get("include_top") and values.get("do_normalize") and "rescale_offset" in values:
        stds = [value * value for value in stds]  # EfficientNet's processor divides twice.
    return named_normalization([v / (255 * factor) for v in means], [v / (255 * factor) for v in stds])


def _size(values: Mapping[str, Any]) -> Size | None:
    cropped = values.get("crop_size") if values.get("do_center_crop", True) else None
    processor = values.get("size") if values.keys() & {"do_resize", "image_mean"} else None
    return _sides(cropped or processor or _first(values, "input_size", "imgsz", "image_size"))


def _sides(size: Any) -> Size | None:
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge")
    if size is None:
        return None
    if isinstance(size, list) and len(size) == 3:
        size = size[1:] if size[0] in (1, 3) else size[:2]
    height, width = map(int, size if isinstance(size, list) else (size, size))
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"a side must be from 1 to {MAX_SIDE}, not {height} x {width}.")
    return height, width


def _resize(values: Mapping[str, Any], size: Size | None) -> Resize | None:
    how = "bicubic" if _first(values, "resample", "interpolation") in _BICUBIC else "bilinear"
    if values.get("crop_pct") and not ("do_resize" in values and size and size[0] >= 384):
        rule = "squash" if values.get("crop_mode") == "squash" else "crop"
        return Resize(rule, min(float(values["crop_pct"]), 1.0), interpolation=how)
    stated = values.get("size")
    if values.get("do_center_crop", "crop_size" in values) and size and (resized := _sides(stated)):
        rule = "squash" if isinstance(stated, dict) and "height" in stated else "crop"
        return Resize(rule, min(size[0] / resized[0], 1.0), interpolation=how)
    if values.keys() >= {"imgsz", "stride", "task"}:
        return Resize("crop" if values["task"] == "classify" else "letterbox")
    return Resize(interpolation=how) if values.get("do_resize") else None


def _first(values: Mapping[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _order(name: Any) -> str:
    if name not in CHANNEL_ORDERS:
        raise ValueError(f"{name!r} is no channel order.")
    return str(name)
