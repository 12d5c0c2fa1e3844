"""Sequences, which are lists of tensors, and optionals, which are their value or None."""

from typing import Any

import torch
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import only
from jitkit_converters.onnx.ops.registry import op


@op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@op("SequenceConstruct", since=11)
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@op("SequenceAt", since=11, static=(1,))
def sequence_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[only(position)]


@op("SequenceInsert", since=11, static=(2,))
def sequence_insert(sequence: list[Tensor], tensor: Tensor, position: int | None = None) -> list[Tensor]:
    index = len(sequence) if position is None else only(position)
    if abs(index) > len(sequence):
        raise ValueError(f"position {index} is outside a sequence of {len(sequence)}")
    return [*sequence[:index], tensor, *sequence[index:]]


@op("SequenceErase", since=11, static=(1,))
def sequence_erase(sequence: list[Tensor], position: int | None = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[-1 if position is None else only(position)]
    return rest


@op("SequenceLength", since=11)
def sequence_length(sequence: list[Tensor], *, device: torch.device | None = None) -> Tensor:
    return torch.tensor(len(sequence), device=device)


@op("SplitToSequence", since=11, static=(1,))
def split_to_sequence(
    x: Tensor, split: int | list[int] | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None and not keepdims:
        return list(x.unbind(axis))
    return list(x.split(1 if split is None else split, axis))


@op("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@op("Optional", since=15)
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@op("OptionalHasElement", since=15)
def optional_has_element(value: Any = None, *, device: torch.device | None = None) -> Tensor:
    return torch.tensor(value is not None, device=device)


@op("OptionalGetElement", since=15)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
