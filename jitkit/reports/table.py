"""Predictions as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path

from jitkit.core.atomic import staged
from jitkit.inference.prediction import Prediction


def write_table(path: Path, predictions: Sequence[Prediction]) -> None:
    ranks = ["", *(f"_{rank}" for rank in range(2, len(predictions[0].top) + 1))]
    with staged(path) as file, file.open("w", newline="", encoding="utf-8", errors="backslashreplace") as handle:
        writer = csv.writer(handle)
        writer.writerow(["input", *(column + rank for rank in ranks for column in ("label", "name", "score"))])
        for item in predictions:
            cells = (cell for top in item.top for cell in (top.label, _as_text(top.name), f"{top.score:.6g}"))
            writer.writerow([_as_text(item.input), *cells])


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
