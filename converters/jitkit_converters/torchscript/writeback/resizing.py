"""Writing a detector with other classes: its class tensors, and the literals and attributes that follow them."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from jitkit_converters.protocol import Loaded
from jitkit_converters.resizing import OPEN_END, Kind, SizeChanges
from jitkit_converters.torchscript.codegen.objects import ScriptModule, assign, attribute
from jitkit_converters.torchscript.file.syntax import (
    Function,
    argument,
    assignments,
    attribute_of,
    constant_of,
    dotted,
    literal_of,
    operator_of,
)
from jitkit_converters.torchscript.passes.shapes import ABOUT_TENSORS, RESHAPES
from jitkit_converters.torchscript.writeback.source_file import ArchiveSourceFile

_LISTS: dict[str, Kind] = dict.fromkeys((*RESHAPES, "aten::expand"), "shape")
_LISTS |= dict.fromkeys(("aten::split", "aten::split_with_sizes"), "parts")
_ARITHMETIC = {"aten::add": int.__add__, "aten::sub": int.__sub__, "aten::mul": int.__mul__}


def write_resized(loaded: Loaded, tensors: Mapping[str, Tensor], changes: SizeChanges, path: Path) -> None:
    source, root = loaded.source_file, loaded.module
    assert isinstance(source, ArchiveSourceFile)
    source.resize_head(root, tensors, 0, 0)
    heads, program = {id(root.get_parameter(name)) for name in tensors}, source.contents.program
    literals: dict[str, dict[ast.expr, str]] = defaultdict(dict)
    attributes: dict[tuple[Any, str], int] = {}
    methods = [(None, function) for function in program.functions.values()]
    for part in root.modules():
        # A module with other weights alone is no part of the way from the class tensors to the outputs.
        if isinstance(part, ScriptModule) and (_holds(part, heads) or not any(p.dim() > 1 for p in part.parameters())):
            methods += [(part, method) for method in program.classes[part._jitkit_name].methods.values()]  # type: ignore[misc]
    for owner, method in methods:
        code = _Code(owner, method, heads, source.plan.names)
        for kind, nodes in code.lists():
            for position, growth in changes.of(kind, [code.size(node) for node in nodes]).items():
                code.grow(nodes[position], growth, literals[method.file], attributes)
    for (holder, name), size in attributes.items():
        assign(holder, name, size)
    edits = defaultdict(list, {file: [*each] for file, each in source.mode_edits.items()})
    for file, new in literals.items():
        edits[file] += new.items()
    replace(source, mode_edits={file: each for file, each in edits.items() if each}).write(root, path, None)


def _holds(value: Any, heads: set[int]) -> bool:
    return not heads.isdisjoint(map(id, value.parameters() if isinstance(value, nn.Module) else [value]))


class _Code:
    """One method of one module, and which of its variables the class tensors reach."""

    def __init__(self, owner: Any, method: Function, heads: set[int], constants: Mapping[int, Any]) -> None:
        self._owner, self._method, self._heads, self._constants = owner, method, heads, constants
        self._reached = set() if _holds(owner, heads) else set(method.arguments)
        for node in method.nodes * 2:  # Twice, for loops.
            self._reached |= {name for name, value in assignments(node) if self._is_reached(value)}
            if isinstance(node, ast.Call) and operator_of(node) in ("aten::append", "aten::_set_item"):
                self._reached |= {dotted(node.args[0]) or ""} if self._is_reached(node.args[-1]) else set()

    def lists(self) -> Iterator[tuple[Kind, list[ast.expr]]]:
        for operator, call in self._method.uses:
            if len(call.args) < 2 or not self._is_reached(call.args[0]):
                continue
            if operator in _LISTS and isinstance(sizes := self._method.resolve(call.args[1]), ast.List):
                yield _LISTS[operator], sizes.elts
            elif operator == "aten::slice":
                ends = (argument(call, 2, "start"), 0), (argument(call, 3, "end"), OPEN_END)
                yield "range", [node if node and literal_of(node) is not None else ast.Constant(n) for node, n in ends]

    def size(self, node: ast.expr) -> int | None:
        value = self._value(node)
        return value if type(value) is int else None

    def grow(self, node: ast.expr, growth: int, literals: dict[ast.expr, str], attributes: dict[Any, int]) -> None:
        node, size = self._method.resolve(node), (self.size(node) or 0) + growth
        if type(literal_of(node)) is int:
            literals[node] = str(size)
        elif access := attribute_of(node):
            attributes[self._value(access[0]), access[1]] = size
        elif isinstance(node, ast.Call):
            first, second = node.args
            if operator_of(node) == "aten::mul":  # Anchors times channels.
                self.grow(second, growth // (self.size(first) or 1), literals, attributes)
            else:
                takes_second = operator_of(node) == "aten::add" and attribute_of(self._method.resolve(second))
                self.grow(second if takes_second else first, growth, literals, attributes)

    def _value(self, node: ast.expr) -> Any:
        """What is known before a call, or else None."""
        node = self._method.resolve(node)
        with suppress(AttributeError, TypeError, KeyError):
            if (index := constant_of(node)) is not None:
                return reduce(getattr, self._constants[index], self._owner)
            if access := attribute_of(node):
                return attribute(self._value(access[0]), access[1])
            if isinstance(node, ast.Call) and len(node.args) == 2:
                return _ARITHMETIC[operator_of(node) or ""](*map(self._value, node.args))
            return self._owner if [dotted(node)] == self._method.arguments[:1] else literal_of(node)
        return None

    def _is_reached(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._reached
        if isinstance(node, ast.expr) and attribute_of(node) and (value := self._value(node)) is not None:
            return _holds(value, self._heads)
        if isinstance(node, ast.Call) and operator_of(node) in ABOUT_TENSORS:
            return False
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not operator_of(node):
            called = self._value(node.func.value)
            if isinstance(called, nn.Module):
                return _holds(called, self._heads) or any(map(self._is_reached, node.args))
        return any(map(self._is_reached, ast.iter_child_nodes(node)))
