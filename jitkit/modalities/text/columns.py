"""Which of a table's columns hold the text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from jitkit.data.columns import Texts
from jitkit.data.split import Split
from jitkit.data.tables.named_columns import asked_in, column_called, names_an_identifier, titles
from jitkit.modalities.options import PreprocessOptions
from jitkit_converters.errors import JitkitError

_FLAG = "--text-column"
_USUAL = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
    *(("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "answer")),
    *(("query", "passage"), ("query", "document"), ("query", "text"), ("question", "passage")),
    *(("text",), ("sentence",)),
)
_SAMPLE_ROWS = 500


def text_columns(split: Split) -> list[str]:
    return [name for name, column in split.columns.items() if isinstance(column, Texts)]


def chosen_columns(
    split: Split, options: PreprocessOptions, recorded: Sequence[str], model: str
) -> tuple[list[str], bool]:
    """One name or two, and whether they are a guess."""
    texts = [name for name in text_columns(split) if not names_an_identifier(name)] or text_columns(split)
    others = asked_in(split, options.ignore_columns, "--ignore-columns")
    others += asked_in(split, options.id_column, "--id-column")
    texts, asked = [name for name in texts if name not in others], options.text_column
    if asked is not None:
        names, guessed = asked_in(split, asked, _FLAG), False
        if labels := [name for name in names if name not in split.columns]:
            raise JitkitError(
                f"{split.source}: {titles(labels)} is read as the labels. Name those with --label-column."
            )
    else:
        found = ([column_called(name, texts) or "" for name in each] for each in ([recorded] if recorded else _USUAL))
        usual = next(filter(all, found), None)
        are_all = split.header is None or len(texts) in (1, len(recorded))
        names = usual or [name for name in texts if are_all or _has_sentences(split.columns[name])] or texts
        guessed = not usual and len(texts) > 1 and split.header is not None
    if len(names) not in (1, 2):
        raise JitkitError(
            f"{model} takes text, and {split.source} has the columns {titles(split.columns)}. Name the one with the "
            f"text, or a pair with a comma between them: {_FLAG} NAME."
        )
    if recorded and len(recorded) != len(names) and asked is None:
        raise JitkitError(
            f"{model} was trained on the text in {titles(recorded)}, but there is text in {titles(names)} of "
            f"{split.source}. Give it as many texts in each row, or name the columns with {_FLAG}."
        )
    return names, guessed


def columns_called(split: Split, names: Sequence[str]) -> list[Any]:
    """In another split of the same data."""
    split = split.as_stored()
    found = [column_called(name, split.columns) or "" for name in names]
    if not all(found) or not all(hasattr(split.columns[name], "texts") for name in found):
        raise JitkitError(f"{split.source} has no text in {titles(names)}. Give all splits the same columns.")
    return [split.columns[name] for name in found]


def _has_sentences(column: Any) -> bool:
    cells = column.take(torch.arange(0, len(column), len(column) // _SAMPLE_ROWS + 1))
    long = sum(len(cell.split()) > 2 or (len(cell) > 4 and not cell.isascii()) for cell in cells)
    return long > len(cells) / 4
