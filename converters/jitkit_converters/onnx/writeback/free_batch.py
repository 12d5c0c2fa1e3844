"""Rewriting a file that is fixed at one batch size so that it takes any, with its nodes and names kept."""

from pathlib import Path

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto

from jitkit_converters.errors import UnsupportedError
from jitkit_converters.onnx.file import protos
from jitkit_converters.onnx.file.signature import fed_inputs
from jitkit_converters.onnx.passes import batch_literals
from jitkit_converters.onnx.passes.graph import Node
from jitkit_converters.onnx.passes.plan import Plan
from jitkit_converters.onnx.writeback import edits
from jitkit_converters.onnx.writeback.source_file import OnnxSourceFile
from jitkit_converters.protocol import Finding, Loaded

_AXIS = "batch"
_FIRST_BROADCASTING_OPSET = 7


def write_free_batch(loaded: Loaded, path: Path, metadata: str | None) -> list[Finding]:
    """As `SourceFile.write`, with a free batch axis. The rewrite is a guess: check the file at other batch sizes."""
    source_file = loaded.source_file
    assert isinstance(source_file, OnnxSourceFile)
    plan, batch = source_file.program.plan, loaded.fixed_batch
    if batch is None:
        return source_file.write(loaded.module, path, metadata)
    return source_file.write_edited(
        loaded.module, path, metadata, lambda model, sites: _Rewrite(model, sites, plan, batch).apply()
    )


class _Rewrite:
    def __init__(self, model: ModelProto, sites: list[protos.Site], plan: Plan, batch: int) -> None:
        self._model, self._sites, self._plan, self._batch = model, sites, plan, batch
        self._finder = batch_literals.Finder(plan.graph, plan.constants, batch)
        self._producers, self._names = plan.graph.producers(), edits.Names(model)
        self._before: dict[int, list[NodeProto]] = {}
        self._constants: list[tuple[edits.Scope, NodeProto, int, torch.Tensor]] = []
        self._done: set[tuple[int | None, int]] = set()

    def apply(self) -> None:
        for node in self._plan.graph.walk():
            for literal in self._finder.literals(node):
                self._free(node, literal)
        edits.set_inputs(self._model, self._constants)
        for graph in list(protos.scopes(self._model)):
            for index, proto in reversed(list(enumerate(graph.node))):
                for added in reversed(self._before.get(id(proto), [])):
                    graph.node.insert(index, added)
            stored = {tensor.name for tensor in getattr(graph, "initializer", ())}
            for index in reversed([i for i, value in enumerate(graph.value_info) if value.name not in stored]):
                del graph.value_info[index]
        self._declare(self._model.graph)

    def _free(self, node: Node, literal: batch_literals.Literal) -> None:
        if not literal.is_shape:
            rows = self._add(node, "Tile", self._constant([0]), self._batch_size(node))
            proto = self._site(node)[1]
            proto.input[literal.index] = self._add(node, "Gather", proto.input[literal.index], rows, axis=literal.axis)
        elif (shape := self._finder.shape(node)) is None:
            joined = self._producers[node.inputs[literal.index]]
            self._compute(joined, 0, self._plan.constants[joined.inputs[0]].tolist(), 0)
        elif node.op_type == "Reshape" and (-1 not in shape or node.opset < _FIRST_BROADCASTING_OPSET):
            shape = [*shape[: literal.axis], 0 if -1 in shape else -1, *shape[literal.axis + 1 :]]
            self._constants.append((*self._site(node), literal.index, torch.tensor(shape)))
        else:
            self._compute(node, literal.index, shape, literal.axis)

    def _compute(self, node: Node, index: int, shape: list[int], axis: int) -> None:
        """Feed a node `shape` with its entry `axis` scaled to the running batch."""
        if (node.site, index) in self._done:
            return
        self._done.add((node.site, index))
        per_sample = [size // self._batch if place == axis else 0 for place, size in enumerate(shape)]
        others = [0 if place == axis else size for place, size in enumerate(shape)]
        scaled = self._add(node, "Mul", self._constant(per_sample), self._batch_size(node))
        self._site(node)[1].input[index] = self._add(node, "Add", scaled, self._constant(others))

    def _batch_size(self, node: Node) -> str:
        source = next(spec.name for spec in self._plan.signature.inputs if spec.shape)
        return self._add(node, "Gather", self._add(node, "Shape", source), self._constant([0]))

    def _constant(self, values: list[int]) -> str:
        name = self._names.new("batch_constant")
        edits.add_initializer(self._model, self._model.graph, name, torch.tensor(values))
        return name

    def _add(self, before: Node, op_type: str, *inputs: str, **attributes: int) -> str:
        if before.opset < _FIRST_BROADCASTING_OPSET:
            raise UnsupportedError(f"The batch of {before.label} cannot be freed in opset {before.opset}.")
        name = self._names.new(f"batch_{op_type.lower()}")
        added = onnx.helper.make_node(op_type, inputs, [name], name, None, None, None, **attributes)
        self._before.setdefault(id(self._site(before)[1]), []).append(added)
        return name

    def _site(self, node: Node) -> protos.Site:
        if node.site is None:
            raise UnsupportedError(f"The batch of {node.label} cannot be freed, as it lies inside a function.")
        return self._sites[node.site]

    def _declare(self, graph: GraphProto) -> None:
        for values, places in ((fed_inputs(graph), 1), (graph.output, 2)):
            for value in values:
                axes = [axis for axis in value.type.tensor_type.shape.dim[:places] if axis.dim_value == self._batch]
                if axes:
                    axes[0].dim_param = _AXIS
