"""The vocabulary of a listing: a `torch.fx.Graph` that is made to be printed as code, not to be run.

An operator's node has every argument as a keyword, defaults included. A `get_attr` node names a stored tensor, or
the flag `training`. A branch is not nested: each of its nodes carries its conditions, and `choose` joins the results.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from jitkit_converters.torch_compat import OpOverload, op_name, schema_of

Conditions = tuple[tuple[Node, bool], ...]
Frames = tuple[tuple[str, str], ...]
TRAINING = "training"
END = 2**62
"""A slice that ends here or later has no end."""
BOOKKEEPING = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size"}
"""The operators in which the exporter notes what it assumed."""
PASS_THROUGH = {"jitkit": "formality"}
"""Marks a node that passes its argument on, in the form that `cond` demands."""


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def require_size(tensor: Any, axis: int, size: int) -> None:
    assert tensor.shape[axis] == size


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def plain_output(value: Any) -> Any:
    """`value` in tuples, lists and dicts only, since no other class exists where a converted file is loaded."""
    if isinstance(value, Mapping):
        return {key: plain_output(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [plain_output(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def graph_modules(root: GraphModule) -> list[GraphModule]:
    """`root`, and the sides of its branches at any depth."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def conditions(node: Node) -> Conditions:
    """The values that must be true or false for `node` to run, outermost first."""
    return tuple(node.meta.get("conditions", ()))


def frames(node: Node) -> Frames:
    """The submodule calls within which `node` runs, outermost first: a key for the call, and the module's name."""
    return tuple(node.meta.get("frames", ()))


def value(node: Node) -> Any:
    """A stand-in for the result, with its dtype and symbolic shape."""
    return node.meta.get("val")


def is_training_flag(item: Any) -> bool:
    return isinstance(item, Node) and item.op == "get_attr" and item.target == TRAINING


def operator_name(node: Any) -> str:
    """Such as `conv2d` for a node of an aten operator, and empty for anything else."""
    target = getattr(node, "target", None)
    return op_name(target) if isinstance(target, OpOverload) and target.namespace == "aten" else ""


def mutates(node: Node) -> bool:
    """Whether the node matters apart from its result."""
    return node.target in (require, require_size) or (
        isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable
    )


def by_keyword(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema_of(op).arguments)
    }


def is_default(argument: torch.Argument, item: Any) -> bool:
    if not argument.has_default_value() or isinstance(item, Node):
        return False
    return bool((list(item) if isinstance(item, tuple | list) else item) == argument.default_value)


def remove_unused(graph: Graph) -> None:
    """Remove nodes whose results go nowhere, keeping those that change a tensor or decide a branch."""
    deciding: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "output") or node.users or mutates(node) or node in deciding:
            deciding.update(condition for condition, _ in conditions(node))
        else:
            graph.erase_node(node)


def branch_lines(previous: Conditions, current: Conditions) -> Iterator[tuple[int, Node | None, bool]]:
    """The `if` lines that lead from one statement's conditions to the next's: depth, condition (None: else), truth."""
    shared = next((i for i, (a, b) in enumerate(zip(previous, current, strict=False)) if a != b), len(previous))
    for depth in range(shared, len(current)):
        condition, truth = current[depth]
        is_else = depth == shared and previous[depth : depth + 1] == ((condition, True),)
        yield depth, None if is_else else condition, truth


def add_call(graph: Graph, target: Any, *args: Any) -> Node:
    """A new node, with the value that the tracer would have given it."""
    node = graph.call_function(target, args)
    node.meta["val"] = target(*map_arg(args, value))
    return node
