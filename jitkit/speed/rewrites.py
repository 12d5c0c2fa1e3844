"""Rewrites of a captured graph that keep its mathematics and run faster on a CPU.

Each follows fixed rules on shapes, so a run is the same every time. docs/speed.md gives the measurements.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from jitkit.speed.small_maps import dense_convolution, depthwise_convolution, pixel_convolution
from jitkit.speed.tracing import arguments, changed_in_place, shape_of, tensor_of
from jitkit_converters.torch_compat import UNSAFE_VIEW, find_schema

aten = torch.ops.aten
Shape = tuple[int, ...]


def speed_up(graph: fx.GraphModule) -> list[str]:
    """Rewrites `graph` in place, and names the rewrites that applied."""
    if not _is_safe_to_rewrite(graph):
        return []
    rewrites = {
        "pooling before ReLU": _pool_before_relu,
        "channels last": _channels_last,
        "small maps as matrix products": _small_maps,
    }
    applied = [name for name, rewrite in rewrites.items() if rewrite(graph)]
    if applied:
        views_to_reshapes(graph.graph)
        graph.recompile()
    return applied


def views_to_reshapes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in (aten.view.default, UNSAFE_VIEW):
            node.target = aten.reshape.default
        elif node.target is aten.view_as.default:
            node.target = aten.reshape_as.default


def _is_safe_to_rewrite(graph: fx.GraphModule) -> bool:
    """Another layout turns views into copies, which code that writes through a view, or reads strides, would notice."""
    for node in graph.graph.nodes:
        if any(word in str(node.target) for word in ("as_strided", "view_as_complex", "view.dtype", "set_grad")):
            return False
        for target in changed_in_place(node):
            while target.op != "get_attr":
                if len(target.users) > 1:
                    return False
                if not may_be_view(target):
                    break
                target = target.all_input_nodes[0]
    return True


def may_be_view(node: fx.Node) -> bool:
    schema = find_schema(node.target)
    return bool(node.all_input_nodes) and (schema is None or any(r.alias_info is not None for r in schema.returns))


def _pool_before_relu(graph: fx.GraphModule) -> bool:
    """The maximum of ReLUs is the ReLU of the maximum, of which there are far fewer."""
    changed = False
    for pool in graph.graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        relu = pool.args[0]
        if relu.target in (aten.relu.default, aten.relu_.default) and len(relu.users) == 1:
            with graph.graph.inserting_after(pool):
                moved = graph.graph.call_function(aten.relu.default, (pool,))
            moved.meta = pool.meta
            pool.replace_all_uses_with(moved, lambda user, moved=moved: user is not moved)
            pool.replace_input_with(relu, relu.args[0])
            graph.graph.erase_node(relu)
            changed = True
    return changed


def _channels_last(graph: fx.GraphModule) -> bool:
    """oneDNN works on channels-last data as it is; otherwise each convolution reorders its input and its output."""
    convolutions = [node for node in graph.graph.nodes if _is_convolution(node)]
    for node in convolutions:
        with graph.graph.inserting_before(node):
            converted = graph.graph.call_function(to_channels_last, (node.args[0],))
        converted.meta = node.args[0].meta
        node.update_arg(0, converted)
    return bool(convolutions)


def _small_maps(graph: fx.GraphModule) -> bool:
    changed = False
    for node in filter(_is_convolution, list(graph.graph.nodes)):
        named = arguments(node)
        if isinstance(named["padding"], str) or set(named["dilation"]) != {1}:
            continue
        faster = _small_map_form(
            shape_of(named["weight"]), shape_of(named["input"]), shape_of(node), named["groups"], named["padding"]
        )
        if faster is not None:
            stride, padding = ((named[name][0], named[name][-1]) for name in ("stride", "padding"))
            node.target, node.kwargs = faster, {}
            node.args = (named["input"], named["weight"], named["bias"], stride, padding)
            changed = True
    return changed


def _small_map_form(
    weight: Shape, x: Shape, y: Shape, groups: int, padding: list[int]
) -> Callable[..., torch.Tensor] | None:
    if len(weight) != 4 or len(x) != 4 or x[0] < 16:
        return None
    taps, pixels_in, pixels_out = weight[2] * weight[3], x[2] * x[3], y[2] * y[3]
    if groups == 1 and taps > 1 and min(weight[:2]) >= 64 and pixels_out <= 16 and pixels_in <= 64:
        return dense_convolution
    if groups == taps == pixels_in == pixels_out == 1 and not any(padding):
        return pixel_convolution
    if groups == weight[0] == x[1] > 1 and pixels_in <= min(taps, 16):
        return depthwise_convolution
    return None


def convolution_weights(graph: fx.GraphModule) -> list[torch.nn.Parameter]:
    """Those that the rewritten graph would otherwise have to copy to channels last at each call."""
    nodes = [node for node in graph.graph.nodes if _is_convolution(node) or node.target is dense_convolution]
    weights = [tensor_of(graph, node.args[1]) for node in nodes if node.args[1].op == "get_attr"]
    return [
        weight
        for weight in weights
        if isinstance(weight, torch.nn.Parameter)
        and weight.is_contiguous()
        and not weight.is_contiguous(memory_format=torch.channels_last)
    ]


def to_channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.to(memory_format=torch.channels_last)


def _is_convolution(node: fx.Node) -> bool:
    kinds = (aten.conv2d.default, aten.conv2d.padding, aten.convolution.default)
    return node.target in kinds and len(shape_of(node)) == 4 and not arguments(node).get("transposed")
