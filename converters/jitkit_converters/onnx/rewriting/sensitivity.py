"""Which layers suffer from a smaller dtype: each is rounded alone, and the change of the outputs is measured."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime import GraphOptimizationLevel
from torch import Tensor

from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.onnx.rewriting.calibration import Feed, Ranges, open_session, ranges_of
from jitkit_converters.onnx.rewriting.int8 import ACTIVATIONS, CALIBRATED, WEIGHT_LIMIT, prepared
from jitkit_converters.onnx.rewriting.layers import CONVOLUTIONS, matching, named, weight_of

_COMPARED_BATCHES = 2


def sensitivities(
    model: ir.Model, dtype: str, feeds: Sequence[Feed], keep_float: Sequence[str], scratch: Path
) -> dict[str, float]:
    """For each layer, the squared error that it causes in the outputs, relative to their own squares."""
    model = prepared(model, scratch) if dtype == "int8" else named(model)
    kept, path = matching(model, keep_float), scratch / "probe.onnx"
    layers = [node for node in model.graph if weight_of(node) and node.op_type in CALIBRATED and node not in kept]
    editing.save(model, path)
    probe = _Probe(model, ranges_of(path, feeds, [*CALIBRATED, *ACTIVATIONS]) if dtype == "int8" else None)
    for number, layer in enumerate(layers):
        probe.add_switch(layer, number)
    editing.save(model, path)
    session = open_session(path, GraphOptimizationLevel.ORT_DISABLE_ALL)

    def outputs(number: int) -> list[np.ndarray]:
        switch = {str(probe.switch.name): np.array(number)}
        results = [each for feed in feeds[:_COMPARED_BATCHES] for each in session.run(None, feed | switch)]
        return [each for each in results if isinstance(each, np.ndarray) and each.dtype.kind == "f"]

    exact = outputs(-1)
    return {str(layer.name): sum(map(_error, outputs(number), exact)) for number, layer in enumerate(layers)}


def _error(actual: np.ndarray, exact: np.ndarray) -> float:
    if actual.shape != exact.shape:
        return 1.0
    return float(np.nan_to_num(np.square(actual - exact).sum() / max(np.square(exact).sum(), 1e-30), nan=1e6))


class _Probe(editing.Editor):
    """One graph for all layers, with an input that says which of them rounds."""

    def __init__(self, model: ir.Model, ranges: Ranges | None) -> None:
        """Without `ranges`, values are rounded to float16."""
        super().__init__(model)
        self._ranges = ranges
        self.switch = ir.Value(
            name=self.name("rounded_layer"), type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([])
        )
        model.graph.inputs.append(self.switch)

    def add_switch(self, layer: ir.Node, number: int) -> None:
        self.anchor, weight, result = layer, weight_of(layer), layer.outputs[0]
        is_on = self.op("Equal", self.switch, self.constant(number))
        for index, value in enumerate(layer.inputs[:2]):
            if value is not None and (value is weight or layer.op_type != "Gather"):
                stored = editing.stored(value) if value is weight else None
                rounded = self._rounded(value) if stored is None else self.constant(self._weight(layer, stored))
                layer.replace_input_with(index, self.op("Where", is_on, rounded, value))
        if layer.op_type in CONVOLUTIONS or self._ranges is None:
            if len(readers := result.consumers()) == 1 and readers[0].op_type in ACTIVATIONS:
                result = readers[0].outputs[0]
            uses = result.uses()
            switched = self.op("Where", is_on, self._rounded(result), result)
            for node, index in uses:
                node.replace_input_with(index, switched)
            if result.is_graph_output():
                switched.type = result.type
                self.model.graph.outputs[self.model.graph.outputs.index(result)] = switched
            if self._ranges is not None and result.name in self._ranges:
                self._ranges[str(switched.name)] = self._ranges[result.name]

    def _rounded(self, value: ir.Value) -> ir.Value:
        if self._ranges is None:
            return self.op("Cast", self.op("Cast", value, to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT)
        if value.name not in self._ranges:
            return value
        low, high = min(self._ranges[value.name][0], 0), max(self._ranges[value.name][1], 0)
        step = (high - low) / 255 or 1
        grid = self.constant(step, dtype=np.float32), self.constant(round(-low / step), dtype=np.uint8)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", value, *grid), *grid)

    def _weight(self, layer: ir.Node, weight: Tensor) -> Tensor:
        if self._ranges is None:
            return weight.half().float()
        by_row = layer.op_type == "Conv" or bool(layer.attributes.get_int("transB"))
        channels = None if layer.op_type == "Gather" else 0 if by_row else 1 if weight.ndim != 3 else 2
        others = [axis for axis in range(weight.ndim) if axis != channels]
        step = weight.abs().amax(others, keepdim=True).clamp(min=1e-30) / WEIGHT_LIMIT
        return (weight / step).round() * step
