"""A plan as one Python function of straight-line torch calls.

No text of the file becomes code: variables are numbered, keywords are those of the called function, and names and
attributes appear only as literals.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from jitkit_converters.onnx.codegen import naming
from jitkit_converters.onnx.ops.dtypes import integer_range
from jitkit_converters.onnx.passes import acceptance, batch_literals, control, fusion, quantized, sizes
from jitkit_converters.onnx.passes.graph import Graph, Node, Reference
from jitkit_converters.onnx.passes.plan import Plan, can_update, own_statistics
from jitkit_converters.torch_compat import BUFFERS, fetch

_MAX_LITERAL = 256
_PLAIN_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


def several(result: Any, count: int) -> tuple[Any, ...]:
    return result[:count] if isinstance(result, tuple) else (result,)


def _as_float_cast(node: Node) -> Node:
    return replace(node, attributes={"to": TensorProto.FLOAT})


class Program:
    """The code for a plan. It never changes, so copies of a module share it."""

    def __init__(self, plan: Plan, outputs: Sequence[str] | None = None) -> None:
        """With `outputs`, the code gives those values instead, and brings along the constants that it needs."""
        self.plan = plan
        writer = _Writer(plan, outputs)
        self.source = "\n".join(text for text, _ in writer.lines) + "\n"
        self.labels = [label for _, label in writer.lines]
        """The node that each line of the source computes."""
        self.buffers = writer.buffers
        """The constants that the code expects in its module."""
        self.scopes = naming.scopes_of([*plan.roles.weights, *plan.roles.statistics])
        self.namespace = writer.namespace
        exec(compile(self.source, "<onnx graph>", "exec"), self.namespace)
        self.function: Callable[..., tuple[Any, ...]] = self.namespace["forward"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self


class _Writer:
    def __init__(self, plan: Plan, outputs: Sequence[str] | None) -> None:
        self.lines: list[tuple[str, str]] = []
        self.buffers: dict[str, Tensor] = {}
        self.namespace: dict[str, Any] = {"__name__": __name__, "torch": torch, "inf": math.inf, "nan": math.nan}
        self._plan, self._constants, self._resident = plan, dict(plan.constants), outputs is None
        self._variables: dict[str, str] = {}
        self._globals: dict[int, str] = {}
        self._fetches: list[tuple[str, str]] = []
        self._count = 0
        self._needs_device = False
        self._statistics = own_statistics(plan)
        graph = (plan.graph if outputs is None else replace(plan.graph, outputs=tuple(outputs))).pruned()
        self._carried = quantized.carried(plan.graph) if plan.roles.weights else set()
        casts = self._carried & quantized.widening_casts(plan.graph)
        graph = graph.rewrite(lambda node: [_as_float_cast(node) if node.outputs[0] in casts else node])
        if plan.fixed_batch:
            graph = batch_literals.with_free_batch(graph, self._constants, plan.fixed_batch)
        graph, self._sizes = sizes.with_python_sizes(fusion.fuse(graph, self._constants), self._constants)
        self._sizes |= {node.outputs[0]: sizes.Kind(1) for node in graph.walk() if node.step is batch_literals.scaled}
        self._function("forward", graph.pruned(), "")
        if self._needs_device:
            anchor = self._constant(torch.empty(0)) if self._resident else f"{self._global(naming.anchor)}(self)"
            self._fetches.insert(0, (f"    device = {anchor}.device", ""))
        self.lines[1:1] = self._fetches

    def _function(self, name: str, graph: Graph, indent: str) -> None:
        parameters = [self._new(value, "x") for value in graph.inputs]
        self.lines.append((f"{indent}def {name}({', '.join(parameters if indent else ['self', *parameters])}):", ""))
        indent += "    "
        last_read = {value: index for index, node in enumerate(graph.nodes) for value in node.reads}
        own = {value for node in graph.nodes for value in node.outputs} - {*graph.outputs, *self._sizes}
        for index, node in enumerate(graph.nodes):
            statement = self._statement(node, indent)
            done = [self._variables[v] for v in dict.fromkeys(node.reads) if v in own and last_read[v] == index]
            freed = f"; del {', '.join(done)}" if done else ""
            self.lines.append((f"{indent}{statement}{freed}  # {ascii(node.label[:200])[1:-1]}", node.label))
        results = [self._result(value) for value in graph.outputs]
        self.lines.append((f"{indent}return ({''.join(f'{result}, ' for result in results).rstrip()})", ""))

    def _result(self, value: str) -> str:
        stored = value in self._constants or value in self._plan.roles.weights or value in self._plan.roles.statistics
        return f"{self._tensor(value)}.clone()" if stored else self._tensor(value)

    def _statement(self, node: Node, indent: str) -> str:
        function = node.step or (node.operator and node.operator.function)
        assert function is not None
        takes = acceptance.interface(function)
        arguments = [*self._inputs(node), *self._keywords(node, takes.keywords, indent)]
        call = f"{self._global(function)}({', '.join(arguments)})"
        stem = self._global(function)
        targets = [self._new(value, stem) if value else "_" for value in node.outputs]
        if len(targets) == 1 and (takes.gives_one_tensor or node.outputs[0] in self._sizes):
            return f"{targets[0]} = {call}"
        return f"{', '.join(targets)}, = {self._global(several)}({call}, {len(targets)})"

    def _inputs(self, node: Node) -> Iterator[str]:
        operator = node.operator
        for index, value in enumerate(node.inputs):
            is_static = node.step is control.branch and (value in self._sizes or value in self._constants)
            if not value:
                yield "None"
            elif (
                is_static or index in node.static or (operator and index in operator.scalars and self._is_number(value))
            ):
                yield self._python(value)
            else:
                yield self._tensor(value)

    def _keywords(self, node: Node, accepted: Container[str], indent: str) -> Iterator[str]:
        for name, value in node.attributes.items():
            if isinstance(value, Reference):
                yield f"{name}={self._python(value.name) if value.name in self._sizes else self._tensor(value.name)}"
            else:
                yield f"{name}={self._literal(value)}"
        for name, body in node.bodies.items():
            function = self._new(f"{node.key}\0{name}", name)
            self._function(function, body, indent)
            yield f"{name}={function}"
        if "num_results" in accepted:
            yield f"num_results={len(node.outputs)}"
        if "training" in accepted and can_update(node, self._statistics):
            yield "training=self.training"
        if "carry" in accepted and node.outputs[0] in self._carried:
            yield "carry=True"
        if "device" in accepted:
            yield f"device={self._device()}"

    def _is_number(self, value: str) -> bool:
        if value in self._sizes:
            return self._sizes[value].rank == 0
        constant = self._constants.get(value)
        return constant is not None and constant.ndim == 0 and constant.dtype in _PLAIN_TYPES

    def _python(self, value: str) -> str:
        """An expression for a value as `Tensor.tolist` gives it."""
        if value in self._sizes:
            return self._variables[value]
        if value in self._constants and self._constants[value].numel() <= _MAX_LITERAL:
            return self._literal(self._constants[value].tolist())
        return f"{self._tensor(value)}.tolist()"

    def _tensor(self, value: str) -> str:
        if value in self._sizes:
            return f"torch.tensor({self._variables[value]}, dtype={self._sizes[value].dtype}, device={self._device()})"
        if value not in self._variables:
            if value in self._constants:
                stem, source = "constant", self._constant(self._constants[value])
            else:
                stem, source = "weight", f"{self._global(fetch)}(self, {naming.path(value)!a})"
            if qparams := self._plan.roles.qparams.get(value):
                low, high = integer_range(qparams.dtype)
                limits = f"{self._constant(qparams.scale)}, {self._constant(qparams.zero_point)}, {low}, {high}"
                source = f"{self._global(quantized.quantize_straight_through)}({source}, {limits})"
            self._fetches.append((f"    {self._new(value, stem)} = {source}", f"the stored tensor {value!r}"))
        return self._variables[value]

    def _constant(self, tensor: Tensor) -> str:
        if not self._resident:
            return f"{self._global(tensor, 'stored')}.to({self._device()})"
        name = f"{naming.CONSTANT}{len(self.buffers)}"
        self.buffers[name] = tensor
        return f"self.{BUFFERS}[{name!r}]"

    def _device(self) -> str:
        self._needs_device = True
        return "device"

    def _literal(self, value: Any) -> str:
        if isinstance(value, list) and len(value) <= _MAX_LITERAL:
            return f"[{', '.join(map(self._literal, value))}]"
        return ascii(value) if value is None or type(value) in (int, float, bool, str) else self._global(value, "value")

    def _global(self, value: Any, stem: str = "") -> str:
        if id(value) not in self._globals:
            name = re.sub(r"\W", "", stem or value.__name__).strip("_")
            if name in self.namespace or name in ("forward", "self", "device", "lambda") or name[-1].isdigit():
                name = f"{name}_v{len(self.namespace)}"
            self._globals[id(value)], self.namespace[name] = name, value
        return self._globals[id(value)]

    def _new(self, value: str, stem: str) -> str:
        self._count += 1
        self._variables[value] = f"{stem}_{self._count}"
        return self._variables[value]
