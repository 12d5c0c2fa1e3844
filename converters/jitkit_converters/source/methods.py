"""One call of a module as the text of a method: short statements, and few names."""

import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from jitkit_converters.export import nodes
from jitkit_converters.export.names import identifier, unused
from jitkit_converters.source.layers import call_layer
from jitkit_converters.source.scopes import Call
from jitkit_converters.source.spelling import ATOM, CHOICE, Expression, Speller
from jitkit_converters.source.tree import Part, held_by

# Until variables have names, a value stands as its number and the precedence that its place needs.
# String literals cannot be mistaken for that: they never hold a control character.
_MARK = re.compile(r"\x01(\d+),(\d)\x02")
_LONGEST_EXPRESSION = 72
_LONGEST_UNPACKING = 6

Reach = Callable[[Part, Part, str | None], str]
"""The expression that leads from a module to one below it, or to that one's tensor with the given name."""


@dataclass
class _Statement:
    results: list[int | None]
    pattern: str
    """How the results stand left of the `=`, with a `{}` for each."""
    expression: Expression
    conditions: tuple[tuple[Node, bool], ...]
    hint: str = "out"
    reads: list[int] = field(default_factory=list)
    layer: Part | None = None
    """The submodule that it calls."""
    loop: str | None = None
    """A list of modules, through each of which the result then passes."""
    test: Node | None = None
    """What decides, if the statement chooses between the results of a branch."""


def method_lines(call: Call, reach: Reach, method_of: dict[Call, str]) -> list[str]:
    """The parameters in brackets, and then the body."""
    return _Method(call, reach, method_of).lines()


class _Method:
    def __init__(self, call: Call, reach: Reach, method_of: dict[Call, str]) -> None:
        self._call, self._reach, self._method_of = call, reach, method_of
        self._numbers: dict[Node, int] = {node: index for index, node in enumerate(call.inputs)}
        self._speller = Speller(self._refer, self._device)
        self._unpacked: set[Node] = set()
        self._current: list[Node] = []

    def lines(self) -> list[str]:
        statements = [self._statement(step) for step in self._call.steps if step not in self._unpacked]
        outputs = self._call.outputs
        result = self._speller.text(outputs) if outputs != () else "None"
        result = result[1:-1] if isinstance(outputs, tuple) and len(outputs) > 1 else result
        statements = _assigning_in_branches([*statements, _Statement([], "", Expression(result), ())])
        return self._named(self._joined(_with_loops(_choosing_in_branches(statements))))

    def _number(self, node: Node) -> int:
        return self._numbers.setdefault(node, len(self._numbers))

    def _refer(self, node: Node, precedence: int) -> str:
        if nodes.is_training_flag(node):
            return "self.training"
        if (held := held_by(node)) and node not in self._numbers:
            return self._reach(self._call.part, held.owner, held.name)
        return f"\x01{self._number(node)},{precedence}\x02"

    def _device(self) -> str:
        near = [*self._current, *self._call.inputs]
        tensor = next((node for node in near if isinstance(nodes.value(node), Tensor)), None)
        if tensor is not None:
            return f"{self._refer(tensor, ATOM)}.device"
        held = next((held for part in self._call.part.walk() for held in part.tensors.values()), None)
        return f"{self._reach(self._call.part, held.owner, held.name)}.device" if held else "None"

    def _statement(self, step: Node | Call) -> _Statement:
        skipped = len(self._call.conditions)
        if isinstance(step, Call):
            method = "" if self._method_of[step] == "forward" else f".{self._method_of[step]}"
            expression = self._invoke(step.part, method, step.inputs)
            results = [step.outputs] if isinstance(step.outputs, Node) else step.outputs
            pattern = ", ".join(["{}"] * len(results))
            return _Statement(
                list(map(self._number, results)), pattern, expression, step.conditions[skipped:], layer=step.part
            )
        self._current = step.all_input_nodes
        is_layer = step.target is call_layer
        expression = (
            self._invoke(step.meta["layer"], "", step.args, step.meta.get("ending", ")"))
            if is_layer
            else self._speller.spell(step)
        )
        numbers, pattern = self._results(step)
        hint = step.meta.get("label") or ("out" if isinstance(nodes.value(step), Tensor | tuple | list) else "size")
        if any(user.target is nodes.choose and user.args[0] is step for user in step.users):
            hint = "condition"
        statement = _Statement(numbers, pattern, expression, nodes.conditions(step)[skipped:], hint)
        test = step.all_input_nodes[0] if step.target is nodes.choose else None
        return replace(statement, layer=step.meta.get("layer"), test=test)

    def _invoke(self, part: Part, method: str, inputs: Any, ending: str = ")") -> Expression:
        arguments = ", ".join(map(self._speller.text, inputs))
        return Expression(f"{self._reach(self._call.part, part, None)}{method}({arguments}{ending}")

    def _results(self, node: Node) -> tuple[list[int | None], str]:
        value = nodes.value(node)
        picked = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        is_lstm = node.meta.get("operator") is torch.ops.aten.lstm.input
        if isinstance(value, tuple | list) and 1 < len(value) <= _LONGEST_UNPACKING and len(picked) == len(node.users):
            self._unpacked.update(picked.values())
            numbers = [self._number(picked[i]) if i in picked else None for i in range(len(value))]
            if is_lstm:
                return (numbers, "{}, ({}, {})") if picked.keys() - {0} else (numbers[:2], "{}, {}")
            return numbers, ", ".join(["{}"] * len(value))
        return ([self._number(node)], "{}") if node.users or not nodes.mutates(node) else ([], "")

    def _joined(self, statements: list[_Statement]) -> list[_Statement]:
        """Puts a value that is used once into its user, where that leaves the order of evaluation as it was."""
        uses = _uses(statements)
        uses.update(2 * [self._number(test) for each in statements for test, _ in each.conditions])
        joined: list[_Statement] = []
        for statement in statements:
            text = statement.expression.text
            for mark in reversed(list(_MARK.finditer(text))):
                last = joined[-1] if joined else None
                if last is None or last.loop or last.results != [int(mark[1])] or uses[int(mark[1])] > 1:
                    continue
                inner = last.expression
                filling = inner.text if inner.precedence >= int(mark[2]) else f"({inner.text})"
                longer = text[: mark.start()] + filling + text[mark.end() :]
                short = len(_MARK.sub("x", longer)) <= _LONGEST_EXPRESSION or mark[0] == text or last.hint != "out"
                if short and last.conditions == statement.conditions and statement.expression.precedence != CHOICE:
                    text = longer
                    joined.pop()
            whole = _MARK.fullmatch(statement.expression.text) and text != statement.expression.text
            statement.expression = Expression(text, CHOICE if whole else statement.expression.precedence)
            statement.reads = [int(mark[1]) for mark in _MARK.finditer(text)]
            statement.reads += [self._number(test) for test, _ in statement.conditions]
            joined.append(statement)
        return joined

    def _named(self, statements: list[_Statement]) -> list[str]:
        last_read = {number: index for index, each in enumerate(statements) for number in each.reads}
        names: dict[int, str] = {}
        for number, node in enumerate(self._call.inputs):
            names[number] = unused(self._parameter_name(node), names.values(), "")
        lines = [f"({', '.join(['self', *names.values()])}):"]
        tests: dict[int, str] = {}
        live, previous = {name: number for number, name in names.items()}, ()
        for index, statement in enumerate(statements):
            opening = []
            for depth, test, truth in nodes.branch_lines(previous, statement.conditions):
                word = test and _MARK.sub(lambda mark: (names | tests)[int(mark[1])], self._refer(test, ATOM))
                opening.append("    " * depth + ("else:" if word is None else f"if {'' if truth else 'not '}{word}:"))
            text = _MARK.sub(lambda mark: names[int(mark[1])], statement.expression.text)
            if self._only_decides(statements, index):
                tests[statement.results[0] or 0] = f"({text})" if statement.expression.precedence == CHOICE else text
                continue
            live = {name: number for name, number in live.items() if last_read.get(number, -1) > index}
            for number in (each for each in statement.results if each is not None):
                names[number] = names.get(number) or _free_name(statement.hint, live)
                live[names[number]] = number
            targets = statement.pattern.format(*("_" if each is None else names[each] for each in statement.results))
            lead = "return " if statement is statements[-1] else f"{targets} = " if targets else ""
            own = [] if lead == f"{text} = " else [lead + text]
            if statement.loop:
                own += [f"for layer in {statement.loop}:", f"    {targets} = layer({targets})"]
            if own:
                previous = statement.conditions  # type: ignore[assignment]
                lines += [*opening, *("    " * len(previous) + line for line in own)]
        return lines

    def _only_decides(self, statements: list[_Statement], index: int) -> bool:
        """Whether the statement's value can stand in the `if` line after it, because nothing else reads it."""
        statement, later = statements[index], statements[index + 1 :]
        if statement.hint != "condition" or len(statement.results) != 1 or _uses(later)[statement.results[0] or 0]:
            return False
        outer = statement.conditions
        decided = [
            each for each in later if any([self._number(test)] == statement.results for test, _ in each.conditions)
        ]
        sides = [each.conditions[len(outer)][1] for each in decided if each.conditions[: len(outer)] == outer]
        is_one_if = len(sides) == len(decided) > 0 and sides == sorted(sides, reverse=True)
        return is_one_if and all(a is b for a, b in zip(decided, later, strict=False)) and statement.test is None

    def _parameter_name(self, node: Node) -> str:
        if self._call.part.parent is None:
            return str(node.target)
        held = held_by(node)
        return identifier(held.name) if held else "x" if isinstance(nodes.value(node), Tensor) else "size"


def _uses(statements: list[_Statement]) -> Counter[int]:
    return Counter(int(mark[1]) for each in statements for mark in _MARK.finditer(each.expression.text))


def _assigning_in_branches(statements: list[_Statement]) -> list[_Statement]:
    """`y = f(x)` under an `if`, and then a choice of `y` or `x`, becomes `x = f(x)` under that `if`."""
    uses = _uses(statements)
    last_read = {int(mark[1]): each for each in statements for mark in _MARK.finditer(each.expression.text)}
    made = {each.results[0]: each for each in statements if len(each.results) == 1}
    result: list[_Statement] = []
    for index, statement in enumerate(statements):
        choice = re.fullmatch(rf"{_MARK.pattern} if \S+ else {_MARK.pattern}", statement.expression.text)
        if choice and result and len(statement.results) == 1:
            if_true, if_false = int(choice[1]), int(choice[3])
            branch, last = made.get(if_true), result[-1]
            sides = [(*statement.conditions, (statement.test, truth)) for truth in (True, False)]
            has_else = last is made.get(if_false) and last.conditions == sides[1]
            ends_here = uses[if_true] == 1 and last_read.get(if_false) is statement
            if branch and ends_here and (has_else or last is branch) and branch.conditions == sides[0]:
                branch.results = [if_false]
                for later in statements[index + 1 :]:
                    text = later.expression.text.replace(f"\x01{statement.results[0]},", f"\x01{if_false},")
                    later.expression = replace(later.expression, text=text)
                last_read[if_false] = last_read.get(statement.results[0] or 0, statement)
                uses[if_false] += uses[statement.results[0] or 0]
                continue
        result.append(statement)
    return result


def _choosing_in_branches(statements: list[_Statement]) -> list[_Statement]:
    """`z = x if test else y` straight after its branch becomes an assignment at the end of each side."""
    result: list[_Statement] = []
    for statement in statements:
        choice = re.fullmatch(rf"({_MARK.pattern}) if \S+ else ({_MARK.pattern})", statement.expression.text)
        if not choice or statement.test is None or nodes.is_training_flag(statement.test):
            result.append(statement)
            continue
        if_true, if_false = ((*statement.conditions, (statement.test, truth)) for truth in (True, False))
        middle = len(result)
        while middle and result[middle - 1].conditions[: len(if_false)] == if_false:
            middle -= 1
        result.insert(middle, replace(statement, expression=Expression(choice[1]), conditions=if_true))
        result.append(replace(statement, expression=Expression(choice[4]), conditions=if_false))
    return result


def _with_loops(statements: list[_Statement]) -> list[_Statement]:
    """Calls of all of a `ModuleList`, each on the result of the last, become a loop."""
    uses = _uses(statements)
    result: list[_Statement] = []
    position = 0
    while position < len(statements):
        first = statements[position]
        start = re.fullmatch(rf"(.*)\[0\]\(({_MARK.pattern})\)", first.expression.text)
        count = len(first.layer.parent.children) if start and first.layer and first.layer.parent else 0
        run = statements[position : position + count]
        chained = start and all(
            len(last.results) == 1
            and uses[last.results[0] or 0] == 1
            and each.expression.text == f"{start[1]}[{index}](\x01{last.results[0]},{CHOICE}\x02)"
            and each.conditions == first.conditions
            for index, (last, each) in enumerate(pairwise(run), 1)
        )
        if start and chained and count > 1 and len(run[-1].results) == 1:
            first = replace(run[-1], expression=Expression(start[2]), loop=start[1])
            position += count - 1
        result.append(first)
        position += 1
    return result


def _free_name(hint: str, live: dict[str, int]) -> str:
    if hint != "out":
        return unused(identifier(hint), live)
    return next((name for name in ("x", "y", "z") if name not in live), None) or unused("t", live, "")
