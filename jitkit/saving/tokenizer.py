"""A text model is saved with its tokenizer beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from jitkit.core.atomic import staged
from jitkit.core.state import find_state, metadata_of, set_metadata
from jitkit.data.tokenizer import USUAL_NAME, matching, recorded_places, remembered
from jitkit.saving.writing import Saved
from jitkit_converters.protocol import Finding


def with_tokenizer(module: nn.Module, file: Path, save: Callable[[], Saved]) -> Saved:
    """`save` writes `module` to `file`, with a record that names the tokenizer. No other file is overwritten."""
    metadata, state = metadata_of(module), find_state(module)
    record = metadata.input_settings or {}
    if not isinstance(fingerprint := record.get("tokenizer_fingerprint"), str):
        return save()
    beside_source = matching(recorded_places(state.path, record), fingerprint) if state else iter(())
    if (tokenizer := remembered(fingerprint) or next(beside_source, None)) is None:
        saved = save()
        message = f"The model's tokenizer was not found, so none is saved. Copy it beside {file.name} as {USUAL_NAME}."
        return replace(saved, findings=(*saved.findings, Finding("tokenizer_missing", message)))
    names = [USUAL_NAME, f"{file.stem}.{USUAL_NAME}", f"{file.stem}.{fingerprint}.{USUAL_NAME}"]
    for path in map(file.with_name, names):
        if is_new := not (path.exists() or path.is_symlink()):
            with staged(path) as written:
                written.write_bytes(tokenizer.content)
        if is_new or next(matching(iter([path]), fingerprint), None):
            break
    set_metadata(module, replace(metadata, input_settings=record | {"tokenizer": path.name}))
    try:
        saved = save()
    except BaseException:
        if is_new:
            path.unlink()
        raise
    finally:
        set_metadata(module, metadata)
    why = "" if path.name == USUAL_NAME else f", since the {USUAL_NAME} there is another"
    finding = Finding("tokenizer_saved", f"The tokenizer is in {path}{why}. Keep it beside {file.name}.")
    return replace(saved, findings=(*saved.findings, finding))
