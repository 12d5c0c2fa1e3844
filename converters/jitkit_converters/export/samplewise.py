"""A graph for any batch size from code that only works sample by sample."""

import operator
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter

from jitkit_converters import torch_compat
from jitkit_converters.export.errors import CaptureError, FixedAxisError
from jitkit_converters.export.nodes import by_keyword
from jitkit_converters.export.program import Capture, Example, capture, export, in_mode, quiet, stored_tensors
from jitkit_converters.export.recurrent import RECURRENT
from jitkit_converters.torch_compat import OpOverload, tree_flatten, tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_ATTENTION = (aten.scaled_dot_product_attention.default, torch_compat.CPU_FLASH_ATTENTION)
_WITHOUT_BATCHING_RULE = (*RECURRENT, *_ATTENTION)
_ON_LAST_AXES = ("linear", "layer_norm", "rms_norm", "constant_pad_nd")
_ALONG_AXES = {"cat", "stack", "roll", "split", "split_with_sizes", "chunk", "unbind", "squeeze", "slice", "select"}
_ALONG_AXES |= {"gather", "scatter", "scatter_add", "slice_scatter", "select_scatter"}
_ON_ROWS = re.compile(
    r"conv.*|.*_pool\dd.*|upsample_.*|(group|instance)_norm|_native_batch_norm_legit_no_training|prelu|pad|pixel_.*"
)
"""Operators that treat each row of their first axis apart."""


def capture_samplewise(module: nn.Module, example: Example, batch_axes: Collection[str]) -> Capture:
    """Captures one sample, and maps that graph over the batch. The result knows eval mode only."""
    leaves, structure = tree_flatten(example.inputs)
    axes = tuple(next((axis for axis, name in free.items() if name in batch_axes), None) for free in example.free)
    first = [leaf if axis is None else leaf.narrow(axis, 0, 1) for leaf, axis in zip(leaves, axes, strict=True)]
    others = tuple({axis: name for axis, name in free.items() if name not in batch_axes} for free in example.free)
    single = replace(example, inputs=structure.unflatten(first), free=others)
    whole = export(module, single, training=False)
    with in_mode(module, False), torch.no_grad():
        output_axes = list(map(_grown_axis, *(tree_leaves(module(*each.inputs)) for each in (single, example))))

    def forward(program: ExportedProgram, self: nn.Module, *inputs: Any) -> Any:
        stored = stored_tensors(self, program)
        samples = [
            leaf if axis is None else _Stack(leaf.unsqueeze(axis + 1).movedim(axis, 0))
            for leaf, axis in zip(tree_leaves(inputs), axes, strict=True)
        ]
        outputs = _Mapper(program.graph_module, garbage_collect_values=False).run(*stored, *samples)
        results = list(map(_joined, outputs[-len(output_axes) :], output_axes))
        return program.call_spec.out_spec.unflatten(results)

    with quiet():
        table = torch.export.default_decompositions()
        # An operator without a batching rule runs in a loop, which fixes the batch size. Its parts may have one.
        for chosen in ({op: table[op] for op in _WITHOUT_BATCHING_RULE if op in table}, table):
            with suppress(FixedAxisError):
                return capture(module, example, partial(forward, whole.run_decompositions(chosen)))
    raise CaptureError(
        "it runs only sample by sample, with an operator that cannot be mapped over a batch. "
        "Keep the model in its own format."
    )


@dataclass(frozen=True)
class _Stack:
    """One value for each sample, along a new first axis."""

    tensor: Tensor


class _Mapper(Interpreter):
    """Runs a graph of one sample on stacks. `torch.vmap` alone would do, but some of its rules fix the batch size."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
        stacked = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _Stack)]
        name = torch_compat.op_name(target) if isinstance(target, OpOverload) else ""
        if not stacked or target is operator.getitem:
            return target(*args, **kwargs)
        if name == "_assert_async":
            return target(args[0].tensor.all(), *args[1:])
        if name.startswith("_assert"):
            return None
        if target is torch.ops.higher_order.cond:
            return _both_sides(*args)
        if name == "embedding" and isinstance(args[0], _Stack):
            return self.call_function(aten.index.Tensor, (args[0], [args[1]]), {})
        if name == "index_select" and isinstance(args[2], _Stack) and args[2].tensor.dim() == 2:
            rank = args[0].tensor.dim() - 1 if isinstance(args[0], _Stack) else args[0].dim()
            return self.call_function(aten.index.Tensor, (args[0], [*[None] * (args[1] % rank), args[2]]), {})
        if name.startswith("grid_sampler") and stacked == [0, 1]:
            rows = target(args[0].tensor.flatten(0, 1), args[1].tensor.flatten(0, 1), *args[2:])
            return _Stack(rows.unflatten(0, args[0].tensor.shape[:2]))
        if name in _ALONG_AXES and (shifted := _shifted(by_keyword(target, args, kwargs), leaves[stacked[0]].tensor)):
            return tree_map_only(Tensor, _Stack, target(**shifted))
        if stacked == [0] and isinstance(args[0], _Stack):
            results = _directly(name, lambda x: target(x, *args[1:], **kwargs), args[0].tensor, args[1:])
            if results is not None:
                return tree_map_only(Tensor, _Stack, results)

        def one(*tensors: Tensor) -> Any:
            given = dict(zip(stacked, tensors, strict=True))
            own_args, own_kwargs = structure.unflatten([given.get(index, leaf) for index, leaf in enumerate(leaves)])
            return target(*own_args, **own_kwargs)

        return tree_map_only(Tensor, _Stack, torch.vmap(one)(*(leaves[index].tensor for index in stacked)))


def _both_sides(condition: Any, if_true: GraphModule, if_false: GraphModule, operands: Any) -> list[_Stack]:
    """Each sample decides for itself, so both sides run, and each sample takes the results of its own."""
    if any(node.target is torch_compat.ASSERT_ASYNC for side in (if_true, if_false) for node in side.graph.nodes):
        raise CaptureError("one of its branches checks the input.")
    size = next(each.tensor.shape[0] for each in (condition, *operands) if isinstance(each, _Stack))

    def stacked(item: Any) -> Tensor:
        return item.tensor if isinstance(item, _Stack) else item.expand(size, *item.shape)

    sides = [map(stacked, _Mapper(side, garbage_collect_values=False).run(*operands)) for side in (if_true, if_false)]
    results = []
    for a, b in zip(*sides, strict=True):
        if a.shape != b.shape:
            raise CaptureError("its branches give tensors of different shapes.")
        results.append(_Stack(torch.where(stacked(condition).reshape(size, *[1] * (a.dim() - 1)), a, b)))
    return results


def _shifted(arguments: dict[str, Any], stack: Tensor) -> dict[str, Any] | None:
    """The arguments for stacks, of an operator that works along the axes that it is given."""
    key = "dim" if "dim" in arguments else "dims"
    if arguments.get(key) in (None, []):
        return None
    axes = arguments[key] if isinstance(arguments[key], int) else list(arguments[key])
    arguments[key] = tree_map(lambda axis: axis + (axis >= 0), axes)

    def as_stack(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.expand(stack.shape[0], *item.shape)
        return item.tensor if isinstance(item, _Stack) else item

    return tree_map(as_stack, arguments)


def _directly(name: str, call: Callable[[Tensor], Any], x: Tensor, rest: tuple[Any, ...]) -> Any:
    """The result for a stack, where the operator needs no mapping."""
    if name in ("view", "reshape", "_unsafe_view") and isinstance(rest[0], list):
        return x.reshape(x.shape[0], *rest[0])
    if name == "affine_grid_generator":
        return aten.affine_grid_generator(x.flatten(0, 1), [x.shape[0] * x.shape[1], *rest[0][1:]], rest[1]).unflatten(
            0, x.shape[:2]
        )
    if name == "index_select":
        return x.index_select(rest[0] + (rest[0] >= 0), rest[1])
    if name in _ON_LAST_AXES or (name == "pad" and rest[1:2] in ((), ("constant",))):
        return call(x)
    if not _ON_ROWS.fullmatch(name) or x.dim() < 3:
        return None
    rows = call(x.flatten(0, 1))
    return tree_map_only(Tensor, lambda y: y.unflatten(0, x.shape[:2]) if y.dim() > 1 else y, rows)


def _joined(output: Any, axis: int | None) -> Any:
    if not isinstance(output, _Stack):
        return output
    return output.tensor[0] if axis is None else output.tensor.movedim(0, axis).squeeze(axis + 1)


def _grown_axis(single: Any, several: Any) -> int | None:
    pairs = zip(getattr(single, "shape", ()), getattr(several, "shape", ()), strict=False)
    return next((axis for axis, (one, more) in enumerate(pairs) if one != more), None)
