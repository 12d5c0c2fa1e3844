"""Cutting a captured graph where its frozen beginning ends."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from jitkit.core.difference import difference
from jitkit.core.tolerances import SPLIT_GRAPH
from jitkit.probing.batch import Batch
from jitkit.probing.independence import sample_dependence
from jitkit.speed.tracing import arguments, changed_in_place, shape_of, tensor_of


@dataclass(frozen=True)
class Halves:
    """`rest(*prefix(x))` is the whole graph, and `prefix` gives the same for a sample whenever it is asked."""

    prefix: fx.GraphModule
    rest: fx.GraphModule
    shapes: tuple[tuple[int, ...], ...]
    """Of the features of one sample."""


def cut(graph: fx.GraphModule, changing: Collection[Tensor]) -> Halves | None:
    """Cut before the first step on the input that is random or depends on the `changing` tensors.

    None where that leaves no weights in the prefix, or features that do not have a row for each sample.
    """
    nodes = list(graph.graph.nodes)
    early = _frozen_steps(graph, nodes, {id(tensor) for tensor in changing})
    features = [node for node in early if any(user not in early for user in node.users)]
    size = shape_of(nodes[0])[0]
    if not features or any(shape_of(node)[:1] != (size,) for node in features):
        return None
    prefix = _extract(graph, nodes[:1], _ancestors(nodes, features) - {nodes[0]}, tuple(features))
    if not any(node.op == "get_attr" for node in prefix.graph.nodes):
        return None
    rest = _extract(graph, features, set(nodes[:-1]) - set(early), nodes[-1].args[0])
    return Halves(prefix, rest, tuple(shape_of(node)[1:] for node in features))


@torch.no_grad()
def holds(halves: Halves, graph: fx.GraphModule, example: Tensor) -> bool:
    """Whether the halves make the whole, and a sample's features are its own. Runs the model; seeds the generator."""
    features = halves.prefix(example.clone())
    if len({feature.untyped_storage().data_ptr() for feature in features}) < len(features):
        return False  # Stored apart, two views of one tensor would no longer see each other's changes.
    torch.manual_seed(0)
    whole = graph(example.clone())
    torch.manual_seed(0)
    parts = halves.rest(*(feature.clone() for feature in features))
    batch = Batch((example,), (0,), len(example))
    # The graph's views hold for the strides that it was traced with.
    dependence = sample_dependence(lambda rows: halves.prefix(example.clone().copy_(rows)), batch, batch.size)
    return difference(parts, whole).within(SPLIT_GRAPH) and dependence <= SPLIT_GRAPH


def _frozen_steps(graph: fx.GraphModule, nodes: list[fx.Node], changing: set[int]) -> dict[fx.Node, None]:
    """The steps that depend on the input, in order, up to the first that cannot be computed once and for all."""
    early, live = {nodes[0]: None}, set()
    for node in nodes[1:-1]:
        sources = node.all_input_nodes
        is_live = (
            (node.op == "get_attr" and id(tensor_of(graph, node)) in changing)
            or any(source in live for source in sources)
            or any(target not in early for target in changed_in_place(node))
            or _varies(node)
        )
        on_input = any(source in early for source in sources)
        if is_live and on_input:
            break
        if is_live:
            live.add(node)
        elif on_input:
            early[node] = None
    return early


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
    return fx.GraphModule(source, graph)
