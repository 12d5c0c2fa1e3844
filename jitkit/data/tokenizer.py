"""A tokenizer file, what tells it from others, and where a model's record finds it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jitkit.data.streams import translate_io_errors
from jitkit_converters.errors import JitkitError, printable

USUAL_NAME = "tokenizer.json"
MAX_BYTES = 128 << 20
Text = str | tuple[str, str]

_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|padding|>", "<|endoftext|>", "</s>")
_SAMPLE = "The Café's 2 doors, UNLOCKED  since 1999, aren't open!"
_REMEMBERED: dict[str, bytes] = {}
"""The files that have fed a model, by their fingerprints: the result is saved with one even if it is gone by then."""


class Tokenizer:
    def __init__(self, content: bytes, source: str) -> None:
        self.content, self.source = content, source
        self._cutting: dict[int | None, Any] = {}
        try:
            self._settings = json.loads(content)
            self.padding: dict[str, Any] = dict(self._settings.get("padding") or {})
            self.truncation: dict[str, Any] = dict(self._settings.get("truncation") or {})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise self._refusal(error) from error
        self.vocabulary: dict[str, int] = self._library(None).get_vocab()
        if not self.vocabulary:
            raise self._refusal("its vocabulary is empty")

    @staticmethod
    def read(path: Path) -> Tokenizer:
        """A tokenizer.json, or the vocab.txt of a BERT."""
        with translate_io_errors(path):
            if path.stat().st_size > MAX_BYTES:
                raise JitkitError(f"{path} has over {MAX_BYTES:,} bytes, so it is no tokenizer. Give a {USUAL_NAME}.")
            content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        return Tokenizer(_word_pieces(path, content) if path.suffix == ".txt" else content, str(path))

    def encode(self, texts: Sequence[Text], max_length: int | None = None) -> list[Any]:
        """Each has `ids` and `type_ids`, with the special tokens and without padding."""
        library = self._library(max_length)
        try:
            return list(library.encode_batch(list(texts)))
        except Exception as error:  # The library raises nothing narrower.
            raise JitkitError(f"{self.source} fails on this text: {printable(error)}. Check the tokenizer.") from error

    @property
    def pad_id(self) -> int:
        stated = self.padding.get("pad_id")
        known = (self.vocabulary[token] for token in _PAD_TOKENS if token in self.vocabulary)
        return stated if type(stated) is int and stated in self.vocabulary.values() else next(known, 0)

    @cached_property
    def fingerprint(self) -> str:
        """Of what it does, so that the same tokenizer, saved by another program, is still the same."""
        tokens = sorted((number, token) for token, number in self.vocabulary.items())
        words = [token for _, token in tokens if token.isascii() and token.isalpha()]
        text, results = f"{_SAMPLE} {' '.join(words[:: len(words) // 200 + 1])}", []
        for sample in (text, text.upper(), (text, text)):
            with suppress(JitkitError):
                results += [(each.ids, each.type_ids) for each in self.encode([sample])]
        return hashlib.sha256(json.dumps([tokens, results]).encode()).hexdigest()[:16]

    def remember(self) -> None:
        _REMEMBERED[self.fingerprint] = self.content

    def _library(self, max_length: int | None) -> Any:
        import tokenizers

        if max_length not in self._cutting:
            usual = {"direction": "Right", "strategy": "LongestFirst"}
            cut = max_length and usual | self.truncation | {"max_length": max_length, "stride": 0}
            try:
                made = tokenizers.Tokenizer.from_str(json.dumps(self._settings | {"padding": None, "truncation": cut}))
                # Version 1 has this step. transformers holds its users to the versions before.
                self._cutting[max_length] = made.compile() if hasattr(made, "compile") else made
            except Exception as error:  # The library raises nothing narrower.
                raise self._refusal(error) from error
        return self._cutting[max_length]

    def _refusal(self, cause: object) -> JitkitError:
        return JitkitError(
            f"{self.source} is no tokenizer that the tokenizers library reads ({printable(cause)}). Give the "
            f"model's {USUAL_NAME} with --tokenizer."
        )


def places(model: Path, names: Sequence[str] = (USUAL_NAME, "vocab.txt")) -> Iterator[Path]:
    """The files with these names beside a model, then one folder up."""
    folder = model.absolute().parent
    return (path for each in (folder, folder.parent) for name in names if (path := each / name).is_file())


def matching(paths: Iterator[Path], fingerprint: str) -> Iterator[Tokenizer]:
    for path in paths:
        with suppress(JitkitError):
            if (tokenizer := Tokenizer.read(path)).fingerprint == fingerprint:
                yield tokenizer


def recorded_places(model: Path, record: Mapping[str, Any]) -> Iterator[Path]:
    return places(model, list(dict.fromkeys([Path(str(record.get("tokenizer"))).name, USUAL_NAME, "vocab.txt"])))


def remembered(fingerprint: str) -> Tokenizer | None:
    content = _REMEMBERED.get(fingerprint)
    return None if content is None else Tokenizer(content, "the tokenizer of the training run")


def _word_pieces(path: Path, content: bytes) -> bytes:
    """The tokenizer.json that BERT's vocabulary and the tokenizer_config.json beside it stand for."""
    try:
        words = {word.rstrip("\r"): i for i, word in enumerate(content.decode().removesuffix("\n").split("\n"))}
        stated = json.loads(path.with_name("tokenizer_config.json").read_bytes())
        lowercase, ends = stated["do_lower_case"], {"cls": ["[CLS]", words["[CLS]"]], "sep": ["[SEP]", words["[SEP]"]]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise JitkitError(
            f"{path} makes a tokenizer only if it is BERT's vocabulary, beside a tokenizer_config.json that has "
            f"do_lower_case. Give the model's {USUAL_NAME} with --tokenizer."
        ) from error
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    special = [name for name in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if name in words]
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": words[name], "content": name, **flags} for name in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": stated.get("tokenize_chinese_chars", True),
            "strip_accents": stated.get("strip_accents"),
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **pieces, "vocab": words},
    }
    return json.dumps(settings).encode()
