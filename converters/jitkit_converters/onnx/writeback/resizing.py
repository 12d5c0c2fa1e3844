"""Writing a detector with other classes: its class tensors, and the reshapes, splits and slices that follow them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from onnx import ModelProto
from torch import Tensor

from jitkit_converters.onnx.file import protos
from jitkit_converters.onnx.passes.graph import Node
from jitkit_converters.onnx.passes.plan import Plan
from jitkit_converters.onnx.writeback import edits
from jitkit_converters.onnx.writeback.source_file import OnnxSourceFile
from jitkit_converters.protocol import Loaded
from jitkit_converters.resizing import Kind, SizeChanges

_Place = tuple[Node, int | str, int]
"""A node, its input or attribute that holds sizes, and a position in those."""
_ATTRIBUTES = {"shape": "shape", "parts": "split"}


def write_resized(loaded: Loaded, tensors: Mapping[str, Tensor], changes: SizeChanges, path: Path) -> None:
    source = loaded.source_file.resize_head(loaded.module, tensors, 0, 0).source_file
    assert isinstance(source, OnnxSourceFile)
    plan = source.program.plan
    affected = plan.graph.varying(tensors)

    def edit(model: ModelProto, sites: list[protos.Site]) -> None:
        new: dict[tuple[int, int | str], list[int]] = {}
        for kind, places in _lists(plan, affected):
            sizes = [place and _values(plan, *place[:2])[place[2]] for place in places]
            for position, growth in changes.of(kind, sizes).items():
                node, key, index = places[position]  # type: ignore[misc]
                if node.site is not None:
                    new.setdefault((node.site, key), _values(plan, node, key))[index] = sizes[position] + growth  # type: ignore[operator]
        for (site, key), values in new.items():
            if isinstance(key, str):
                next(item for item in sites[site][1].attribute if item.name == key).ints[:] = values
            else:
                edits.set_inputs(model, [(*sites[site], key, torch.tensor(values))])
        _declare(model, affected - tensors.keys(), changes)

    source.write_edited(loaded.module, path, None, edit)


def _values(plan: Plan, node: Node, key: int | str) -> list[int]:
    """Empty where they are computed."""
    if isinstance(key, str):
        return list(node.attributes.get(key) or ())
    return plan.constants[node.input(key)].flatten().tolist() if node.input(key) in plan.constants else []


def _lists(plan: Plan, affected: set[str]) -> Iterator[tuple[Kind, list[_Place | None]]]:
    producers = plan.graph.producers()

    def places(node: Node, index: int, attribute: str) -> list[_Place | None]:
        key: int | str = attribute if attribute in node.attributes else index
        if values := _values(plan, node, key):
            return [(node, key, position) for position in range(len(values))]
        maker = producers.get(node.input(index))
        while maker and maker.op_type in ("Cast", "Identity"):
            maker = producers.get(maker.inputs[0])
        if maker and maker.op_type == "Concat":
            return [place for part in range(len(maker.inputs)) for place in places(maker, part, "")]
        return [None]

    for node in plan.graph.walk():
        if node.input(0) not in affected:
            continue
        if node.op_type in ("Reshape", "Expand", "Split"):
            kind: Kind = "parts" if node.op_type == "Split" else "shape"
            yield kind, places(node, 1, _ATTRIBUTES[kind])
        elif node.op_type == "Slice":
            pairs = zip(places(node, 1, "starts"), places(node, 2, "ends"), strict=False)
            yield from (("range", list(pair)) for pair in pairs)


def _declare(model: ModelProto, affected: set[str], changes: SizeChanges) -> None:
    """The shapes of inner values are optional, and runtimes infer them again."""
    for graph in protos.scopes(model):
        for value in graph.value_info:
            if value.name in affected:
                value.type.tensor_type.ClearField("shape")
    for output in (each for each in model.graph.output if each.name in affected):
        axes = output.type.tensor_type.shape.dim
        for position, growth in changes.of("shape", [axis.dim_value or None for axis in axes]).items():
            axes[position].dim_value += growth
