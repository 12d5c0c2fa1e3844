"""Undoing what tracers make of everyday code, so that a listing reads as it was once written."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from jitkit_converters.export import nodes
from jitkit_converters.export.listing import Listing
from jitkit_converters.torch_compat import OpOverload, overload_name, schema_of

aten = torch.ops.aten
_ARITHMETIC = ("add", "sub", "mul", "div")


def simplify(code: Listing) -> None:
    for rewrite in (_out_of_place, _linear, _convolution, _mark_zero_state, _with_short_floats):
        for node in list(code.graph.nodes):
            rewrite(node)
    for node in list(code.graph.nodes):
        _without_copy_of_constant(node, code.constants)
        _with_number(node, code.constants)
    nodes.remove_unused(code.graph)


def _become(node: Node, op: OpOverload, *args: Any) -> None:
    node.target, node.kwargs = op, nodes.by_keyword(op, args, {})


def _out_of_place(node: Node) -> None:
    """`x.add_(y)` is `x + y` where nothing else sees `x`."""
    name, x = nodes.operator_name(node), node.kwargs.get("self")
    if not (name.endswith("_") and name[:-1] in _ARITHMETIC and isinstance(x, Node) and len(x.users) == 1):
        return
    other = node.kwargs["other"]
    widens = isinstance(other, Node) and getattr(nodes.value(other), "dtype", None) != nodes.value(x).dtype
    if isinstance(node.target, OpOverload) and _owns_memory(x) and not widens:
        node.target = getattr(getattr(aten, name[:-1]), overload_name(node.target))


def _owns_memory(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or "dropout" in nodes.operator_name(node):
        return False
    return all(result.alias_info is None for result in schema_of(node.target).returns)


def _linear(node: Node) -> None:
    given: Any = node.kwargs
    is_plain = node.target is aten.addmm.default and given["alpha"] == given["beta"] == 1
    if is_plain and nodes.operator_name(given["mat2"]) == "t" and nodes.value(given["self"]).dim() == 1:
        _become(node, aten.linear.default, given["mat1"], given["mat2"].kwargs["self"], given["self"])


def _convolution(node: Node) -> None:
    given: Any = node.kwargs
    if nodes.operator_name(node) not in ("convolution", "_convolution"):
        return
    rank = nodes.value(given["weight"]).dim() - 2
    common = [given[name] for name in ("input", "weight", "bias", "stride", "padding")]
    if given["transposed"]:
        op = getattr(aten, f"conv_transpose{rank}d")
        op = op.default if rank == 1 else op.input
        _become(node, op, *common, given["output_padding"], given["groups"], given["dilation"])
    else:
        _become(node, getattr(aten, f"conv{rank}d").default, *common, given["dilation"], given["groups"])


def _with_short_floats(node: Node) -> None:
    """ONNX stores an epsilon of 1e-05 in 32 bits, which reads back as 9.999999747378752e-06."""
    if getattr(nodes.value(node), "dtype", None) == torch.float32:
        for name, item in node.kwargs.items():
            if isinstance(item, float) and name == "momentum":
                node.update_kwarg(name, round(item, 6))
            elif isinstance(item, float) and torch.tensor(item).item() == item:
                node.update_kwarg(name, shortest(torch.tensor(item)))


def _mark_zero_state(node: Node) -> None:
    """Marks a recurrent layer that starts from zeros, which `nn.LSTM` and its kin make by themselves."""
    state: Any = node.kwargs.get("hx")
    states = state if isinstance(state, list | tuple) else [state]
    if all(nodes.operator_name(each) == "zeros" and list(each.users) == [node] for each in states):
        node.meta["zero_state"] = True


def _without_copy_of_constant(node: Node, constants: dict[str, Tensor]) -> None:
    source: Any = node.kwargs.get("self")
    is_copy = nodes.operator_name(node) in ("clone", "detach") and isinstance(source, Node)
    if is_copy and source.target in constants and _is_only_read(node):
        node.replace_all_uses_with(source)


def _is_only_read(node: Node) -> bool:
    return all(
        _owns_memory(user) or (nodes.operator_name(user) == "detach" and _is_only_read(user)) for user in node.users
    )


def _with_number(node: Node, constants: dict[str, Tensor]) -> None:
    """A trace stores the 2 of `x * 2` as a tensor."""
    x, other = node.kwargs.get("self"), node.kwargs.get("other")
    if nodes.operator_name(node).rstrip("_") in _ARITHMETIC and isinstance(x, Node) and isinstance(other, Node):
        number = constants.get(other.target) if isinstance(other.target, str) and other.op == "get_attr" else None
        if number is not None and number.dim() == 0 and nodes.value(x).dim() and nodes.value(x).is_floating_point():
            node.update_kwarg("other", shortest(number))


def shortest(number: Tensor) -> Any:
    """The number with the fewest digits that gives the same element: 0.1, not 0.10000000149011612."""
    exact = number.item()
    # Rounded up, the largest number of a type would overflow as an operator's argument.
    if isinstance(exact, float) and abs(exact) < torch.finfo(number.dtype).max:
        for digits in range(1, 10):
            if torch.tensor(short := float(f"{exact:.{digits}g}"), dtype=number.dtype).item() == exact:
                return short
    return exact
