"""The paths through a model as one function, with `cond` where they part and one copy of the code after they meet."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback as fx_traceback

from jitkit_converters import torch_compat
from jitkit_converters.export import nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.paths import CodePath, Forward
from jitkit_converters.export.steps import Route, Step, read_by, routes
from jitkit_converters.torch_compat import tree_flatten, tree_leaves, tree_map, tree_map_only
from jitkit_converters.weights import held_tensors

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Block:
    steps: list[Step]
    outputs: list[Any]


@dataclass(frozen=True, eq=False)
class Body:
    """One side of a branch. Its parameters stand for the operands, in their order."""

    parameters: list[Step]
    block: Block


def joined(paths: Sequence[CodePath], training: bool) -> Forward:
    """A `forward` that computes what all the paths do, for torch.export to trace."""
    programs = [path.program for path in paths if path.program is not None]
    structure = programs[0].call_spec.out_spec
    if any(program.call_spec.out_spec != structure for program in programs):
        raise _unequal_outputs()
    read = iter(routes(programs, training))
    block = _block([(path, None if path.program is None else next(read)) for path in paths], 0, frozenset())

    def forward(module: nn.Module, *inputs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(tree_leaves(inputs))) | held_tensors(module)
        sources = {step: step.args[0] for step in _free(block)}
        values = {step: each if isinstance(each, Tensor) else given[each] for step, each in sources.items()}
        with fx_traceback.preserve_node_meta():
            return structure.unflatten(_run(block, values))

    return forward


def _block(group: list[tuple[CodePath, Route | None]], depth: int, done: frozenset[Step]) -> Block:
    """The code from one decision on, of paths that agree in the `depth` decisions before."""
    working = [route for _, route in group if route is not None]
    steps = list(dict.fromkeys(step for route in working for step in route.segments[depth] if step not in done))
    if len(group[0][0].decisions) == depth:
        return _pruned(Block(steps, working[0].outputs))
    condition, done = working[0].conditions[depth], done.union(steps)
    if any(route.conditions[depth] is not condition for route in working):
        raise CaptureError("its code does not take the same way each time. If it keeps state, pass that in and out.")
    sides = {truth: [each for each in group if each[0].decisions[depth] is truth] for truth in (True, False)}
    for truth, side in sides.items():
        if not any(route for _, route in side):
            rest = _block(sides[not truth], depth + 1, done)
            check = _check(condition, not truth, side[0][0].failure)
            return _pruned(Block([*steps, *check, *rest.steps], rest.outputs))
    rest = _fork(condition, _block(sides[True], depth + 1, done), _block(sides[False], depth + 1, done))
    return _pruned(Block([*steps, *rest.steps], rest.outputs))


def _check(condition: Step, wanted: bool, message: str) -> list[Step]:
    steps = []
    if condition.is_number:
        steps.append(condition := Step(aten.scalar_tensor.default, (condition,), {"dtype": torch.bool}))
    if not wanted:
        steps.append(condition := Step(aten.logical_not.default, (condition,), modules=condition.modules))
    return [*steps, Step(torch_compat.ASSERT_ASYNC, (condition, message), modules=condition.modules)]


def _fork(condition: Step, if_true: Block, if_false: Block) -> Block:
    """Both sides, with the longest end that they have in common taken out of the branch."""
    length = min(len(if_true.steps), len(if_false.steps))
    while (pairs := _differences(if_true, if_false, length)) is None:
        if not length:
            raise _unequal_outputs()
        length -= 1
    sides = [
        _pruned(Block(block.steps[: len(block.steps) - length], [pair[index] for pair in pairs]))
        for index, block in enumerate((if_true, if_false))
    ]
    operands = list(dict.fromkeys(step for side in sides for step in _free(side)))
    modules = _common_modules([condition, *sides[0].steps, *sides[1].steps])
    branch = Step(_cond, (condition, *(Body(operands, side) for side in sides), operands), modules=modules)
    chosen = {
        pair: Step(operator.getitem, (branch, index), value=pair[0].value, modules=modules)
        for index, pair in enumerate(pairs)
    }
    steps = [branch, *chosen.values()]

    def either(a: Any, b: Any) -> Any:
        if not isinstance(a, Step):
            return a
        if a.is_number:
            return replace(a, **_mapped(either, a, b))
        return chosen.get((a, b), a)

    for a, b in _ends(if_true, if_false, length):
        chosen[a, b] = replace(a, **_mapped(either, a, b))
        steps.append(chosen[a, b])
    return Block(steps, list(map(either, if_true.outputs, if_false.outputs)))


def _mapped(function: Any, a: Step, b: Step) -> dict[str, Any]:
    return {name: tree_map(function, getattr(a, name), getattr(b, name)) for name in ("args", "kwargs")}


def _ends(a: Block, b: Block, length: int) -> list[tuple[Step, Step]]:
    return list(zip(a.steps[len(a.steps) - length :], b.steps[len(b.steps) - length :], strict=True))


def _differences(if_true: Block, if_false: Block, length: int) -> list[tuple[Step, Step]] | None:
    """The tensors that the branch must choose between if the last `length` steps follow it; None if they cannot."""
    ends = _ends(if_true, if_false, length)
    ours, theirs = dict(ends), {b for _, b in ends}
    inside = {*if_true.steps, *if_false.steps}
    pairs: dict[tuple[Step, Step], None] = {}

    def fits(a: Step, b: Step, is_output: bool = False) -> bool:
        if a in ours or b in theirs:
            return ours.get(a) is b
        if a is b and a not in inside:
            return True
        pairs[a, b] = None
        if not isinstance(a.value, Tensor) or not isinstance(b.value, Tensor) or a.value.dtype != b.value.dtype:
            return False
        if is_output:
            return a.value.dim() == b.value.dim()
        return not a.is_stored and not b.is_stored and str(a.value.shape) == str(b.value.shape)

    if all(_same_call(a, b, fits) for a, b in ends) and _same(
        if_true.outputs, if_false.outputs, lambda a, b: fits(a, b, is_output=True)
    ):
        return list(pairs)
    return None


def _same_call(a: Step, b: Step, fits: Any) -> bool:
    in_same_module = [name for name, _ in a.modules.values()] == [name for name, _ in b.modules.values()]
    return a.target is b.target and in_same_module and _same((a.args, a.kwargs), (b.args, b.kwargs), fits)


def _same(ours: Any, theirs: Any, fits: Any) -> bool:
    """Whether two sets of arguments are equal, where `fits` decides that for tensors."""
    (first, structure), (second, other) = tree_flatten(ours), tree_flatten(theirs)

    def same(a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if isinstance(a, Body):
            return _same_body(a, b)
        if not isinstance(a, Step):
            return a is b or (not isinstance(a, nn.Module) and repr(a) == repr(b))
        if a.is_number or b.is_number:
            return a.target is b.target and _same((a.args, a.kwargs), (b.args, b.kwargs), fits)
        return bool(fits(a, b))

    return structure == other and all(map(same, first, second))


def _same_body(a: Body, b: Body) -> bool:
    if len(a.parameters) != len(b.parameters) or len(a.block.steps) != len(b.block.steps):
        return False
    partner = dict(zip([*a.parameters, *a.block.steps], [*b.parameters, *b.block.steps], strict=True))

    def fits(ours: Step, theirs: Step) -> bool:
        return partner[ours] is theirs

    calls = zip(a.block.steps, b.block.steps, strict=True)
    return all(_same_call(*pair, fits) for pair in calls) and _same(a.block.outputs, b.block.outputs, fits)


def _pruned(block: Block) -> Block:
    needed, kept = set(read_by(block.outputs)), []
    for step in reversed(block.steps):
        if step in needed or _has_effect(step):
            kept.append(step)
            needed.update(read_by((step.args, step.kwargs)))
    return Block(kept[::-1], block.outputs)


def _has_effect(step: Step) -> bool:
    """A branch with equal sides counts too: they may differ at another size, so the proof has to visit both."""
    schema = torch_compat.find_schema(step.target)
    return step.target in (_cond, torch_compat.ASSERT_ASYNC) or (schema is not None and schema.is_mutable)


def _free(block: Block) -> list[Step]:
    own = set(block.steps)
    read = read_by([*((step.args, step.kwargs) for step in block.steps), block.outputs])
    return [step for step in dict.fromkeys(read) if step not in own]


def _common_modules(steps: list[Step]) -> dict[str, Any]:
    return {key: call for key, call in steps[0].modules.items() if all(key in step.modules for step in steps)}


def _run(block: Block, given: Mapping[Step, Any]) -> list[Any]:
    values = dict(given)

    def value(step: Step) -> Any:
        return call(step) if step.is_number else values[step]

    def call(step: Step) -> Any:
        args, kwargs = tree_map_only(Step, value, (step.args, step.kwargs))
        with torch_compat.node_meta(nn_module_stack=step.modules or None):
            return step.target(*args, **kwargs)

    for step in block.steps:
        values[step] = call(step)
    return list(tree_map_only(Step, value, block.outputs))


def _cond(condition: Any, if_true: Body, if_false: Body, operands: list[Any]) -> Any:
    def side(body: Body, *given: Any) -> tuple[Any, ...]:
        results = _run(body.block, dict(zip(body.parameters, given, strict=True)))
        return tuple(map(_dense_copy, results)) or (torch.zeros(()),)

    if not isinstance(condition, Tensor):
        with torch_compat.node_meta(custom=nodes.PASS_THROUGH):
            condition = torch.scalar_tensor(condition, dtype=torch.bool)
    sides = (lambda *given: side(if_true, *given)), (lambda *given: side(if_false, *given))
    # With autograd, `cond` refuses a side that updates a buffer, as BatchNorm does in training.
    with torch_compat.below_autograd():
        return torch.ops.higher_order.cond(condition, *sides, _apart(operands))


def _apart(operands: Sequence[Any]) -> tuple[Any, ...]:
    """`cond` demands operands that share no memory."""
    made: list[Any] = []
    for item in operands:
        made.append(_dense_copy(item) if any(torch_compat.shares_memory(item, other) for other in made) else item)
    return tuple(made)


def _dense_copy(tensor: Tensor) -> Tensor:
    """Both sides must lay out their results alike, also after a decomposition has laid out a dense one anew."""
    with torch_compat.node_meta(custom=nodes.PASS_THROUGH):
        return tensor.clone(memory_format=torch.contiguous_format)


def _unequal_outputs() -> CaptureError:
    return CaptureError(
        "the number, rank or dtype of its outputs depends on the values of its input. Keep the model in its own format."
    )
