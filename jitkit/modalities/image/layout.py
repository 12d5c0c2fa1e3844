"""Fitting images to a model's input: flat, channels first or channels last."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.progress import Progress
from jitkit.core.state import metadata_of, name_of
from jitkit.core.transfer import sent
from jitkit.data.split import Images, ImageShape
from jitkit.modalities.feeds import batch_problem
from jitkit.modalities.image.normalization import Normalization
from jitkit.modalities.image.resize import Size
from jitkit.probing.inputs import USUAL_IMAGES, GivenShapes, InputSpec, input_specs
from jitkit.probing.selection import selects
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Axis

Shape = tuple[int, ...]
_PHOTO_SIDE = 224
MOST_OWN_PIXELS = 1 << 21
"""Larger images are not fed at their own size, which would take gigabytes each."""


@dataclass(frozen=True)
class Layout:
    sample: Shape
    """One sample as the model takes it."""
    image: ImageShape
    channels_last: bool = False
    dtype: torch.dtype = torch.float32
    pattern: tuple[Axis, ...] | None = field(default=None, compare=False)
    free: bool = field(default=False, compare=False)
    """Whether the size came from the data, since nothing states it."""
    doubt: str | None = field(default=None, compare=False)
    stored_dtype: torch.dtype | None = field(default=None, compare=False)
    """Of the file's input. A float16 file is trained in float32."""

    def described(self) -> str:
        axes = "height, width, channels" if self.channels_last else "channels, height, width"
        order = f"as {axes}" if len(self.sample) == 3 else "row by row" + ", channel by channel" * (self.image[0] > 1)
        rounded = "" if self.dtype.is_floating_point else "round; " + "subtract 128; " * (self.dtype == torch.int8)
        dtype = str(self.stored_dtype or self.dtype).removeprefix("torch.")
        return f"{rounded}pass {dtype} of shape [N, {', '.join(map(str, self.sample))}], {order}"

    def sized(self, size: Sequence[int]) -> Layout:
        channels, (height, width) = self.image[0], size
        sample = (height, width, channels) if self.channels_last else (channels, height, width)
        return replace(self, sample=sample, image=(channels, height, width))

    def noise(self, count: int, device: torch.device) -> Tensor:
        noise = torch.rand(count, *self.sample, generator=torch.Generator().manual_seed(0))
        return (noise if self.dtype.is_floating_point else noise * 127).to(device, self.dtype)

    def arranged(self, pixels: Tensor, pixel_max: float, norm: Normalization) -> Tensor:
        """From [N, *image] on the scale 0..`pixel_max` to the model's input."""
        x = pixels.to(torch.float64 if self.dtype == torch.float64 else torch.float32)
        if norm.name == "raw":
            x = x if pixel_max == 255 else x * (255 / pixel_max)
        else:
            x = x / pixel_max
            if any(norm.mean) or any(std != 1 for std in norm.std):
                x = x.sub_(self._per_channel(norm.mean, x)).div_(self._per_channel(norm.std, x))
        if not self.dtype.is_floating_point:
            x = x.round() - (128 if self.dtype == torch.int8 else 0)
        if self.channels_last:
            x = x.permute(0, 2, 3, 1)
        return x.reshape(len(x), *self.sample).to(self.dtype).contiguous()

    def _per_channel(self, values: tuple[float, ...], like: Tensor) -> Tensor | float:
        if len(values) == 1 or self.image[0] == 1:
            return sum(values) / len(values)
        return sent(torch.tensor(values, dtype=like.dtype), like.device).reshape(-1, 1, 1)


def choose_layout(
    model: nn.Module, images: Images, input_shapes: GivenShapes, stated: Sequence[tuple[Size, str]], progress: Progress
) -> Layout:
    """The layout that the model asks for. Where it leaves sizes open: one that is `stated`, else one for the data."""
    spec = _image_input(model, input_shapes)
    pattern = None if spec.shape is None else spec.shape[1:]
    weights = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    dtype = spec.dtype if spec.dtype is not None and not spec.dtype.is_floating_point else weights
    own = images.shape
    if pattern is not None and all(isinstance(size, int) for size in pattern):
        layout = _first_that_runs(model, pattern, own, [], dtype, bool(input_shapes))
        if layout.image != own:
            source = (
                "as given" if input_shapes else f"from the {'record' if metadata_of(model).input_shape else 'file'}"
            )
            progress.chose("image shape", _shown(layout.image), f"{source}; the data's is {_shown(own)}")
        return replace(layout, stored_dtype=spec.dtype)
    sizes, counts = images.sizes(torch.arange(len(images))).unique(dim=0, return_counts=True)
    reasons = dict(reversed(stated))
    tried = [*(size for size, _ in stated), *_sizes_for(sizes, counts)]
    layout = _first_that_runs(model, pattern, own, tried, dtype, bool(input_shapes))
    size, doubt = layout.image[1:], None
    is_own = size == tuple(sizes[counts.argmax()].tolist()) and 2 * counts.max() > counts.sum()
    usual = "the data's own" if is_own else "a usual shape that runs"
    progress.chose("input shape", _shown(layout.sample), reasons.get(size, usual))
    if size not in reasons and _takes_other_sizes(model, layout):
        doubt = (
            f"The images' size is a guess: {name_of(model)} takes many, and does not state the one that it was "
            f"trained on. Give it as --input-shape 1,{','.join(map(str, layout.sample))}, or with other numbers."
        )
    return replace(layout, pattern=pattern, free=size not in reasons, doubt=doubt, stored_dtype=spec.dtype)


def layout_for(model: nn.Module, layout: Layout, size: Size) -> Layout:
    """The free `layout` as it would be for images of this one size."""
    tried = _sizes_for(torch.tensor([size]), torch.ones(1, dtype=torch.long))
    try:
        return _first_that_runs(model, layout.pattern, (layout.image[0], *size), tried, layout.dtype, False)
    except JitkitError:
        return layout


def _sizes_for(sizes: Tensor, counts: Tensor) -> list[Size]:
    """For images of these sorted sizes, so many of each. Their order plays no part."""
    height, width = sizes[counts.argmax()].tolist()
    commonest = [(height, width)] if height * width <= MOST_OWN_PIXELS else []
    typical = float(sizes.prod(1).repeat_interleave(counts).median()) ** 0.5
    side = _PHOTO_SIDE if typical > 160 else max(8 * round(typical / 8), 8)
    if 2 * counts.max() > counts.sum():
        return commonest or [(side, side)]
    return [(side, side), *(image[1:] for image in USUAL_IMAGES), *commonest]


def _takes_other_sizes(model: nn.Module, layout: Layout) -> bool:
    return len(layout.sample) == 3 and _problem(model, layout.sized([side + 32 for side in layout.image[1:]])) is None


def _first_that_runs(
    model: nn.Module,
    pattern: tuple[Axis, ...] | None,
    own: ImageShape,
    sizes: Sequence[Size],
    dtype: torch.dtype,
    given: bool,
) -> Layout:
    failure = None
    for sample in _candidates(pattern, own, sizes):
        if (layout := _read(sample, own, dtype)) is None:
            continue
        if (problem := _problem(model, layout)) is None:
            return layout
        failure = failure or f"On a batch of {_shown(sample)} {problem}"
    takes = f", which takes {_shown(pattern)}" if pattern is not None else ""
    advice = "Check --input-shape." if given else "If you know its input, give it as --input-shape 1,3,224,224."
    raise JitkitError(
        f"Images of {_shown(own)} do not fit {name_of(model)}{takes}. "
        f"{failure or 'That is not the shape of a grey or colour image.'}\n{advice}"
    )


def _image_input(model: nn.Module, input_shapes: GivenShapes) -> InputSpec:
    specs = input_specs(model, input_shapes) or (InputSpec("input"),)
    needed = [spec.name for spec in specs[1:] if spec.required]
    if needed or specs[0].kind not in ("tensor", "other"):  # A batch serves as a list of images too.
        raise JitkitError(
            f"{name_of(model)} is no image classifier: it takes {', '.join(spec.name for spec in specs)}. "
            "In Python, jitkit.fit and jitkit.evaluate take a DataLoader with any inputs."
        )
    return specs[0]


def _candidates(pattern: tuple[Axis, ...] | None, own: ImageShape, sizes: Sequence[Size]) -> Iterator[Shape]:
    if pattern is not None and all(isinstance(size, int) for size in pattern):
        yield tuple(int(size or 0) for size in pattern)
        return
    images = [*((channels, *size) for size in sizes for channels in (own[0], 1, 3)), *USUAL_IMAGES]
    seen = set()
    for c, h, w in images:
        for shape in ((c, h, w), (h, w, c), (c * h * w,), *([(h, w)] if c == 1 else [])):
            if pattern is not None:
                if len(shape) != len(pattern) or (len(shape) == 3 and _is_last(pattern, own) != (shape == (h, w, c))):
                    continue
                shape = tuple(p if isinstance(p, int) else size for p, size in zip(pattern, shape, strict=True))
            if shape not in seen:
                seen.add(shape)
                yield shape


def _is_last(shape: tuple[Axis, ...], own: ImageShape) -> bool:
    return shape[2] in (1, 3, own[0]) and shape[0] not in (1, 3, own[0])


def _read(sample: Shape, own: ImageShape, dtype: torch.dtype) -> Layout | None:
    """What image a sample of this shape is, if any."""
    sides = [size for size in sample if size != 1]
    if len(sides) <= 1:
        image = _unflattened(math.prod(sample), own)
        return image and Layout(sample, image, dtype=dtype)
    if len(sample) == 2:
        return Layout(sample, (1, sample[0], sample[1]), dtype=dtype)
    if len(sample) == 3 and _is_last(sample, own):
        return Layout(sample, (sample[2], sample[0], sample[1]), True, dtype)
    if len(sample) == 3 and sample[0] in (1, 3, own[0]):
        return Layout(sample, (sample[0], sample[1], sample[2]), dtype=dtype)
    return None


def _unflattened(count: int, own: ImageShape) -> ImageShape | None:
    options = [own, (1, *own[1:]), (3, *own[1:])]
    if min(own[1:]) > 1:  # A row of features is no picture, and resizing it would mix unrelated columns.
        options += [(c, side, side) for c in (1, 3) if (side := math.isqrt(count // c)) >= 4]
    return next((shape for shape in options if math.prod(shape) == count), None)


def _problem(model: nn.Module, layout: Layout) -> str | None:
    """A detector with NMS inside has a row for each box, and is run image by image."""
    problem = batch_problem(model, (layout.noise(3, device_of(model)),))
    return None if problem and selects(model, (layout.noise(1, device_of(model)),)) else problem


def _shown(shape: tuple[Axis, ...]) -> str:
    return " x ".join("?" if size is None else str(size) for size in shape) or "one number"
