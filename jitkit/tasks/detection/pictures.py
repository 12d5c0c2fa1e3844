"""Images with their boxes drawn, and what the terminal and the report show of a detector's result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from PIL import Image, ImageDraw, ImageFont

from jitkit.core.results import Evaluation
from jitkit.core.sections import PANEL_SIDE, Comparison, Panels, Section, Table, class_colour
from jitkit.tasks.detection.boxes import CONFIDENT
from jitkit.tasks.protocol import Illustrate

Labelled = tuple[Sequence[float], int, str]
"""A box, its class, and the text to put on it."""


def with_boxes(image: Image.Image, boxes: Iterable[Labelled], side: int | None = None) -> Image.Image:
    """With `side`, the image is first resized to have that longer side. The first box ends up on top."""
    scale = side / max(image.size) if side else 1.0
    picture = image.convert("RGB").resize([max(round(each * scale), 1) for each in image.size])
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(max(max(picture.size) // 45, 10))
    placed = [([value * scale for value in box], class_colour(label), text) for box, label, text in boxes][::-1]
    for box, colour, _ in placed:
        draw.rectangle(box, outline=colour, width=max(max(picture.size) // 240, 1))
    for box, colour, text in placed:
        text = " ".join(text.split())
        _, _, width, height = draw.textbbox((0, 0), text, font)
        x, y = max(min(box[0], picture.width - width - 3), 0), max(box[1] - height - 2, 0)
        draw.rectangle((x, y, x + width + 3, y + height + 2), fill=colour)
        is_light = 0.3 * colour[0] + 0.6 * colour[1] + 0.1 * colour[2] > 140
        draw.text((x + 2, y), text, "black" if is_light else "white", font)
    return picture


def box_sections(result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> Iterator[Section]:
    names, rows = [each.name for each in result.classes], []
    for label, each in enumerate(result.classes):
        if each.samples or each.precision is not None:
            values = [*result.details.precisions[label], each.precision, each.recall]
            values += [before.details.precisions[label, 1]] if before else []
            cells = ["-" if value is None or math.isnan(value) else f"{value:.3f}" for value in values]
            rows.append([each.name, f"{each.samples:,}", *cells])
    header = ["Class", "Boxes", "AP", "AP50", "Precision", "Recall", *["AP50 before"] * bool(before)]
    yield Table("Classes", header, rows)
    panels = []
    for outcome, matches in result.details.worst if illustrate else ():
        caption = f"{len(matches.right)} found, {len(matches.missed)} missed, {len(matches.wrong)} false"
        figure = illustrate(outcome.position, caption)  # type: ignore[misc]
        assert isinstance(figure.content, Image.Image)
        truth = [
            (row[:4], int(row[4]), names[int(row[4])] + " (crowd)" * int(row[5])) for row in outcome.truth.tolist()
        ]
        found = [
            (box, int(label), f"{names[int(label)]} {score:.2f}")
            for *box, label, score in outcome.found.tolist()
            if score >= CONFIDENT
        ]
        pictures = {"Truth": truth, "Prediction": found}
        panels.append(
            Panels({k: with_boxes(figure.content, v, PANEL_SIDE) for k, v in pictures.items()}, caption, figure.source)
        )
    if panels:
        yield Comparison("Worst images", panels)
