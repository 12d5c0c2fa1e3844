"""A listing as the text of a TorchScript `forward`."""

import math
import operator
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from jitkit_converters.export import nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.names import attribute
from jitkit_converters.torch_compat import OpOverload, op_name, schema_of
from jitkit_converters.torchscript.export import syntax
from jitkit_converters.torchscript.export.substitutes import SUBSTITUTES, OperatorCall

_ON_NUMBERS: dict[Any, str] = {
    **{getattr(operator, name): f"torch.{name}" for name in ("add", "sub", "mul", "floordiv", "neg", "pow")},
    **{getattr(operator, name): f"torch.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    operator.mod: "torch.remainder",
    operator.truediv: "torch.div",
    operator.and_: "torch.__and__",
    operator.or_: "torch.__or__",
    math.ceil: "torch.ceil",
    math.floor: "torch.floor",
    math.trunc: "int",
    torch.sym_int: "int",
    torch.sym_float: "float",
    torch.sym_not: "torch.__not__",
    torch.sym_max: "ops.prim.max",
    torch.sym_min: "ops.prim.min",
    torch.sym_sqrt: "torch.sqrt",
}


def forward_lines(graph: Graph, paths: Mapping[str, tuple[str, ...]], owner: str) -> list[str]:
    """`paths` gives the attributes that lead to each stored tensor, and `owner` the name of the class."""
    return _Forward(graph, paths).lines(owner)


class _Forward:
    def __init__(self, graph: Graph, paths: Mapping[str, tuple[str, ...]]) -> None:
        self._graph, self._paths = graph, paths
        self._names: dict[Node, str] = {}
        self._body: list[str] = []
        self._conditions: nodes.Conditions = ()
        self._undefined: list[str] = []

    def lines(self, owner: str) -> list[str]:
        parameters = [f"self: {owner}"]
        for node in self._graph.find_nodes(op="placeholder"):
            self._names[node] = str(node.target)
            parameters.append(f"{node.target}: {syntax.type_of(nodes.value(node))}")
        for node in self._graph.find_nodes(op="get_attr"):
            path = (nodes.TRAINING,) if nodes.is_training_flag(node) else self._paths[str(node.target)]
            self._names[node] = reduce(partial(attribute, quoted=syntax.quoted), path, "self")
        for node in self._graph.nodes:
            if node.op == "call_function":
                self._statement(node)
        result = self._graph.output_node().args[0]
        header = f"def forward({', '.join(parameters)}) -> {syntax.type_of(map_arg(result, nodes.value))}:"
        return [header, *(f"  {line}" for line in (*self._undefined, *self._body, f"return {self._result(result)}"))]

    def _statement(self, node: Node) -> None:
        for depth, condition, truth in nodes.branch_lines(self._conditions, nodes.conditions(node)):
            test = condition and self._test(condition)
            line = "else:" if test is None else f"if {test}:" if truth else f"if torch.__not__({test}):"
            self._body.append("  " * depth + line)
        self._conditions = nodes.conditions(node)
        if node.target is nodes.require_size:
            tensor, axis, size = map(self._text, node.args)
            message = syntax.quoted(f"This model was converted for a size of {size} in axis {axis} of its input.")
            self._body += [
                f"if torch.ne(torch.size({tensor}, {axis}), {size}):",
                f"  ops.prim.RaiseException({message})",
            ]
            return
        if node.target is nodes.require:
            test, message = self._test(node.all_input_nodes[0]), self._text(node.args[1])
            lines = [f"if torch.__not__({test}):", f"  ops.prim.RaiseException({message})"]
            self._body += ["  " * len(self._conditions) + line for line in lines]
            return
        self._names[node] = name = (
            self._choice(node) if node.target is nodes.choose else self._assign(self._expression(node))
        )
        # TorchScript wants a variable defined on every path, even where no other path reads it.
        if self._conditions and self._leaves_its_branch(node):
            self._undefined.append(f"{name} = uninitialized({syntax.type_of(nodes.value(node))})")

    def _leaves_its_branch(self, node: Node) -> bool:
        waiting, depth = set(node.users), len(self._conditions)
        while waiting and nodes.conditions(node := node.next)[:depth] == self._conditions:
            waiting.discard(node)
        return bool(waiting)

    def _assign(self, expression: str) -> str:
        name = f"_{len(self._body)}"
        self._body.append(f"{'  ' * len(self._conditions)}{name} = {expression}")
        return name

    def _choice(self, node: Node) -> str:
        """Stored code has no conditional expressions."""
        condition, if_true, if_false = node.args
        assert isinstance(condition, Node)
        name = f"_{len(self._body)}"
        lines = [f"if {self._test(condition)}:", f"  {name} = {self._text(if_true)}"]
        lines += ["else:", f"  {name} = {self._text(if_false)}"]
        self._body += ["  " * len(self._conditions) + line for line in lines]
        return name

    def _test(self, condition: Node) -> str:
        return (
            f"bool({self._names[condition]})" if isinstance(nodes.value(condition), Tensor) else self._names[condition]
        )

    def _expression(self, node: Node) -> str:
        if isinstance(node.target, OpOverload):
            return self._operator(node, node.target)
        args = [self._text(each) for each in node.args]
        if node.target is operator.getitem:
            return f"({args[0]})[{args[1]}]"
        if node.target is torch.sym_sum:
            return f"torch.sum({args[0] if len(args) == 1 else self._text(list(node.args))})"
        if node.target not in _ON_NUMBERS:
            raise _missing(getattr(node.target, "__name__", node.target))
        call = f"{_ON_NUMBERS[node.target]}({', '.join(args)})"
        return f"int({call})" if node.target is operator.pow and isinstance(nodes.value(node), torch.SymInt) else call

    def _operator(self, node: Node, op: OpOverload) -> str:
        arguments = schema_of(op).arguments
        texts = {each.name: self._argument(node.kwargs[each.name], str(each.type)) for each in arguments}
        if substitute := SUBSTITUTES.get(nodes.operator_name(node)):
            return substitute(OperatorCall(node, texts, self._assign))
        if op.namespace == "prims":
            raise _missing(op)
        # Defaults stay out, since an older libtorch may not know the argument at all.
        given = [each for each in arguments if not _is_idle(each, node.kwargs[each.name])]
        count = max((arguments.index(each) + 1 for each in given if not each.kwarg_only), default=0)
        parts = [texts[each.name] for each in arguments[:count]]
        parts += [f"{each.name}={texts[each.name]}" for each in given if each.kwarg_only]
        space = "torch" if op.namespace == "aten" else f"ops.{op.namespace}"
        return f"{space}.{op_name(op)}({', '.join(parts)})"

    def _argument(self, item: Any, kind: str) -> str:
        if isinstance(item, torch.device):
            return f"ops.prim.device({self._anchor()})"
        kind = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Optional[") else kind
        if isinstance(item, tuple | list):
            inner = kind.removeprefix("List[").removesuffix("]")
            text = f"[{', '.join(self._argument(each, inner) for each in item)}]"
            return text if item and "Optional" not in inner else f"annotate({kind}, {text})"
        given = nodes.value(item) if isinstance(item, Node) else item
        if kind == "float" and isinstance(given, int | torch.SymInt):
            return f"float({self._text(item)})"
        return self._text(item)

    def _anchor(self) -> str:
        """A tensor that is on the device where the model runs."""
        tensors = [node for node in self._names if isinstance(nodes.value(node), Tensor) and not nodes.conditions(node)]
        return self._names[tensors[0]] if tensors else "torch.empty([0])"

    def _text(self, item: Any) -> str:
        if isinstance(item, tuple | list):
            return f"[{', '.join(map(self._text, item))}]"
        return self._names[item] if isinstance(item, Node) else syntax.literal(item)

    def _result(self, item: Any) -> str:
        if isinstance(item, tuple):
            return f"({''.join(self._result(each) + ', ' for each in item)})"
        if isinstance(item, list):
            text = f"[{', '.join(map(self._result, item))}]"
        elif isinstance(item, dict):
            text = f"{{{', '.join(f'{syntax.literal(key)}: {self._result(each)}' for key, each in item.items())}}}"
        else:
            return self._text(item)
        return f"annotate({syntax.type_of(map_arg(item, nodes.value))}, {text})"


def _is_idle(argument: torch.Argument, item: Any) -> bool:
    return nodes.is_default(argument, item) or (argument.name == "pin_memory" and not item)


def _missing(what: object) -> CaptureError:
    return CaptureError(f"TorchScript has no counterpart of {what}. Convert it to .pt2 or .py instead.")
