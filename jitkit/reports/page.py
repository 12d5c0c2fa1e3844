"""One self-contained web page about a run or an evaluation. Every name in it is escaped."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import jinja2
from PIL.Image import Image

from jitkit.core.atomic import staged
from jitkit.core.results import Evaluation
from jitkit.core.sections import PANEL_SIDE
from jitkit.inference.evaluation import Measured
from jitkit.reports.chart import Axis, Chart, charts_of
from jitkit.training.history import History
from jitkit.training.recipe import Recipe

_PICTURE_SIDE = 128


def write_report(
    path: Path,
    title: str,
    measured: Measured,
    before: Evaluation | None = None,
    history: History | None = None,
    notes: Sequence[str] = (),
) -> None:
    """`before` was measured on the same data."""
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader("jitkit.reports", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    jinja.filters |= {
        "png": _png,
        "panel": _panel,
        "square": _square,
        "short_path": _short_path,
        "kind": lambda value: type(value).__name__,
    }
    settings = asdict(history.recipe).items() if history else ()
    page = jinja.get_template("page.html").render(
        title=title,
        result=measured.result,
        before=before,
        choices=measured.binding.preprocessor.choices(),
        history=history,
        notes=notes,
        feeding=measured.binding.preprocessor.instructions(),
        charts=charts_of(history) if history else [],
        settings={name: value for name, value in settings if value not in (getattr(Recipe, name), ())},
        sections=measured.sections(before, illustrated=True),
    )
    with staged(path) as file:
        file.write_text(page, encoding="utf-8", errors="replace")


def _square(points: Sequence[tuple[float, float]]) -> Chart:
    """With both axes alike, so that right answers lie on the diagonal."""
    axis = Axis.around([value for point in points for value in point])
    return Chart({}, axis, axis)


def _png(picture: Image) -> str:
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    return _encoded(picture, "PNG")


def _panel(picture: Image) -> str:
    """As PNG, a page of photos would take megabytes."""
    picture.thumbnail((PANEL_SIDE, PANEL_SIDE))
    return _encoded(picture.convert("RGB"), "JPEG", quality=92, subsampling=0)


def _encoded(picture: Image, kind: str, **settings: int) -> str:
    picture.save(buffer := io.BytesIO(), kind, **settings)
    return base64.b64encode(buffer.getvalue()).decode()


def _short_path(source: str) -> str:
    """The folders above the sample's own are this machine's, and the page may be passed on."""
    return "/".join(Path(source).parts[-2:])
