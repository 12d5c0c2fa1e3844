"""Which calls run whatever the inputs are, and which only in a branch or in another method than `forward`."""

import ast
from collections.abc import Iterator

from jitkit_converters.torchscript.file.syntax import Class, Function, Program, dotted, operator_of


def unavoidable_operators(program: Program, root: Class) -> set[str]:
    found, seen = set(), set()
    entries = [root.methods["forward"]] if "forward" in root.methods else root.methods.values()
    waiting: list[tuple[Class | None, Function]] = [(root, method) for method in entries]
    waiting += [
        (each, each.methods["__setstate__"]) for each in program.distinct_classes if "__setstate__" in each.methods
    ]
    while waiting:
        source, function = waiting.pop()
        if function not in seen:
            seen.add(function)
            for call in _outside_branches(function):
                if operator := operator_of(call):
                    found.add(operator)
                else:
                    waiting += _targets(program, source, function, call)
    return found


def _outside_branches(function: Function) -> Iterator[ast.Call]:
    waiting: list[ast.AST] = list(function.node.body)
    while waiting:
        node = waiting.pop()
        waiting += [node.test] if isinstance(node, ast.If) else ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            yield node


def _targets(
    program: Program, source: Class | None, function: Function, call: ast.Call
) -> list[tuple[Class | None, Function]]:
    if free := program.functions.get(dotted(function.resolve(call.func)) or ""):
        return [(None, free)]
    if not isinstance(call.func, ast.Attribute):
        return []
    holder = program.class_at(source, function, call.func.value)
    classes = [holder] if holder and holder.kind != "interface" else program.distinct_classes
    return [(each, each.methods[call.func.attr]) for each in classes if call.func.attr in each.methods]
