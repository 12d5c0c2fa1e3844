"""Which tokenizer goes with a model, and what the files around the two say about lengths and padding."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from jitkit.core.progress import Progress, Silent
from jitkit.core.state import find_state, name_of
from jitkit.data.tokenizer import USUAL_NAME, Tokenizer, matching, places, recorded_places, remembered
from jitkit.modalities.configuration import MAX_BYTES, documents_of
from jitkit_converters.errors import JitkitError, printable

_NO_LIMIT = 1 << 20
"""transformers writes 1e30 for a length that it does not know."""


def tokenizer_for(model: nn.Module, given: Any, record: Mapping[str, Any], progress: Progress) -> Tokenizer:
    """`given` is a file, a folder, or an object of the tokenizers or the transformers library."""
    known = record.get("tokenizer_fingerprint")
    files = [state.path for state in map(find_state, model.modules()) if state]
    if given is not None:
        tokenizer = _given(given)
        if known not in (None, tokenizer.fingerprint):
            progress.warn(
                f"{tokenizer.source} is a different tokenizer than {name_of(model)} was trained with, so the model "
                "may misread the text. Leave out --tokenizer for the recorded one."
            )
        return tokenizer
    if not isinstance(known, str):
        if (path := next((path for file in files for path in places(file)), None)) is None:
            raise JitkitError(
                f"Text needs a tokenizer, and there is no {USUAL_NAME} beside {name_of(model)} or one folder up. "
                "Give the one that the model was trained with: --tokenizer FILE."
            )
        progress.chose("tokenizer", path, "it lies with the model")
        return Tokenizer.read(path)
    found = [path for file in files for path in recorded_places(file, record)]
    # A record has no name before it is saved, and the file that the model came from may have another tokenizer.
    unsaved = None if "tokenizer" in record else remembered(known)
    if recorded := unsaved or next(matching(iter(found), known), None):
        return recorded
    name = printable(record.get("tokenizer", USUAL_NAME))
    problem = f"{found[0]} is a different tokenizer than the one" if found else "jitkit cannot find the tokenizer"
    raise JitkitError(
        f"{problem} that {name_of(model)} was trained with, which was saved beside it as {name}. Put that back, or "
        "give it with --tokenizer FILE."
    )


def _given(given: Any) -> Tokenizer:
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        inside = (each for each in places(path / USUAL_NAME) if each.parent == path.absolute())
        return Tokenizer.read(next(inside, path) if path.is_dir() else path)
    if not hasattr(given := getattr(given, "backend_tokenizer", given), "to_str"):
        raise JitkitError(f"A {type(given).__name__} is no tokenizer. Give the path of a {USUAL_NAME}.")
    return Tokenizer(given.to_str().encode(), "the given tokenizer")


def stated_length(model: nn.Module, tokenizer: Tokenizer, config: bool) -> tuple[int, str] | None:
    """The most tokens, and who says so."""
    lengths = [(tokenizer.truncation.get("max_length"), "the tokenizer cuts there")]
    for origin, document in _documents(model, tokenizer) if config else ():
        keys = ("max_seq_length", "model_max_length", "max_position_embeddings", "n_positions")
        lengths += [(document.get(key), f"{key} in {origin}") for key in keys]
    return min(((n, why) for n, why in lengths if type(n) is int and 0 < n < _NO_LIMIT), default=None)


def stated_pad_id(model: nn.Module, tokenizer: Tokenizer, config: bool) -> int:
    stated = (document.get("pad_token_id") for _, document in (_documents(model, tokenizer) if config else ()))
    return next((n for n in stated if type(n) is int and 0 <= n < len(tokenizer.vocabulary)), tokenizer.pad_id)


def _documents(model: nn.Module, tokenizer: Tokenizer) -> Iterator[tuple[str, dict[str, Any]]]:
    for part in filter(find_state, model.modules()):
        yield from documents_of(part, Silent())
    for name in ("tokenizer_config.json", "sentence_bert_config.json") if Path(tokenizer.source).is_file() else ():
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if (path := Path(tokenizer.source).with_name(name)).stat().st_size <= MAX_BYTES:
                yield name, dict(json.loads(path.read_bytes()))
