"""Cutting a captured graph where its frozen beginning ends."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from jitkit.core.devices import seed_devices
from jitkit.core.difference import difference
from jitkit.core.tolerances import SPLIT_GRAPH
from jitkit.probing.batch import Batch
from jitkit.probing.independence import sample_dependence
from jitkit.probing.running import cloned
from jitkit.speed.rewrites import may_be_view, to_channels_last, views_to_reshapes
from jitkit.speed.tracing import arguments, changed_in_place, shape_of, tensor_of


@dataclass(frozen=True)
class Halves:
    """`rest(*prefix(*inputs))` is the whole graph, and `prefix` gives the same for a sample whenever it is asked."""

    prefix: fx.GraphModule
    rest: fx.GraphModule
    rows: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    """The shape and dtype of each feature of one sample."""

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.rows)


def cuts(graph: fx.GraphModule, changing: Collection[Tensor]) -> list[Halves]:
    """Cuts before the steps that are random or depend on the `changing` tensors: on every branch, then at the first.

    A cut leaves weights in the prefix, and features that have a row for each sample.
    """
    nodes, inputs = list(graph.graph.nodes), graph.graph.find_nodes(op="placeholder")
    if len(sizes := {shape_of(node)[:1] for node in inputs}) > 1 or () in sizes:
        return []
    steps, first_live = _frozen_steps(graph, inputs, {id(tensor) for tensor in changing})
    found = []
    for count in dict.fromkeys((len(steps), first_live)):
        early = set(steps[:count])
        # A change of layout goes with its convolution, or a map that several read would be stored for each.
        early -= {node for node in early if node.target is to_channels_last and early.isdisjoint(node.users)}
        features = [node for node in steps if node in early and not early.issuperset(node.users)]
        if {shape_of(node)[:1] for node in features} != sizes:
            continue
        prefix = _extract(graph, inputs, _ancestors(nodes, features) - set(inputs), tuple(features))
        if prefix.graph.find_nodes(op="get_attr"):
            rest = _extract(graph, features, set(nodes[:-1]) - early, nodes[-1].args[0])
            found.append(Halves(prefix, rest, tuple((shape_of(node)[1:], node.meta["val"].dtype) for node in features)))
    return found


@torch.no_grad()
def holds(halves: Halves, graph: fx.GraphModule, example: tuple[Tensor, ...]) -> bool:
    """Whether the halves make the whole, and a sample's features are its own. Runs the model; seeds the generator."""
    features, batch = halves.prefix(*cloned(example)), Batch(example, (0,) * len(example), len(example[0]))
    if batch.size < 2 or len({feature.untyped_storage().data_ptr() for feature in features}) < len(features):
        return False  # Stored apart, two views of one tensor would no longer see each other's changes.
    seed_devices(0, example[0].device)
    whole = graph(*cloned(example))
    seed_devices(0, example[0].device)
    parts = halves.rest(*(feature.clone(memory_format=torch.contiguous_format) for feature in features))
    if not difference(parts, whole).within(SPLIT_GRAPH):
        return False
    return sample_dependence(halves.prefix, batch, batch.size) <= SPLIT_GRAPH


def _frozen_steps(graph: fx.GraphModule, inputs: list[fx.Node], changing: set[int]) -> tuple[list[fx.Node], int]:
    """The steps on the inputs that can be computed once and for all, and how many come before the first that cannot."""
    early, live, stops = dict.fromkeys(inputs), set[fx.Node](), list[int]()
    for node in list(graph.graph.nodes)[len(inputs) : -1]:
        sources, written = node.all_input_nodes, changed_in_place(node)
        is_live = (
            (node.op == "get_attr" and id(tensor_of(graph, node)) in changing)
            or any(source in live for source in sources)
            or any(target not in early for target in written)
            or _varies(node)
        )
        shared = (target in early and (len(target.users) > 1 or may_be_view(target)) for target in written)
        filled = (target not in early and target not in live and target.op != "get_attr" for target in written)
        if ((stops or is_live) and any(shared)) or any(filled):
            break  # Other steps that read that memory could change places with this one.
        live.update(target for target in written if target not in early)
        on_input = any(source in early for source in sources)
        if is_live:
            live.add(node)
            stops += [len(early)] * on_input
        elif on_input:
            early[node] = None
    return list(early), min(stops, default=len(early))


def _varies(node: fx.Node) -> bool:
    """Whether the step is random, or uses the statistics of its batch."""
    named = arguments(node)
    if named.get("running_mean") is not None or "batch_norm" in str(node.target):
        return bool(named.get("training", named.get("use_input_stats", False)))
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    switches = [named[name] for name in ("train", "training", "dropout", "dropout_p") if name in named]
    return all(switches) and not ("dropout" in str(node.target) and named.get("p") == 0)


def _ancestors(nodes: list[fx.Node], of: list[fx.Node]) -> set[fx.Node]:
    needed = set(of)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _extract(
    source: fx.GraphModule, inputs: list[fx.Node], kept: set[fx.Node], result: fx.node.Argument
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in source.graph.nodes:
        if node in kept:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(result, copies.__getitem__))
    views_to_reshapes(graph)  # Stored features have other strides than the traced ones.
    return fx.GraphModule(source, graph)
