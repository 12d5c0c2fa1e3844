"""Stored functions as Python source. Only the constructs named here get through, and no stored text is copied."""

import ast
import builtins
import keyword
import re
from collections.abc import Mapping
from dataclasses import dataclass

from jitkit_converters.torchscript.codegen.objects import python_name
from jitkit_converters.torchscript.file.faults import Fault
from jitkit_converters.torchscript.file.syntax import (
    Class,
    Function,
    Program,
    assignments,
    attribute_of,
    constant_of,
    dotted,
    literal_of,
    operator_of,
    refusal,
    unmarked,
)
from jitkit_converters.torchscript.ops import numbers, strings, tensors
from jitkit_converters.torchscript.ops.resolution import Operators

GLOBALS = (
    "Number ScriptDict ScriptList ScriptModule ScriptObject as_tensors assign at_least_float32 attribute bool call "
    "classes complex count_batch count_step current_batch_size defaults dict float forward_of getattr "
    "in_callers_precision int is_instance lib list object ops owner range self str torch tuple"
)
RESERVED = {*GLOBALS.split(), *keyword.kwlist}
LITERALS = {"inf": "float('inf')", "nan": "float('nan')"}
CASTS = {"int": numbers.to_int, "float": numbers.to_float, "bool": numbers.to_bool, "number": numbers.to_number}
PLAIN_TYPES = {"Tensor": "torch.Tensor", "Device": "torch.device", "NoneType": "None.__class__", "Any": "object"}
PLAIN_TYPES |= {name: name for name in ("int", "float", "bool", "str", "complex", "list", "tuple", "dict")}
PLAIN_TYPES["number"] = "('Union', int, float)"
SPELLED_OTHERWISE: dict[str | None, str] = {"print": "prim::Print", "str": "aten::str", "sorted": "aten::sorted"}
SPELLED_OTHERWISE |= {f"torch.autograd.{name}": f"aten::{name}" for name in ("grad", "backward")}
INDENT = "    "


@dataclass(frozen=True)
class Context:
    """What the translation of every function of one archive shares."""

    program: Program
    operators: Operators
    replacements: Mapping[ast.expr, str]
    constants: Mapping[int, str]
    """The expression for each constant, in which `{owner}` stands for the module."""
    function_names: Mapping[str, str]
    counts_steps: bool
    """Whether some of the code runs while loading, so that its loops and calls must be counted."""


def is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def member(holder: str, name: str) -> str:
    return f"{holder}.{name}" if is_identifier(name) else f"getattr({holder}, {name!a})"


def literal(value: object) -> str:
    if isinstance(value, float | complex) and re.search("inf|nan", repr(value)):
        return f"{type(value).__name__}({str(value)!r})"
    return ascii(value)


def _whole_of(node: ast.expr) -> ast.expr | None:
    """`x` for `x[:]`. Code stores `x[:, a:b]` as a slice of that, which need not be taken."""
    is_slice = isinstance(node, ast.Call) and operator_of(node) == "aten::slice" and not node.keywords
    return node.args[0] if isinstance(node, ast.Call) and is_slice and len(node.args) == 1 else None


class FunctionTranslation:
    def __init__(self, context: Context, function: Function, source: Class | None, returns_tensors: bool) -> None:
        """With `returns_tensors`, no `Number` gets out through the function's result."""
        self.context, self.function, self.source, self.returns_tensors = context, function, source, returns_tensors
        self.own = function.arguments[0] if source else None
        self.owner = "owner" if source is None else "self" if source.kind == "module" else "self._jitkit_owner"
        self.variables = set(function.arguments)
        self.aliases: dict[str, str] = {}
        self.closures: set[str] = set()
        for node in function.nodes:
            for name, value in assignments(node):
                self.variables.add(name)
                if (target := dotted(value)) in context.program.functions:
                    self.aliases[name] = target
        self.lines: list[str] = []

    def translate(self, name: str, depth: int) -> list[str]:
        node = self.function.node
        arguments = node.args
        if node.decorator_list or arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.posonlyargs:
            raise self._refusal(node)
        names = [self._variable(argument) for argument in self.function.arguments]
        for position, default in enumerate(arguments.defaults, len(names) - len(arguments.defaults)):
            names[position] += f"={self._default(default)}"
        self.lines.append(f"{INDENT * depth}def {name}({', '.join(names if self.source else ['owner', *names])}):")
        self._block(node.body, depth + 1, counted=True)
        return self.lines

    def _refusal(self, node: ast.AST) -> Fault:
        return refusal(node, self.function.file)

    def _default(self, node: ast.expr) -> str:
        if (index := constant_of(node)) is not None:
            return f"defaults[{index}]"
        # A default is computed while loading and outside the function, so it may only spell a value.
        for name in (dotted(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)):
            if name not in ("torch.device", "annotate") and name not in self.context.program.classes:
                raise self._refusal(node)
        variables, self.variables = self.variables, set()
        text = self._expression(node)
        self.variables = variables
        return text

    def _variable(self, name: str) -> str:
        if name == self.own:
            return "self"
        # Only an argument is sure to be local. A name that just a closure sets would be Python's builtin outside it.
        is_builtin = hasattr(builtins, name) and name not in self.function.arguments
        if is_builtin or name in RESERVED or name.startswith(("__", "fn_", "v_")) or not name.isascii():
            return "v_" + name.encode("ascii", "backslashreplace").decode().replace("\\", "_")
        return name

    def _block(self, statements: list[ast.stmt], depth: int, counted: bool = False) -> None:
        if counted and self.context.counts_steps:
            self.lines.append(f"{INDENT * depth}count_step()")
        start = len(self.lines)
        for statement in statements:
            self._statement(statement, depth)
        if len(self.lines) == start:
            self.lines.append(f"{INDENT * depth}pass")

    def _statement(self, node: ast.stmt, depth: int) -> None:
        def line(text: str) -> None:
            self.lines.append(INDENT * depth + text)

        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                if not (isinstance(target, ast.Name) and target.id in self.aliases):
                    line(self._assignment(target, self._expression(value)))
            case ast.Expr(value):
                line(self._expression(value))
            case ast.Return(value):
                result = self._expression(value) if value else "None"
                line(f"return as_tensors({result})" if self.returns_tensors else f"return {result}")
            case ast.If(test, body, orelse):
                line(f"if {self._expression(test)}:")
                self._block(body, depth + 1)
                if not all(isinstance(each, ast.Pass) for each in orelse):
                    line("else:")
                    self._block(orelse, depth + 1)
            case ast.For(ast.Name(name) as target, ast.Call(ast.Name("range"), [count], []), body, []):
                self.variables.add(name)
                line(f"for {self._target(target)} in range({self._expression(count)}):")
                self._block(body, depth + 1, counted=True)
            case ast.While(test, body, []):
                line(f"while {self._expression(test)}:")
                self._block(body, depth + 1, counted=True)
            case ast.With([ast.withitem(manager, target)], body):
                self.variables.update([target.id] if isinstance(target, ast.Name) else [])
                line(f"with {self._expression(manager)}{f' as {self._target(target)}' if target else ''}:")
                self._block(body, depth + 1)
            case ast.FunctionDef(name, ast.arguments([], [], None, [], [], None, []), body, []) if name != self.own:
                self.closures.add(name)
                line(f"def {self._variable(name)}():")
                self._block(body, depth + 1, counted=True)
            case ast.Pass():
                pass
            case _:
                raise self._refusal(node)

    def _assignment(self, target: ast.expr, value: str) -> str:
        if isinstance(target, ast.Attribute):
            return f"assign({self._expression(target.value)}, {unmarked(target.attr)!a}, {value})"
        return f"{self._target(target)} = {value}"

    def _target(self, node: ast.expr) -> str:
        if isinstance(node, ast.Tuple) and node.elts and all(isinstance(each, ast.Name) for each in node.elts):
            return ", ".join(map(self._target, node.elts)) + "," * (len(node.elts) == 1)
        # `self` stays what it is, which is why its attributes need no check at run time.
        if not isinstance(node, ast.Name) or node.id == self.own:
            raise self._refusal(node)
        return self._variable(node.id)

    def _expression(self, node: ast.expr) -> str:
        if node in self.context.replacements:
            return self.context.replacements[node].format(owner=self.owner)
        match node:
            case ast.Name(name) if name in self.variables and name not in self.aliases:
                return self._variable(name)
            case ast.Name(name) if name in LITERALS:
                return LITERALS[name]
            case ast.Constant(str() as text):
                return literal(strings.unescaped(text))
            case ast.Constant(None | bool() | int() | float() | complex() as value):
                return literal(value)
            case ast.Call():
                return self._call(node)
            case ast.Attribute():
                return self._attribute(node)
            case ast.List(items):
                return f"[{self._all(items)}]"
            case ast.Tuple(items):
                return f"({self._all(items)}{',' * (len(items) == 1)})"
            case ast.Dict(keys, values) if None not in keys:
                pairs = (
                    f"{self._all([key])}: {self._all([value])}" for key, value in zip(keys, values, strict=True) if key
                )
                return f"{{{', '.join(pairs)}}}"
            case ast.Subscript(holder, ast.Slice(ast.expr() as start, ast.expr() as stop, None)):
                return f"{self._expression(holder)}[{self._expression(start)}:{self._expression(stop)}]"
            case ast.Subscript(holder, index) if operator_of(self.function.resolve(holder)) == "aten::size":
                return f"{self._expression(holder)}[{self._expression(index)}]"
            case ast.Subscript(holder, index):
                return f"{self.context.operators.offer('item', strings.item)}({self._all([holder, index])})"
            case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name("inf" | "nan") as operand):
                return f"-{self._expression(operand)}"
            case ast.BinOp(real, ast.Add() | ast.Sub() as sign, ast.Constant(complex() as imaginary)):
                return f"({self._expression(real)} {'+' if isinstance(sign, ast.Add) else '-'} {literal(imaginary)})"
        raise self._refusal(node)

    def _all(self, nodes: list[ast.expr]) -> str:
        return ", ".join(map(self._expression, nodes))

    def _arguments(self, call: ast.Call, *first: str) -> str:
        given = [*first, *map(self._expression, call.args)]
        for option in call.keywords:
            name, value = unmarked(option.arg or ""), self._expression(option.value)
            if not name.isidentifier() or name.startswith("_"):
                raise self._refusal(call)
            given.append(f"{name}={value}" if is_identifier(name) else f"**{{{name!a}: {value}}}")
        return ", ".join(given)

    def _is_self(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == self.own

    def _attribute(self, node: ast.expr) -> str:
        if (index := constant_of(node)) is not None:
            if index not in self.context.constants:
                raise Fault(f"{self.function.file} uses the constant {index}, which is missing")
            return self.context.constants[index].replace("{owner}", self.owner, 1)
        access = attribute_of(node)
        if access is None:
            raise self._refusal(node)
        holder, name = access
        if self.source and self._is_self(holder) and name in self.source.attributes:
            return member("self", python_name(name))
        enum = self.context.program.classes.get(dotted(holder) or "")
        if enum and enum.kind == "enum" and name in enum.values:
            return f"classes[{enum.qualname!a}][{name!a}]"
        return f"attribute({self._expression(holder)}, {name!a})"

    def _call(self, node: ast.Call) -> str:
        if node.func in self.context.replacements:
            return f"{self._expression(node.func)}({self._arguments(node)})"
        operator = operator_of(node) or SPELLED_OTHERWISE.get(dotted(node.func))
        if operator == "aten::cuda":
            move = self.context.operators.offer("to", tensors.to)
            return f"{move}({self._all(node.args[:1])}, {self.owner}._jitkit_device)"
        if operator == "aten::slice" and node.args and (whole := _whole_of(node.args[0])):
            return self._call(ast.Call(node.func, [whole, *node.args[1:]], node.keywords))
        if operator is not None and (form := self.context.operators.inline(operator, node)):
            return form.format(*map(self._expression, node.args))
        if operator is not None:
            return f"{self.context.operators.expression(operator, node)}({self._arguments(node)})"
        name = dotted(node.func) or ""
        name = self.aliases.get(name, name)
        if name in self.context.function_names:
            return f"{self.context.function_names[name]}({self._arguments(node, self.owner)})"
        if name.startswith("__torch__."):
            return self._construction(node, name)
        if isinstance(node.func, ast.Attribute):
            return self._method_call(node, node.func.value, unmarked(node.func.attr))
        return self._builtin_call(node, name)

    def _construction(self, node: ast.Call, name: str) -> str:
        source = self.context.program.classes.get(name.removesuffix(".__new__"))
        if source and source.kind == "object" and name.endswith(".__new__"):
            return f"classes[{source.qualname!a}]({self.owner})"
        if source and source.kind == "tuple" and name == source.qualname:
            return f"classes[{name!a}]({self._all(node.args)})"
        if name.startswith("__torch__.torch.classes."):
            self.context.operators.missing.add("::".join(name.split(".")[3:5]))
            return "None"
        raise Fault(f"{self.function.file} calls {name}, whose code is missing")

    def _method_call(self, node: ast.Call, holder: ast.expr, name: str) -> str:
        if self.source and self._is_self(holder) and name in self.source.methods:
            return f"{member('self', python_name(name))}({self._arguments(node)})"
        if name == "tolist" and not node.args:
            return f"{self.context.operators.expression('prim::tolist', node)}({self._expression(holder)})"
        if name == "forward":
            # Modules and stored objects are the only callable values.
            return f"forward_of({self._expression(holder)})({self._arguments(node)})"
        return f"call({self._arguments(node, self._expression(holder), ascii(name))})"

    def _builtin_call(self, node: ast.Call, name: str) -> str:
        match name, node.args:
            case "getattr", _:
                return self._attribute(node)
            case ("annotate", [ast.Name(kind), value]) | (kind, [value]) if kind in CASTS:
                if name == "annotate" and literal_of(value) is not value:
                    return self._expression(value)
                if kind == "bool" and not self.context.operators.has_numbers:
                    return f"bool({self._expression(value)})"
                return f"{self.context.operators.offer(f'to_{kind}', CASTS[kind])}({self._expression(value)})"
            case "annotate" | "unchecked_cast", [_, value]:
                return self._expression(value)
            case "uninitialized", [_]:
                return "None"
            case "isinstance", [value, kind]:
                return f"is_instance({self._expression(value)}, {self._type(kind)})"
            case "fork" | "awaitable", [ast.Name(closure), *values] if closure in self.closures:
                return f"{self._variable(closure)}({self._all(values)})"
        raise self._refusal(node)

    def _type(self, node: ast.expr) -> str:
        match node:
            case ast.Tuple(options):
                return f"('Union', {', '.join(map(self._type, options))})"
            case ast.Subscript(ast.Name("Optional"), inner):
                return f"('Union', {self._type(inner)}, {PLAIN_TYPES['NoneType']})"
            case ast.Subscript(ast.Name("Union" | "List" | "Tuple" | "Dict" as form), inner):
                return (
                    f"({form!r}, {', '.join(map(self._type, inner.elts if isinstance(inner, ast.Tuple) else [inner]))})"
                )
            case ast.Constant(None):
                return PLAIN_TYPES["NoneType"]
        name = dotted(node) or ""
        if name in self.context.program.classes and self.context.program.classes[name].kind != "interface":
            return f"classes[{self.context.program.classes[name].qualname!a}]"
        if name not in PLAIN_TYPES:
            raise self._refusal(node)
        return PLAIN_TYPES[name]
