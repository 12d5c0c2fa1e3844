"""How detectors lay out their candidates, and which layout some tensors have."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from jitkit.modalities.image.resize import Resize, Size
from jitkit.tasks.detection.boxes import centres, corners

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16), (32,), (16,), (8,))
_FEWEST_CANDIDATES = 12
_ROUNDING = 5e-3


@dataclass(frozen=True)
class BoxLayout:
    title: str
    expects: str
    objectness: bool = False
    separate: bool = False
    """Whether scores and boxes are two tensors."""
    codings: tuple[str, ...] = ("corners", "centre")
    normalization: str = "unit"
    resize: Resize = field(default_factory=lambda: Resize("letterbox"))
    channel_order: str = "rgb"


LAYOUTS = {
    "yolox": BoxLayout(
        "YOLOX",
        "[N, cells, 5 + classes], with offsets and log sizes on grids of stride 8, 16 and 32",
        objectness=True,
        codings=("grid", "centre"),
        normalization="raw",
        resize=Resize("letterbox", centered=False),
        channel_order="bgr",
    ),
    "yolov5": BoxLayout("YOLOv5 and v7", "[N, candidates, 5 + classes], decoded, with objectness", objectness=True),
    "yolov8": BoxLayout("YOLOv8 and 11", "[N, 4 + classes, candidates], decoded"),
    "ssd": BoxLayout(
        "SSD",
        "scores [N, candidates, classes] and decoded boxes [N, candidates, 4]",
        separate=True,
        normalization="signed",
        resize=Resize(),
    ),
}
SYNONYMS = {"yolov7": "yolov5", "yolo11": "yolov8"}


@dataclass(frozen=True)
class Decoder:
    """From a model's tensors to [N, K, 4 + classes]: corners in the input's pixels, and probabilities."""

    layout: str
    boxes: int
    scores: int
    """Which of the tensors hold them."""
    transposed: tuple[bool, bool] = (False, False)
    """Whether the candidates are along the last axis, of the boxes and of the scores."""
    coding: str = "centre"
    relative: bool = False
    y_first: bool = False
    activation: str | None = None
    """What makes probabilities of the scores, where the file has not."""
    background: int | None = None
    """The column that stands for no object: 0 or -1."""

    def __call__(self, tensors: Sequence[Tensor], size: Size) -> Tensor:
        scores = self.class_columns(tensors)
        if self.activation:
            scores = scores.softmax(2) if self.activation == "softmax" else scores.sigmoid()
        if LAYOUTS[self.layout].objectness:
            scores = scores * table(tensors[self.scores], self.transposed[1])[..., 4:5]
        if self.background is not None:
            columns = torch.arange(scores.shape[2], device=scores.device)
            scores = scores * (columns != columns[self.background])
        return torch.cat([self.corners(tensors, size), scores], 2)

    @property
    def first_class(self) -> int:
        return 0 if LAYOUTS[self.layout].separate else 4 + LAYOUTS[self.layout].objectness

    def class_columns(self, tensors: Sequence[Tensor]) -> Tensor:
        return table(tensors[self.scores], self.transposed[1])[..., self.first_class :]

    def corners(self, tensors: Sequence[Tensor], size: Size) -> Tensor:
        values = table(tensors[self.boxes], self.transposed[0])[..., :4]
        if self.coding == "grid":
            cells, strides = grid_of(values.shape[1], size, values.device).split(2, 1)
            return corners((values[..., :2] + cells) * strides, values[..., 2:].clamp(max=10).exp() * strides)
        values = values[..., [1, 0, 3, 2]] if self.y_first else values
        values = values * values.new_tensor(size[::-1] * 2) if self.relative else values
        return values if self.coding == "corners" else corners(values[..., :2], values[..., 2:])

    def __str__(self) -> str:
        boxes = {"grid": "on grids", "centre": "as centre and size", "corners": "as corners"}[self.coding]
        details = [f"boxes {boxes}", *["in 0..1"] * self.relative, *["y first"] * self.y_first]
        details += [f"scores before {self.activation}"] * bool(self.activation)
        return f"{self.layout} ({', '.join(details + ['a background class'] * (self.background is not None))})"


def table(tensor: Tensor, transposed: bool) -> Tensor:
    """[N, K, columns], in float32."""
    sizes = [size for size in tensor.shape[1:] if size != 1]
    values = tensor.float().reshape(len(tensor), sizes[0], math.prod(sizes[1:]))
    return values.mT if transposed else values


def is_table(shape: Sequence[int]) -> bool:
    sizes = [size for size in shape if size != 1]
    return len(sizes) in (1, 2) and max(sizes) >= _FEWEST_CANDIDATES and min(sizes) > 0


def grid_of(count: int, size: Size, device: torch.device | None = None) -> Tensor:
    """[count, 3]: the x, y and stride of each cell. Empty where no usual strides make so many."""
    for strides in _STRIDES:
        levels = [(-(-size[0] // stride), -(-size[1] // stride), stride) for stride in strides]
        if sum(rows * columns for rows, columns, _ in levels) == count:
            cells = [(torch.arange(rows * across, device=device), across, stride) for rows, across, stride in levels]
            return torch.cat([torch.stack([i % n, i // n, torch.full_like(i, s)], 1) for i, n, s in cells]).float()
    return torch.empty(0, 3)


def decoders_for(
    tensors: Sequence[Tensor],
    priors: Callable[[], Sequence[Tensor]],
    size: Size,
    layout: str | None,
    class_counts: set[int],
) -> list[Decoder]:
    """Those that fit the `tensors` of one image, the likeliest first. With `layout`, its shapes are enough.

    `priors` gives the same tensors from a model whose weights are next to nothing. Each box then lies on its cell,
    where an unusual image can throw it anywhere.
    """
    ranked, priors = [], functools.cache(priors)
    for shaped in _by_shape(tensors, size):
        if layout in (None, shaped.layout) and (scored := _with_scores(shaped, tensors)):
            tried = [_with_boxes(scored, each, size) for each in (priors(), tensors)]
            decoder, fits = max(tried, key=lambda pair: pair[1])
            if fits or (layout and decoder.coding != "grid"):
                ranked.append(((fits, *_likelihood(decoder, tensors, class_counts)), decoder))
    return [decoder for _, decoder in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


def _by_shape(tensors: Sequence[Tensor], size: Size) -> Iterator[Decoder]:
    shapes = {
        (index, transposed): shape
        for index, tensor in enumerate(tensors)
        if tensor.is_floating_point() and tensor.dim() > 1 and len(tensor) == 1 and is_table(tensor.shape)
        for transposed in (False, True)
        if (shape := table(tensor, transposed).shape[1:])[0] >= _FEWEST_CANDIDATES
    }
    for name, layout in LAYOUTS.items():
        for coding, ((index, transposed), (count, width)) in itertools.product(layout.codings, shapes.items()):
            if layout.separate and width == 4:
                others = [place for place, shape in shapes.items() if shape[0] == count and place[0] != index]
                yield from (Decoder(name, index, other, (transposed, turned), coding) for other, turned in others)
            is_joined = not layout.separate and width > 4 + layout.objectness and tensors[index].dim() == 3
            if is_joined and (name != "yolox" or len(grid_of(count, size))):
                yield Decoder(name, index, index, (transposed, transposed), coding)


def _with_scores(decoder: Decoder, tensors: Sequence[Tensor]) -> Decoder | None:
    separate = LAYOUTS[decoder.layout].separate
    values = table(tensors[decoder.scores], decoder.transposed[1])[0, :, 0 if separate else 4 :]
    if not values.isfinite().all():
        return None
    if values.min() < -_ROUNDING or values.max() > 1 + _ROUNDING:
        # Logits of classes that each stand alone are negative wherever there is no object.
        alone = values.shape[1] == 1 or values.amax(1).median() < -1
        decoder = replace(decoder, activation="sigmoid" if alone else "softmax")
        values = values.sigmoid() if alone else values.softmax(1)
    if separate and values.shape[1] > 1 and ((values.sum(1) - 1).abs() < 4 * _ROUNDING).all():
        decoder = replace(decoder, background=-1 if values[:, -1].mean() > 0.8 else 0)
    return decoder if separate or not decoder.activation else None


def _with_boxes(decoder: Decoder, tensors: Sequence[Tensor], size: Size) -> tuple[Decoder, bool]:
    """And whether they are a detector's: upright, and running over the image row by row."""
    if decoder.coding == "grid":
        return decoder, _is_on_grid(decoder, tensors, size)
    boxes = decoder.corners(tensors, size)[0]
    if not boxes.isfinite().all():
        return decoder, False
    across, down = centres(boxes).T
    first_row = max(len(boxes) // 20, 8)
    y_first = LAYOUTS[decoder.layout].separate and bool(across[:first_row].std() < down[:first_row].std())
    decoder = replace(decoder, relative=float(across.abs().median()) < 2, y_first=y_first)
    boxes = decoder.corners(tensors, size)[0]
    places = centres(boxes) / boxes.new_tensor(size[::-1])
    low, high = places.quantile(places.new_tensor([0.25, 0.75]), 0)
    spread = ((low > -0.05) & (low < 0.42) & (high > 0.58) & (high < 1.05)).all()
    upright = (boxes[:, 2:] >= boxes[:, :2]).all(1).float().mean() > 0.97
    return decoder, bool(spread and upright and _steadiness(places[:, 1]) > 0.5)


def _is_on_grid(decoder: Decoder, tensors: Sequence[Tensor], size: Size) -> bool:
    """Offsets are small, and unlike positions do not grow with their cell's."""
    values = table(tensors[decoder.boxes], decoder.transposed[0])[0, :, :4]
    cells = grid_of(len(values), size, values.device)
    return bool(values.abs().median(0).values.max() < 5) and _correlation(values[:, 0], cells[:, 0] * cells[:, 2]) < 0.8


def _steadiness(values: Tensor) -> float:
    return _correlation(values[1:].clamp(0, 1), values[:-1].clamp(0, 1))


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a - a.mean(), b - b.mean(), 0))


def _likelihood(decoder: Decoder, tensors: Sequence[Tensor], class_counts: set[int]) -> tuple[int, ...]:
    """Whether a fifth column is objectness shows in the number of classes, or else in the order of the axes."""
    layout, classes = LAYOUTS[decoder.layout], decoder.class_columns(tensors).shape[2]
    if layout.separate:
        return False, not decoder.activation, classes, decoder.scores
    undecided = decoder.layout == "yolox" and decoder.coding != "grid"
    usual = decoder.transposed[0] != layout.objectness
    return True, decoder.coding == "grid", classes in class_counts, usual, not undecided
