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
from jitkit.modalities.arguments import Arguments, accept_keywords
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.protocol import ValueSpec
from jitkit_converters.torch_compat import tree_map_only


@dataclass(frozen=True)
class PassThrough(Preprocessor):
    arguments: Arguments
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
        made = cls(Arguments.of(model), state.loaded.signature.inputs if state else (), saved)
        raw = source.first[0]
        accept_keywords(model, inputs := made(raw).inputs)
        if len(raw) == 1 and isinstance(raw[0], Mapping) and inputs[0] is not raw[0] and not state:
            taken = made.arguments.taken(raw[0])
            if unused := [key for key, value in raw[0].items() if key not in taken and isinstance(value, Tensor)]:
                progress.warn(f"The model's forward has no parameter called {listed(unused)}, so that is left out.")
        return made

    def load(self, split: Split, positions: Tensor) -> Inputs:
        return tuple(column.take(split.rows[positions]) for column in split.columns.values())

    def __call__(self, raw: Inputs, draws: Draws | None = None) -> Prepared:
        if len(raw) == 1 and isinstance(raw[0], Mapping):
            return Prepared(self._by_name(raw[0]))
        spread = len(raw) == 1 and isinstance(raw[0], tuple | list) and len(self.specs) != 1
        return Prepared(tuple(raw[0]) if spread else raw)

    def probe(self, source: Loader, device: torch.device) -> Inputs:
        return self(sent(tree_map_only(Tensor, Tensor.detach, source.first[0]), device)).inputs

    def config(self) -> dict[str, Any]:
        """jitkit cannot know how the batches were made, so the record stays as it was."""
        return {n: getattr(self.saved, n) for n in ("normalization", "input_shape", "input_kind", "input_settings")}

    def _by_name(self, given: Mapping[str, Any]) -> Inputs:
        """A model that takes one argument, by another name, takes the dict itself; a file says if it is a tensor."""
        arguments, one_tensor = self.arguments, [spec.kind for spec in self.specs] == ["tensor"]
        needs, taken = arguments.required, arguments.taken(given)
        if (len(needs) == 1 and needs[0] not in taken) or not (needs or taken):
            if one_tensor and len(given) == 1:
                return tuple(given.values())
            if not one_tensor and len(self.specs) < 2:
                return (given,)
        return arguments.inputs(given)
