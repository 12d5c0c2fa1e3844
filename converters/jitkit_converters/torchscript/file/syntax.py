"""Stored code as classes and functions. It is parsed, never run; `translation` judges what is inside the bodies."""

import ast
import keyword
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.faults import Fault, NotAllowed, OverLimit

ClassKind = Literal["module", "object", "enum", "tuple", "interface"]
KINDS: dict[str | None, ClassKind] = {
    None: "object",
    "Module": "module",
    "Enum": "enum",
    "NamedTuple": "tuple",
    "Interface": "interface",
    "ModuleInterface": "interface",
}
NAME_LISTS = ("__parameters__", "__buffers__", "__forward_pre_hooks__", "__forward_hooks__", "__annotations__")

# TorchScript lets an attribute be called `in` or `global`. Such names carry this mark while Python parses them.
KEYWORD_MARK = "__keyword__"
_KEYWORDS = "|".join(keyword.kwlist)
_MISPLACED_KEYWORD = re.compile(
    rf'"(?:\\.|[^"\\\n])*"?|((?<=[\w)]\.)(?:{_KEYWORDS})\b|\b(?:{_KEYWORDS})(?= : |=)|\b(?:async|await|nonlocal)\b)'
)
# One module class that names no other, and has no size that a new head could change in only one of its layers.
_PLAIN_LAYER = re.compile(rb"(?!(?s:.*)(?:__torch__|Final|view|reshape))class (\w+)\(Module\):\n(?: .*\n)*")
_EMPTY_CLASS = re.compile(r"^(class [\w()]+:)$(?!\n )", re.MULTILINE)


class Use(NamedTuple):
    """One call of an operator."""

    operator: str
    call: ast.Call


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef
    file: str

    @cached_property
    def arguments(self) -> list[str]:
        return [argument.arg for argument in self.node.args.args]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """The statements, calls and attributes of the body, each after those inside it."""
        found: list[ast.AST] = []
        for statement in self.node.body:
            _collect(statement, found)
        return found

    @cached_property
    def uses(self) -> list[Use]:
        return [Use(name, node) for node in self.nodes if type(node) is ast.Call and (name := operator_of(node))]

    @cached_property
    def definitions(self) -> dict[str, ast.expr]:
        """The value of each variable that is assigned only once, as nearly all are."""
        values: dict[str, ast.expr] = {}
        repeated = set(self.arguments)
        for node in self.nodes:
            for name, value in assignments(node):
                if name in values:
                    repeated.add(name)
                values[name] = value
        return {name: value for name, value in values.items() if name not in repeated}

    def resolve(self, node: ast.expr) -> ast.expr:
        """The expression that a variable stands for."""
        for _ in range(limits.NESTING):
            if type(node) is not ast.Name or node.id not in self.definitions:
                break
            node = self.definitions[node.id]
        return node

    def own_attribute(self, node: ast.expr) -> str | None:
        """The name of the attribute, if `node` reads one of `self`."""
        access = attribute_of(self.resolve(node))
        if access and type(access[0]) is ast.Name and [access[0].id] == self.arguments[:1]:
            return access[1]
        return None


@dataclass(eq=False)
class Class:
    qualname: str
    kind: ClassKind
    file: str = ""
    attributes: dict[str, ast.expr] = field(default_factory=dict)
    """With their types."""
    values: dict[str, ast.expr] = field(default_factory=dict)
    """An enum's members, or a module's `Final` constants."""
    lists: dict[str, list[str]] = field(default_factory=dict)
    """Those of `NAME_LISTS` that the class declares."""
    methods: dict[str, Function] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.qualname.rpartition(".")[2]

    @property
    def parameters(self) -> list[str]:
        return self.lists.get("__parameters__", [])

    @property
    def buffers(self) -> list[str]:
        if "__buffers__" in self.lists:
            return self.lists["__buffers__"]
        # Before torch 1.6 buffers were stored as any other tensor.
        return [name for name, kind in self.attributes.items() if dotted(kind) == "Tensor"]


@dataclass
class Program:
    texts: dict[str, str] = field(default_factory=dict)
    """The code by the name of its entry, as it was parsed."""
    classes: dict[str, Class] = field(default_factory=dict)
    """Several names may share one class: a trace repeats the same code for each layer of a kind."""
    functions: dict[str, Function] = field(default_factory=dict)
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """For an entry, the others with the same class under another name. An edit of one is an edit of all."""

    @property
    def distinct_classes(self) -> list[Class]:
        return [source for name, source in self.classes.items() if name == source.qualname]

    def all_functions(self) -> Iterator[tuple[Class | None, Function]]:
        yield from ((None, function) for function in self.functions.values())
        for source in self.distinct_classes:
            yield from ((source, method) for method in source.methods.values())

    def class_at(self, source: Class | None, function: Function, node: ast.expr) -> Class | None:
        """The class of `self.a.b`, in a method of `source`."""
        names: list[str] = []
        while (access := attribute_of(node := function.resolve(node))) and len(names) < limits.NESTING:
            node = access[0]
            names.append(access[1])
        for name in reversed(names):
            source = source and self.classes.get(dotted(source.attributes.get(name)) or "")
        return source if [dotted(node)] == function.arguments[:1] else None

    def parse(self, file: str, data: bytes) -> list[ast.stmt]:
        """The definitions in one entry."""
        try:
            self.texts[file], tree = _parse(data.decode())
        except (SyntaxError, ValueError) as error:
            raise Fault(f"the code in {file} cannot be parsed ({error})") from error
        return [statement for statement in tree.body if not _is_preamble(statement)]

    def add_file(self, file: str, data: bytes) -> None:
        package = _package(file)
        for node in self.parse(file, data):
            if isinstance(node, ast.FunctionDef):
                self.functions[f"{package}.{node.name}"] = Function(node, file)
            elif not isinstance(node, ast.ClassDef):
                raise refusal(node, file)
            elif not package.startswith("__torch__.torch.classes."):
                self.classes[f"{package}.{node.name}"] = _read_class(node, f"{package}.{node.name}", file)

    def edited(self, file: str, edits: Iterable[tuple[ast.expr, str]]) -> bytes:
        """The code of an entry with some expressions replaced, and the rest as it was."""
        lines = self.texts[file].encode().splitlines(keepends=True)
        for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            lines[first : last + 1] = [
                lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
            ]
        return b"".join(lines).replace(KEYWORD_MARK.encode(), b"")


def parse_program(files: Mapping[str, bytes]) -> Program:
    program = Program()
    layers: dict[bytes, Class] = {}
    for file, data in files.items():
        package = _package(file)
        nameless = data.replace(f"(self: {package}.".encode(), b"(self: ")
        if first := layers.get(nameless):
            program.texts[file] = data.decode()
            program.classes[f"{package}.{first.name}"] = first
            program.repeats.setdefault(first.file, []).append(file)
            continue
        program.add_file(file, data)
        layer = _PLAIN_LAYER.fullmatch(nameless)
        if layer and KEYWORD_MARK not in program.texts[file] and f"{package}.{layer[1].decode()}" in program.classes:
            layers[nameless] = program.classes[f"{package}.{layer[1].decode()}"]
    return program


def _package(file: str) -> str:
    return file.partition("/")[2].removesuffix(".py").replace("/", ".")


def check_code_size(size: int) -> None:
    if size > limits.CODE_BYTES:
        raise OverLimit(f"its code has {size:,} bytes, and the limit is {limits.CODE_BYTES:,}")


def refusal(node: ast.AST, file: str) -> NotAllowed:
    return NotAllowed(f"line {getattr(node, 'lineno', 1)} of {file} has `{ast.unparse(node).splitlines()[0][:80]}`")


def unmarked(name: str) -> str:
    return name.removesuffix(KEYWORD_MARK)


def dotted(node: ast.expr | None) -> str | None:
    """`a.b.c` as text, or None for any other kind of expression."""
    names = []
    while type(node) is ast.Attribute:
        names.append(unmarked(node.attr))
        node = node.value
    return ".".join([node.id, *reversed(names)]) if type(node) is ast.Name else None


def operator_of(node: ast.expr) -> str | None:
    """`aten::relu` for `torch.relu(...)`, `prim::dtype` for `ops.prim.dtype(...)`."""
    if type(node) is not ast.Call or type(node.func) is not ast.Attribute:
        return None
    base = node.func.value
    if type(base) is ast.Name and base.id == "torch":
        return f"aten::{unmarked(node.func.attr)}"
    if type(base) is ast.Attribute and type(base.value) is ast.Name and base.value.id == "ops":
        return f"{base.attr}::{unmarked(node.func.attr)}"
    return None


def attribute_of(node: ast.expr) -> tuple[ast.expr, str] | None:
    """The object and the name in `x.name` or `getattr(x, "name")`."""
    if type(node) is ast.Attribute:
        return node.value, unmarked(node.attr)
    if type(node) is ast.Call and type(node.func) is ast.Name and node.func.id == "getattr" and len(node.args) == 2:
        name = node.args[1]
        if type(name) is ast.Constant and type(name.value) is str:
            return node.args[0], name.value
    return None


def constant_of(node: ast.AST) -> int | None:
    """3 for `CONSTANTS.c3`."""
    if type(node) is ast.Attribute and type(node.value) is ast.Name and node.value.id == "CONSTANTS":
        return int(node.attr[1:]) if re.fullmatch(r"c[0-9]{1,9}", node.attr) else None
    return None


def literal_of(node: ast.expr | None) -> object:
    """The value of a scalar literal, or else `node` itself."""
    if type(node) is ast.Constant:
        return node.value
    if type(node) is ast.UnaryOp and type(node.op) is ast.USub and type(node.operand) is ast.Constant:
        return -node.operand.value if isinstance(node.operand.value, int | float) else node
    return node


def argument(call: ast.Call, position: int, name: str = "") -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((given.value for given in call.keywords if given.arg == name), None)


def assignments(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The variables that a statement sets. Those unpacked from one value each get all of it."""
    if type(node) is ast.AnnAssign and type(node.target) is ast.Name and node.value is not None:
        yield node.target.id, node.value
    elif type(node) is ast.Assign:
        target = node.targets[0]
        names = target.elts if type(target) is ast.Tuple else [target]
        paired = type(target) is ast.Tuple and type(node.value) is ast.Tuple and len(node.value.elts) == len(names)
        values = node.value.elts if paired else [node.value] * len(names)  # type: ignore[attr-defined]
        yield from ((name.id, value) for name, value in zip(names, values, strict=True) if type(name) is ast.Name)


def _collect(node: ast.AST, found: list[ast.AST]) -> None:
    for name in node._fields:
        value = getattr(node, name, None)
        for child in value if type(value) is list else (value,):
            if isinstance(child, ast.AST) and type(child) not in (ast.Name, ast.Constant, ast.Load, ast.Store):
                _collect(child, found)
    found.append(node)


def _parse(text: str) -> tuple[str, ast.Module]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch writes escapes that Python does not know.
        try:
            return text, ast.parse(text)
        except SyntaxError:
            text = _MISPLACED_KEYWORD.sub(lambda found: found[0] + (KEYWORD_MARK if found[1] else ""), text)
            return text, ast.parse(_EMPTY_CLASS.sub(r"\1 pass", text))


def _is_preamble(node: ast.stmt) -> bool:
    """Files of torch 1.3 and before start with a version and with the other files that they use."""
    if isinstance(node, ast.Import):
        return all(alias.name.partition(".")[0] == "__torch__" for alias in node.names)
    return isinstance(node, ast.Assign) and dotted(node.targets[0]) == "op_version_set"


def _read_class(node: ast.ClassDef, qualname: str, file: str) -> Class:
    base = ast.unparse(node.bases[0]) if node.bases else None
    if base not in KINDS or len(node.bases) > 1 or node.keywords or node.decorator_list:
        raise refusal(node, file)
    source = Class(qualname, KINDS[base], file)
    for member in node.body:
        match member:
            case ast.FunctionDef():
                source.methods[member.name] = Function(member, file)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value) if source.kind == "module":
                source.values[unmarked(name)] = value
            case ast.AnnAssign(target=ast.Name(id=name)):
                source.attributes[unmarked(name)] = member.annotation
            case ast.Assign(targets=[ast.Subscript(value=ast.Name("__annotations__"), slice=ast.Constant(str(name)))]):
                source.attributes[name] = member.value
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.List(elts=items)) if name in NAME_LISTS:
                source.lists[name] = [str(literal_of(item)) for item in items]
            case ast.Assign(targets=[ast.Name(id=name)]) if source.kind == "enum":
                source.values[name] = member.value
            case ast.Pass():
                pass
            case _:
                raise refusal(member, file)
    return source
