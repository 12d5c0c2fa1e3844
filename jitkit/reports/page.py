"""One self-contained web page about a run or an evaluation. Every name in it is escaped."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path

import torch
from PIL import Image

from jitkit.core.atomic import staged
from jitkit.data.split import Split
from jitkit.reports.chart import line_chart
from jitkit.tasks.metrics import Evaluation, Mistake
from jitkit.training.history import History
from jitkit.training.recipe import Recipe

_MATRIX_CLASSES = 40
_PICTURE_SIDE = 128
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: #fff; max-width: 980px; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin-top: 2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } .wide { overflow-x: auto }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #e5e7eb } tr > :first-child { text-align: left }
.matrix th, .matrix td { padding: 4px 7px; font-size: 13px; border: 1px solid #fff; white-space: nowrap }
.matrix thead th + th { writing-mode: vertical-rl; transform: rotate(180deg); text-align: left }
.row { display: flex; flex-wrap: wrap; gap: 16px } svg { width: 460px; max-width: 100% }
svg text { font-size: 12px; fill: #4b5563 } svg line { stroke: #e5e7eb }
figure { margin: 0; width: 144px; font-size: 13px; overflow-wrap: anywhere } small { color: #6b7280 }
figure img { width: 112px; height: 112px; object-fit: contain; image-rendering: pixelated; display: block }
"""


def write_report(
    path: Path,
    title: str,
    result: Evaluation,
    split: Split,
    before: Evaluation | None = None,
    history: History | None = None,
) -> None:
    """`result` and `before` were measured on `split`."""
    sections = {
        "Result": _summary(result, before),
        "Training": _training(history) if history else "",
        "Classes": _classes(result, before),
        "Confusion matrix": _confusion(result),
        "Worst mistakes": _row(_mistake(mistake, result, split) for mistake in result.mistakes),
    }
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in sections.items() if content)
    page = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body}\n</body></html>\n"
    )
    with staged(path) as file:
        file.write_text(page, encoding="utf-8", errors="replace")


def _summary(result: Evaluation, before: Evaluation | None) -> str:
    columns = {"Before": before, "After": result} if before else {"Value": result}
    measures = (
        ("Accuracy", "accuracy", ".2%"),
        (f"Top-{result.top_k} accuracy", "top_k_accuracy", ".2%"),
        ("Loss", "loss", ".4f"),
        ("Mean absolute error", "mean_absolute_error", ".4g"),
    )
    rows = [
        (label, *(_number(getattr(column, name), form) for column in columns.values()))
        for label, name, form in measures
        if getattr(result, name) is not None
    ]
    method = (
        f"{result.samples:,} samples, normalisation {result.normalization}, in {result.runtime} on {result.device}."
    )
    return f"{_table(('', *columns), rows)}<p>{escape(method)}</p>"


def _training(history: History) -> str:
    def points(name: str, start: float | None = None) -> list[tuple[int, float]]:
        values = [(0, start), *((epoch.epoch, getattr(epoch, name)) for epoch in history.epochs)]
        return [(number, value) for number, value in values if value is not None]

    accuracy = points("val_accuracy", history.initial.accuracy if history.initial else None)
    charts = (
        line_chart("Loss", {"training loss": points("loss"), "validation loss": points("val_loss")}, ".3g"),
        line_chart("Accuracy", {"validation accuracy": accuracy}, ".1%"),
    )
    usual = asdict(Recipe())
    settings = {name: value for name, value in asdict(history.recipe).items() if value != usual[name]}
    said = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.items())
    return f"{_row(charts)}<p>Epoch {history.best_epoch} was kept. Settings: {escape(said)}.</p>"


def _classes(result: Evaluation, before: Evaluation | None) -> str:
    rows = [
        [item.name, f"{item.samples:,}", _number(item.precision, ".1%"), _number(item.recall, ".1%")]
        + ([_number(before.classes[i].recall, ".1%")] if before else [])
        for i, item in enumerate(result.classes)
        if item.samples or item.precision is not None
    ]
    header = ("Class", "Samples", "Precision", "Recall", *(["Recall before"] if before else []))
    return _table(header, rows) if rows else ""


def _confusion(result: Evaluation) -> str:
    matrix = result.confusion
    if matrix is None:
        return ""
    names = [item.name for item in result.classes]
    used = [i for i, item in enumerate(result.classes) if item.samples or item.precision is not None]
    if len(used) > _MATRIX_CLASSES:
        pairs = sorted(((matrix[i][j], i, j) for i in used for j in used if i != j and matrix[i][j]), reverse=True)
        rows = [(names[i], names[j], count) for count, i, j in pairs[:_MATRIX_CLASSES]]
        return "<p>The commonest confusions.</p>" + _table(("True", "Predicted", "Samples"), rows)

    def cell(i: int, j: int) -> str:
        strength = 0.7 * (matrix[i][j] / max(sum(matrix[i]), 1)) ** 0.5
        return (
            f'<td style="background:rgba({"37,99,235" if i == j else "220,38,38"},{strength:.2f})">{matrix[i][j]}</td>'
        )

    head = "".join(f"<th>{escape(names[j])}</th>" for j in used)
    body = "".join(f"<tr><th>{escape(names[i])}</th>{''.join(cell(i, j) for j in used)}</tr>" for i in used)
    return (
        "<p>A row for each true class, a column for each predicted one.</p>"
        f'<div class="wide"><table class="matrix"><thead><tr><th></th>{head}</tr></thead>{body}</table></div>'
    )


def _mistake(mistake: Mistake, result: Evaluation, split: Split) -> str:
    row = int(split.rows[mistake.position])
    true, said = (escape(result.classes[number].name) for number in (mistake.label, mistake.predicted))
    # The folders above the image's own are this machine's, and the page may be passed on.
    source = "/".join(Path(split.images.name(row)).parts[-2:])
    return (
        f'<figure><img alt="{true}" src="data:image/png;base64,{_picture(split, row)}"><figcaption>'
        f"<b>{true}</b>, taken for {said} ({mistake.score:.0%})<br><small>{escape(source)}</small>"
        "</figcaption></figure>"
    )


def _picture(split: Split, row: int) -> str:
    images = split.images
    pixels = (images.take(torch.tensor([row]), images.shape)[0].float() * (255 / images.white)).clamp(0, 255).byte()
    picture = Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).contiguous().numpy())
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _row(items: Iterable[str]) -> str:
    content = "".join(items)
    return content and f'<div class="row">{content}</div>'


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
