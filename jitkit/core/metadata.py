"""jitkit's record in a model file: how to feed the model and read its outputs. docs/stability.md has the format."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from jitkit_converters.errors import JitkitError

VERSIONS = (1, 2)
_OF_VERSION_1 = {"normalization", "input_shape", "classes", "loss", "output", "attached_head"}
"""The last came later, but a reader that passes over it misreads nothing."""


@dataclass(frozen=True)
class ModelMetadata:
    """Plain values, from the `config` of a preprocessor and of a task."""

    normalization: dict[str, Any] | None = None
    """A `name`, and the lists `mean` and `std`."""
    input_shape: tuple[int, ...] | None = None
    """The shape of one sample, without the batch axis."""
    classes: tuple[str, ...] | None = None
    loss: str | None = None
    output: int | None = None
    """Which of several outputs holds the scores."""
    input_kind: str | None = None
    input_settings: dict[str, Any] | None = None
    task: str | None = None
    task_settings: dict[str, Any] | None = None
    attached_head: dict[str, Any] | None = None
    """How a head that jitkit attached pools, so that its weights can be put into the model as it was before."""

    def to_json(self) -> str | None:
        """In the oldest version that can hold it; None where there is nothing to record."""
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({"version": 1 if fields.keys() <= _OF_VERSION_1 else 2, **fields}) if fields else None

    @staticmethod
    def from_json(text: str) -> ModelMetadata:
        try:
            fields = json.loads(text)
            if fields["version"] not in VERSIONS:
                raise JitkitError(f"it has version {fields['version']!r}, and this jitkit reads up to {VERSIONS[-1]}")
            kinds = {"loss": str, "output": int, "attached_head": dict}
            if fields["version"] > 1:
                kinds |= {"input_kind": str, "input_settings": dict, "task": str, "task_settings": dict}
            return ModelMetadata(
                _normalization(fields["normalization"]) if fields.get("normalization") else None,
                _list_of(int, fields.get("input_shape")),
                _list_of(str, fields.get("classes")),
                **{name: _one_of(kind, fields.get(name)) for name, kind in kinds.items()},
            )
        except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
            raise JitkitError(f"it is damaged ({error!r})") from error


def _normalization(stored: dict[str, Any]) -> dict[str, Any]:
    mean, std = (tuple(map(float, stored[name])) for name in ("mean", "std"))
    if not (mean and std and all(map(math.isfinite, mean + std)) and min(std) > 0):
        raise ValueError(f"the mean is {mean} and the std {std}")
    return {"name": str(stored["name"]), "mean": mean, "std": std}


def _one_of(kind: type, value: Any) -> Any:
    if value is not None and (type(value) is not kind or (isinstance(value, int) and value < 0)):
        raise TypeError(f"{value!r} is no valid {kind.__name__}")
    return value


def _list_of(kind: type, values: Any) -> Any:
    if values is None:
        return None
    if None in _one_of(list, values):
        raise TypeError("a list holds null")
    return tuple(_one_of(kind, value) for value in values)
