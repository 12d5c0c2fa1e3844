"""What a file computes, with its tensors sorted into weights, statistics and constants."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from onnx import TensorProto
from torch import Tensor

from jitkit_converters.errors import listed
from jitkit_converters.learned.places import fixed_finding, left_out_finding
from jitkit_converters.onnx.passes import batch_literals, constant_folding, quantized, weights
from jitkit_converters.onnx.passes.building import Stored
from jitkit_converters.onnx.passes.graph import Graph, Node
from jitkit_converters.protocol import Finding, Signature

HALVES = (torch.float16, torch.bfloat16)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision")
_NAMES_SHOWN = 4
_FEW_ROUNDINGS = 16


@dataclass(frozen=True)
class Plan:
    """Everything that lowering needs. It holds no weight, so it never changes."""

    graph: Graph
    signature: Signature
    constants: Mapping[str, Tensor]
    roles: weights.Roles
    fixed_batch: int | None
    widened: bool
    """Whether a half-precision file computes in float32."""


def plan_for(
    graph: Graph, stored: Mapping[str, Stored], signature: Signature
) -> tuple[Plan, dict[str, Tensor], list[Finding]]:
    """The plan, the first values of its weights and statistics, and what a user should know of them."""
    tensors = {name: item.tensor for name, item in stored.items()}
    takes_images = any(len(spec.shape or ()) == 4 for spec in signature.inputs)
    roles = weights.roles_of(graph, tensors, takes_images)
    unsavable = {name for name, item in stored.items() if item.slot is None}
    roles = replace(roles, weights=roles.weights - unsavable, statistics=roles.statistics - unsavable)
    tensors |= {name: tensors[alias.source].clone() for name, alias in reversed(list(roles.aliases.items()))}
    tensors |= {name: each.to_floats(tensors[name]) for name, each in roles.qparams.items()}
    graph = graph.rewrite(lambda node: [] if node.outputs and node.outputs[0] in roles.aliases else [node])
    widened = any(tensors[name].dtype in HALVES for name in roles.weights)
    widened = widened and not any(node.op_type == "BitCast" for node in graph.walk())
    if widened:
        tensors = {name: _widen(tensor) for name, tensor in tensors.items()}
        graph = graph.rewrite(_widen_node)
    state = {name: tensors.pop(name) for name in list(tensors) if name in roles.weights or name in roles.statistics}
    graph = constant_folding.fold(graph, tensors)
    plan = Plan(graph, signature, tensors, roles, batch_literals.fixed_batch(signature), widened)
    return plan, state, list(_findings(plan))


def own_statistics(plan: Plan) -> set[str]:
    """The values that are a buffer of statistics itself, and so can be updated in place."""
    found = set(plan.roles.statistics)
    for node in plan.graph.walk():
        keeps_tensor = node.op_type == "Identity" or (node.op_type == "Cast" and node.attributes["to"] == 1)
        if keeps_tensor and node.inputs[0] in found:
            found.update(node.outputs)
    return found


def can_update(node: Node, statistics: set[str]) -> bool:
    return node.operator is None or all(node.input(index) in statistics for index in node.operator.statistics)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def _widen_node(node: Node) -> list[Node]:
    attributes = {
        name: _widen(value) if isinstance(value, Tensor) else value for name, value in node.attributes.items()
    }
    for name in TYPE_ATTRIBUTES:
        if attributes.get(name) in (TensorProto.FLOAT16, TensorProto.BFLOAT16, "FLOAT16"):
            attributes[name] = TensorProto.FLOAT
    return [replace(node, attributes=attributes)]


def _findings(plan: Plan) -> Iterator[Finding]:
    roles, nodes, statistics = plan.roles, list(plan.graph.walk()), own_statistics(plan)
    if roles.aliases:
        yield Finding(
            "merged_weights",
            f"The exporter merged {_some(reversed(list(roles.aliases)))} into other tensors of equal values. "
            "They train apart, and saving gives each a tensor of its own in place of its Identity node.",
        )
    yield from fixed_finding({name: what for name, what in roles.fixed.items() if name in roles.weights})
    yield from left_out_finding(roles.left_out)
    if roles.shared:
        yield Finding("shared_weights", f"Several nodes read {_some(roles.shared)}. Each stays one parameter.")
    if roles.qparams:
        yield Finding(
            "quantized_weights",
            f"{_some(roles.qparams)} are quantized. They train as floats through the rounding and are saved as "
            "integers with the same scales, so a step smaller than a scale changes nothing by itself.",
        )
    if packed := [*roles.packed, *(node.inputs[1] for node in nodes if node.op_type == "MatMulNBits")]:
        yield Finding(
            "untrainable_weights",
            f"{_some(packed)} are stored in a form that jitkit cannot train, and stay as they are. "
            "To tune them, start from the model before it was quantized.",
        )
    if plan.widened:
        yield Finding("half_precision", "The weights have 16 bits. They train in float32 and are saved as they were.")
    if fixed := [node.label for node in nodes if _sets_mode(node)]:
        yield Finding(
            "fixed_training_mode",
            f"The file sets training_mode on {_some(fixed, quoted=False)}, which obeys that and not train() or eval().",
        )
    if stuck := [node.label for node in nodes if not can_update(node, statistics)]:
        yield Finding(
            "fixed_statistics",
            f"The statistics of {_some(stuck, quoted=False)} are computed or shared, so training cannot update them "
            "and uses them as they are.",
        )


def tolerance(plan: Plan, stored: Mapping[str, Stored]) -> float:
    types = {item.tensor.dtype for item in stored.values()} | {spec.dtype for spec in plan.signature.inputs}
    nodes = list(plan.graph.walk())
    roundings = sum(quantized.rounds(node) for node in nodes)
    if roundings > _FEW_ROUNDINGS:
        # Float noise flips a rounding, which flips more in the next layer: int8 MiniLM ends up 4.5% off.
        return 0.15
    if roundings or torch.bfloat16 in types:
        return 5e-2
    return 1e-2 if torch.float16 in types or any(node.op_type == "MatMulNBits" for node in nodes) else 1e-4


def _sets_mode(node: Node) -> bool:
    if node.op_type == "BatchNormalization":
        return bool(
            node.attributes.get("training_mode") or (len(node.outputs) > 1 and not node.attributes.get("is_test"))
        )
    return node.op_type == "Dropout" and bool(node.input(2))


def _some(names: Iterable[str], *, quoted: bool = True) -> str:
    return listed([repr(name) if quoted else name for name in names], _NAMES_SHOWN)
