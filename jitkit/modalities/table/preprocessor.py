"""A table's columns go to a model in order, and later tables are matched to them by name."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jitkit.adapt.usage import batch_norms
from jitkit.core.devices import device_of
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import name_of
from jitkit.data.columns import Numbers, Texts
from jitkit.data.sources import Source
from jitkit.data.split import Header, Split
from jitkit.data.tables.named_columns import column_called, titles
from jitkit.modalities import feeds
from jitkit.modalities.feeds import Feed, Shape
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Judge, Prepared, Preprocessor
from jitkit.modalities.table.selection import found_in, missing_values, select
from jitkit.probing.inputs import InputSpec
from jitkit_converters.errors import JitkitError, listed

_SURELY_WRONG = 5.0
"""A loss that guessing does not reach."""
_STATISTICS = {"median": np.median, "mean": np.mean}


@dataclass(frozen=True)
class TablePreprocessor(Preprocessor):
    feeds: tuple[Feed, ...]
    header: Header
    """Of the table that the columns are named after."""
    id_columns: tuple[str, ...] = ()
    fills: tuple[float | None, ...] | None = None
    """For each column, what stands in for a missing value; None passes it on as NaN. With no fills, it is refused."""
    input_shape: Shape | None = None
    _found: dict[int, tuple[Any, list[Any]]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def names(self) -> list[str]:
        return [name for feed in self.feeds for name in feed.columns]

    @classmethod
    def claims(cls, model: nn.Module, source: Source, options: PreprocessOptions) -> bool:
        return isinstance(source, Split) and source.header is not None

    @classmethod
    def infer(
        cls, model: nn.Module, source: Split, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
    ) -> Self:
        feeds.refuse_image_options(options, "a table")
        stated = (saved.input_settings or {}) if saved.input_kind == "table" else {}
        specs = feeds.specs_of(model, options) or [InputSpec("input")]
        chosen, header = select(model, source, specs, options, stated), source.header or Header(False)
        choices = [_feeds_of(model, source, spec, names) for spec, names in zip(specs, chosen.inputs, strict=True)]
        made = cls(tuple(each[0] for each in choices), header, tuple(chosen.identifiers))
        progress.chose("columns", f"{len(made.names)}: {listed(made.names)}", chosen.reason)
        if header.labels:
            progress.chose("label column", listed(header.labels), "see --label-column")
        if unused := [name for name in source.columns if name not in made.names]:
            progress.chose("columns left out", listed(unused, 30), "no features; predict repeats the identifiers")
        same = options.feature_columns is None and len(stated.get("fill") or ()) == len(made.names)
        made = replace(
            made, fills=made._fills(source, options.fill_missing, stated["fill"] if same else None, progress)
        )
        trying, few = replace(made, fills=made.fills or (0.0,) * len(made.names)), torch.arange(3) % len(source)
        working = feeds.first_that_runs(
            model, choices, lambda f: replace(trying, feeds=f).load(source, few), source.source
        )
        return replace(made, feeds=working, input_shape=feeds.recorded_shape(model, working))

    def _fills(self, split: Split, asked: str | float | None, recorded: Any, progress: Progress) -> Any:
        if asked is None:
            if recorded and not all(v is None or (type(v) in (int, float) and math.isfinite(v)) for v in recorded):
                raise JitkitError("jitkit's record in the model is damaged: its fill values are no numbers.")
            return tuple(recorded) if recorded else None
        if asked not in _STATISTICS:
            return (None if asked == "keep" else float(asked),) * len(self.names)
        progress.chose("missing values", f"each column's {asked}", f"in {split.source}")
        fills: list[float | None] = []
        for (feed, name), column in zip(self._places(), self._columns(split), strict=True):
            values = column.values[split.rows.numpy()].astype(np.float64) if feed.dtype else np.zeros(1)
            if not len(values := values[np.isfinite(values)]):
                raise JitkitError(f"{split.source} has no value in {name!r:.60}. Give --fill-missing a number.")
            fill = float(_STATISTICS[str(asked)](values))  # type: ignore[operator]
            fills.append(fill if feed.dtype is None or feed.dtype.is_floating_point else round(fill))
        return tuple(fills)

    def _places(self) -> list[tuple[Feed, str]]:
        return [(feed, name) for feed in self.feeds for name in feed.columns]

    def _columns(self, split: Split) -> list[Any]:
        """One for each of `names`: by name where both tables have names, and else by position."""
        split = split.as_stored()
        if id(split.columns) not in self._found:
            own, header = self.names, split.header or Header(False)
            if header.named and self.header.named:
                own = found_in(split, own, "the training data has")
            elif header != self.header:
                places = {name: place for place, name in enumerate(self.header.order)}
                if len(header.order) != len(places):
                    raise JitkitError(
                        f"{split.source} has {len(header.order)} columns, and the training data {len(places)}."
                    )
                own = found_in(split, [header.order[places[name]] for name in own], "the training data has")
            columns = zip(self._places(), (split.columns[name] for name in own), strict=True)
            found = [c.numbers if isinstance(c, Texts) and feed.dtype else c for (feed, _), c in columns]
            self._found[id(split.columns)] = split.columns, found  # It is held, so that its id stays its own.
        return self._found[id(split.columns)][1]

    def check(self, split: Split) -> None:
        numbers = {}
        for (feed, name), column in zip(self._places(), self._columns(split), strict=True):
            if feed.dtype is not None:
                if column.flaw:
                    raise JitkitError(column.flaw)
                feed.check(column, name, split.rows)
                numbers[name] = column
        if self.fills is None and (gaps := missing_values(numbers, split.rows)):
            raise JitkitError(gaps)

    def load(self, split: Split, positions: Tensor) -> Inputs:
        rows = split.rows[positions]
        columns = zip(self._columns(split), self.fills or [None] * len(self.names), strict=True)
        indices = rows.numpy()
        inputs = []
        for feed in self.feeds:
            own = [next(columns) for _ in feed.columns]
            inputs.append(
                feed.of([_filled(c.values[indices], fill) if feed.dtype else c.texts(rows) for c, fill in own])
            )
        return tuple(inputs)

    def __call__(self, raw: Inputs, draws: Draws | None = None) -> Prepared:
        return Prepared(raw)

    def identifiers(self, split: Split) -> Mapping[str, Sequence[str]]:
        columns: Any = split.as_stored().columns
        return {
            name: columns[own].texts(split.rows) for name in self.id_columns if (own := column_called(name, columns))
        }

    def config(self) -> dict[str, Any]:
        names = {"columns": self.names, "labels": list(self.header.labels), "identifiers": list(self.id_columns)}
        settings = (names if self.header.named else {}) | {"fill": list(self.fills or ())}
        stated = {key: value for key, value in settings.items() if value}
        return {"input_kind": "table", "input_shape": self.input_shape, "input_settings": stated or None}

    def choices(self) -> dict[str, Any]:
        fills = {"--fill-missing": self._fills_shown()} if self.fills else {}
        return {"--input-kind": "table", "--feature-columns": ",".join(self.names), **fills}

    def _fills_shown(self) -> str:
        return ", ".join("NaN" if fill is None else f"{fill:.7g}" for fill in self.fills or ())

    def guesses(self) -> list[str]:
        return [self.header.doubt] if self.header.doubt else []

    def explain_chance(self, model: nn.Module, split: Split, judge: Judge) -> str | None:
        positions = torch.arange(0, len(split), max(len(split) // 256, 1))
        inputs = self.inputs(split, positions, device_of(model))
        if (
            (trial := judge([inputs], positions)).above_chance
            or trial.loss < _SURELY_WRONG
            or batch_norms(model, inputs)
        ):
            return None
        return (
            f"{name_of(model)} is confidently wrong on this table. If it is trained, check the columns' order, and "
            "whether it expects them scaled: they reach it as they are. If it is new, let it start with batchnorm, "
            "which learns their scales."
        )

    def instructions(self) -> str:
        each = "; ".join(f"{listed(feed.columns, 100)} as {feed.described()}" for feed in self.feeds)
        filled = f" For a missing value, pass, by column: {self._fills_shown()}." if self.fills else ""
        return f"Pass these columns as they are, in this order: {each}.{filled}"

    def preview(self, split: Split, position: int) -> str:
        row = split.rows[position : position + 1]
        return listed([f"{n} {c.texts(row)[0]:.40}" for n, c in zip(self.names, self._columns(split), strict=True)], 12)


def _filled(values: np.ndarray, fill: float | None) -> np.ndarray:
    return values if fill is None or values.dtype.kind != "f" else np.where(np.isnan(values), fill, values)


def _feeds_of(model: nn.Module, split: Split, spec: InputSpec, names: Sequence[str]) -> list[Feed]:
    columns = [split.columns[name] for name in names]
    shapes = [column.values.shape[1:] if isinstance(column, Numbers) else () for column in columns]
    stored = shapes[0] if len(shapes) == 1 and shapes[0] else (sum(map(math.prod, shapes)),)
    if (sample := feeds.fitting(stored, spec)) is None:
        raise JitkitError(
            f"{split.source}: {titles(names)} make the shape {feeds.spelled(stored)}, but the input {spec.name} of "
            f"{name_of(model)} takes {feeds.spelled((spec.shape or ())[1:])}. A row is never folded: store the samples "
            "in that shape in an .npz file. If they are images, pass --input-kind image."
        )
    samples = [sample, (1, *sample), (*sample, 1)] if spec.shape is None else [sample]
    return [feed for each in samples for feed in feeds.feeds_for(model, spec, names, columns, each)]
