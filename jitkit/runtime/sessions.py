"""A file in its format's own runtime, at any batch size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from jitkit.core.state import ModelState
from jitkit.probing.batch import Batch
from jitkit.runtime import batching
from jitkit_converters.formats import FORMATS


class SessionForward:
    """Called as the file's module is. A file with a fixed batch size runs piece by piece."""

    def __init__(
        self,
        path: Path,
        state: ModelState,
        device: torch.device | None = None,
        *,
        optimize: bool = True,
        outputs: Sequence[str] = (),
        hold_noise: bool = False,
    ) -> None:
        """`state` is that of a model with the same format and inputs as the file at `path`."""
        self._session = FORMATS[state.format].open_session(path, device, optimize, outputs, hold_noise)
        self._inputs = state.loaded.signature.inputs
        lead = next((spec.shape[0] for spec in self._inputs if spec.shape), None)
        self._stored = lead if isinstance(lead, int) and lead > 0 else state.loaded.fixed_batch
        self.device, self.cuda_failure = self._session.device, self._session.cuda_failure

    def __call__(self, *inputs: Any) -> Any:
        typed = [
            value.to(spec.dtype) if spec.dtype and torch.is_tensor(value) and value.is_floating_point() else value
            for value, spec in zip(inputs, self._inputs, strict=False)
        ]
        batch = Batch.of(typed, self._inputs, self._stored) if self._stored else None
        if batch is None or self._stored is None or batch.size == self._stored:
            return self._session(*typed)
        return batching.looped(self._session, batch, self._stored)
