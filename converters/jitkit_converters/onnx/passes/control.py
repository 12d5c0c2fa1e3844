"""If, Loop and Scan: how their values connect to their bodies, and the functions that run them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.onnx.file.protos import DamageError
from jitkit_converters.onnx.ops.arguments import only
from jitkit_converters.onnx.passes import acceptance
from jitkit_converters.onnx.passes.graph import Node
from jitkit_converters.protocol import ValueSpec

BODIES = {"If": {"then_branch", "else_branch"}, "Loop": {"body"}, "Scan": {"body"}}

Body = Callable[..., tuple[Any, ...]]


def checked(node: Node) -> Node:
    """The node with the function that runs it, provided that it fits its bodies."""
    steps: dict[str, Callable[..., Any]] = {"If": branch, "Loop": loop, "Scan": scan if node.opset > 8 else scan_each}
    step = steps[node.op_type]
    takes = acceptance.interface(step)
    given = node.attributes.keys() | node.bodies.keys()
    own = {"declared", "device"}
    if (
        node.bodies.keys() != BODIES[node.op_type]
        or not takes.required_keywords - own <= given <= takes.keywords.keys() - own
    ):
        raise DamageError(f"{node.label} has the attributes {sorted(given)}")
    if node.op_type == "Loop":
        node = replace(node, inputs=node.inputs + ("",) * (2 - len(node.inputs)))
    passed = len(node.inputs) - (step in (branch, scan_each))
    for body in node.bodies.values():
        if len(body.inputs) != passed or len(body.outputs) - (step is loop) < len(node.outputs):
            raise DamageError(f"{node.label} and its body differ in their numbers of inputs or outputs")
    attributes = dict(node.attributes)
    if "declared" in takes.keywords:
        attributes["declared"] = node.bodies["body"].declared_outputs
    return replace(node, step=step, attributes=attributes, step_static=() if step in (scan, branch) else (0,))


def arguments_of(node: Node) -> list[tuple[str, str]]:
    """Pairs of a value and the input of the body that receives it, in the first round or a later one."""
    if "body" not in node.bodies:
        return []
    body = node.bodies["body"]
    if node.op_type == "Loop":
        carried = zip(body.outputs, body.inputs[1:], strict=False)
    else:
        states = len(body.inputs) - node.attributes["num_scan_inputs"]
        carried = zip(body.outputs, body.inputs[:states], strict=False)
    return [*zip(reversed(node.inputs), reversed(body.inputs), strict=False), *carried]


def inputs_of(node: Node) -> list[tuple[str, str, bool]]:
    """A node's input, the body's, and whether it is a state that the body changes, not one that it only reads."""
    if "body" not in node.bodies:
        return []
    body, pairs = node.bodies["body"], arguments_of(node)
    copies = {
        (inner.outputs[0], inner.inputs[0]) for inner in body.nodes if inner.op_type == "Identity" and inner.outputs
    }
    given, carried = pairs[: len(body.inputs)], pairs[len(body.inputs) :]
    changed = {name for result, name in carried if result != name and (result, name) not in copies}
    return [(outer, name, name in changed) for outer, name in given if outer]


def results_of(node: Node) -> list[tuple[str, str]]:
    """Pairs of a body's output and the node's output that it becomes."""
    first = int(node.op_type == "Loop")
    return [pair for body in node.bodies.values() for pair in zip(body.outputs[first:], node.outputs, strict=False)]


def branch(condition: Any, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return then_branch() if only(condition) else else_branch()


def loop(
    rounds: Any, condition: Any, *state: Any, body: Body, declared: Sequence[ValueSpec], device: torch.device
) -> tuple[Any, ...]:
    endless = condition is None
    going = torch.as_tensor(True if endless else condition, device=device)
    collected: list[list[Tensor]] = [[] for _ in declared[1 + len(state) :]]
    for index in itertools.count() if rounds is None else range(only(rounds)):
        # Given only a count, the specification ignores the body's condition; onnxruntime obeys it, as done here.
        if not (endless and index == 0) and not going:
            break
        going, *results = body(torch.tensor(index, device=device), going, *state)
        state = tuple(results[: len(state)])
        for items, item in zip(collected, results[len(state) :], strict=True):
            items.append(item)
    specs = declared[1 + len(state) :]
    return (*state, *(_stack(items, 0, spec, device) for items, spec in zip(collected, specs, strict=True)))


def scan(
    *values: Tensor,
    body: Body,
    num_scan_inputs: int,
    declared: Sequence[ValueSpec],
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    states = len(values) - num_scan_inputs
    state, specs = values[:states], declared[states:]
    inputs = itertools.zip_longest(values[states:], scan_input_axes, scan_input_directions, fillvalue=0)
    slices = [x.unbind(axis)[:: -1 if backwards else 1] for x, axis, backwards in inputs]  # type: ignore[union-attr]
    collected: list[list[Tensor]] = [[] for _ in specs]
    for items in zip(*slices, strict=True):
        results = body(*state, *items)
        state = results[:states]
        for outputs, item in zip(collected, results[states:], strict=True):
            outputs.append(item)
    axes, directions = scan_output_axes or [0] * len(specs), scan_output_directions or [0] * len(specs)
    stacked = [
        _stack(outputs[::-1] if backwards else outputs, axis, spec, values[-1].device)
        for outputs, axis, backwards, spec in zip(collected, axes, directions, specs, strict=True)
    ]
    return (*state, *stacked)


def scan_each(
    lengths: Any,
    *values: Tensor,
    body: Body,
    num_scan_inputs: int,
    declared: Sequence[ValueSpec],
    directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """Scan as in opset 8, where every input has a batch axis and every sample a length of its own."""
    states, longest = len(values) - num_scan_inputs, values[-1].shape[1]
    samples = []
    for index, length in enumerate([longest] * len(values[-1]) if lengths is None else lengths):
        inputs = [x[index] for x in values[:states]] + [x[index, :length] for x in values[states:]]
        results = scan(
            *inputs, body=body, num_scan_inputs=num_scan_inputs, declared=declared, scan_input_directions=directions
        )
        padded = [torch.cat([y, y.new_zeros(longest - length, *y.shape[1:])]) for y in results[states:]]
        samples.append([*results[:states], *padded])
    return tuple(torch.stack(items) for items in zip(*samples, strict=True))


def _stack(items: list[Tensor], axis: int, spec: ValueSpec, device: torch.device) -> Tensor:
    if items:
        return torch.stack(items, axis)
    shape = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
    return torch.empty(0, *shape, dtype=spec.dtype, device=device).movedim(0, axis)
