"""Finding `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which a capture dissolves into many operators.

Their operators differ with each exporter and version of torch. So the settings are guessed, and a guess is taken
if that layer gives the same result as the submodule's operators do, on random weights and inputs.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, map_arg

from jitkit_converters.export import nodes
from jitkit_converters.source.layers import call_layer, calls_of, construction
from jitkit_converters.source.tree import Part, held_by, scope_of
from jitkit_converters.torch_compat import OpOverload, schema_of, size_hint

_ATTENTION, _ENCODER = "MultiheadAttention", "TransformerEncoderLayer"
_LONGEST = 2**24
"""Elements of an input; beyond that, trying the guesses would take too long."""


@dataclass(frozen=True)
class _Guess:
    settings: dict[str, Any]
    order: tuple[int, ...]
    """Which of the call's inputs each argument is."""


@dataclass(frozen=True)
class _Run:
    """One call of a submodule."""

    inside: list[Node]
    inputs: list[Node]
    output: Node


def use_stock_attention(graph: Graph) -> None:
    verdicts: dict[str, _Guess | None] = {}
    for kind in (_ENCODER, _ATTENTION):
        for part, calls in calls_of(graph).items():
            if part.kind != kind or len(calls) != 1 or (run := _as_run(part, calls[0])) is None:
                continue
            key = _outline(run)
            if key not in verdicts:
                with torch.random.fork_rng([]), torch.no_grad():
                    verdicts[key] = _recognise(part, run)
            if guess := verdicts[key]:
                _replace(graph, part, run, guess)
    nodes.remove_unused(graph)


def _is_tensor(node: Node) -> bool:
    return isinstance(nodes.value(node), Tensor)


def _as_run(part: Part, inside: list[Node]) -> _Run | None:
    members = set(inside)
    outer = dict.fromkeys(each for node in inside for each in node.all_input_nodes if each not in members)
    inputs = [each for each in outer if _is_tensor(each) and not ((held := held_by(each)) and held.owner.within(part))]
    outputs = [node for node in inside if _is_tensor(node) and not members.issuperset(node.users)]
    plain = all(nodes.value(each).dim() == 3 and nodes.value(each).dtype == torch.float32 for each in inputs)
    if not plain or not 0 < len(inputs) <= 3 or len(outputs) != 1 or any(map(nodes.conditions, inside)):
        return None
    return _Run(inside, inputs, outputs[0])


def _outline(run: _Run) -> str:
    """Equal for calls that compute alike, so that a stack of layers is tried once."""
    place = {node: index for index, node in enumerate([*run.inputs, *run.inside])}

    def name(node: Node) -> Any:
        return place.get(node), getattr(held_by(node), "name", None), getattr(nodes.value(node), "shape", None)

    return repr([(node.target, map_arg((node.args, node.kwargs), name)) for node in run.inside])


def _recognise(part: Part, run: _Run) -> _Guess | None:
    skipped = len(part.lineage)
    held = {each.key.split(".", skipped)[-1]: each for inner in part.walk() for each in inner.tensors.values()}
    shapes = [[size_hint(size) for size in nodes.value(each).shape] for each in run.inputs]
    if any(each.role != "parameter" for each in held.values()) or any(torch.Size(s).numel() > _LONGEST for s in shapes):
        return None
    torch.default_generator.manual_seed(0)
    state = {key: torch.randn(each.tensor.shape) / each.tensor.shape[-1] ** 0.5 for key, each in held.items()}
    state |= {key: tensor + 1 for key, tensor in state.items() if key.startswith("norm")}
    inputs = [torch.randn(shape) for shape in shapes]
    expected = _evaluate(run, inputs, {each: state[key] for key, each in held.items()})
    for guess in _guesses(part.kind, run, state):
        try:
            with torch.device("meta"):
                layer = getattr(nn, part.kind)(**guess.settings)
            layer.load_state_dict(state, assign=True)
            result = layer.eval()(*(inputs[index] for index in guess.order))
        except (RuntimeError, AssertionError):
            continue
        result = result[0] if part.kind == _ATTENTION else result
        if result.shape == expected.shape and torch.allclose(result, expected, 0, 2e-5 * float(expected.abs().max())):
            return guess
    return None


def _evaluate(run: _Run, inputs: list[Tensor], weights: dict[Any, Tensor]) -> Any:
    values: dict[Node, Any] = {node: tensor.clone() for node, tensor in zip(run.inputs, inputs, strict=True)}

    def read(node: Node) -> Any:
        if node in values or nodes.is_training_flag(node):
            return values.get(node, False)
        return weights[held_by(node)] if held_by(node) else size_hint(nodes.value(node))

    for node in run.inside:
        args, kwargs = map_arg((node.args, node.kwargs), read)
        if isinstance(node.target, OpOverload):
            args = tuple(kwargs[each.name] for each in schema_of(node.target).arguments if not each.kwarg_only)
            kwargs = {each.name: kwargs[each.name] for each in schema_of(node.target).arguments if each.kwarg_only}
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[run.output]


def _guesses(kind: str, run: _Run, state: dict[str, Tensor]) -> Iterator[_Guess]:
    width = nodes.value(run.output).shape[-1]
    sizes = {
        size for node in run.inside if _is_tensor(node) for size in nodes.value(node).shape[-1:] if type(size) is int
    }
    heads = [width // size for size in sorted(sizes) if size and type(width) is int and width % size == 0]
    rates = [_rate(node) for node in run.inside if "p" in node.kwargs or "dropout_p" in node.kwargs]
    if len(set(rates)) > 1 or (kind == _ENCODER and any(rates) and len(rates) != 4):
        return
    for count, batch_first in itertools.product(heads, (True, False)):
        shared = {"dropout": rates[0] if rates else 0.0, "batch_first": batch_first}
        shared["bias"] = any(key.endswith("in_proj_bias") for key in state)
        if kind == _ATTENTION:
            orders = itertools.product(range(len(run.inputs)), repeat=3)
            yield from (_Guess({"embed_dim": width, "num_heads": count, **shared}, order) for order in orders)
        elif "linear1.weight" in state and len(run.inputs) == 1:
            settings = {"d_model": width, "nhead": count, "dim_feedforward": len(state["linear1.weight"]), **shared}
            settings["layer_norm_eps"] = next((node.kwargs["eps"] for node in run.inside if "eps" in node.kwargs), 1e-5)
            settings |= {"activation": "gelu"} if any(nodes.operator_name(n) == "gelu" for n in run.inside) else {}
            yield from (_Guess(settings | {"norm_first": first}, (0,)) for first in (False, True))


def _rate(node: Node) -> Any:
    rate = node.kwargs.get("p", node.kwargs.get("dropout_p"))
    return rate.args[1] if isinstance(rate, Node) and rate.target is nodes.choose else rate


def _replace(graph: Graph, part: Part, run: _Run, guess: _Guess) -> None:
    part.stock = construction(part.kind, guess.settings)
    scope = tuple(itertools.takewhile(lambda frame: frame[1] is not part, scope_of(run.output)))
    with graph.inserting_after(run.inside[-1]):
        call = graph.call_function(call_layer, tuple(run.inputs[index] for index in guess.order))
    call.meta.update(val=nodes.value(run.output), scope=scope, layer=part, conditions=())
    call.meta["ending"] = ", need_weights=False)[0]" if part.kind == _ATTENTION else ")"
    run.output.replace_all_uses_with(call)
    for node in reversed(run.inside):
        node.meta["scope"] = scope
        if not node.users:
            graph.erase_node(node)
