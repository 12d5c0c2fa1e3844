"""Texts that are given to `predict` as they are: strings, pairs of them, or files with one on each line."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from jitkit.core.state import metadata_of
from jitkit.data.columns import Locator, Texts
from jitkit.data.decoding import lines_of
from jitkit.data.split import Split, without_labels
from jitkit.data.streams import translate_io_errors
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.text.inputs import takes_tokens
from jitkit_converters.errors import JitkitError, listed, printable

_FILES = (".txt", ".csv", ".tsv", ".jsonl", ".json", ".parquet", ".npy", ".npz", ".gz")


def given_texts(model: nn.Module, given: Any, options: PreprocessOptions, encoding: str | None) -> Split | None:
    """None where the model takes no text, or `given` is a table or something else."""
    items: Any = [given] if isinstance(given, str | os.PathLike) else given
    items = items.tolist() if getattr(getattr(items, "dtype", None), "kind", "") in ("U", "O") else items
    kind = metadata_of(model).input_kind if options.input_kind == "auto" else options.input_kind
    if not isinstance(items, Sequence) or not items:
        return None
    if kind != "text" and (kind or (options.tokenizer is None and not takes_tokens(model))):
        return None
    if all(map(_names_a_file, items)):
        are_lines = options.text_column is None and all(Path(item).suffix.lower() == ".txt" for item in items)
        return _of_lines(list(map(Path, items)), encoding) if are_lines else None
    if any(isinstance(item, os.PathLike) for item in items):
        others = [repr(printable(item, 60)) for item in items if not _names_a_file(item)]
        raise JitkitError(f"There is no file called {listed(others)}. Give files alone, or texts alone.")
    rows: list[Any] = [[item] if isinstance(item, str) or not isinstance(item, Sequence) else item for item in items]
    if not any(isinstance(cell, str) for row in rows for cell in row):
        return None
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]) or len(row) > 2 or not all(isinstance(cell, str) for cell in row):
            raise JitkitError(f"Input {number} is {printable(row, 80)}. Give strings alone, or pairs of strings alone.")
    return _split("the texts", rows, lambda row: " | ".join(rows[row]))


def _names_a_file(item: Any) -> bool:
    """A file that is missing is no sentence either."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return os.path.isfile(item) or (item.lower().endswith(_FILES) and len(item.split()) == 1)


def _of_lines(paths: list[Path], encoding: str | None) -> Split:
    rows, places = [], []
    for path in paths:
        with translate_io_errors(path):
            numbered = [(number, line.strip()) for number, line in enumerate(lines_of(path, encoding), 1)]
        rows += [[line] for _, line in numbered if line]
        places += [f"{path}, line {number}" for number, line in numbered if line]
    if not rows:
        raise JitkitError(f"{paths[0]} holds no text. Write one on each line.")
    return _split(str(paths[0]) if len(paths) == 1 else "the files", rows, places.__getitem__)


def _split(source: str, rows: Sequence[Sequence[str]], locate: Locator) -> Split:
    cells = [Texts.of(column, locate) for column in zip(*rows, strict=True)]
    return without_labels(source, dict(zip(("text", "text_pair"), cells, strict=False)))
