"""The tree of modules that the source defines, and where each tensor lives in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.fx import Graph, Node

from jitkit_converters.export import nodes
from jitkit_converters.export.listing import Listing
from jitkit_converters.export.names import identifier, is_plain, unused

_LONGEST_LITERAL = 8
_MODULE_MEMBERS = frozenset(dir(nn.Module()))


@dataclass(frozen=True)
class Setting:
    """An argument of a constructor."""

    name: str
    value: Any
    default: Any = ...
    """`...` marks one that is given by position."""


@dataclass(frozen=True)
class Construction:
    callee: str
    settings: tuple[Setting, ...] = ()


@dataclass(eq=False)
class Part:
    """One module."""

    name: str
    parent: Part | None
    kind: str = "Block"
    children: dict[str, Part] = field(default_factory=dict)
    tensors: dict[str, Held] = field(default_factory=dict)
    stock: Construction | None = None
    """The layer of `torch.nn` that this is exactly."""

    @property
    def lineage(self) -> tuple[Part, ...]:
        """From a child of the root down to this part."""
        return () if self.parent is None else (*self.parent.lineage, self)

    def within(self, other: Part) -> bool:
        return other.parent is None or other in self.lineage

    def walk(self) -> Iterator[Part]:
        """Children before their parents."""
        for child in self.children.values():
            yield from child.walk()
        yield self

    def free_name(self, name: str) -> str:
        return unused(name, {*self.children, *self.tensors, *_MODULE_MEMBERS})

    def hold(self, name: str, tensor: Tensor, role: Literal["parameter", "buffer", "constant"]) -> Held:
        self.tensors[name] = Held(self, name, tensor, role)
        return self.tensors[name]


@dataclass(frozen=True, eq=False)
class Held:
    owner: Part
    name: str
    tensor: Tensor
    role: Literal["parameter", "buffer", "constant"]

    @property
    def key(self) -> str:
        return ".".join([*(part.name for part in self.owner.lineage), self.name])

    @property
    def is_literal(self) -> bool:
        return self.role == "constant" and 0 < self.tensor.numel() <= _LONGEST_LITERAL and not self.tensor.is_complex()


def held_by(item: Any) -> Held | None:
    return item.meta.get("held") if isinstance(item, Node) else None


def scope_of(node: Node) -> tuple[tuple[str, Part], ...]:
    """`nodes.frames`, with parts in place of their names."""
    return tuple(node.meta.get("scope", ()))


def module_tree(module: nn.Module, code: Listing, keep_names: bool) -> Part:
    """The root. Each node of the graph learns its scope, and each that reads a tensor learns where it is held."""
    builder = _Builder(type(module).__name__, keep_names)
    for name, each in module.named_modules(remove_duplicate=False):
        builder.part(name).kind = type(each).__name__
    aliases: dict[int, list[Held]] = {}
    for key, tensor in code.state.items():
        path, _, name = key.rpartition(".")
        owner = builder.part(path)
        held = owner.hold(
            builder.name(owner, name), tensor, "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
        )
        aliases.setdefault(id(tensor), []).append(held)
    for node in code.graph.nodes:
        node.meta["scope"] = tuple((key, builder.part(name)) for key, name in nodes.frames(node))
    for node in code.graph.find_nodes(op="get_attr"):
        for user in [] if nodes.is_training_flag(node) else list(node.users):
            scope = scope_of(user)[-1][1] if scope_of(user) else builder.root
            if node.target in code.state:
                options = aliases[id(code.state[node.target])]
                held = next((each for each in options if each.owner.within(scope)), options[0])
            else:
                held = _constant_in(scope, node, code.constants[node.target])
            user.replace_input_with(node, _reader(code.graph, node, held))
    nodes.remove_unused(code.graph)
    return builder.root


def _constant_in(scope: Part, node: Node, tensor: Tensor) -> Held:
    """Each module that uses a constant holds it, so that none has to be handed down."""
    known = next((held for held in scope.tensors.values() if held.tensor is tensor), None)
    name = identifier(str(node.target).rpartition(".")[2], "constant")
    # Numbered within the module, equal blocks read alike.
    name = "constant" if name.rstrip("0123456789_").lower() in ("c", "constant") else name
    return known or scope.hold(scope.free_name(name), tensor, "constant")


def _reader(graph: Graph, node: Node, held: Held) -> Node:
    with graph.inserting_before(node):
        reader = graph.create_node("get_attr", node.target, name="held")
    reader.meta.update(val=nodes.value(node), held=held)
    return reader


class _Builder:
    def __init__(self, kind: str, keep_names: bool) -> None:
        self.root = Part("", None, kind)
        self._parts = {"": self.root}
        self._keep_names = keep_names

    def part(self, path: str) -> Part:
        if path not in self._parts:
            above, _, name = path.rpartition(".")
            parent = self.part(above)
            name = self.name(parent, name)
            self._parts[path] = parent.children[name] = Part(name, parent)
        return self._parts[path]

    def name(self, owner: Part, name: str) -> str:
        fits = name and (self._keep_names or is_plain(name) or (name.isascii() and name.isdigit()))
        return owner.free_name(name if fits else identifier(name, "weight"))
