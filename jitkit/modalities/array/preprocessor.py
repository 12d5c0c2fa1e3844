"""Arrays go to a model's inputs by name, else in order, and are never scaled or resized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import name_of
from jitkit.data.columns import Numbers, Texts
from jitkit.data.settings import recorded_names
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.data.tables.named_columns import column_called, names_an_identifier, titles
from jitkit.modalities import feeds
from jitkit.modalities.feeds import Feed, Shape
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit.probing.inputs import InputSpec
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class ArrayPreprocessor(Preprocessor):
    feeds: tuple[Feed, ...]
    input_shape: Shape | None = None
    keeps_missing: bool = False

    @classmethod
    def claims(cls, model: nn.Module, source: Source, options: PreprocessOptions) -> bool:
        return isinstance(source, Split) and all(isinstance(c, Numbers | Texts) for c in source.columns.values())

    @classmethod
    def infer(
        cls, model: nn.Module, source: Split, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
    ) -> Self:
        feeds.refuse_image_options(options, "arrays")
        if options.fill_missing not in (None, "keep"):
            raise JitkitError("Arrays reach the model as they are stored. --fill-missing fills tables alone.")
        stated = (saved.input_settings or {}) if saved.input_kind == "array" else {}
        pairs = _matched(model, source, options, recorded_names(stated, "arrays"), progress)
        choices = []
        for spec, name in pairs:
            column = source.columns[name]
            stored = column.values.shape[1:] if isinstance(column, Numbers) else ()
            if (sample := feeds.fitting(stored, spec)) is None:
                raise JitkitError(
                    f"{source.source}: {name} has the shape {feeds.spelled(stored)}, but the input {spec.name} of "
                    f"{name_of(model)} takes {feeds.spelled((spec.shape or ())[1:])}. Arrays are never resized: store "
                    "them in that shape. If they are images, pass --input-kind image."
                )
            choices.append(feeds.feeds_for(model, spec, [name], [column], sample))
        keeps, few = options.fill_missing == "keep" or stated.get("missing") == "keep", torch.arange(3) % len(source)
        cls(tuple(each[0] for each in choices), None, keeps).check(source.subset(few))
        chosen = feeds.first_that_runs(model, choices, lambda each: cls(each).load(source, few), source.source)
        return cls(chosen, feeds.recorded_shape(model, chosen), keeps)

    def check(self, split: Split) -> None:
        for feed in self.feeds:
            name, column = feed.columns[0], self._column(split, feed)
            if isinstance(column, Texts):
                continue
            if [n for n in column.values.shape[1:] if n != 1] != [n for n in feed.sample if n != 1]:
                shapes = feeds.spelled(column.values.shape[1:]), feeds.spelled(feed.sample)
                raise JitkitError(
                    f"{split.source}: {name} has the shape {shapes[0]}, and in the other splits {shapes[1]}."
                )
            if not self.keeps_missing and (gap := feeds.first_where(column, split.rows, np.isnan)):
                raise JitkitError(
                    f"{column.locate(gap[0])}: {name} holds NaN. Replace it or, if the model takes NaN for a missing "
                    "value, pass --fill-missing keep."
                )
            feed.check(column, name, split.rows)

    def _column(self, split: Split, feed: Feed) -> Any:
        columns = split.as_stored().columns
        name = column_called(feed.columns[0], columns) or (next(iter(columns)) if len(columns) == 1 else None)
        if name is None:
            raise JitkitError(f"{split.source} has no array {feed.columns[0]}, only {titles(columns)}. Name all alike.")
        if isinstance(columns[name], Texts) != (feed.dtype is None):
            raise JitkitError(
                f"{split.source}: {name} holds {'numbers' if feed.dtype is None else 'text'}, but the model's input "
                f"{feed.name} takes {feed.described()}."
            )
        return columns[name]

    def load(self, split: Split, positions: Tensor) -> Inputs:
        rows, columns = split.rows[positions], [self._column(split, feed) for feed in self.feeds]
        pieces = [c.values[rows.numpy()] if isinstance(c, Numbers) else c.take(rows) for c in columns]
        return tuple(feed.of([piece]) for feed, piece in zip(self.feeds, pieces, strict=True))

    def __call__(self, raw: Inputs, draws: Draws | None = None) -> Prepared:
        return Prepared(raw)

    def config(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"arrays": [feed.columns[0] for feed in self.feeds]} if self.feeds[1:] else {}
        settings |= {"missing": "keep"} if self.keeps_missing else {}
        return {"input_kind": "array", "input_shape": self.input_shape, "input_settings": settings or None}

    def choices(self) -> dict[str, Any]:
        return {"--input-kind": "array", "the inputs": self._described()}

    def instructions(self) -> str:
        return f"Pass the values as they are stored: {self._described()}."

    def _described(self) -> str:
        return "; ".join(f"{feed.columns[0]} as {feed.described()}" for feed in self.feeds)

    def preview(self, split: Split, position: int) -> str:
        shown = (np.asarray(each[0]).ravel() for each in self.load(split, torch.tensor([position])))
        return "; ".join(np.array2string(each, 200, 4, threshold=8, separator=", ") for each in shown)


def _matched(
    model: nn.Module, source: Split, options: PreprocessOptions, recorded: Sequence[str], progress: Progress
) -> list[tuple[InputSpec, str]]:
    """Each input with its array."""
    names, specs = list(source.columns), feeds.specs_of(model, options)
    if recorded and all(column_called(name, names) for name in recorded):
        specs = specs or [InputSpec(name) for name in recorded]
        by_name = [column_called(name, names) for name in recorded[: len(specs)]]
    else:
        specs = specs or [InputSpec(name) for name in names]
        by_name = [column_called(spec.name, names) for spec in specs]
    by_name += [None] * (len(specs) - len(by_name))
    rest = [name for name in names if name not in by_name]
    if len(rest) > by_name.count(None) > 0:  # As where an array of names or weights lies beside x.
        plain = [name for name in rest if isinstance(source.columns[name], Numbers) and not names_an_identifier(name)]
        usual = [name for name in plain if name.lower() in ("x", "inputs", "features", "data")]
        rest = usual if len(usual) == by_name.count(None) else plain
    if None in by_name and len(rest) != by_name.count(None):
        raise JitkitError(
            f"{name_of(model)} takes {titles(spec.name for spec in specs)}, but {source.source} has {titles(names)}. "
            "Store an array for each input, under its name."
        )
    chosen = [name or rest.pop(0) for name in by_name]
    if None in by_name and specs[1:]:
        pairs = ", ".join(f"{name} as {spec.name}" for spec, name in zip(specs, chosen, strict=True))
        progress.chose("inputs", pairs, "by their order, as the names differ")
    if unused := [name for name in names if name not in chosen]:
        progress.warn(f"{source.source}: left out {titles(unused)}, for which {name_of(model)} has no input.")
    return list(zip(specs, chosen, strict=True))
