"""Detectors with NMS inside. They train on the tensors that go into it, and are measured on what comes out.

Those tensors are found among the results of the model's torch calls. Known scores are then planted in them. If these
come out again, the tensors are the right ones, and the outputs show which of their columns is which.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.adapt.usage import requiring_grad
from jitkit.core.autograd import reached_leaves
from jitkit.core.intercept import StoredStatistics, call_name
from jitkit.core.isolation import evaluating
from jitkit.modalities.image.resize import Size
from jitkit.probing.running import tensors_in
from jitkit.probing.selection import SUPPRESSIONS, Selections, is_selection
from jitkit.tasks.detection.boxes import CLASS, SCORE, centres, corners, iou, sides
from jitkit.tasks.detection.detectors import Detector, Forward, Selected, in_mode, run_damped
from jitkit.tasks.detection.layouts import LAYOUTS, Decoder, decoders_for, is_table
from jitkit.tasks.detection.loss import POSITIVES
from jitkit_converters.errors import JitkitError

Call = tuple[str, tuple[int, ...], int]
"""A function's name, the shape of its result, and how many such calls came before."""
_PLANTED = (0.97, 0.93, 0.89, 0.85)
_MOST_TRIALS = 12


class _Enough(BaseException):
    """No `Exception`, which the code around a model would take for the model's failure."""


class _Tap(TorchFunctionMode):
    """Hands `take` each result that could hold candidates, up to the first selection. It may give another."""

    def __init__(self, take: Callable[[Call, Tensor], Tensor]) -> None:
        super().__init__()
        self._take, self._counts, self._open = take, Counter[Any](), True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._open = self._open and not is_selection(function, args)
        result = function(*args, **(kwargs or {}))
        is_new = isinstance(result, Tensor) and not any(result is given for given in args)
        if not (self._open and is_new and result.is_floating_point() and is_table(result.shape)):
            return result
        kind = call_name(function), tuple(result.shape)
        self._counts[kind] += 1
        return self._take((*kind, self._counts[kind] - 1), result)


@dataclass(frozen=True)
class Columns:
    """Where a detection's numbers are in `_flat` outputs."""

    box: tuple[int, ...]
    scales: tuple[float, ...]
    centred: bool
    label: int | None
    first_label: int
    score: int

    def read(self, returned: Any) -> Tensor:
        rows = _flat(returned)
        if not len(rows):
            return rows.new_zeros(0, 6)
        boxes = rows[:, list(self.box)] * rows.new_tensor(self.scales)
        labels = torch.full_like(rows[:, 0], self.first_label) if self.label is None else rows[:, self.label]
        labels = labels if self.label is None else labels - self.first_label
        boxes = corners(boxes[:, :2], boxes[:, 2:]) if self.centred else boxes
        found = torch.cat([boxes, labels[:, None], rows[:, self.score, None]], 1)
        found = found[(found[:, SCORE] > 0) & (found[:, CLASS] >= 0)]  # Outputs of a fixed length are padded.
        return found[found[:, SCORE].argsort(descending=True, stable=True)]


@dataclass(frozen=True, eq=False)
class NmsInside(Detector):
    calls: tuple[Call, ...] = ()
    """Whose results the decoder takes."""
    columns: Columns | None = None
    positives: int = POSITIVES
    """1 for a model that keeps its best scores without NMS, and so has to learn one box for each object."""
    training: bool = False

    def settings(self) -> dict[str, Any]:
        return {"layout": self.decoder.layout, "nms": True}

    def forward(self, model: Forward, images: Tensor, truth: Tensor | None = None) -> Tensor | Selected:
        if self.training:
            return self.candidates(model, images)
        runs = [self._run(model, image[None], whole=True) for image in images]
        tensors = [torch.cat(parts) for parts in zip(*(taken for taken, _ in runs), strict=True)]
        return Selected([self._read(returned) for _, returned in runs], self.decoder(tensors, self.size_of(images)))

    def in_session(self, session: Forward, images: Tensor) -> Selected:
        return Selected([self._read(session(image[None])) for image in images])

    def tensors(self, model: Forward, images: Tensor) -> list[Tensor]:
        """Image by image, as such code seldom takes more."""
        with StoredStatistics():
            return [torch.cat(parts) for parts in zip(*(self._run(model, one[None])[0] for one in images), strict=True)]

    def for_training(self, model: nn.Module, images: Tensor) -> Self:
        return replace(super().for_training(model, images), training=True)

    def _read(self, returned: Any) -> Tensor:
        assert self.columns is not None
        return self.columns.read(returned)

    def _run(self, model: Forward, image: Tensor, whole: bool = False) -> tuple[list[Tensor], Any]:
        taken, returned = {}, None

        def take(call: Call, result: Tensor) -> Tensor:
            if call in self.calls:
                taken[call] = _batched(result).clone()  # Later steps may write into it.
                if len(taken) == len(self.calls) and not whole:
                    raise _Enough
            return result

        with suppress(_Enough), in_mode(self.held_in_eval, False), _Tap(take):
            returned = model(image)
        if len(taken) < len(self.calls):
            raise JitkitError("The model's code takes another way to its NMS for this image, so jitkit cannot follow.")
        return [taken[call] for call in self.calls], returned

    def __str__(self) -> str:
        return f"{self.decoder}, with {'NMS' if self.positives > 1 else 'the choice of boxes'} inside the file"


def find_inside(
    model: nn.Module, image: Tensor, plain: Detector, layout: str | None, class_counts: set[int]
) -> NmsInside | None:
    """`plain` has how the image is laid out."""
    seen: dict[Call, Tensor] = {}

    def take(call: Call, result: Tensor) -> Tensor:
        if result.requires_grad:
            seen[call] = _batched(result).clone()
        return result

    weights = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    with evaluating(model), requiring_grad(model, weights), torch.enable_grad(), _Tap(take):
        needed = reached_leaves(tensors_in(model(image)))
    calls, tensors, size = list(seen), [each.detach() for each in seen.values()], plain.size_of(image)

    def is_whole(decoder: Decoder) -> bool:
        """One level of several would pass all other checks."""
        return needed <= reached_leaves([seen[calls[decoder.boxes]], seen[calls[decoder.scores]]])

    def priors() -> list[Tensor]:
        damped = dict(zip(calls, tensors, strict=True))

        def note(call: Call, result: Tensor) -> Tensor:
            damped[call] = _batched(result).clone()
            return result

        with suppress(Exception):  # Its NMS may fail on such scores, after all that counts here.
            run_damped(model, image, _Tap(note))
        return [damped[call] for call in calls]

    decoders = [each for each in decoders_for(tensors, priors, size, layout, class_counts) if not each.activation]
    decoders = sorted(filter(is_whole, decoders), key=lambda each: -each.class_columns(tensors).shape[1])
    for decoder in _varied(decoders)[:_MOST_TRIALS]:
        truth, planted = _planted(decoder, tensors, size)
        target = calls[decoder.scores]

        def plant(call: Call, result: Tensor, target: Call = target, planted: Tensor = planted) -> Tensor:
            return planted.reshape(result.shape).to(result) if call == target else result

        with evaluating(model), Selections() as selections, _Tap(plant):
            returned = model(image)
        if columns := _columns(_flat(returned), truth.cpu(), size):
            own = tuple(dict.fromkeys([calls[decoder.boxes], target]))
            width, placed = decoder.class_columns(tensors).shape[2], replace(decoder, boxes=0, scores=len(own) - 1)
            positives = POSITIVES if selections.names & SUPPRESSIONS else 1
            return NmsInside(placed, width, plain.channels_last, (), own, columns, positives)
    return None


def _varied(decoders: Sequence[Decoder]) -> list[Decoder]:
    """Copies and views repeat a tensor, so each kind of decoder gets a turn before any gets a second."""
    turns: Counter[Any] = Counter()

    def turn(decoder: Decoder) -> int:
        kind = decoder.layout, decoder.coding, decoder.scores if LAYOUTS[decoder.layout].separate else None
        turns[kind] += 1
        return turns[kind]

    return sorted(decoders, key=turn)


def _batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() > 1 and len(tensor) == 1 else tensor[None]


def _planted(decoder: Decoder, tensors: Sequence[Tensor], size: Size) -> tuple[Tensor, Tensor]:
    """A few detections that no NMS merges, and the tensor of scores that holds just these."""
    boxes, planted = decoder.corners(tensors, size)[0], tensors[decoder.scores].float().contiguous().clone()
    scores = decoder.class_columns({decoder.scores: planted})[0]  # type: ignore[arg-type]
    width = scores.shape[1]
    classes = [label for label in range(width) if decoder.background is None or label != decoder.background % width]
    scores.zero_()
    if LAYOUTS[decoder.layout].objectness:
        (planted.mT if decoder.transposed[1] else planted)[..., 4] = 1
    limits = boxes.new_tensor(size[::-1])
    beyond = (-boxes[:, :2]).clamp(min=0).sum(1) + (boxes[:, 2:] - limits).clamp(min=0).sum(1)
    faults, rows = beyond + 1e4 * (sides(boxes).amin(1) < 3), []
    spots = boxes.new_tensor([[0.2, 0.3], [0.8, 0.15], [0.35, 0.85], [0.7, 0.65]]) * limits
    for score, spot, label in zip(_PLANTED, spots, itertools.cycle([classes[-1], *classes[:2]])):
        chosen = int((4 * faults + (centres(boxes) - spot).norm(dim=1)).argmin())
        faults = faults + 1e4 * (iou(boxes, boxes[chosen]) > 0.2)
        scores[chosen, label] = score
        rows.append([*boxes[chosen].tolist(), label, score])
    return torch.tensor(rows), planted


def _flat(returned: Any) -> Tensor:
    """One image's outputs side by side, with a row for each detection."""
    leaves = [leaf.detach().cpu() for leaf in tensors_in(returned)]
    wide = [leaf for leaf in leaves if leaf.dim() > 1 and leaf.is_floating_point() and 4 <= leaf.shape[-1] <= 7]
    count = wide[0].shape[:-1].numel() if wide else 0
    # The boxes come first, so that a number of detections among the outputs shifts no column when it is 1.
    parts = [leaf for leaf in leaves if leaf.numel() == count and (leaf.is_floating_point() or not _counts(leaf, wide))]
    return torch.cat([leaf.float().reshape(count, -1) for leaf in (wide[0], *parts)], 1) if count else torch.zeros(0, 0)


def _counts(leaf: Tensor, wide: list[Tensor]) -> bool:
    return leaf.dim() < wide[0].dim() - 1


def _columns(rows: Tensor, truth: Tensor, size: Size) -> Columns | None:
    for score in range(rows.shape[1]):
        near = (rows[:, score, None] - truth[:, SCORE]).abs() < 2e-3
        came, planted = rows[near.any(1)], truth[near.nonzero()[:, 1]]
        # The first is of the last class, which code that was written out for fewer classes would lose.
        if near[:, 0].any() and len(came) <= len(truth):
            box = next(_box_columns(came, planted, size), None)
            if box and (label := _label_column(came, planted[:, CLASS], {score, *box[0]})):
                return Columns(*box, *label, score)
    return None


def _label_column(came: Tensor, labels: Tensor, taken: set[int]) -> tuple[int | None, int] | None:
    """And what the file adds to a class's number. Without a column, the one class."""
    free = [column for column in reversed(range(came.shape[1])) if column not in taken]
    for offset, column in itertools.product((0, -1, 1), free):
        if (came[:, column] == labels + offset).all():
            return column, offset
    return (None, int(labels[0])) if len(labels) > 1 and (labels == labels[0]).all() else None


def _box_columns(came: Tensor, planted: Tensor, size: Size) -> Iterator[tuple[Any, Any, bool]]:
    pixels = planted.new_tensor(size[::-1] * 2)
    clipped = planted[:, :4].clamp(min=0).minimum(pixels)
    ways = itertools.product(range(came.shape[1] - 3), ((0, 1, 2, 3), (1, 0, 3, 2)), (pixels / pixels, pixels))
    for (start, order, scales), centred in itertools.product(ways, (False, True)):
        columns = tuple(start + place for place in order)
        boxes = came[:, list(columns)] * scales
        boxes = corners(boxes[:, :2], boxes[:, 2:]) if centred else boxes
        if (boxes.clamp(min=0).minimum(pixels) - clipped).abs().max() < 0.01 * max(size) + 1:
            yield columns, tuple(scales.tolist()), centred
