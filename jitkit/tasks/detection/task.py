"""Detection: boxes with classes, for any layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn

from jitkit.adapt.head import NewHead
from jitkit.core.devices import device_of
from jitkit.core.isolation import evaluating
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Silent
from jitkit.core.results import Evaluation, Metric
from jitkit.core.sections import Section
from jitkit.core.state import find_state, metadata_of, name_of
from jitkit.core.transfer import sent
from jitkit.data.boxes import BOXES, CROWD, LABEL
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.configuration import class_lists, rename_classes
from jitkit.modalities.image.geometry import Geometry
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.modalities.protocol import Inputs
from jitkit.saving.extra_files import extra_files_of
from jitkit.tasks.detection import names
from jitkit.tasks.detection.boxes import CLASS, CONFIDENT, SCORE, areas, iou, sides, suppressed
from jitkit.tasks.detection.detectors import Detector, Selected
from jitkit.tasks.detection.feeding import best_fed, with_detectors_size
from jitkit.tasks.detection.finding import find_detector
from jitkit.tasks.detection.head import last_layers, replace_classes
from jitkit.tasks.detection.loss import summed_loss
from jitkit.tasks.detection.metrics import Details, Outcome, average_precisions, summary
from jitkit.tasks.detection.pictures import box_sections, with_boxes
from jitkit.tasks.protocol import Batch, Context, Drawing, Drawn, Hints, Illustrate, MetricAccumulator, Task
from jitkit_converters.errors import JitkitError, listed

_TRIED_IMAGES = 8
_FEW_IMAGES = 256
"""Of so few, batches of 4 make too few steps."""
_LEAST_VISIBLE = 0.25
"""A box of which augmentation leaves less is no target."""


class Truth(NamedTuple):
    """[N, M, 6] each, with the label -1 where there is no box."""

    own: Tensor
    in_input: Tensor


@dataclass(frozen=True)
class Box:
    box: tuple[float, ...]
    """x1, y1, x2, y2 in the image's own pixels."""
    label: int
    name: str
    score: float


@dataclass(frozen=True)
class Boxed(Drawn):
    boxes: tuple[Box, ...] = ()
    """Best first, and down to the faint ones that count in mAP."""
    least_shown: ClassVar[float] = CONFIDENT

    @property
    def confident(self) -> list[Box]:
        """Those that tables and pictures show."""
        return [each for each in self.boxes if each.score >= self.least_shown]

    def cells(self) -> dict[str, str | float]:
        texts = (f"{each.name} {each.score:.3f} {' '.join(f'{at:.1f}' for at in each.box)}" for each in self.confident)
        return {
            "count": len(self.confident),
            "boxes": "; ".join(texts),
            **({"output": self.output} if self.output else {}),
        }

    def shown(self) -> str:
        scores: dict[str, list[float]] = {}
        for each in self.confident:
            scores.setdefault(each.name, []).append(each.score)
        texts = [
            f"{len(own)} {name} ({own[0]:.2f}{f' to {own[-1]:.2f}' * (len(own) > 1)})" for name, own in scores.items()
        ]
        return ", ".join(texts) or "nothing"


class BoxedAsAsked(Boxed):
    """With just the boxes that reach the user's own least score."""

    least_shown = 0.0


@dataclass(frozen=True)
class Detection(Drawing):
    detector: Detector
    classes: tuple[str, ...]
    """A name for each of the model's class columns."""
    is_named: bool = True
    min_score: float | None = None
    hints: Hints = Task.hints

    legend = (Metric("map", "mean AP", ".4f"), Metric("map50", "mean AP50", ".4f"))

    @classmethod
    def claims(cls, context: Context) -> bool:
        if context.sources or context.options.box_layout != "auto":
            return context.options.box_layout != "auto" or _has_boxes(context.sources[0])
        if context.saved.normalization or not isinstance(context.preprocessor, ImagePreprocessor):
            return False
        try:
            _find(replace(context, progress=Silent()))
        except JitkitError:
            return False
        return True

    @classmethod
    def infer(cls, context: Context) -> Self:
        model, options, splits = context.model, context.options, _splits(context)
        if options.loss != "auto":
            raise JitkitError("Detection has a loss of its own. Leave out --loss, or pass a DataLoader with yours.")
        detector = _find(context)
        if not context.saved.task_settings or options.box_layout != "auto":
            told = "as given" if options.box_layout != "auto" else "from the outputs; --box-layout names another"
            context.progress.chose("box layout", detector, told)
        known = context.new_head.old_classes if context.new_head else context.saved.classes
        known = known if len(known or ()) == detector.width else None
        if known is None and options.config and (stated := names.stated_classes(model, detector)):
            context.progress.chose("class names", listed(known := stated[1]), stated[0])
        if known is None and splits and not context.new_head:
            known = names.assumed_classes(model, detector, splits, context.progress)
        is_named = known not in (None, names.numbered_classes(detector))
        return cls(detector, known or names.numbered_classes(detector), is_named, options.min_score, _hints(model))

    def config(self) -> dict[str, Any]:
        classes = self.classes if self.is_named else None
        return {"task": "detection", "task_settings": self.detector.settings(), "classes": classes}

    def choices(self) -> dict[str, Any]:
        return {"--box-layout": str(self.detector), "the classes": list(self.classes)}

    def fed(self, context: Context) -> ImagePreprocessor:
        model, split = context.model, next(iter(_splits(context)), None)
        preprocessor = _sized(context)
        if split is None or self.detector.takes_targets:
            return best_fed(preprocessor, self.detector.layout, None, context.progress)
        has_boxes = torch.tensor([len(names.boxes_of(split).each[row]) > 0 for row in split.rows.tolist()])
        order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
        sample = split.subset(order[has_boxes[order]][:_TRIED_IMAGES])
        quality = partial(self._quality, model, sample) if len(sample) else None
        fed = best_fed(preprocessor, self.detector.layout, quality, context.progress)
        if len(sample) and not context.saved.task_settings and (reach := self._reach(model, sample, fed)) < 0.25:
            doubt = (
                f"The box layout, {self.detector}, is a guess that the data does not confirm: only {reach:.0%} of some "
                "true boxes have a candidate near them. That is normal for an untrained model; else give --box-layout."
            )
            return replace(fed, doubts=(*fed.doubts, doubt))
        return fed

    def forward(self, model: Callable[..., Any], *inputs: Any) -> Tensor | Selected:
        return self.detector.forward(model, *inputs)

    def in_session(self, session: Callable[..., Any], *inputs: Any) -> Tensor | Selected:
        return self.detector.in_session(session, inputs[0])

    def arguments(self, inputs: Inputs, targets: Truth) -> Inputs:
        return (*inputs, targets.in_input) if self.detector.takes_targets else inputs

    def rebound(self, model: nn.Module, probe: Inputs, *, training: bool = False) -> Self:
        detector = self.detector
        if training:
            return replace(self, detector=detector.for_training(model, probe[0]))
        found = find_detector(model, probe[0][:1], detector.channels_last, detector.settings(), {detector.width})
        return replace(self, detector=found)

    def aligned(self, split: Split, model: nn.Module) -> Split:
        return names.renumbered(split, self.classes, self.detector, name_of(model))

    def targets(self, split: Split, positions: Tensor) -> Tensor:
        return names.boxes_of(split).take(split.rows[positions])

    def encode(self, targets: Tensor, geometry: Geometry) -> Truth:
        rows = targets.flatten(0, 1)
        owners = torch.arange(len(targets), device=rows.device).repeat_interleave(targets.shape[1])
        whole, visible = (geometry.boxes_to_input(rows[:, :4], owners, clip=clip) for clip in (False, True))
        kept = (areas(visible) >= _LEAST_VISIBLE * areas(whole)) & (sides(visible).amin(1) > 0.01)
        moved = torch.cat([visible, rows[:, LABEL, None].where(kept[:, None], -1), rows[:, CROWD, None]], 1)
        return Truth(targets, moved.reshape(targets.shape))

    def weight(self, targets: Tensor | Truth) -> Tensor:
        """The boxes, with 1 for an image that has none."""
        own = targets.own if isinstance(targets, Truth) else targets
        return (own[..., LABEL] >= 0).sum(1).clamp(min=1).sum()

    def loss(self, outputs: Tensor | Selected, targets: Truth) -> Tensor:
        """NaN where only the model's final boxes are to be had."""
        if isinstance(outputs, Selected):
            if outputs.candidates is None:
                return targets.own.new_tensor(math.nan) if outputs.loss is None else outputs.loss
            outputs = outputs.candidates
        pairs = zip(outputs, targets.in_input.to(outputs.device), strict=True)
        return torch.stack([summed_loss(*pair, self.detector.positives) for pair in pairs]).sum() / self.weight(targets)

    def metric(self) -> Outcomes:
        return Outcomes(self)

    def detections(self, outputs: Tensor | Selected, geometry: Geometry) -> list[Tensor]:
        """Each image's, [M, 6], in its own pixels."""
        found = []
        for index, rows in enumerate(outputs.found if isinstance(outputs, Selected) else map(suppressed, outputs)):
            boxes = geometry.boxes_to_image(rows[:, :4], index).cpu()
            kept = (sides(boxes).amin(1) > 0) & (rows[:, CLASS] < len(self.classes))
            found.append(torch.cat([boxes, rows[:, 4:]], 1)[kept])
        return found

    def decode(self, outputs: Tensor | Selected, geometry: Geometry) -> list[Boxed]:
        kind, least = (Boxed, 0.0) if self.min_score is None else (BoxedAsAsked, self.min_score)
        each = (found[found[:, SCORE] >= least].tolist() for found in self.detections(outputs, geometry))
        return [
            kind(boxes=tuple(Box(tuple(box), int(k), self.classes[int(k)], score) for *box, k, score in rows))
            for rows in each
        ]

    def picture(self, prediction: Boxed, image: Image, outputs: Any, geometry: Any, index: int) -> Image:
        return with_boxes(
            image, [(each.box, each.label, f"{each.name} {each.score:.2f}") for each in prediction.confident]
        )

    def for_training(self, train: Source, smoothing: float, weights: str | Sequence[float] | None) -> Self:
        super().for_training(train, smoothing, weights)
        is_small = isinstance(train, Split) and len(train) < _FEW_IMAGES
        return replace(self, hints=replace(self.hints, batch_size=2)) if is_small else self

    def head(self, model: nn.Module, probe: Inputs) -> set[str]:
        return last_layers(model, self.detector, probe[0][:1])

    def replace_head(self, context: Context, asked: NewHead) -> ModelMetadata:
        model, detector, image = context.model, self.detector, _image(replace(context, progress=Silent()))
        if asked.pool:
            raise JitkitError("--pool attaches a classifier's head. A detector keeps its own: leave the flag out.")
        objects, old = names.data_classes(_splits(context)), names.without_background(self.classes, detector)
        known = self.classes if self.is_named else None
        if asked.add_classes:
            same = names.columns_of(objects, self.classes, detector)
            objects = (*old, *(name for label, name in enumerate(objects) if label not in same))
            known = self.classes
        classes, shift = names.with_background(objects, detector), int(detector.background == 0)
        kept = {label + shift: column for label, column in names.columns_of(objects, known, detector).items()}
        told = f"in place of {len(old)}" + f"; {len(kept)} that the model knew keep their weights" * bool(kept)
        if detector.background is not None:
            kept[0 if shift else len(objects)] = detector.background
        before = _candidates(model, detector, image)
        replace_classes(model, detector, image, len(classes), kept, asked.seed)
        _check_resized(model, detector, image, before, len(classes), kept)
        if find_state(model):
            rename_classes(extra_files_of(model), {old: objects, self.classes: classes})
        context.progress.chose("new head", f"{len(objects)} class(es)", told)
        return replace(context.saved, classes=classes, task="detection", task_settings=detector.settings())

    def at_chance(self, result: Evaluation) -> bool:
        return result.metrics["map50"] < 0.02

    def headroom(self, result: Evaluation) -> float:
        return 1 - result.metrics["map50"] if result.metrics["map50"] >= 0 else super().headroom(result)

    def warnings(self, model: nn.Module, train: Source) -> Iterator[str]:
        assert isinstance(train, Split)
        present = {self.detector.background, *names.boxes_of(train).labels(train.rows).tolist()}
        if absent := [name for label, name in enumerate(self.classes) if label not in present]:
            yield f"The training data has no box of {listed(absent)}, so {name_of(model)} will learn not to find them."

    def sections(self, result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> list[Section]:
        return list(box_sections(result, before, illustrate))

    def _tried(self, model: nn.Module, sample: Split, fed: ImagePreprocessor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each image's candidates and true boxes, in the input's pixels."""
        for position in torch.arange(len(sample))[:, None]:
            prepared = fed(sent(fed.load(sample, position), device_of(model)))
            truth = self.encode(sent(self.targets(sample, position), device_of(model)), prepared.geometry).in_input[0]
            with evaluating(model):
                candidates = self.detector.candidates(model, *prepared.inputs)[0]
            yield candidates.cpu(), truth[truth[:, LABEL] >= 0].cpu()

    def _quality(self, model: nn.Module, sample: Split, fed: ImagePreprocessor) -> float:
        """AP50, whatever the classes."""
        outcomes = []
        for candidates, truth in self._tried(model, sample, fed):
            found = suppressed(torch.cat([candidates[:, :4], candidates[:, 4:].amax(1, keepdim=True)], 1))
            outcomes.append(Outcome(0, truth.index_fill(1, torch.tensor(LABEL), 0), found))
        return Details(average_precisions(outcomes, 1), ()).metrics()["map50"]

    def _reach(self, model: nn.Module, sample: Split, fed: ImagePreprocessor) -> float:
        """The share of the true boxes that some candidate overlaps, whatever its score."""
        best = [iou(truth[:, None, :4], found[None, :, :4]).amax(1) for found, truth in self._tried(model, sample, fed)]
        return float((torch.cat(best) > 0.2).float().mean())


class Outcomes(MetricAccumulator):
    task: Detection

    def batch_sums(self, outputs: Tensor | Selected, batch: Batch) -> dict[str, Any]:
        if batch.counted and batch.positions is not None:
            truths = (rows[rows[:, LABEL] >= 0] for rows in batch.targets.own.cpu())
            self.records += map(
                Outcome, batch.positions.tolist(), truths, self.task.detections(outputs, batch.geometry)
            )
        candidates = outputs.candidates if isinstance(outputs, Selected) else outputs
        return {"not_finite": 0 if candidates is None else candidates.isnan().flatten(1).any(1).sum()}

    def result(self) -> Evaluation:
        details, classes = summary(self.records, self.task.classes)
        more = {"metrics": details.metrics(), "legend": self.task.legend, "classes": classes, "details": details}
        return replace(super().result(), **more)  # type: ignore[arg-type]


def _hints(model: nn.Module) -> Hints:
    """A step moves a body of depthwise convolutions much further than one of full ones."""
    depthwise = sum(p.dim() == 4 and p.shape[1] == 1 and p.shape[2] > 1 for p in model.parameters()) > 1
    return Hints(batch_size=4, rates=(1e-2, 4e-5 if depthwise else 1e-4), augment=("flip",))


def _has_boxes(source: Source) -> bool:
    return isinstance(source, Split) and BOXES in source.columns


def _splits(context: Context) -> Sequence[Split]:
    if not all(map(_has_boxes, context.sources)) or not isinstance(context.preprocessor, ImagePreprocessor):
        source = context.sources[0].source if context.sources else "this input"
        raise JitkitError(
            f"Detection needs images with boxes, and {source} has none. Pass a folder with Pascal VOC, COCO or YOLO "
            "annotations; where its images lie in several folders, name the annotations with --labels."
        )
    return context.sources  # type: ignore[return-value]


def _sized(context: Context) -> ImagePreprocessor:
    assert isinstance(context.preprocessor, ImagePreprocessor)
    return with_detectors_size(
        context.model, context.preprocessor, next(iter(_splits(context)), None), context.progress
    )


def _image(context: Context) -> Tensor:
    return _sized(context).layout.noise(1, device_of(context.model))


def _find(context: Context) -> Detector:
    model, asked = context.model, context.options.box_layout
    settings = context.saved.task_settings or metadata_of(model).task_settings or {}
    settings = {"layout": asked} if asked not in ("auto", settings.get("layout")) else settings
    counts = {len(stated) for _, stated in class_lists(model)} if context.options.config else set()
    channels_last = getattr(getattr(context.preprocessor, "layout", None), "channels_last", False)
    return find_detector(model, _image(replace(context, progress=Silent())), channels_last, settings, counts)


def _candidates(model: nn.Module, detector: Detector, image: Tensor) -> Tensor | None:
    with evaluating(model):
        return None if detector.takes_targets else detector.candidates(model, image)[0]


def _check_resized(
    model: nn.Module, old: Detector, image: Tensor, before: Tensor | None, width: int, kept: dict[int, int]
) -> None:
    """The boxes must be as they were, and so must the scores of the classes that stay, unless a softmax ties them."""
    try:
        detector = find_detector(model, image, old.channels_last, old.settings(), {width})
        after = _candidates(model, detector, image)
    except Exception as error:  # Stored code can raise anything.
        problem = str(error).strip().splitlines()[0]
    else:
        problem = "its boxes or scores change" if detector.width == width else f"it has {detector.width} columns"
        if detector.width == width and (before is None or after is None):
            return
        if detector.width == width and before is not None and after is not None and len(before) == len(after):
            pairs = kept.items() if old.background is None else ()
            scores = all((after[:, 4 + new] - before[:, 4 + was]).abs().max() < 0.02 for new, was in pairs)
            if scores and (after[:, :4] - before[:, :4]).abs().max() <= 0.01 * before[:, :4].abs().max():
                return
    raise JitkitError(
        f"{name_of(model)} repeats its number of classes where --new-head cannot follow: {problem}\n"
        "Export it without NMS if you can. Without --new-head it trains on as many classes as it has, or fewer."
    )
