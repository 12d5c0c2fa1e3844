"""Models as onnx-ir holds them."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from jitkit_converters.onnx.file.protos import MAX_FILE_BYTES

_LARGEST_INLINE = MAX_FILE_BYTES - 2**26  # Leaves room for the graph.


def values_of(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs))


def is_large(model: ir.Model) -> bool:
    stored = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in stored if tensor is not None) > _LARGEST_INLINE


def write_model(model: ir.Model, path: Path) -> None:
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large(model) else None)
