"""What a user may say about how data meets a model. This module imports no torch, for the command line's sake."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from jitkit.modalities.image.resize import CHANNEL_ORDERS, RULES
from jitkit_converters.errors import JitkitError

Channels = float | Sequence[float] | None
ShapeLike = str | Sequence[int] | Sequence[str | Sequence[int | str | None]] | None
Columns = str | int | Sequence[str | int] | None
Loss = str | Callable[[Any, Any], Any]
_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d*|\.\d+)(e-\d+|e\+?\d)?")


@dataclass(frozen=True)
class PreprocessOptions:
    """Each field is a keyword of `fit`, `evaluate` and `predict`, and a flag of their commands."""

    input_kind: str = "auto"
    input_shape: ShapeLike = None
    """Batch first: (1, 3, 224, 224) or "1,3,224,224"; or one such for each input."""
    normalize: str = "auto"
    mean: Channels = None
    std: Channels = None
    resize: str = "auto"
    channel_order: str = "auto"
    config: bool = True
    """Whether the file's metadata and the files beside it are read. jitkit's own record always is."""
    text_column: str | Sequence[str] | None = None
    tokenizer: Any = None
    """A file, a folder, or an object of the tokenizers or the transformers library."""
    max_length: int | None = None
    feature_columns: Columns = None
    """Those of a table that go to the model, in its order."""
    ignore_columns: Columns = None
    id_column: Columns = None
    fill_missing: str | float | None = None
    """ "median", "mean", a number, or "keep" for a model that takes NaN."""

    def __post_init__(self) -> None:
        for name, allowed in (("resize", RULES), ("channel_order", CHANNEL_ORDERS)):
            if getattr(self, name) not in ("auto", *allowed):
                raise JitkitError(f"{name} is {getattr(self, name)!r}. Choose from auto, {', '.join(allowed)}.")
        if self.max_length is not None and self.max_length < 1:
            raise JitkitError("max_length must be at least 1.")
        if self.fill_missing not in (None, "median", "mean", "keep") and not _NUMBER.fullmatch(str(self.fill_missing)):
            raise JitkitError(f"--fill-missing is {self.fill_missing!r}. Give median, mean, a number, or keep.")

    @property
    def image_flag(self) -> str | None:
        """One that was given, and that only images have."""
        names = [name for name in ("normalize", "resize", "channel_order") if getattr(self, name) != "auto"]
        names += [name for name in ("mean", "std") if getattr(self, name) is not None]
        return f"--{names[0].replace('_', '-')}" if names else None

    def resuming(self, identity: Mapping[str, Any]) -> Self:
        """Held to the choices of a checkpoint from before `--resize`, when they were made by other rules."""
        if "--resize" in identity or "--normalize" not in identity:
            return self
        name, shape = str(identity["--normalize"]), identity.get("--input-shape")
        pinned = name.isalpha() and (self.normalize, self.mean, self.std) == ("auto", None, None)
        shapes = self.input_shape or (shape and (1, *shape))
        return replace(self, normalize=name if pinned else self.normalize, input_shape=shapes, config=False)

    @property
    def shapes(self) -> Any:
        """`input_shape`, with one entry for each input."""
        given: Any = self.input_shape
        return [given] if given and (isinstance(given, str) or isinstance(given[-1], int)) else given or None


@dataclass(frozen=True)
class Options(PreprocessOptions):
    """With those of the task."""

    task: str = "auto"
    loss: Loss = "auto"
    output_index: int | None = None
    """Which of several outputs holds the scores."""
    top_k: int = 5
    box_layout: str = "auto"
    min_score: float | None = None
    """For `predict`: the least score of a box."""

    @staticmethod
    def taken_from(settings: dict[str, Any]) -> Options:
        """Removes its own fields from `settings`."""
        return Options(**{field.name: settings.pop(field.name) for field in fields(Options) if field.name in settings})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k < 1:
            raise JitkitError("top_k must be at least 1.")
        if not 0 <= (self.min_score or 0) <= 1:
            raise JitkitError("min_score must be from 0 to 1.")
