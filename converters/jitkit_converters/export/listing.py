"""A capture as one graph for both modes, without the exporter's bookkeeping. See `nodes` for its form."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg

from jitkit_converters import torch_compat
from jitkit_converters.export import modes, nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.names import identifiers, unused
from jitkit_converters.export.program import Capture, export
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import OpOverload, tree_flatten_with_path, tree_leaves
from jitkit_converters.weights import tensors_of

aten = torch.ops.aten


@dataclass(frozen=True)
class Listing:
    graph: Graph
    state: dict[str, Tensor]
    """The module's state dict, with its parameters as such."""
    constants: dict[str, Tensor]
    """The other tensors that the graph reads."""
    findings: tuple[Finding, ...]


def listing(capture: Capture) -> Listing:
    state = tensors_of(capture.module)
    constants: dict[str, Tensor] = {}
    graph = _Copier(capture, state, constants).copy(capture.program)
    findings: list[Finding] = []
    try:
        if capture.forward is None:
            in_training = export(capture.module, capture.example, training=True)
            graph, findings = modes.merge(graph, _Copier(capture, state, constants).copy(in_training))
    except CaptureError as error:
        modes.follow_flags(graph)
        message = f"At most dropout and BatchNorm follow train() in the new file, because in training mode {error}"
        findings.append(Finding("training_code_lost", message))
    nodes.remove_unused(graph)
    used = {node.target for node in graph.find_nodes(op="get_attr")}
    return Listing(graph, state, {name: each for name, each in constants.items() if name in used}, tuple(findings))


class _Copier:
    """Copies an exported program into a listing's form."""

    def __init__(self, capture: Capture, state: dict[str, Tensor], constants: dict[str, Tensor]) -> None:
        self._example, self._required = capture.example, capture.required
        self._modules = {name for name, _ in capture.module.named_modules(remove_duplicate=False)}
        self._state = state
        self._constants = constants
        self._graph = Graph()
        self._stored: dict[str, Node] = {}

    def copy(self, program: ExportedProgram) -> Graph:
        leaves = iter(self._inputs())
        arguments = []
        placeholders = program.graph.find_nodes(op="placeholder")
        for spec, placeholder in zip(program.graph_signature.input_specs, placeholders, strict=True):
            node = next(leaves) if spec.target is None else self._read(spec.target, program)
            node.meta["val"] = nodes.value(placeholder)
            arguments.append(node)
        results = self._inline(program.graph_module, arguments, (), ())
        self._graph.output(program.call_spec.out_spec.unflatten(list(results)))
        nodes.remove_unused(self._graph)
        return self._graph

    def _inputs(self) -> list[Node]:
        leaves = []
        for name, given in zip(identifiers(self._example.names), self._example.inputs, strict=True):
            placeholder = self._graph.placeholder(name)
            placeholder.meta["val"] = given
            for path, _ in tree_flatten_with_path(given)[0]:
                node = placeholder
                for step in path:
                    key = step.key if isinstance(step, torch_compat.MappingKey) else getattr(step, "idx", None)
                    if key is None:
                        raise CaptureError("its inputs must be tensors or integers, or tuples, lists or dicts of them.")
                    node = self._graph.call_function(operator.getitem, (node, key))
                leaves.append(node)
        for leaf, axis in self._required:
            size = tree_leaves(self._example.inputs)[leaf].shape[axis]
            self._graph.call_function(nodes.require_size, (leaves[leaf], axis, size))
        return leaves

    def _read(self, name: str, program: ExportedProgram) -> Node:
        if name not in self._state:
            name = self._constant(name, program.constants.get(name, program.state_dict.get(name)))
        if name not in self._stored:
            self._stored[name] = self._graph.create_node("get_attr", name, name="stored")
        return self._stored[name]

    def _constant(self, name: str, tensor: Any) -> str:
        if not isinstance(tensor, Tensor):
            raise CaptureError(f"it holds {name}, an object that is no tensor.")
        if name.rpartition(".")[2].startswith(torch_compat.LIFTED_TENSOR):
            for earlier, other in self._constants.items():
                if earlier.startswith("constant") and other.dtype == tensor.dtype and torch.equal(other, tensor):
                    return earlier
            name = unused("constant", {*self._constants, *self._state, *self._modules})
        self._constants[name] = tensor.detach()
        return name

    def _inline(self, source: GraphModule, arguments: Any, conditions: nodes.Conditions, frames: Any) -> Any:
        copies: dict[Node, Any] = dict(zip(source.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in source.graph.nodes:
            if node.op == "get_attr":
                copies[node] = getattr(source, node.target)
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                meta = {"val": nodes.value(node), "conditions": conditions, "frames": self._frames(node) or frames}
                if conditions:
                    meta["frames"] = _within(frames, meta["frames"], conditions[-1][1])
                passes_through = node.meta.get("custom") == nodes.PASS_THROUGH
                copies[node] = args[0] if passes_through else self._call(node.target, args, dict(kwargs), meta)
        return map_arg(source.graph.output_node().args[0], copies.__getitem__)

    def _frames(self, node: Node) -> nodes.Frames:
        found: list[tuple[str, str]] = []
        for key, (name, _) in node.meta.get("nn_module_stack", {}).items():
            if name and name in self._modules and (not found or name.startswith(found[-1][1] + ".")):
                found.append((key, name))
        return tuple(found)

    def _call(self, target: Any, args: Any, kwargs: dict[str, Any], meta: dict[str, Any]) -> Any:
        if isinstance(target, torch_compat.HigherOrderOperator):
            return self._nested(target.name(), args, meta)
        if target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if not isinstance(target, OpOverload):
            return self._add(target, args, kwargs, meta)
        kwargs = nodes.by_keyword(target, args, kwargs)
        if torch_compat.op_name(target) in nodes.BOOKKEEPING:
            return None
        if torch_compat.op_name(target) == "_assert_async":
            return self._add(nodes.require, (args[0], kwargs.get("assert_msg", "A check failed.")), {}, meta)
        if _changes_nothing(target, kwargs):
            return kwargs["self"]
        if target is torch_compat.BATCH_NORM_NO_TRAINING:
            stored = [kwargs[key] for key in ("input", "weight", "bias", "running_mean", "running_var")]
            settings = (False, kwargs["momentum"], kwargs["eps"], True)
            return [self._call(aten.batch_norm.default, (*stored, *settings), {}, meta | {"val": meta["val"][0]})] * 3
        if target is aten.lift_fresh_copy.default:
            return self._call(aten.clone.default, args, {}, meta)
        return self._add(aten.detach.default if target is aten.detach_.default else target, (), kwargs, meta)

    def _nested(self, name: str, args: Any, meta: dict[str, Any]) -> Any:
        conditions, frames = meta["conditions"], meta["frames"]
        if name == "cond":
            condition, *branches, operands = args
            results = [
                self._inline(branch, operands, (*conditions, (condition, truth)), frames)
                for branch, truth in zip(branches, (True, False), strict=True)
            ]
            return [
                self._add(nodes.choose, (condition, a, b), {}, meta | {"val": val})
                for a, b, val in zip(*results, meta["val"], strict=True)
            ]
        if name == "wrap_with_set_grad_enabled":
            enabled, body, *operands = args
            results = self._inline(body, operands, conditions, frames)
            return [each if enabled else self._detached(each, meta) for each in results]
        if name == "wrap_with_autocast" and not args[2]:
            return self._inline(args[4], args[5:], conditions, frames)
        raise CaptureError(f"it uses {name}, which only .pt2 and .onnx files may hold. Convert it to one of those.")

    def _detached(self, node: Any, meta: dict[str, Any]) -> Any:
        if not isinstance(node, Node) or not isinstance(nodes.value(node), Tensor):
            return node
        return self._add(aten.detach.default, (), {"self": node}, meta | {"val": nodes.value(node)})

    def _add(self, target: Any, args: Any, kwargs: dict[str, Any], meta: dict[str, Any]) -> Node:
        node = self._graph.call_function(target, tuple(args), kwargs)
        node.meta.update(meta)
        return node


def _within(outer: nodes.Frames, own: nodes.Frames, side: bool) -> nodes.Frames:
    """A call that goes on inside a branch, but does not hold all of it, becomes a call of its own there."""
    names = [name for _, name in outer]
    if [name for _, name in own[: len(outer)]] != names:
        return outer
    return (*outer, *((f"{key} if {side}", name) for key, name in own[len(outer) :]))


def _changes_nothing(op: OpOverload, arguments: dict[str, Any]) -> bool:
    if op is aten.slice.Tensor:
        start, end, step = arguments["start"], arguments["end"], arguments["step"]
        return start in (0, None) and (end is None or (isinstance(end, int) and end >= nodes.END)) and step == 1
    if op is aten.to.dtype:
        return bool(nodes.value(arguments["self"]).dtype == arguments["dtype"]) and not arguments["copy"]
    return op is aten.alias.default
