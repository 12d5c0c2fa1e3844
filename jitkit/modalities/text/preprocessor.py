"""A column of text, or a pair of them, as a model's token inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, Self

import torch
from torch import Tensor, nn

from jitkit.adapt.usage import batch_norms
from jitkit.core.devices import device_of
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import name_of
from jitkit.data.settings import recorded_names
from jitkit.data.sources import Source
from jitkit.data.split import Column, Split
from jitkit.data.tables.named_columns import asked_in, names_an_identifier, titles
from jitkit.data.tokenizer import Tokenizer
from jitkit.modalities.arguments import accept_keywords
from jitkit.modalities.feeds import refuse_image_options
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit.modalities.text.columns import chosen_columns, columns_called, text_columns
from jitkit.modalities.text.inputs import TokenInputs, at_traced_length, longest_taken, takes_tokens, ways_to_fill
from jitkit.modalities.text.parts import by_length, of_equal_length
from jitkit.modalities.text.stated import stated_length, stated_pad_id, tokenizer_for
from jitkit.modalities.text.tokens import Tokens, texts_at
from jitkit.probing.inputs import check_runs
from jitkit_converters.errors import JitkitError, listed, printable

_USUAL_LENGTH = 512
_SPARE_ROWS = 512
"""Embedding tables are often rounded up."""
_MEANINGS = {
    "ids": "the ids",
    "mask": "1 for each token and 0 for padding",
    "padding": "true for padding",
    "types": "the type ids",
    "positions": "0, 1, 2 and so on",
    "lengths": "the number of tokens",
}


@dataclass(frozen=True, eq=False)
class TextPreprocessor(Preprocessor):
    tokenizer: Tokenizer
    feed: TokenInputs
    max_length: int
    columns: list[str]
    labels: tuple[str, ...]
    id_columns: list[str]
    progress: Progress
    pads: bool
    """Whether padding leaves a text's outputs as they are. If not, only texts of one length run together."""
    separable: bool
    """Whether a batch in parts has the gradient of the whole: not with BatchNorm, or a loss that may compare rows."""
    device: str
    guessed: list[str]
    _tokens: dict[tuple[int, ...], tuple[list[Column], Tokens]] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    @property
    def uniform(self) -> bool:  # type: ignore[override]
        return self.feed.length is not None

    @classmethod
    def claims(cls, model: nn.Module, source: Source, options: PreprocessOptions) -> bool:
        if options.tokenizer is not None or options.text_column is not None:
            return True
        return isinstance(source, Split) and bool(text_columns(source)) and takes_tokens(model)

    @classmethod
    def infer(
        cls, model: nn.Module, source: Split, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
    ) -> Self:
        record = (saved.input_settings or {}) if saved.input_kind == "text" else {}
        refuse_image_options(options, "text")
        names, unsure = chosen_columns(source, options, recorded_names(record, "columns"), name_of(model))
        if len(names) < len(source.columns) or len(names) > 1:
            others = [name for name in source.columns if name not in names]
            progress.chose("text", titles(names), f"left out: {titles(others)}" if others else "as a pair")
        labels = (source.header and source.header.labels) or recorded_names(record, "labels")
        ids = asked_in(source, options.id_column, "--id-column")
        tokenizer = tokenizer_for(model, options.tokenizer, record, progress)
        tokenizer.remember()
        if record.get("tokenizer_fingerprint") != tokenizer.fingerprint:
            record = {name: record.get(name) for name in ("max_length", "inputs")}
        feed, row, pads, guessed = _feed(model, tokenizer, record, options)
        if unsure:
            guessed.append(f"That the text is in {titles(names)} is a guess. Confirm or change it with --text-column.")
        if source.header and source.header.doubt and len(source.columns) > 1:
            guessed.append(source.header.doubt)
        if len(names[0].split()) > 2 and len(source.header.order if source.header else ()) == len(names):
            progress.warn(f"{titles(names)} is read as the header of {source.source}. If it is text, pass --no-header.")
        if not pads and not feed.length:
            progress.chose("padding", "none", "it changes this model's outputs, so texts of one length run together")
        most = _max_length(model, tokenizer, feed, row, _number(record, "max_length"), options, progress)
        if most <= (special := len(tokenizer.encode([("", "") if len(names) == 2 else ""])[0])):
            raise JitkitError(f"--max-length {most} leaves no room beside the tokenizer's {special} special tokens.")
        separable = not callable(getattr(options, "loss", None)) and not batch_norms(model, feed.sample(model, row, 2))
        return cls(tokenizer, feed, most, names, labels, ids, progress, pads, separable, device_of(model).type, guessed)

    def check(self, split: Split) -> None:
        self._tokens_of(split)

    def load(self, split: Split, positions: Tensor) -> Inputs:
        return self.feed.inputs(*self._tokens_of(split).take(split.rows[positions]))

    def __call__(self, raw: Inputs, draws: Draws | None = None) -> Prepared:
        return Prepared(raw)

    def parts(self, split: Split, positions: Tensor) -> list[Tensor]:
        if self.uniform or (self.pads and not self.separable):
            return [positions]
        lengths = self._tokens_of(split).lengths[split.rows[positions]]
        parts = by_length(lengths, self.device) if self.pads else of_equal_length(lengths)
        return [positions[part] for part in parts]

    @property
    def mask_input(self) -> int | None:
        """The position of the attention mask among the model's inputs."""
        name = next((name for name, role in self.feed.roles.items() if role == "mask"), None)
        return None if name is None else self.feed.arguments.place(name, list(self.feed.roles))

    def config(self) -> dict[str, Any]:
        settings = {"tokenizer_fingerprint": self.tokenizer.fingerprint, "max_length": self.max_length}
        settings |= {"columns": self.columns, "labels": list(self.labels)}
        settings |= {"inputs": self.feed.roles, "pad_id": self.feed.pad_id}
        padding = {"pad_to": self.feed.length, "pad_left": self.feed.left} if self.feed.length else {}
        return {"input_kind": "text", "input_settings": settings | padding}

    def choices(self) -> dict[str, Any]:
        fingerprint, columns = self.tokenizer.fingerprint, ",".join(self.columns)
        return {"--text-column": columns, "--tokenizer": fingerprint, "--max-length": self.max_length}

    def guesses(self) -> list[str]:
        return list(self.guessed)

    def instructions(self) -> str:
        feed, what = self.feed, "each text" if len(self.columns) == 1 else f"each pair ({listed(self.columns)})"
        padding = "Do not pad: that changes the outputs."
        if feed.length or self.pads:
            side = " on the left" * feed.left
            padding = f"Pad{side} with the id {feed.pad_id} to {feed.length or 'the longest in the batch'}."
        inputs = "; ".join(f"{_MEANINGS[role]} as {name}" for name, role in feed.roles.items())
        return f"Encode {what} with its tokenizer, cut at {self.max_length} tokens. {padding} Pass {inputs}."

    def identifiers(self, split: Split) -> Mapping[str, Sequence[str]]:
        columns: Any = split.columns if split.header else {}
        names = [name for name in columns if name in self.id_columns or names_an_identifier(name)]
        return {name: columns[name].texts(split.rows) for name in names}

    def preview(self, split: Split, position: int) -> str:
        [text] = texts_at(columns_called(split, self.columns), split.rows[position : position + 1])
        return printable(text if isinstance(text, str) else " | ".join(text))

    def augmented(self, names: Any) -> Self:
        if names:
            raise JitkitError("--augment is for images. Leave it out for text.")
        return self

    def _tokens_of(self, split: Split) -> Tokens:
        """Folds share their columns, so each file is tokenized once."""
        columns = columns_called(split, self.columns)
        with self._lock:
            if (key := tuple(map(id, columns))) not in self._tokens:
                tokens = Tokens.of(columns, self.tokenizer, self.max_length)
                self._tokens[key] = columns, tokens
                if cut := int((tokens.uncut > self.max_length).sum()):
                    self.progress.warn(
                        f"{cut:,} of the {len(tokens.uncut):,} rows of {split.source} were cut at {self.max_length} "
                        f"tokens (--max-length); the longest has {int(tokens.uncut.max()):,}."
                    )
                if tokens.empty:
                    first = columns[0].locate(tokens.empty[0])
                    self.progress.warn(f"The text is empty in {len(tokens.empty):,} row(s), the first at {first}.")
            return self._tokens[key][1]


def _feed(
    model: nn.Module, tokenizer: Tokenizer, record: Mapping[str, Any], options: PreprocessOptions
) -> tuple[TokenInputs, Tensor, bool, list[str]]:
    """With some ordinary ids, whether padding is harmless, and what stayed a guess."""
    pad_id = stated_pad_id(model, tokenizer, options.config) if _number(record, "pad_id") is None else record["pad_id"]
    ids = sorted(set(tokenizer.vocabulary.values()) - {pad_id}) or [pad_id]
    row, tried = torch.tensor(ids[len(ids) // 4 :: len(ids) // 24 + 1][:12]), []
    for feed, by_order in ways_to_fill(model, pad_id, record.get("inputs")):
        accept_keywords(model, feed.sample(model, row, 2))
        feed = at_traced_length(feed, model, row, (_number(record, "pad_to"), options.max_length))
        runs = feed.runs(model, row, feed.length or len(row))
        tried.append((runs and not feed.length and feed.ignores_padding(model, row), runs, feed, by_order))
    pads, _, feed, by_order = max(tried, key=lambda each: each[:2])
    size, advice = ids[-1] + 1, f"Is {tokenizer.source} the model's own tokenizer? --tokenizer FILE gives another."
    tables = [p.shape[0] for p in (*model.parameters(), *model.buffers()) if p.dim() == 2]
    width = feed.length or len(row)
    if not feed.runs(model, torch.tensor(ids[-1:]), width) and feed.runs(model, row * 0, width):
        raise JitkitError(f"The tokenizer has {size:,} tokens, which is more than {name_of(model)} knows. {advice}")
    check_runs(model, feed.sample(model, row, width), f"Those are token inputs for {listed([*feed.roles])}.")
    stated = tokenizer.padding.get("strategy")
    stated = _number(stated, "Fixed") if isinstance(stated, dict) and "mask" not in feed.roles.values() else None
    length = feed.length or (None if pads else _number(record, "pad_to") if "pad_id" in record else stated)
    left = bool(length and record.get("pad_left", tokenizer.padding.get("direction") == "Left"))
    guessed = []
    if by_order:
        filled = "; ".join(f"{name} gets {_MEANINGS[role]}" for name, role in feed.roles.items())
        guessed.append(f"The names of the model's inputs do not say what they take, so this is a guess: {filled}.")
    if tables and not any(size <= rows <= size + _SPARE_ROWS for rows in tables) and "pad_id" not in record:
        guessed.append(f"The tokenizer has {size:,} tokens, and no table in {name_of(model)} has that size. {advice}")
    return replace(feed, length=length, left=left), row, pads, guessed


def _max_length(
    model: nn.Module,
    tokenizer: Tokenizer,
    feed: TokenInputs,
    row: Tensor,
    recorded: int | None,
    options: PreprocessOptions,
    progress: Progress,
) -> int:
    asked, stated = options.max_length or recorded, stated_length(model, tokenizer, options.config)
    wanted, reason = (asked, "") if asked else stated or (_USUAL_LENGTH, "the usual limit")
    known = wanted <= (recorded or 0)
    most = min(wanted, feed.length) if feed.length else wanted if known else longest_taken(feed, model, row, wanted)
    if asked and most < asked:
        raise JitkitError(f"{name_of(model)} takes at most {most} tokens. Give --max-length {most}, or less.")
    if not asked:
        most = feed.length or most
        progress.chose("max length", f"{most} tokens", reason if most == wanted else "the most that the model takes")
    return most


def _number(record: Mapping[str, Any], name: str) -> int | None:
    value = record.get(name)
    return value if type(value) is int and 0 <= value < 1 << 24 else None
