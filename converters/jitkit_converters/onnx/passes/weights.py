"""Which stored tensors are weights. A file does not say, so it follows from how each is used."""

import enum
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from jitkit_converters.learned.places import fixed_tensors
from jitkit_converters.onnx.passes import control, quantized
from jitkit_converters.onnx.passes.dataflow import steps_of
from jitkit_converters.onnx.passes.graph import INITIAL_STATES, VIEWS, Graph, Node, Reference


class Use(enum.Flag):
    NONE = 0
    WEIGHT = enum.auto()
    """An input that its operator declares a weight."""
    LOOKED_UP = enum.auto()
    """A table that the input selects rows from."""
    BIAS = enum.auto()
    """Added to the result of a layer."""
    ADDED = enum.auto()
    MULTIPLIED = enum.auto()
    JOINED = enum.auto()
    """Concatenated with activations, as a class token is."""
    STAND_IN = enum.auto()
    """In the place of activations, as a mask token or the first state of a loop is."""
    STATISTIC = enum.auto()
    SETTING = enum.auto()
    """A shape, a scale or the like, which must not change whatever else it is used for."""


_PASSES_ON = VIEWS | {"Cast", "CastLike", "Split", "Gather", "QuantizeLinear", "DequantizeLinear"}
_DERIVES = {"Add", "Sub", "Mul", "Sum", "Neg", "Exp", "Tanh", "Sigmoid", "Softmax", "Softplus", "Relu", "Abs", "Clip"}
_DERIVES |= {"Div", "Pad", "Resize", "GatherND", "GatherElements", "LpNormalization", "ReduceMean", "ReduceSum"}
_DERIVES |= {f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group", "RMS", "MeanVariance")}
_DERIVES |= {"Gelu", "LeakyRelu", "Elu"}
_ARITHMETIC = {"Add": Use.ADDED, "Sum": Use.ADDED, "Sub": Use.ADDED, "Mul": Use.MULTIPLIED, "Concat": Use.JOINED}
_ARITHMETIC |= {"QLinearAdd": Use.ADDED, "QLinearMul": Use.MULTIPLIED}
_PREPROCESSES = VIEWS | {"Cast", "Add", "Sub", "Mul", "Div", "Resize", "Gather", "Split", "Concat", "Pad"}
_LAYERS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_LEARNED_NAME = re.compile(r"(weight|bias|gamma|beta|logit_scale)(:0)?$")
_MASKED = -50
_CHANNELS = 4


@dataclass(frozen=True)
class Alias:
    """An Identity node by which an exporter merged two tensors that happened to be equal."""

    site: int
    source: str
    fill: float


@dataclass(frozen=True)
class Roles:
    weights: frozenset[str]
    statistics: frozenset[str]
    aliases: Mapping[str, Alias]
    qparams: Mapping[str, quantized.QuantParams]
    shared: tuple[str, ...]
    """Weights that several nodes read."""
    packed: tuple[str, ...]
    """Weights in a type that cannot be trained."""
    fixed: Mapping[str, str]
    """Those of `weights` that do not look learned after all, each with what it seems to be."""
    left_out: tuple[str, ...]
    """The floats that are neither weights nor settings, such as grids, masks and the mean of the input."""


def roles_of(graph: Graph, tensors: Mapping[str, Tensor], takes_images: bool) -> Roles:
    analysis = _Analysis(graph, tensors, takes_images)
    aliases, uses = analysis.aliases, analysis.uses
    candidates = {**tensors, **{name: tensors[alias.source] for name, alias in aliases.items()}}
    is_quantized = any(quantized.operands(node) for node in graph.walk())
    carried = quantized.carried(graph)
    finder = quantized.QuantParamsFinder(graph, tensors)
    weights, statistics, qparams, packed = [], [], {}, []
    for name, tensor in candidates.items():
        if uses[name] == Use.STATISTIC and _is_float(tensor) and analysis.readers[name] == 1:
            statistics.append(name)
        elif _is_float(tensor):
            if _is_weight(name, tensor, uses[name]):
                weights.append(name)
        elif (
            uses[name]
            and tensor.dtype in quantized.INTEGERS
            and name in carried
            and (is_quantized or tensor.itemsize == 1)
        ):
            found = finder.of(name)
            if _is_weight(name, found.to_floats(tensor), uses[name]):
                weights.append(name)
                qparams[name] = found
        elif uses[name] & (Use.WEIGHT | Use.LOOKED_UP) and tensor.itemsize == 1 and tensor.dtype != torch.bool:
            packed.append(name)
    varying = graph.varying()
    read = {name for node in graph.walk() if not quantized.operands(node) for name in node.inputs}.difference(weights)
    loose = [name for name in tensors if name in read and not uses[name] & (Use.SETTING | Use.STATISTIC)]
    left_out = [
        name for name in loose if _is_float(tensors[name]) and tensors[name].numel() > 1 and tensors[name].any()
    ]
    values = {
        name: qparams[name].to_floats(candidates[name]) if name in qparams else candidates[name] for name in weights
    }
    fixed = fixed_tensors(list(steps_of(graph, varying)), graph.inputs, varying, values)
    shared = tuple(name for name in weights if analysis.readers[name] > 1 and name not in fixed)
    return Roles(
        frozenset(weights), frozenset(statistics), aliases, qparams, shared, tuple(packed), fixed, tuple(left_out)
    )


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _is_weight(name: str, tensor: Tensor, use: Use) -> bool:
    if not use or use & (Use.SETTING | Use.STATISTIC) or not tensor.numel():
        return False
    if Use.STAND_IN in use:
        return _looks_learned(name, tensor) or _is_weight(name, tensor, use & ~Use.STAND_IN)
    # A lone number at a weight's input is a filler, such as the zero that stands for an absent bias.
    if (Use.WEIGHT in use and tensor.ndim > 0) or _LEARNED_NAME.search(name):
        return True
    if Use.LOOKED_UP in use:
        return not _is_sinusoidal(tensor)
    if tensor.numel() == 1:
        return Use.BIAS in use and tensor.ndim > 0
    return not (_is_mask(tensor.float(), use) or _is_sinusoidal(tensor) or _is_coordinates(tensor))


def _looks_learned(name: str, values: Tensor) -> bool:
    """Most stand-ins are fillers: zeros, a penalty, positions. Only a name or irregular values tell otherwise."""
    if values.numel() == 1 or not values.isfinite().all():
        return False
    irregular = len(values.unique()) > 2 and not torch.equal((2 * values).round(), 2 * values)
    return "token" in name or (irregular and not _is_sinusoidal(values))


def _is_mask(values: Tensor, use: Use) -> bool:
    low, high = values.aminmax()
    if not (low.isfinite() and high.isfinite()):
        return True
    if not ((values == low) | (values == high)).all():
        return False
    if low == 0 and high == 1:
        return Use.MULTIPLIED in use or values.squeeze().ndim > 1
    if Use.MULTIPLIED in use:
        return False
    if Use.ADDED in use and Use.BIAS not in use and values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1:
        return bool(high == 0)  # Attention's mask, also where it hides nothing.
    return bool(low <= _MASKED and high <= 0)


def _is_sinusoidal(values: Tensor) -> bool:
    """Whether the rows are the sines or cosines of positions 0, 1 and so on, at frequencies from 1 down."""
    rows = values.squeeze()
    if rows.ndim != 2 or not ((rows[0] == 0) | (rows[0] == 1)).all():
        return False
    return abs(rows[1, 0].item() - (math.cos(1) if rows[0, 0] else math.sin(1))) < 1e-3 and bool(rows.abs().max() <= 1)


def _is_coordinates(values: Tensor) -> bool:
    """Whether the values are a grid of cells or their centres, as detectors add to their boxes."""
    is_large = values.ndim > 2 and values.numel() >= 32 and values.max() - values.min() > 1
    return bool(is_large and torch.equal((2 * values).round(), 2 * values))


class _Analysis:
    """Carries each use of a value back to the tensors that the value is made of."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor], takes_images: bool) -> None:
        self.uses: defaultdict[str, Use] = defaultdict(lambda: Use.NONE)
        self.readers: defaultdict[str, int] = defaultdict(int)
        self.aliases: dict[str, Alias] = {}
        self._tensors, self._takes_images = tensors, takes_images
        self._varying, self._producers, self._consumers = graph.varying(), graph.producers(), graph.consumers()
        self._raw = set(graph.inputs)
        self._sources = {name: name for name in tensors}
        nodes = list(graph.walk())
        for node in nodes:
            self._look_forward(node)
        for node in reversed(nodes):
            if not self._splits_off(node):
                for name, use in self._uses_by(node):
                    self.uses[name] |= use
                    self.readers[name] += self.readers[node.outputs[0]] if node.op_type == "Identity" else bool(use)

    def _look_forward(self, node: Node) -> None:
        if node.op_type == "Identity" and node.outputs and node.inputs[0] in self._sources:
            self._sources[node.outputs[0]] = self._sources[node.inputs[0]]
        varying = self._varying.intersection(node.inputs)
        arithmetic_of_two = len(varying) > 1 and node.op_type != "Concat"
        lookup = node.op_type == "Gather" and node.inputs[0] not in varying
        if node.op_type in _PREPROCESSES and varying and varying <= self._raw and not (arithmetic_of_two or lookup):
            self._raw.update(node.outputs)

    def _splits_off(self, node: Node) -> bool:
        if node.op_type != "Identity" or node.site is None or not node.outputs:
            return False
        name = node.outputs[0]
        source = self._sources.get(name)
        if source is None or len(self._consumers[node.inputs[0]]) < 2:
            return False
        tensor, use = self._tensors[source], self.uses[name]
        if not _is_float(tensor) or not (use == Use.STATISTIC or _is_weight(name, tensor, use)):
            return False
        if not tensor.numel() or tensor.min() != tensor.max():
            return False
        self.aliases[name] = Alias(node.site, source, tensor.max().item())
        return True

    def _uses_by(self, node: Node) -> Iterator[tuple[str, Use]]:
        if node.op_type == "If":
            yield from ((inner, self.uses[outer]) for inner, outer in control.results_of(node))
        for outer, inner, changes in control.inputs_of(node):
            if outer not in self._varying:
                use = self._use_in_body(inner)
                yield outer, Use.STAND_IN | (use & Use.SETTING) if changes else use
        for value in node.attributes.values():
            if isinstance(value, Reference):
                yield value.name, Use.WEIGHT
        for index, name in enumerate(node.inputs):
            if name and name not in self._varying:
                yield name, self._use_at(node, index)

    def _use_in_body(self, name: str) -> Use:
        """The use that a body makes of one of its inputs."""
        use, waiting = Use.NONE, [name]
        while waiting:
            for node in self._consumers[value := waiting.pop()]:
                if node.op_type in _PASSES_ON and node.inputs[0] == value:
                    waiting += node.outputs
                else:
                    use |= self._use_at(node, node.inputs.index(value))
        return use

    def _use_at(self, node: Node, index: int) -> Use:
        if (operator := node.operator) is None or not node.outputs:
            return Use.NONE
        later = Use.NONE
        for output in node.outputs:
            later |= self.uses[output]
        constant = self._varying.isdisjoint(node.outputs)
        operands = quantized.operands(node)
        if index in operator.static or (node.op_type.endswith("uantizeLinear") and index > 0):
            return Use.SETTING
        if node.op_type == "Mul" and self._is_scaled_in_quantization(node.inputs[1 - index]):
            return Use.SETTING
        if index in operator.statistics:
            return Use.STATISTIC
        if constant and (node.op_type == "Concat" or (index == 0 and node.op_type in _PASSES_ON)):
            return later
        if node.op_type == "Gather" and index == 0:
            return Use.LOOKED_UP
        if index in operator.weights or (index in operands and operands[index].is_weight):
            return Use.WEIGHT | (later & Use.SETTING if constant else Use.NONE)
        if constant:
            return self._derived_use(node, index, later & ~Use.STAND_IN)
        if index in INITIAL_STATES.get(node.op_type, ()) or self._replaces_activations(node, index):
            return Use.STAND_IN
        return self._arithmetic_use(node, index) if not operands or index in operands else Use.NONE

    def _replaces_activations(self, node: Node, index: int) -> bool:
        if node.op_type != "Where" or index == 0:
            return False
        other = node.input(3 - index)
        return other in self._varying and other not in self._raw  # Filling gaps in the input is preprocessing.

    def _derived_use(self, node: Node, index: int, later: Use) -> Use:
        """The use of a tensor that a constant is computed from, as in weight standardization or pruning."""
        if node.op_type not in _DERIVES or (index > 0 and node.op_type not in _ARITHMETIC):
            return Use.NONE
        if not later or later & (Use.SETTING | Use.STATISTIC):
            return later & Use.SETTING
        return _ARITHMETIC.get(node.op_type, Use.MULTIPLIED if Use.MULTIPLIED in later else Use.ADDED)

    def _arithmetic_use(self, node: Node, index: int) -> Use:
        use, name = _ARITHMETIC.get(node.op_type, Use.NONE), node.inputs[index]
        other = next((value for value in node.inputs if value in self._varying), None)
        tensor = self._tensors.get(name)
        if not use or other is None:
            return Use.NONE
        if use == Use.JOINED:
            is_padding = tensor is not None and _is_float(tensor) and "token" not in name and not tensor.any()
            return Use.NONE if is_padding else use
        if other in self._raw:  # The normalization of the input is no part of what is learned.
            per_channel = self._takes_images and tensor is not None and tensor.numel() <= _CHANNELS
            if node.op_type == "Sub" or (per_channel and not _LEARNED_NAME.search(name)):
                return Use.NONE
        if node.op_type == "Sub" and any(after.op_type in ("Div", "Mul") for after in self._consumers[node.outputs[0]]):
            return Use.NONE  # The mean of a BatchNorm that is written out.
        return use | Use.BIAS if use == Use.ADDED and self._is_layer(self._producers.get(other)) else use

    def _is_scaled_in_quantization(self, value: str) -> bool:
        """Whether a factor of this value is a weight's scale: it is the input's scale, or the weight as floats."""
        node = self._producers.get(value)
        if node and node.op_type == "Cast" and (stored := self._tensors.get(node.inputs[0])) is not None:
            return stored.dtype in (torch.int8, torch.uint8) and stored.ndim > 1
        return node is not None and node.op_type == "DynamicQuantizeLinear"

    def _is_layer(self, node: Node | None) -> bool:
        return node is not None and node.op_type in _LAYERS and not self._varying.issuperset(node.inputs)
