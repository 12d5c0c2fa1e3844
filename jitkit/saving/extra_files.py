"""A model's extra files go wherever it is saved."""

from pathlib import Path

from torch import nn

from jitkit.core.extra_files import extra_files_of, stored_extra_files
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.protocol import Finding, Format, text_or_bytes

_RECORD = ("jitkit", "jitkit.json")


def write_extra_files(module: nn.Module, file: Path, target: Format, afresh: bool) -> list[Finding]:
    """Into a staged file, which has those of the module's source unless it was written `afresh`."""
    stored = stored_extra_files(module)
    files, present = extra_files_of(module), {} if afresh else stored
    if files == present or (files == stored and not target.readable):
        return []
    for name, content in files.items():
        if not (isinstance(name, str) and name and isinstance(content, str | bytes)):
            raise JitkitError(f"The extra file {name!r} needs a name as text, and text or bytes as its content.")
        if name in _RECORD and content != stored.get(name):
            raise JitkitError(f"The name {name} is taken by jitkit's own record. Give the extra file another.")
    new = {name: text_or_bytes(content) for name, content in files.items() if content != present.get(name)}
    fitting = {name: each for name, each in new.items() if name not in _RECORD and target.holds_extra_file(name, each)}
    if target.readable and (edits := dict.fromkeys(present.keys() - files.keys()) | fitting):
        target.write_extra_files(file, edits)
    lost = [repr(name) for name in new if name not in fitting]
    message = f"{file.name} has no place for the extra files {listed(lost)}, so they are left out."
    return [Finding("extra_files_dropped", message)] if lost else []
