"""Shapes of recurrent layers without a loop over time.

torch finds these shapes by unrolling the layer, which is slow and fixes the length of the sequence.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jitkit_converters.export.errors import CaptureError
from jitkit_converters.torch_compat import PACKING, replaced_decompositions

aten = torch.ops.aten
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _results(x: Tensor, state: Tensor | list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    *_, bidirectional, batch_first = settings
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    # The real result lies in memory with time first, which decides whether a later reshape is a view.
    output = (
        x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1) if batch_first else x.new_empty(*x.shape[:2], width)
    )
    return output, *(each.new_empty(each.shape) for each in states)


class _RefusingPacked(TorchFunctionMode):
    """The tracer would fail further on, with a message about something else."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PACKING:
            raise CaptureError(
                "it makes a packed sequence, whose steps depend on the lengths in its input. "
                "Keep the model in its own format."
            )
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def any_sequence_length() -> Iterator[None]:
    with replaced_decompositions(RECURRENT, _results), _RefusingPacked():
        yield
