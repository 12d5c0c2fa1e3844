"""The few changes to a model's protos that go beyond its weights."""

from collections import Counter
from collections.abc import Iterable

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto
from torch import Tensor

from jitkit_converters.onnx.file import external_data, protos
from jitkit_converters.onnx.ops.dtypes import to_numpy

Scope = GraphProto | FunctionProto

_FIRST_IR_WITHOUT_WEIGHT_INPUTS = 4


def set_metadata(model: ModelProto, key: str, value: str) -> None:
    entry = next((entry for entry in model.metadata_props if entry.key == key), None) or model.metadata_props.add()
    entry.key, entry.value = key, value


class Names:
    """Makes up names that no value of a model has."""

    def __init__(self, model: ModelProto) -> None:
        self._taken = {name for _, node in protos.sites(model) for name in (*node.input, *node.output)}
        self._taken |= {value.name for value in (*model.graph.input, *model.graph.initializer)}
        self._counts: Counter[str] = Counter()

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def add_initializer(model: ModelProto, graph: Scope, name: str, value: Tensor) -> None:
    tensor = onnx.numpy_helper.from_array(to_numpy(value), name)
    if isinstance(graph, GraphProto) and model.ir_version >= _FIRST_IR_WITHOUT_WEIGHT_INPUTS:
        graph.initializer.append(tensor)
    else:
        model.graph.initializer.append(tensor)
        if model.ir_version < _FIRST_IR_WITHOUT_WEIGHT_INPUTS:
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))


def store_in_place_of(model: ModelProto, replaced: Iterable[tuple[Scope, NodeProto, Tensor]]) -> None:
    """Replace each node by a stored tensor that has the name of its output."""
    gone = []
    for graph, node, value in replaced:
        if model.ir_version < _FIRST_IR_WITHOUT_WEIGHT_INPUTS:  # An initializer would need a new input.
            tensor = onnx.numpy_helper.from_array(to_numpy(value))
            node.CopyFrom(onnx.helper.make_node("Constant", [], list(node.output), node.name, value=tensor))
        else:
            add_initializer(model, graph, node.output[0], value)
            gone.append(node)
    identities = set(map(id, gone))
    for graph in list(protos.scopes(model)):
        for index in reversed([index for index, node in enumerate(graph.node) if id(node) in identities]):
            del graph.node[index]


def set_inputs(model: ModelProto, changes: Iterable[tuple[Scope, NodeProto, int, Tensor]]) -> None:
    """Feed each node a constant at an index: the old one with new values if no other node reads that."""
    if not (changes := list(changes)):
        return
    names, reads = Names(model), Counter(name for _, node in protos.sites(model) for name in node.input)
    for graph, node, index, value in changes:
        if index >= len(node.input):  # Before opset 5, Reshape's shape is an attribute.
            next(item for item in node.attribute if item.name == "shape").ints[:] = value.tolist()
            continue
        name = node.input[index]
        reads[name] -= 1
        if not reads[name] and (stored := _stored(graph, name)) and list(stored.dims) == list(value.shape):
            stored.CopyFrom(onnx.numpy_helper.from_array(to_numpy(value), stored.name))
        else:
            node.input[index] = names.new(name)
            add_initializer(model, graph, node.input[index], value)


def _stored(graph: Scope, name: str) -> TensorProto | None:
    constants = [node for node in graph.node if node.op_type == "Constant" and name in node.output]
    found = [item.t for node in constants for item in node.attribute if item.HasField("t")]
    found.extend(tensor for tensor in getattr(graph, "initializer", ()) if tensor.name == name)
    return found[0] if found and not external_data.is_external(found[0]) else None
