"""From a model's protos to a `Graph` and its stored tensors."""

from __future__ import annotations

import heapq
import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto
from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.file import external_data, protos, tensors
from jitkit_converters.onnx.file.protos import DamageError
from jitkit_converters.onnx.file.signature import fed_inputs, label_tables, spec_of
from jitkit_converters.onnx.ops.dtypes import DTYPES, type_name
from jitkit_converters.onnx.passes import acceptance, control, functions
from jitkit_converters.onnx.passes.graph import Graph, Node, Reference

MAX_NESTING = 32
MAX_NODES = 1_000_000
MAX_SPARSE_ELEMENTS = 2**28


@dataclass(frozen=True)
class Stored:
    """A tensor as the file has it."""

    tensor: Tensor
    data_type: int
    slot: int | None
    """Its position in `protos.slots`, or None if there is no place to save it to."""


@dataclass(frozen=True)
class _Scope:
    """What the names in one graph or function mean."""

    values: ChainMap[str, str]
    opsets: Mapping[str, int]
    declared: Mapping[str, onnx.ValueInfoProto] = field(default_factory=dict)
    arguments: Mapping[str, _Bound] = field(default_factory=dict)
    """The attributes of the node that called this function."""
    caller: Node | None = None
    wanted: Mapping[str, str] = field(default_factory=dict)
    """Names that are settled: the main graph's own, and those that a caller has for a function's outputs."""
    depth: int = 0


_Bound = tuple[AttributeProto, _Scope]


class Builder:
    """Reads one model. Afterwards `stored` holds its tensors, and `missing` all that cannot be run."""

    def __init__(self, model: ModelProto, path: Path) -> None:
        self.stored: dict[str, Stored] = {}
        self.missing: dict[str, str] = {}
        """Each unsupported thing, with the first node that uses it."""
        self.slots = protos.slots(model)
        self._model, self._path = model, path
        self._sites = protos.sites(model)  # Both lists keep their protos alive, and so their ids valid.
        self._slot_of = {id(slot): index for index, slot in enumerate(self.slots)}
        self._site_of = {id(node): index for index, (_, node) in enumerate(self._sites)}
        self._functions = {(protos.domain_of(item), item.name, item.overload): item for item in model.functions}
        self._stored_at: dict[int, str] = {}
        self._taken: Counter[str] = Counter()
        self._types = functions.Types()
        self._external_data = external_data.Reader(path)
        self._sparse_elements = 0
        self._sizes: dict[int, int] = {}
        self._labels = label_tables(model.graph)

    def build(self) -> Graph:
        opsets = protos.opsets(self._model)
        if opsets.get("", 1) > onnx.defs.onnx_opset_version():
            self.missing[f"opset {opsets['']} (the installed onnx knows up to {onnx.defs.onnx_opset_version()})"] = ""
        graph = self._model.graph
        if self._functions and self._expanded_size(graph.node, 0) > MAX_NODES:
            raise self._over_limit(f"its functions expand to more than {MAX_NODES:,} nodes")
        names = [
            *(item.name for item in (*graph.input, *graph.initializer)),
            *(n for x in graph.node for n in x.output),
        ]
        self._taken.update(set(names))  # The main graph keeps its names, whatever a subgraph calls its own values.
        return self._graph(graph, _Scope(ChainMap(), opsets), wanted={name: name for name in names})

    def tensor(self, slot: protos.Slot) -> Tensor:
        if isinstance(slot, TensorProto) and slot.data_type not in DTYPES:
            self.missing.setdefault(f"tensors of type {type_name(slot.data_type)}", "")
            return torch.empty(0)
        if isinstance(slot, TensorProto) and external_data.is_external(slot):
            return self._external_data.load(slot)
        return tensors.decode(slot)

    def _graph(
        self, proto: GraphProto, outer: _Scope, like: Sequence[str] = (), wanted: Mapping[str, str] | None = None
    ) -> Graph:
        declared = {value.name: value for value in (*proto.value_info, *proto.output, *proto.input)}
        scope = replace(outer, values=outer.values.new_child(), declared=declared, wanted=wanted or {})
        inputs = tuple(self._define(value.name, scope) for value in fed_inputs(proto))
        for name, other in zip(reversed(inputs), reversed(like), strict=False):
            self._types.note_like(name, other)
        for tensor in proto.initializer:
            if wanted and tensor.name in self._labels:  # Its readers get the strings as an attribute.
                self.stored[self._define(tensor.name, scope)] = Stored(torch.arange(0), TensorProto.INT64, None)
            else:
                self._store(tensor.name, tensor, scope)
        for sparse in proto.sparse_initializer:
            self._store(sparse.values.name, sparse, scope)
        nodes = self._nodes(proto.node, scope)
        outputs = tuple(self._lookup(value.name, scope, "the graph's outputs") for value in proto.output)
        return Graph(inputs, tuple(nodes), outputs, tuple(map(spec_of, proto.output)))

    def _nodes(self, listed: Sequence[NodeProto], scope: _Scope) -> list[Node]:
        self._check_depth(scope.depth)
        return [node for proto in _in_order(listed) for node in self._node(proto, scope)]

    def _node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        domain, bound = protos.domain_of(proto), _bind(proto, scope)
        if not f"{domain}{proto.op_type}".isprintable():
            raise DamageError(f"an operator has the name {proto.op_type!r} in the domain {domain!r}")
        label = f"{proto.op_type} node {proto.name or next(iter(proto.output), '')!r}"
        if scope.caller:
            label = f"{proto.op_type} in {scope.caller.label}"
        if (domain, proto.op_type) == ("", "Constant"):
            self._constant(proto, bound, scope, label)
            return []
        inputs = _trimmed([name and self._lookup(name, scope, label) for name in proto.input])
        outputs = _trimmed([name and self._define(name, scope) for name in proto.output])
        site = None if scope.caller else self._site_of[id(proto)]
        node = Node(proto.op_type, inputs, outputs, {}, label, domain, scope.opsets.get(domain, 1), site)
        if (local := self._functions.get((domain, proto.op_type, proto.overload))) and (domain or not node.operator):
            return self._expand(node, local, bound, scope)
        if not domain and proto.op_type in control.BODIES:
            return [self._control(node, bound)]
        return self._operator(node, bound, scope)

    def _operator(self, node: Node, bound: dict[str, _Bound], scope: _Scope) -> list[Node]:
        resolved = [_named(attribute, name) for name, (attribute, _) in bound.items()]
        problem = f"(opset {node.opset})"
        if operator := node.operator:
            attributes = {name: self._attribute(attribute) for name, (attribute, _) in bound.items()}
            if (objection := acceptance.objection(operator, len(node.inputs), attributes)) is None:
                for name in attributes.keys() & operator.learned:
                    weight = f"{node.outputs[0] if node.site is None else self._name_of(node)}.{name}"
                    attributes[name] = Reference(self._store(weight, bound[name][0], scope))
                if node.op_type == "ArrayFeatureExtractor" and node.inputs[0] in self._labels:
                    attributes["labels"] = self._labels[node.inputs[0]]
                self._types.note(node, resolved)
                return [replace(node, attributes=attributes)]
            problem = objection
        if body := functions.specified_body(node, resolved, self._types):
            return self._expand(node, body, bound, scope)
        self.missing.setdefault(f"{node.domain}{'.' if node.domain else ''}{node.op_type} {problem}", node.label)
        return []

    def _expand(self, node: Node, body: FunctionProto, bound: dict[str, _Bound], outer: _Scope) -> list[Node]:
        if len(node.inputs) > len(body.input) or len(node.outputs) > len(body.output):
            raise DamageError(f"{node.label} has more inputs or outputs than its function")
        values = {name: node.input(index) for index, name in enumerate(body.input)}
        wanted = {inner: name for inner, name in zip(body.output, node.outputs, strict=False) if name}
        opsets = {**outer.opsets, **protos.opsets(body)}
        defaults = {item.name: (item, outer) for item in body.attribute_proto}
        scope = _Scope(ChainMap(values), opsets, {}, defaults | bound, outer.caller or node, wanted, outer.depth + 1)
        nodes = self._nodes(body.node, scope)
        for inner, name in zip(body.output, node.outputs, strict=False):
            if name and (made := self._lookup(inner, scope, node.label)) != name:
                nodes.append(Node("Identity", (made,), (name,), label=node.label, opset=opsets.get("", 1)))
                self._types.note_like(name, made)
        return nodes

    def _control(self, node: Node, bound: dict[str, _Bound]) -> Node:
        bodies, attributes = {}, {}
        for name, (attribute, scope) in bound.items():
            if attribute.HasField("g"):
                bodies[name] = self._graph(attribute.g, replace(scope, depth=scope.depth + 1), node.inputs)
            else:
                attributes[name] = protos.attribute_value(attribute)
        node = control.checked(replace(node, attributes=attributes, bodies=bodies))
        for inner, outer in control.results_of(node):
            self._types.note_like(outer, inner)
        return node

    def _constant(self, proto: NodeProto, bound: dict[str, _Bound], scope: _Scope, label: str) -> None:
        if len(bound) != 1 or len(proto.output) != 1:
            raise DamageError(f"{label} does not hold exactly one value")
        ((name, (attribute, _)),) = bound.items()
        value = protos.attribute_value(attribute)
        if name in ("value_int", "value_ints"):
            value = onnx.numpy_helper.from_array(torch.tensor(value, dtype=torch.int64).numpy())
        elif name in ("value_float", "value_floats"):
            value = attribute if value != [] else TensorProto(dims=[0], data_type=TensorProto.FLOAT)
        elif not isinstance(value, TensorProto | SparseTensorProto):
            value = TensorProto(data_type=TensorProto.STRING)
        self._store(proto.output[0], value, scope)

    def _store(self, name: str, source: protos.Slot | SparseTensorProto, scope: _Scope) -> str:
        slot = self._slot_of.get(id(source))
        if slot in self._stored_at:  # A constant in a function is one tensor, however often that is called.
            scope.values[name] = self._stored_at[slot]
            return self._stored_at[slot]
        if isinstance(source, SparseTensorProto):
            self._sparse_elements += abs(math.prod(source.dims))
            if self._sparse_elements > MAX_SPARSE_ELEMENTS:
                raise self._over_limit(f"its sparse tensors have more than {MAX_SPARSE_ELEMENTS:,} elements")
            tensor = tensors.densify(self.tensor(source.values), self.tensor(source.indices), list(source.dims))
            data_type = source.values.data_type
        else:
            tensor = self.tensor(source)
            data_type = source.data_type if isinstance(source, TensorProto) else TensorProto.FLOAT
        unique = self._define(name, replace(scope, wanted={}) if scope.caller else scope)
        self.stored[unique] = Stored(tensor, data_type, slot)
        self._types.declare_tensor(unique, data_type, tensor.shape)
        if slot is not None:
            self._stored_at[slot] = unique
        return unique

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = protos.attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self.tensor(value)
        items = value if isinstance(value, list) else [value]
        # No operator takes graphs or types as values; their text lets it decide, and keeps no proto alive.
        return value if all(isinstance(item, int | float | str) for item in items) else str(value)

    def _name_of(self, node: Node) -> str:
        assert node.site is not None
        return self._sites[node.site][1].name or node.op_type

    def _define(self, name: str, scope: _Scope) -> str:
        """Give a new value the file's name for it, with a number if another graph has taken that."""
        if not name or not isinstance(name, str):
            raise DamageError(f"a value has the name {name!r}")
        if name in scope.values.maps[0]:
            raise DamageError(f"two values are named {name!r}")
        if (unique := scope.wanted.get(name)) is None:
            unique = stem = f"{next(filter(None, scope.caller.outputs), '')}/{name}" if scope.caller else name
            while unique in self._taken:
                self._taken[stem] += 1
                unique = f"{stem}@{self._taken[stem]}"
            self._taken[unique] = 1
        scope.values[name] = unique
        self._types.declare(unique, scope.declared.get(name))
        return unique

    def _lookup(self, name: str, scope: _Scope, reader: str) -> str:
        if (found := scope.values.get(name)) is None:
            raise DamageError(f"nothing in it makes the value {name!r} for {reader}")
        return found

    def _expanded_size(self, listed: Sequence[NodeProto], depth: int) -> int:
        """How many nodes these become, counted without making them."""
        self._check_depth(depth)
        size = len(listed)
        for node in listed:
            size += sum(self._expanded_size(item.g.node, depth + 1) for item in node.attribute if item.HasField("g"))
            if local := self._functions.get((protos.domain_of(node), node.op_type, node.overload)):
                if id(local) not in self._sizes:
                    self._sizes[id(local)] = self._expanded_size(local.node, depth + 1)
                size += self._sizes[id(local)]
        return size

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise self._over_limit(f"its graphs and functions nest more than {MAX_NESTING} deep")

    def _over_limit(self, cause: str) -> JitkitError:
        return JitkitError(f"{self._path} is over one of jitkit's limits: {cause}.\nExport the model again.")


def _bind(proto: NodeProto, scope: _Scope) -> dict[str, _Bound]:
    """A node's attributes, with those that refer to the calling node's put in."""
    bound = {}
    for attribute in proto.attribute:
        if attribute.ref_attr_name:
            if attribute.ref_attr_name in scope.arguments:
                bound[attribute.name] = scope.arguments[attribute.ref_attr_name]
        elif attribute.name != "consumed_inputs":  # A hint for Caffe2's allocator, with no effect on results.
            bound[attribute.name] = (attribute, scope)
    return bound


def _named(attribute: AttributeProto, name: str) -> AttributeProto:
    if attribute.name == name:
        return attribute
    renamed = AttributeProto.FromString(attribute.SerializeToString())
    renamed.name = name
    return renamed


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _in_order(listed: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes in the file's order, except that each comes after those it reads; runtimes accept any order."""
    nodes = list(listed)
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{maker[name] for name in _names_read(node) if name in maker} for node in nodes]
    followers = defaultdict(list)
    for index, needed in enumerate(needs):
        for other in needed:
            followers[other].append(index)
    ready, order = [index for index, needed in enumerate(needs) if not needed], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for follower in followers[index]:
            needs[follower].remove(index)
            if not needs[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(nodes):
        stuck = next(node for node, needed in zip(nodes, needs, strict=True) if needed)
        raise DamageError(f"its nodes form a cycle, which {stuck.op_type} node {stuck.name!r} depends on")
    return [nodes[index] for index in order]


def _names_read(node: NodeProto) -> set[str]:
    names = set(node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        names |= {value.name for value in body.output}.union(*map(_names_read, body.node)) - own
    return names
