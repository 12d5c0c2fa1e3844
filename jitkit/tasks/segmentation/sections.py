"""What the terminal and the report show of a segmenter's result."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from jitkit.core.results import Evaluation
from jitkit.core.sections import Comparison, Panels, Section, Table, class_colour
from jitkit.data.masks import VOID
from jitkit.tasks.protocol import Illustrate

_VOID_COLOUR = (0, 0, 0)
_OPACITY = 0.7


def mask_sections(result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> Iterator[Section]:
    classes: Any = result.classes
    earlier: Any = before and before.classes
    total = sum(item.samples for item in classes) or 1
    rows = [
        [item.name, *map(_percent, (item.samples / total, item.iou, item.dice, item.precision, item.recall))]
        + ([_percent(earlier[label].iou)] if earlier else [])
        for label, item in enumerate(classes)
        if item.iou is not None
    ]
    header = ["Class", "Pixels", "IoU", "Dice", "Precision", "Recall", *(["IoU before"] if earlier else [])]
    yield Table("Classes", header, rows)
    if illustrate is None or not result.details:
        return
    panels, shown = [], set[int]()
    for score, position, (truth, predicted) in result.details:
        figure = illustrate(position, f"Mean IoU {score:.1%}")
        assert not isinstance(figure.content, str)
        image = figure.content.convert("RGB").resize(truth.shape[::-1])
        pictures = {"Image": image, "Truth": painted(image, truth), "Prediction": painted(image, predicted)}
        panels.append(Panels(pictures, figure.caption, figure.source))
        shown |= {*np.unique(truth).tolist(), *np.unique(predicted).tolist()}
    key = {classes[label].name: class_colour(label) for label in sorted(shown - {VOID})}
    yield Comparison("Worst images", panels, key | ({"void (not counted)": _VOID_COLOUR} if VOID in shown else {}))


def painted(image: Image.Image, mask: np.ndarray) -> Image.Image:
    colours = np.array([_VOID_COLOUR, *map(class_colour, range(mask.max() + 1))], np.uint8)
    return Image.blend(image.convert("L").convert("RGB"), Image.fromarray(colours[(mask + 1).clip(0)]), _OPACITY)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
