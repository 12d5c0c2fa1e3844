"""One forward pass as a graph, for one mode and one set of shapes. It serves speed, and may give up."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from jitkit.core.autograd import backward_nodes
from jitkit.core.isolation import unchanged
from jitkit.core.state import find_state
from jitkit.speed.values import ValueReads
from jitkit_converters.torch_compat import BackwardCFunction, exclusive, find_schema, has_hooks, make_fx, tree_leaves


def trace(model: nn.Module, forward: Callable[..., Any], example: tuple[Any, ...]) -> fx.GraphModule | None:
    """The graph of `forward`, which runs `model`. It shares the model's tensors.

    None where a graph might not do what the model does: control flow that depends on the data, state outside of
    tensors, hooks, hand-written gradients, or Python code that came from no file.
    """
    if not _is_all_from_its_file(model) or not all(isinstance(value, Tensor) for value in example):
        return None
    results = []

    def run(*inputs: Tensor) -> Any:
        with ValueReads(inputs) as reads:
            results.append(forward(*inputs))
        if reads.found:
            raise ValueError("The graph would hold for these values only.")
        return results[0]

    with exclusive(tracing=True), unchanged(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before = _attributes(model)
        try:
            graph = make_fx(run, pre_dispatch=True)(*(value.clone() for value in example))
        except Exception:  # The tracer refuses in many ways, and the plain model is always there.
            return None
        if _attributes(model) != before or not _is_plain(tree_leaves(results[0])):
            return None
    results.clear()
    gc.collect(1)  # The tracer's reference cycles hold this pass's activations.
    return graph


def tensor_of(graph: fx.GraphModule, node: fx.Node) -> Any:
    """What a get_attr node stands for."""
    return getattr(graph, str(node.target))


def shape_of(node: Any) -> tuple[int, ...]:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    schema = find_schema(node.target)
    if schema is None:
        return {}
    named = {argument.name: argument.default_value for argument in schema.arguments}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def changed_in_place(node: fx.Node) -> list[fx.Node]:
    schema = find_schema(node.target)
    if schema is None or not schema.is_mutable:
        return []
    values = arguments(node)
    written = [values[a.name] for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    flat = [item for value in written for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, fx.Node)]


def _is_all_from_its_file(model: nn.Module) -> bool:
    state = find_state(model)
    if state is None or not state.runs_whole_batches or not state.is_pure:
        return False
    return all(
        (type(part) in state.module_types or type(part).__module__.startswith("torch.nn."))
        and "forward" not in vars(part)
        and not has_hooks(part)
        for part in model.modules()
    )


def _attributes(model: nn.Module) -> list[Any]:
    def mark(value: Any) -> Any:
        if isinstance(value, dict):
            return [(mark(key), mark(item)) for key, item in value.items()]
        if isinstance(value, list):
            return [mark(item) for item in value]
        return repr(value) if isinstance(value, bool | int | float | str) else id(value)

    return [mark(vars(part)) for part in model.modules()]


def _is_plain(outputs: list[Any]) -> bool:
    """Whether no other object may hide a tensor, and no gradient is written by hand."""
    known = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in outputs)
    return known and not any(isinstance(node, BackwardCFunction) for node in backward_nodes(outputs))
