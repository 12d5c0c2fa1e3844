"""Whether arrays or a table are images, which the data alone often cannot tell."""

from __future__ import annotations

from torch import nn

from jitkit.core.metadata import ModelMetadata
from jitkit.data.columns import Numbers
from jitkit.data.images import square_side
from jitkit.data.pixels import is_picture
from jitkit.data.settings import recorded_reading
from jitkit.data.split import Split, without_labels
from jitkit.modalities.feeds import fitting, specs_of
from jitkit.modalities.options import PreprocessOptions
from jitkit.probing.inputs import InputSpec, input_specs
from jitkit.runtime.adoption import named_tensors
from jitkit_converters.errors import JitkitError


def are_images(model: nn.Module, split: Split, options: PreprocessOptions, saved: ModelMetadata) -> tuple[bool, str]:
    """And the reason."""
    if options.input_kind != "auto":
        return options.input_kind == "image", "as given"
    if split.reread is None:
        return split.holds_images, "from the data"
    if options.image_flag:
        return True, f"{options.image_flag} is for images"
    if split.holds_images and split.images.settings.wants_images:
        return True, "as the flags say"
    if saved.input_kind or saved.normalization:
        return saved.input_kind in (None, "image"), "the file's record"
    specs = specs_of(model, options)
    if sum(spec.required for spec in specs) > 1:
        return False, "the model has several inputs"
    if _takes_images(model, options):
        return True, "the model takes an image's shape"
    dtype, shape = (specs[0].dtype, specs[0].shape) if specs else (None, None)
    if (
        dtype
        and not dtype.is_floating_point
        and shape
        and len(shape) == 2
        and (dtype.itemsize > 1 or not isinstance(shape[1], int))
    ):
        return False, "the model takes a sequence of integers"
    if len(split) == 1 and split.holds_images and shape and shape[1:] == split.images.shape[2:]:
        return False, "the rows have the model's width"  # As many rows as columns look like one image.
    if split.holds_images and split.header is None:
        return True, "the values are plainly pixels"
    if shape and _needs_resizing(split, specs[0]):
        return True, "the samples are square pictures, and so is the model's input"
    return False, "neither the model nor the values are those of images"


def _takes_images(model: nn.Module, options: PreprocessOptions) -> bool:
    shape = next((spec.shape for spec in input_specs(model, options.shapes)), None)
    if shape is None:
        return any(t.dim() == 4 and t.shape[1] in (1, 3) and min(t.shape[2:]) > 1 for _, t in named_tensors(model))
    if len(shape) != 4:
        return False
    layouts = ((shape[1], shape[2:]), (shape[3], shape[1:3]))
    return any(
        (not isinstance(channels, int) or channels in (1, 3, 4)) and all(not isinstance(s, int) or s > 3 for s in sides)
        for channels, sides in layouts
    )


def _needs_resizing(split: Split, spec: InputSpec) -> bool:
    column, *others = split.columns.values()
    sizes = [size for size in (spec.shape or ())[1:] if isinstance(size, int)]
    if others or not isinstance(column, Numbers) or not is_picture(column.values.shape[1:]):
        return False
    square = is_picture(sizes) or (len(sizes) == 1 and square_side(sizes[0]) >= 8)
    return square and fitting(column.values.shape[1:], spec) is None and column.values[:64].min() >= 0


def as_taken(model: nn.Module, split: Split, images: bool, saved: ModelMetadata) -> Split:
    """The split, read as images or as it is stored."""
    if images:
        try:
            return split.as_images()
        except JitkitError as error:
            other = "table" if split.header else "array"
            raise JitkitError(f"{error} If the data is no images, pass --input-kind {other}.") from error
    split, recorded = split.as_stored(), recorded_reading(saved)
    if split.header and split.header.doubt and recorded.get("labels"):  # It was read before the model was known.
        return split.read_with(read_as="table", recorded=recorded)
    return _one_sample(model, split) or split


def _one_sample(model: nn.Module, split: Split) -> Split | None:
    """An array for `predict` that has the model's shape, but for the axis that counts samples."""
    (name, column), *others = split.columns.items()
    shape = next((spec.shape for spec in input_specs(model)), None)
    if others or split.header or split.labels.numel() or not isinstance(column, Numbers) or not shape:
        return None
    alone = column.values.shape == shape[1:] and column.values.size > 1
    return without_labels(split.source, {name: Numbers(column.values[None], column.locate)}) if alone else None
