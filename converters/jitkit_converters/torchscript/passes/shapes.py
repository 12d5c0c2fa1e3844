"""Literals in stored shapes that stand for the batch size, or for the number of outputs."""

import ast
from dataclasses import dataclass, field

from jitkit_converters.torchscript.file.syntax import (
    Class,
    Function,
    Program,
    Use,
    argument,
    assignments,
    attribute_of,
    constant_of,
    dotted,
    literal_of,
    operator_of,
)
from jitkit_converters.torchscript.passes.constants import WEIGHT_SLOTS
from jitkit_converters.torchscript.passes.repairs import is_traced

RESHAPES = ("aten::view", "aten::reshape")
FACTORIES = {"aten::zeros": 0, "aten::ones": 0, "aten::full": 0, "aten::empty": 0, "aten::randn": 0, "aten::rand": 0}
FACTORIES |= {"aten::new_zeros": 1, "aten::new_ones": 1, "aten::new_full": 1, "aten::new_empty": 1}
SPLITS = {"aten::select": 1, "aten::unbind": 1, "aten::split": 2, "aten::chunk": 2, "aten::squeeze": 1}
SPLITS |= {"aten::squeeze_": 1, "aten::flatten": 1, "aten::split_with_sizes": 2, "aten::narrow": 1}
"""Operators that can take the first axis apart or away, with the position of the axis that they work on."""
ABOUT_TENSORS = {"aten::size", "aten::numel", "aten::dim", "aten::len", "prim::dtype", "prim::device"}
LIKE_SECOND = {"aten::type_as", "aten::to"}
"""These take nothing of the values of their input, or of their second argument."""
OPEN_END = (1 << 63) - 1


@dataclass
class BatchLiterals:
    """Guesses, which whoever runs the module must check against single samples."""

    size: int
    nodes: list[ast.expr] = field(default_factory=list)
    may_depend: bool = False


def find_batch_literals(program: Program, traced_size: int | None) -> BatchLiterals:
    methods = [
        (traced, method)
        for source in program.distinct_classes
        if source.kind == "module"
        for traced in [is_traced(source)]
        for name, method in source.methods.items()
        if traced or (name == "forward" and _takes_a_tensor(method))
    ]
    found = BatchLiterals(traced_size or _flattened_rows([method for traced, method in methods if traced]) or 1)
    for traced, method in methods:
        _BatchSearch(found, method, traced).run()
    return found


def _takes_a_tensor(method: Function) -> bool:
    return [dotted(each.annotation) for each in method.node.args.args[1:2]] == ["Tensor"]


def _flattened_rows(methods: list[Function]) -> int | None:
    """Older traces do not record their inputs, but a `view(8, -1)` tells their batch size."""
    for method in methods:
        for operator, call in method.uses:
            shape = method.resolve(call.args[1]) if operator in RESHAPES and len(call.args) == 2 else None
            match [literal_of(size) for size in shape.elts] if type(shape) is ast.List else None:
                case [int(rows), -1] if rows > 0 and method.own_attribute(call.args[0]) is None:
                    return rows
    return None


class _BatchSearch:
    def __init__(self, found: BatchLiterals, method: Function, traced: bool) -> None:
        self.found, self.method, self.traced = found, method, traced
        # For each value that comes from the inputs: whether the batch may still be its first axis.
        self.from_input: dict[str | ast.AST, bool] = dict.fromkeys(method.arguments[1:], True)
        casts = [node for node in method.nodes if type(node) is ast.Call and dotted(node.func) in ("int", "annotate")]
        # An element that becomes a Python number is a length or a size, and no sample.
        self.numbers = {method.resolve(node.args[-1]) for node in casts if node.args}

    def run(self) -> None:
        for node in self.method.nodes:
            if type(node) is ast.Call:
                self._visit(node)
            for name, value in assignments(node):
                if (leads := self._leads(value)) is not None:
                    self.from_input[name] = leads

    def _leads(self, node: ast.expr) -> bool | None:
        if type(node) in (ast.List, ast.Tuple):
            return self._any_leads(node.elts)  # type: ignore[attr-defined]
        if type(node) is ast.Subscript:
            node = node.value
        return self.from_input.get(node.id if type(node) is ast.Name else node)

    def _any_leads(self, nodes: list[ast.expr]) -> bool | None:
        return next((leads for node in nodes if (leads := self._leads(node)) is not None), None)

    def _visit(self, call: ast.Call) -> None:
        operator = operator_of(call)
        leads = self._any_leads(call.args[:1] if operator in LIKE_SECOND else call.args)
        if leads is not None and operator not in ABOUT_TENSORS and operator not in FACTORIES:
            self.from_input[call] = self._leads_after(operator, call, leads)
        if operator is None or not call.args:
            return
        use, operand = Use(operator, call), self._leads(call.args[0])
        if operator in RESHAPES and operand is not None:
            self._visit_reshape(self._sizes(call, 1))
        elif self.traced and operand is not None and call not in self.numbers:
            self.found.may_depend |= self._takes_batch_apart(use, operand)
        if self.traced and operator in ("aten::expand", "aten::repeat"):
            sizes = self._sizes(call, 1)
            self._visit_new_shape(sizes, 0 if -1 in map(literal_of, sizes) else None)
        elif self.traced and operator in FACTORIES:
            sizes = self._sizes(call, FACTORIES[operator])
            # Three literal axes are most often a recurrent state: layers, batch, features.
            self._visit_new_shape(sizes, 1 if len(sizes) == 3 else 0)

    def _leads_after(self, operator: str | None, call: ast.Call, leads: bool) -> bool:
        if operator == "aten::permute":
            return leads and [literal_of(axis) for axis in self._sizes(call, 1)[:1]] == [0]
        if operator == "aten::_pack_padded_sequence":
            return False
        if operator == "aten::transpose":
            return leads and 0 not in map(literal_of, call.args[1:])
        return leads

    def _sizes(self, call: ast.Call, position: int) -> list[ast.expr]:
        given = argument(call, position)
        shape = self.method.resolve(given) if given else None
        return shape.elts if type(shape) is ast.List else []

    def _visit_reshape(self, nodes: list[ast.expr]) -> None:
        sizes, batch = [literal_of(node) for node in nodes], self.found.size
        all_literal = all(type(size) is int for size in sizes)
        if len(sizes) > 1 and sizes[0] == batch and (self.traced or (all_literal and len(sizes) == 2)):
            self._guess(nodes[0])
        elif self.traced and sizes and all_literal:
            self.found.may_depend |= sizes[0] != -1 or len(sizes) == 1

    def _visit_new_shape(self, nodes: list[ast.expr], axis: int | None) -> None:
        sizes = [literal_of(node) for node in nodes]
        if len(sizes) > 1 and self.found.size in sizes and all(type(size) is int for size in sizes):
            if axis is not None and sizes[axis] == self.found.size:
                self._guess(nodes[axis])
            self.found.may_depend = True

    def _guess(self, node: ast.expr) -> None:
        self.found.nodes.append(node)
        self.found.may_depend = True

    def _takes_batch_apart(self, use: Use, leads: bool) -> bool:
        operator, call = use
        if operator in ("aten::stack", "aten::cat"):
            # A loop over the samples leaves a list with one item for each.
            joins_batch = operator == "aten::stack" or literal_of(argument(call, 1)) in (None, 0)
            return joins_batch and len(self._sizes(call, 0)) == self.found.size
        if operator == "aten::slice":
            axis, end = literal_of(argument(call, 1)), literal_of(argument(call, 3))
            return leads and axis == 0 and type(end) is int and end != OPEN_END
        if operator not in SPLITS:
            return False
        axis = literal_of(argument(call, SPLITS[operator]))
        if operator == "aten::flatten":
            return axis in (None, 0) and literal_of(argument(call, 2)) in (None, -1)
        return (leads and axis in (None, 0)) or (axis is None and operator.startswith("aten::squeeze"))


@dataclass
class OutputSizes:
    """The sizes in the reshapes that lie between the last layer with weights and the model's output."""

    literals: dict[ast.expr, str] = field(default_factory=dict)
    """With the entry of each."""
    attributes: set[tuple[str, str]] = field(default_factory=set)
    """A class and the name of its attribute."""


def find_output_sizes(program: Program, root: Class) -> OutputSizes:
    search = _OutputSearch(program)
    search.passes_through(root, "forward")
    return search.found


class _OutputSearch:
    """Goes back from each `return`, along the first argument of each call."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.found = OutputSizes()
        self.through: dict[Function, bool] = {}

    def passes_through(self, source: Class, name: str) -> bool:
        """Whether the method's argument reaches its result without meeting a weight."""
        method = source.methods.get(name)
        if method is None:
            return False
        if method not in self.through:
            self.through[method] = False
            pending = [node.value for node in method.nodes if type(node) is ast.Return and node.value]
            values: dict[str, list[ast.expr]] = {}
            for node in method.nodes:
                for variable, value in assignments(node):
                    values.setdefault(variable, []).append(value)
            while pending:
                node = pending.pop()
                if type(node) is ast.Name:
                    self.through[method] |= node.id in method.arguments[1:]
                    pending += values.pop(node.id, ())
                else:
                    pending += self._sources(source, method, node)
        return self.through[method]

    def _sources(self, source: Class, method: Function, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.Tuple | ast.List | ast.Dict):
            return node.values if isinstance(node, ast.Dict) else node.elts
        if type(node) is not ast.Call:
            return []
        operator = operator_of(node)
        if operator in RESHAPES and len(node.args) == 2:
            self._note(source, method, method.resolve(node.args[1]))
        if operator in WEIGHT_SLOTS or (operator or "").startswith(("quantized::linear", "quantized::conv")):
            return []
        callee = method.resolve(node.func)
        if operator is None and not (dotted(callee) or "").startswith("__torch__.") and type(callee) is ast.Attribute:
            target = self.program.class_at(source, method, callee.value)
            if target is None or not self.passes_through(target, callee.attr):
                return []
        elif operator is None and any(map(attribute_of, map(method.resolve, node.args[1:2]))):
            return []  # A function that is given a weight, as `F.linear` is.
        return node.args[:1]

    def _note(self, source: Class, method: Function, shape: ast.expr) -> None:
        for size in shape.elts[1:] if type(shape) is ast.List else ():
            value = literal_of(size)
            if type(value) is int and value > 0:
                self.found.literals[size] = method.file
            elif constant_of(size) is None and (name := method.own_attribute(size)):
                self.found.attributes.add((source.qualname, name))
