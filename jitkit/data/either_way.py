"""Arrays and tables may be images or not, and often only the model tells. So their splits can be read either way."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jitkit.data.settings import DataSettings
from jitkit.data.split import Header, Split
from jitkit_converters.errors import JitkitError

Splits = dict[str, Split]
Reader = Callable[[DataSettings], Splits]


def either_way(
    settings: DataSettings, are_pixels: Callable[[], bool | None], as_images: Reader, as_stored: Reader
) -> Splits:
    """As images if the settings say so or the values are plainly pixels, and else as they are stored.

    Where `are_pixels` gives None, what cannot be read as it is stored is tried as images.
    """
    known: dict[str, Splits] = {}

    def rereadable(splits: Splits) -> Splits:
        return {name: replace(split, reread=partial(reread, name)) for name, split in splits.items()}

    def reread(name: str, **changes: Any) -> Split:
        if (key := repr(changes)) not in known:
            changed = replace(settings, **changes)
            known[key] = rereadable((as_images if changed.wants_images else as_stored)(changed))
        if name not in known[key]:
            raise JitkitError(f"Read in this way, the data has no {name} split. Say what it holds with --input-kind.")
        return known[key][name]

    is_images = are_pixels() if settings.wants_images is None else settings.wants_images
    try:
        splits = None if is_images else as_stored(settings)
    except JitkitError as error:
        if is_images is not None or (splits := _pictures(as_images, settings, error)) is None:
            raise
    known[repr({})] = rereadable(splits or as_images(settings))
    return known[repr({})]


def _pictures(as_images: Reader, settings: DataSettings, error: JitkitError) -> Splits | None:
    """What can only be read as images. Its header says that these are not plainly pixels."""
    with suppress(JitkitError):
        header = Header(False, doubt=str(error))
        return {name: replace(split, header=header) for name, split in as_images(settings).items()}
    return None
