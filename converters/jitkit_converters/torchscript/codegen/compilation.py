"""A whole program as Python classes."""

import ast
import enum
import hashlib
import linecache
import re
from collections import namedtuple
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from jitkit_converters.batch import batch_size
from jitkit_converters.errors import listed, printable
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import BUFFERS, MODULES, PARAMETERS, forward_of
from jitkit_converters.torchscript.codegen import objects, support
from jitkit_converters.torchscript.codegen.objects import python_name
from jitkit_converters.torchscript.codegen.translation import INDENT, Context, FunctionTranslation, is_identifier
from jitkit_converters.torchscript.file.faults import Fault, OverLimit
from jitkit_converters.torchscript.file.syntax import Class, Program, dotted
from jitkit_converters.torchscript.ops.containers import is_instance
from jitkit_converters.torchscript.ops.numbers import Number, as_tensors
from jitkit_converters.torchscript.ops.resolution import Operators, is_forbidden
from jitkit_converters.torchscript.passes.reach import unavoidable_operators

CONTAINER_BASES = {"Sequential": "ScriptList", "ModuleList": "ScriptList", "ModuleDict": "ScriptDict"}
# Python adds its builtins, which torch.compile needs. A free name is refused, and a variable renamed.
NAMESPACE = {
    "__name__": __name__,
    "torch": torch,
    "ops": torch.ops,
    # Under its own name it would take that of a common argument, which callers pass by keyword.
    "current_batch_size": batch_size,
    **{
        each.__name__: each
        for each in (
            *(objects.ScriptDict, objects.ScriptList, objects.ScriptModule, objects.ScriptObject),
            *(objects.assign, objects.attribute, objects.call, forward_of, Number, as_tensors, is_instance),
            *(support.at_least_float32, support.count_batch, support.in_callers_precision, support.count_step),
        )
    },
}


@dataclass(frozen=True)
class Translation:
    program: Program
    operators: Operators
    text: str
    class_names: Mapping[str, str]
    """What the text calls each class."""
    findings: tuple[Finding, ...]


def translate(
    program: Program,
    root: Class,
    version: int,
    replacements: Mapping[ast.expr, str],
    constants: Mapping[int, str],
    widened: bool,
) -> Translation:
    used = {use.operator for _, function in program.all_functions() for use in function.uses}
    names = {qualname: f"fn_{_label(qualname)}_{i}" for i, qualname in enumerate(program.functions)}
    # In the body of a class, a method hides the global of its name from the decorators and defaults after it.
    run_early = {"__setstate__", "attribute", "complex", "in_callers_precision"}
    restores = any(run_early.intersection(source.methods) for source in program.distinct_classes)
    has_numbers = "prim::NumToTensor" in used or any(text.startswith("Number(") for text in constants.values())
    context = Context(program, Operators(version, used, has_numbers), replacements, constants, names, restores)
    lines: list[str] = []
    class_names = {}
    for i, source in enumerate(program.distinct_classes):
        if source.kind in ("module", "object"):
            class_names[source.qualname] = name = f"{_label(source.qualname).removeprefix('fn_') or 'Class'}_{i}"
            is_root = source is root
            lines += [*_class_lines(context, source, name, is_root and has_numbers, is_root and widened), "", ""]
    for qualname, function in program.functions.items():
        lines += [*FunctionTranslation(context, function, None, False).translate(names[qualname], 0), "", ""]
    findings = _defer_missing(context.operators, used, program, root)
    return Translation(program, context.operators, "\n".join(lines).rstrip() + "\n", class_names, findings)


def _defer_missing(operators: Operators, used: set[str], program: Program, root: Class) -> tuple[Finding, ...]:
    """Leave in `operators.missing` only what keeps the whole file from running."""
    harmless = {name for name in operators.missing & used if not is_forbidden(name)}
    deferred = sorted(harmless - unavoidable_operators(program, root)) if harmless else []
    if not deferred or operators.missing.difference(deferred):
        return ()
    operators.missing.clear()
    message = (
        f"Some branches or methods use {listed([printable(name) for name in deferred])}, which jitkit cannot run. "
        "A call fails only if it gets there."
    )
    return (Finding("missing_in_branch", message),)


def _label(qualname: str) -> str:
    return re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_]", "", qualname.rpartition(".")[2])


def _class_lines(context: Context, source: Class, name: str, returns_tensors: bool, widened: bool) -> list[str]:
    base = "ScriptObject" if source.kind == "object" else "ScriptModule"
    if source.kind == "module" and ".nn.modules.container." in source.qualname:
        base = CONTAINER_BASES.get(source.name, base)
    lines = [f"class {name}({base}):"]
    for stored, method in source.methods.items():
        if not is_identifier(python_name(stored)) or not method.arguments:
            raise Fault(f"the method {stored} in {method.file} has no usable name or no `self`")
        if widened and not stored.startswith("_"):
            lines.append(f"{INDENT}@in_callers_precision")
        lines += FunctionTranslation(context, method, source, returns_tensors).translate(python_name(stored), 1)
    return lines if source.methods else [*lines, f"{INDENT}pass"]


def compile_classes(translation: Translation, defaults: Mapping[int, Any]) -> dict[str, Any]:
    """Each class by its stored name. `defaults` are the constants that arguments have as their default."""
    text = translation.text
    file = f"<translated TorchScript {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    # Without a time of change, the entry stays, and tracebacks show its lines.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    classes: dict[str, Any] = {}
    namespace = {**NAMESPACE, "lib": translation.operators.library, "classes": classes, "defaults": defaults}
    for source in translation.program.distinct_classes:
        if source.kind in ("enum", "tuple"):
            classes[source.qualname] = _enum_class(source) if source.kind == "enum" else _tuple_class(source)
    try:
        code = compile(text, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise (OverLimit if "too many" in str(error) else Fault)(
            f"its code cannot be compiled ({error.msg})"
        ) from error
    exec(code, namespace)
    for qualname, name in translation.class_names.items():
        classes[qualname] = _described(namespace[name], translation.program.classes[qualname], translation.program)
    return classes


def _enum_class(source: Class) -> Any:
    members = {name: ast.literal_eval(value) for name, value in source.values.items()}
    if any(name.startswith("__") for name in members):
        raise Fault(f"the enum {source.name} has a member with a reserved name")
    return _with_fields(enum.Enum(source.name, members), {"name": "_name_", "value": "_value_"})


def _tuple_class(source: Class) -> Any:
    made = namedtuple(_label(source.qualname) or "Tuple", source.attributes, rename=True)  # type: ignore[misc]
    return _with_fields(made, dict(zip(source.attributes, made._fields, strict=True)))


def _with_fields(made: Any, fields: dict[str, str]) -> Any:
    made._jitkit_fields = fields
    return made


def _described(made: Any, source: Class, program: Program) -> Any:
    made.__name__ = made.__qualname__ = _label(source.qualname) or "Module"
    made._jitkit_name = source.qualname
    made._jitkit_fields = {name: python_name(name) for name in source.attributes}
    made._jitkit_methods = {name: python_name(name) for name in source.methods}
    taken = {*made._jitkit_fields.values(), *made._jitkit_methods.values()}
    if len(taken) != len(source.attributes) + len(source.methods):
        raise Fault(f"two members of the class {source.name} have the same name")
    for name, kind in source.attributes.items() if source.kind == "module" else ():
        child = program.classes.get(dotted(kind) or "")
        table = PARAMETERS if name in source.parameters else BUFFERS if name in source.buffers else None
        table = MODULES if child and child.kind == "module" else table
        if table and not hasattr(made, python_name(name)):
            setattr(made, python_name(name), objects.Member(python_name(name), table))
    for name, value in source.values.items():
        if python_name(name) not in taken and not hasattr(made, python_name(name)):
            # The code has these inlined. They are there for people, who look for `in_features` and the like.
            with suppress(ValueError):
                setattr(made, python_name(name), ast.literal_eval(value))
    return made
