"""Predictions as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path

from jitkit.core.atomic import staged
from jitkit.core.results import Prediction


def write_table(path: Path, predictions: Sequence[Prediction]) -> None:
    answers = predictions[0].cells()
    identifiers = [f"input_{name}" if name in (*answers, "input") else name for name in predictions[0].identifiers]
    with staged(path) as file, file.open("w", newline="", encoding="utf-8", errors="backslashreplace") as handle:
        writer = csv.writer(handle)
        writer.writerow(["input", *map(_as_text, (*identifiers, *answers))])
        for item in predictions:
            cells = (item.input, *item.identifiers.values(), *item.cells().values())
            writer.writerow([_as_text(cell) if isinstance(cell, str) else f"{cell:.8g}" for cell in cells])


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
