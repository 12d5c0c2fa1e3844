"""What a model's file, and the files beside it, say about it. Any of it may be damaged, or about another model."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress, Silent
from jitkit.core.state import find_state
from jitkit.data.class_lists import names_in
from jitkit.data.decoding import decoded, lines_of
from jitkit.data.labels import text_of
from jitkit.probing.inputs import working_inputs
from jitkit_converters.errors import JitkitError

MAX_BYTES = 8 << 20
_SETTINGS = ("preprocessor_config.json", "processor_config.json", "config.json")
_TEXT_SUFFIXES = (".json", ".txt", ".names")
_LABEL_FILE = re.compile(
    r"(.*[-_. ])?(labels?(_?map)?|class(es|_?names|_index)|synset(_words|s)?)\.(txt|json)|.*\.names"
)
_LABEL_KEYS = ("id2label", "names", "labels", "classes", "class_names", "label_names")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def documents_of(model: nn.Module, progress: Progress) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with where it is from, the file's own first. A list of labels is a document with `labels`."""
    state = find_state(model)
    if state is None:
        return
    stored = {}
    for name, text in state.loaded.extra_files.items():
        meant_as_text = isinstance(text, str) or Path(name).suffix in _TEXT_SUFFIXES or name in _LABEL_KEYS
        if meant_as_text and len(text) <= MAX_BYTES:
            with suppress(JitkitError):  # It is no text.
                stored[name] = _parsed(text if isinstance(text, str) else decoded(text, f"The file's {name}"))
    yield "the file's metadata", stored
    for name, value in stored.items():
        if Path(name).suffix in _TEXT_SUFFIXES and (document := _document(name, value)):
            yield f"the file's {name}", document
    for path in _files_beside(state.path):
        try:
            if path.stat().st_size > MAX_BYTES:
                raise JitkitError(f"It has over {MAX_BYTES:,} bytes.")
            text = "".join(lines_of(path, None))
            yield str(path), _document(path.name, json.loads(text) if path.suffix.lower() == ".json" else text)
        except (JitkitError, OSError, *_UNREADABLE) as error:
            progress.warn(f"Passed over {path}, which cannot be read: {error}")


def class_lists(model: nn.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each list of class names with where it is from. Whether it fits the outputs is for the caller to check."""
    for source, document in documents_of(model, Silent()):
        for key in _LABEL_KEYS:
            names = _names(document.get(key))
            if not all(re.fullmatch(r"(label|class)?[_ ]?\d+", name, re.IGNORECASE) for name in names):
                yield source, names


def rename_classes(files: dict[str, str | bytes], renamed: Mapping[tuple[str, ...], tuple[str, ...]]) -> None:
    """Where a model's extra files list old names, they get the new ones, in the same form."""

    def changed(value: Any) -> Any:
        if (new := renamed.get(_names(value))) is None:
            return value
        if isinstance(value, dict):
            by_name = all(type(each) is int for each in value.values())
            return {name: k for k, name in enumerate(new)} if by_name else dict(enumerate(new))
        return list(new) if isinstance(value, list) else ("\n" if "\n" in value.strip() else ",").join(new)

    for name, text in list(files.items()):
        old = _parsed(text) if isinstance(text, str) else None
        new = changed(old) if name in _LABEL_KEYS or _LABEL_FILE.fullmatch(name.lower()) else old
        if new is old and isinstance(old, dict):
            lists = {key: changed(old[key]) for key in _LABEL_KEYS if key in old}
            counts = [len(_names(each)) for key, each in lists.items() if "nc" in old and each is not old[key]]
            new = old | lists | ({"nc": counts[0]} if counts else {})
        if new != old:
            files[name] = new if isinstance(new, str) else repr(new) if text == repr(old) else json.dumps(new)


def model_behind(module: nn.Module) -> nn.Module:
    """The loaded model to which a user's wrapper hands its input unchanged, or else the module itself."""
    loaded = [each for each in module.modules() if find_state(each)]
    if len(loaded) != 1 or loaded[0] is module:
        return module
    seen: list[Any] = []
    with suppress(Exception), evaluating(module):  # The wrapper may well take other inputs than the model does.
        inputs = working_inputs(loaded[0]) or ()
        with loaded[0].register_forward_pre_hook(lambda _, given: seen.append(given[0].clone())):
            module(*(each.clone() if isinstance(each, Tensor) else each for each in inputs))
        if torch.equal(seen[0], inputs[0]):
            return loaded[0]
    return module


def _files_beside(model: Path) -> list[Path]:
    """Hugging Face keeps ONNX files in a folder onnx/ below their configuration."""
    folder, found = model.absolute().parent, []
    for each in (folder, *([folder.parent] if folder.name == "onnx" else [])):
        with suppress(OSError):
            files = {path.name.lower(): path for path in sorted(each.iterdir())}
            labels = sorted(filter(_LABEL_FILE.fullmatch, files), key=lambda n: not n.startswith(model.stem.lower()))
            found += [files[name] for name in (*_SETTINGS, *labels) if name in files and files[name].is_file()]
    return found


def _parsed(text: str) -> Any:
    """Exporters store values as JSON or as Python literals."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(*_UNREADABLE):
            value = parse(text)
            return list(value) if isinstance(value, tuple) else value
    return text


def _document(name: str, value: Any) -> dict[str, Any]:
    if _LABEL_FILE.fullmatch(name.lower()) and not (isinstance(value, dict) and value.keys() & set(_LABEL_KEYS)):
        return {"labels": value}
    return value if isinstance(value, dict) else {}


def _names(value: Any) -> tuple[str, ...]:
    """From a list, lines, or a map between numbers and names. Empty if it is none of these."""
    if isinstance(value, str):
        value = names_in(value if "\n" in value.strip() else value.replace(",", "\n"))
    if isinstance(value, dict):
        pairs = {str(v): k for k, v in value.items()} if all(type(v) is int for v in value.values()) else value
        by_number = {str(number): name for number, name in pairs.items()}
        value = [by_number.get(str(number)) for number in range(len(value))]
    names = [each[-1] if isinstance(each, list) and each else each for each in value] if isinstance(value, list) else []
    return tuple(map(text_of, names)) if all(isinstance(name, str) and name.strip() for name in names) else ()
