"""The user's own batches go to the model as they are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import find_state
from jitkit.core.transfer import sent
from jitkit.data.loader import Loader
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ValueSpec
from jitkit_converters.torch_compat import tree_map_only


@dataclass(frozen=True)
class PassThrough(Preprocessor):
    specs: tuple[ValueSpec, ...]
    saved: ModelMetadata

    @classmethod
    def claims(cls, model: nn.Module, source: Source, options: PreprocessOptions) -> bool:
        return isinstance(source, Loader)

    @classmethod
    def infer(
        cls, model: nn.Module, source: Loader, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
    ) -> Self:
        if options.normalize != "auto" or options.mean is not None or options.std is not None:
            raise JitkitError("Batches from a DataLoader go to the model as they are. Normalise them in the loader.")
        state = find_state(model)
        return cls(state.loaded.signature.inputs if state else (), saved)

    def load(self, split: Split, positions: Tensor) -> Inputs:
        return tuple(column.take(split.rows[positions]) for column in split.columns.values())

    def __call__(self, raw: Inputs, draws: Draws | None = None) -> Prepared:
        if len(raw) == 1 and isinstance(raw[0], Mapping) and self.specs:
            return Prepared(self._by_name(raw[0]))
        spread = len(raw) == 1 and isinstance(raw[0], tuple | list) and len(self.specs) != 1
        return Prepared(tuple(raw[0]) if spread else raw)

    def probe(self, source: Loader, device: torch.device) -> Inputs:
        return self(sent(tree_map_only(Tensor, Tensor.detach, source.first[0]), device)).inputs

    def config(self) -> dict[str, Any]:
        """jitkit cannot know how the batches were made, so the record stays as it was."""
        return {n: getattr(self.saved, n) for n in ("normalization", "input_shape", "input_kind", "input_settings")}

    def _by_name(self, given: Mapping[str, Any]) -> Inputs:
        names, one_tensor = [spec.name for spec in self.specs], [spec.kind for spec in self.specs] == ["tensor"]
        present = [name for name in names if name in given]
        if present and names[: len(present)] == present:
            return tuple(given[name] for name in present)
        if one_tensor and len(given) == 1:
            return tuple(given.values())
        if len(names) > 1 or one_tensor:
            raise JitkitError(f"A batch has the keys {list(given)}, but the model takes {names}.")
        return (given,)
