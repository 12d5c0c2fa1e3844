"""The tree of modules as classes. Modules that differ only in their sizes share one, which takes those as arguments."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from jitkit_converters.export.names import attribute, identifier, is_plain, unused
from jitkit_converters.source.idioms import shortest
from jitkit_converters.source.layers import call_layer
from jitkit_converters.source.methods import method_lines
from jitkit_converters.source.scopes import Call
from jitkit_converters.source.spelling import literal
from jitkit_converters.source.tree import Construction, Held, Part, Setting

_WIDTH = 112
_LISTS = ("nn.Sequential", "nn.ModuleList")
_TAKEN = frozenset({"Path", "OrderedDict", "load", "load_file"})


@dataclass(frozen=True)
class _Code:
    """A setting's value that is already text."""

    text: str


Member = tuple[str, str, Construction]
"""How `__init__` adds something ("module", "parameter", "buffer" or "constant"), its name, and what it is."""


def class_lines(root: Part, calls: dict[Part, list[Call]]) -> tuple[list[str], str]:
    """The classes, and the name of the root's."""
    classes = _Classes(root, calls)
    heights: dict[Part, int] = {}
    for part in root.walk():
        heights[part] = 1 + max((heights[child] for child in part.children.values()), default=0)
    for height in range(1, heights[root] + 1):
        classes.define([part for part in heights if heights[part] == height and not _is_inside_stock(part)])
    return classes.lines, classes.made[root].callee


def _is_inside_stock(part: Part) -> bool:
    return any(above.stock for above in part.lineage[:-1])


class _Classes:
    def __init__(self, root: Part, calls: dict[Part, list[Call]]) -> None:
        self.lines: list[str] = []
        self.made: dict[Part, Construction] = {}
        self._root, self._calls = root, calls
        self._method_of: dict[Call, str] = {}
        self._names = set(_TAKEN)

    def define(self, parts: list[Part]) -> None:
        """`parts` have their children defined."""
        groups: dict[Any, dict[Part, list[Member]]] = defaultdict(dict)
        for part in parts:
            made = part.stock or self._container(part)
            if (
                made
                and part is self._root
                and made.callee == "nn.Sequential"
                and part in self._calls
                and not any(self._ties())
            ):
                self._write_sequence(made)
                continue
            if made and part is not self._root:
                self.made[part] = made
                self._method_of.update(dict.fromkeys(self._calls.get(part, ()), "forward"))
                continue
            members = [*map(_tensor_member, part.tensors.values())]
            members += [("module", name, self.made[child]) for name, child in part.children.items()]
            outline = tuple((role, name, _outline(made)) for role, name, made in members)
            groups[part.kind, outline, tuple(self._methods(part))][part] = members
        for (kind, _, methods), group in groups.items():
            self._write(kind, group, methods)

    def _container(self, part: Part) -> Construction | None:
        if part.tensors:
            return None
        calls = self._calls.get(part, [])
        children = tuple(Setting(name, self.made[child]) for name, child in part.children.items())
        if not children:
            return None if calls else Construction("nn.Identity")
        numbered = list(part.children) == [str(index) for index in range(len(children))]
        if calls:
            chains = all(self._is_chain(call) for call in calls)
            return Construction("nn.Sequential" if numbered else "OrderedDict", children) if chains else None
        if numbered:
            return Construction("nn.Sequential" if part.kind == "Sequential" else "nn.ModuleList", children)
        keyed = part.kind == "ModuleDict" or not all(map(is_plain, part.children))
        free = not any(hasattr(torch.nn.ModuleDict, name) for name in part.children)
        return Construction("nn.ModuleDict", children) if keyed and free else None

    def _is_chain(self, call: Call) -> bool:
        """Whether the call hands one value through each child in turn."""
        active = [child for child in call.part.children.values() if self.made[child].callee != "nn.Identity"]
        if len(call.inputs) != 1 or len(active) != len(call.steps):
            return False
        current = call.inputs[0]
        for child, step in zip(active, call.steps, strict=True):
            if isinstance(step, Call):
                fits = step.part is child and step.inputs == [current] and self._method_of[step] == "forward"
                fits, current = fits and step.conditions == call.conditions, step.outputs
            else:
                fits = step.target is call_layer and step.meta["layer"] is child and step.args == (current,)
                fits, current = fits and step.meta["conditions"] == call.conditions, step
            if not fits or not isinstance(current, Node):
                return False
        return call.outputs is current

    def _methods(self, part: Part) -> Iterator[str]:
        known: dict[tuple[str, ...], str] = {}
        for call in self._calls.get(part, ()):
            header, *body = lines = tuple(method_lines(call, self._reach, self._method_of))
            if lines not in known:
                known[lines] = unused("forward", {*known.values(), *part.children, *part.tensors})
                yield from ("", f"def {known[lines]}{header}", *(f"    {line}" for line in body))
            self._method_of[call] = known[lines]

    def _reach(self, start: Part, end: Part, tensor: str | None) -> str:
        text = "self"
        for part in end.lineage[len(start.lineage) :]:
            container = self.made[part.parent].callee if part.parent in self.made and part.parent is not start else ""
            if container in (*_LISTS, "nn.ModuleDict"):
                text += f"[{int(part.name) if container in _LISTS else literal(part.name)}]"
            else:
                text = attribute(text, part.name, literal)
        return text if tensor is None else attribute(text, tensor, literal)

    def _write(self, kind: str, group: dict[Part, list[Member]], methods: tuple[str, ...]) -> None:
        plain = identifier(kind, "Block")
        name = unused(
            "Net" if self._root in group and plain in _NO_NAMES else plain[0].upper() + plain[1:], self._names, ""
        )
        self._names.add(name)
        rows = [[each for _, _, made in members for each in _settings(made)] for members in group.values()]
        parameters: dict[str, tuple[Any, ...]] = {}
        fillings = iter([_filling(column, parameters) for column in zip(*rows, strict=True)])
        for index, part in enumerate(group):
            settings = (Setting(key, values[index], _Code("")) for key, values in parameters.items())
            self.made[part] = Construction(name, tuple(settings))
        members = next(iter(group.values()))
        body = [line for role, key, made in members for line in _member_lines(role, key, _filled(made, fillings))]
        body += self._ties() if self._root in group else []
        init = [f"def __init__({', '.join(['self', *parameters])}):", "    super().__init__()"]
        lines = [*init, *(f"    {line}" for line in body), *methods] if body else list(methods[1:])
        self.lines += [f"class {name}(nn.Module):", *(f"    {line}".rstrip() for line in lines or ["pass"]), "", ""]

    def _write_sequence(self, layers: Construction) -> None:
        self.made[self._root] = Construction(unused("Net", self._names, ""))
        init = _wrapped(replace(layers, callee="super().__init__"), "", "", 8)
        header = [f"class {self.made[self._root].callee}(nn.Sequential):", "    def __init__(self):"]
        self.lines += [*header, *(f"        {line}" for line in init), "", ""]

    def _ties(self) -> Iterator[str]:
        first: dict[int, Held] = {}
        for held in (held for part in self._root.walk() for held in part.tensors.values() if held.role != "constant"):
            if (twin := first.setdefault(id(held.tensor), held)) is not held:
                owner, shared = (
                    self._reach(self._root, held.owner, None),
                    self._reach(self._root, twin.owner, twin.name),
                )
                plain = is_plain(held.name)
                yield (
                    f"{owner}.{held.name} = {shared}" if plain else f"setattr({owner}, {literal(held.name)}, {shared})"
                )


_NO_NAMES = ("Module", "Sequential", "Block", "GraphModule", "OnnxModule", "ExportedModel", "Twin")


def _tensor_member(held: Held) -> Member:
    tensor = held.tensor
    usual = torch.int64 if held.is_literal and not tensor.is_floating_point() else torch.float32
    dtype = Setting("dtype", tensor.dtype, usual if tensor.dtype != torch.bool or not held.is_literal else torch.bool)
    if held.is_literal:
        values = torch.tensor([shortest(each) for each in tensor.flatten()], dtype=torch.float64).reshape(tensor.shape)
        listed = values.tolist() if tensor.is_floating_point() else tensor.tolist()
        return held.role, held.name, Construction("torch.tensor", (Setting("values", listed), dtype))
    sizes = [Setting("size", size) for size in tensor.shape] or [Setting("size", ())]
    made = Construction("torch.zeros", (*sizes, dtype))
    if held.role == "parameter":
        made = Construction(
            "nn.Parameter", (Setting("data", made), Setting("requires_grad", tensor.requires_grad, True))
        )
    return held.role, held.name, made


def _outline(made: Any) -> Any:
    if not isinstance(made, Construction):
        return None
    return made.callee, tuple((each.name, _outline(each.value)) for each in made.settings)


def _settings(made: Construction) -> Iterator[Setting]:
    for setting in made.settings:
        yield from _settings(setting.value) if isinstance(setting.value, Construction) else (setting,)


def _filling(column: tuple[Setting, ...], parameters: dict[str, tuple[Any, ...]]) -> Any:
    """The value that a setting has in all modules of a class, or else the argument that it follows from."""
    values = tuple(setting.value for setting in column)
    if len(set(map(repr, values))) == 1:
        return values[0]
    for name, known in parameters.items():
        if repr(known) == repr(values):
            return _Code(name)
    for name, known in parameters.items():
        are_sizes = all(type(each) is int and each > 4 for each in (*known, *values))
        if are_sizes and values == tuple(values[0] // known[0] * each for each in known):
            return _Code(f"{values[0] // known[0]} * {name}")
    name = unused(identifier(column[0].name), parameters)
    parameters[name] = values
    return _Code(name)


def _filled(made: Construction, fillings: Iterator[Any]) -> Construction:
    def fill(setting: Setting) -> Setting:
        nested = isinstance(setting.value, Construction)
        return replace(setting, value=_filled(setting.value, fillings) if nested else next(fillings))

    return replace(made, settings=tuple(map(fill, made.settings)))


def _member_lines(role: str, name: str, made: Construction) -> list[str]:
    if role in ("module", "parameter") and is_plain(name):
        return _wrapped(made, f"self.{name} = ", "", 8)
    method = {"module": "add_module", "parameter": "register_parameter"}.get(role, "register_buffer")
    return _wrapped(made, f"self.{method}({literal(name)}, ", ", persistent=False)" if role == "constant" else ")", 8)


def _wrapped(item: Any, before: str, after: str, indent: int) -> list[str]:
    """On one line if it fits, and otherwise with a line for each argument."""
    if not isinstance(item, Construction):
        return [before + (item.text if isinstance(item, _Code) else literal(item)) + after]
    opening, closing = _BRACKETS.get(item.callee, (f"{item.callee}(", ")"))
    given = [each for each in item.settings if each.default is ... or each.value != each.default]
    parts = [_wrapped(each.value, *_around(item.callee, each), indent + 4) for each in given]
    if item.callee in _LISTS and len(parts) > 2 and len(parts[0]) == 1 and all(each == parts[0] for each in parts):
        repeated = f"{parts[0][0]} for _ in range({len(parts)})"
        parts = [[f"*[{repeated}]" if item.callee == "nn.Sequential" else repeated]]
    line = f"{before}{opening}{', '.join(each[0] for each in parts)}{closing}{after}"
    if not parts or (all(len(each) == 1 for each in parts) and indent + len(line) <= _WIDTH + 8):
        return [line]
    comma = "" if " for _ in " in parts[0][0][-24:] and len(parts) == 1 else ","
    inner = [f"    {text}" for each in parts for text in (*each[:-1], each[-1] + comma)]
    return [before + opening, *inner, closing + after]


_BRACKETS = {
    "nn.ModuleList": ("nn.ModuleList([", "])"),
    "nn.ModuleDict": ("nn.ModuleDict({", "})"),
    "OrderedDict": ("nn.Sequential(OrderedDict([", "]))"),
}


def _around(callee: str, setting: Setting) -> tuple[str, str]:
    if callee == "OrderedDict":
        return f"({literal(setting.name)}, ", ")"
    if callee == "nn.ModuleDict":
        return f"{literal(setting.name)}: ", ""
    return "" if setting.default is ... else f"{setting.name}=", ""
