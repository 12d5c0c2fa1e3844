"""What jitkit stores in a model file about how to feed it. The format is described in docs/stability.md."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from jitkit.modalities.image.normalization import Normalization
from jitkit_converters.errors import JitkitError

VERSION = 1


@dataclass(frozen=True)
class ModelMetadata:
    normalization: Normalization | None = None
    input_shape: tuple[int, ...] | None = None
    """The shape of one sample, without the batch axis."""
    classes: tuple[str, ...] | None = None
    loss: str | None = None
    output: int | None = None
    """Which of several outputs holds the scores."""

    def to_json(self) -> str | None:
        """None where there is nothing to record."""
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({"version": VERSION, **fields}) if fields else None

    @staticmethod
    def from_json(text: str) -> ModelMetadata:
        try:
            fields = json.loads(text)
            if fields["version"] != VERSION:
                raise JitkitError(f"it has version {fields['version']!r}, and this jitkit reads version {VERSION}")
            stored = fields.get("normalization")
            return ModelMetadata(
                normalization=stored and Normalization(str(stored["name"]), *_numbers(stored, "mean", "std")),
                input_shape=_list_of(int, fields.get("input_shape")),
                classes=_list_of(str, fields.get("classes")),
                loss=_one_of(str, fields.get("loss")),
                output=_one_of(int, fields.get("output")),
            )
        except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
            raise JitkitError(f"it is damaged ({error!r})") from error


def _numbers(fields: dict[str, Any], *names: str) -> list[tuple[float, ...]]:
    return [tuple(map(float, fields[name])) for name in names]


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
