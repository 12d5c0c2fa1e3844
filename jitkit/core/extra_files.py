"""A model's extra files: an archive's, or the metadata of a graph."""

from collections.abc import Mapping

from torch import nn

from jitkit.core.state import find_state

_ATTRIBUTE = "_jitkit_extra_files"


def stored_extra_files(module: nn.Module) -> dict[str, str | bytes]:
    state = find_state(module)
    return dict(state.loaded.extra_files) if state else {}


def extra_files_of(module: nn.Module) -> dict[str, str | bytes]:
    """As they will be saved. A loaded model gives its own dict, to edit."""
    if find_state(module) and _ATTRIBUTE not in vars(module):
        set_extra_files(module, stored_extra_files(module))
    files: dict[str, str | bytes] = vars(module).get(_ATTRIBUTE, {})
    return files


def set_extra_files(module: nn.Module, files: Mapping[str, str | bytes]) -> None:
    vars(module)[_ATTRIBUTE] = dict(files)
