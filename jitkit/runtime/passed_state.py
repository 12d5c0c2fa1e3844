"""Running a file whose state was converted to inputs and outputs as the model that it came from."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitkit.probing.running import tensors_in
from jitkit_converters.protocol import Loaded, ValueSpec

NEXT = "next_"
"""Before the name of a state's input, it names the output."""
INITIAL_STATE = "initial_state"


def state_inputs(loaded: Loaded) -> list[ValueSpec]:
    outputs = {spec.name for spec in loaded.signature.outputs}
    return [spec for spec in loaded.signature.inputs if NEXT + spec.name in outputs]


class PassedState:
    """Gives each call the state of the one before, and starts again when the batch size changes."""

    def __init__(self, forward: Callable[..., Any], loaded: Loaded) -> None:
        self._forward, self._specs = forward, state_inputs(loaded)
        self._own = loaded.signature.inputs[: -len(self._specs)]
        self._initial = json.loads(loaded.extra_files.get(INITIAL_STATE, "{}"))
        self._size, self._state = -1, list[Tensor]()

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) > len(self._own):  # The numbers were fixed.
            inputs = tuple(tensors_in(inputs))
        if self._size != len(inputs[0]):
            self._size = len(inputs[0])
            self._state = [self._start(spec) for spec in self._specs]
        outputs = self._forward(*inputs, *self._state)
        self._state = outputs[-len(self._specs) :]
        return outputs[: -len(self._specs)]

    def _start(self, spec: ValueSpec) -> Tensor:
        batch = (self._own[0].shape or (None,))[0]
        shape = [size if isinstance(size, int) else self._size if size == batch else 0 for size in spec.shape or ()]
        return torch.tensor(self._initial.get(spec.name, 0), dtype=spec.dtype).expand(shape)
