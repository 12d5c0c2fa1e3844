"""A model with other arguments, for conversion: numbers fixed, and state passed in and out."""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core.difference import difference
from jitkit.core.isolation import attributes, evaluating, unchanged
from jitkit.core.state import find_state
from jitkit.probing.running import cloned, failure_on, outputs_of, tensors_in
from jitkit.probing.samples import Samples, are_separate, is_batch
from jitkit.probing.state import is_untouched, put, slots_of, stamp, values_in, written_by
from jitkit.runtime.passed_state import INITIAL_STATE, NEXT
from jitkit.runtime.probes import STORED_FORWARD, stored_forward_of
from jitkit.runtime.streams import copied
from jitkit_converters.errors import listed
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.names import identifier, unused
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import own_buffers, tree_flatten, tree_leaves

_MOST_READINGS = 32
_NO_AXIS: Any = None


@dataclass(frozen=True)
class Carried:
    """One tensor or integer that a call leaves for the next."""

    slot: str
    position: int
    """Among the leaves of the slot's value."""
    name: str
    start: Any
    later: Any
    """Its value after one call."""
    growing: tuple[int, ...]
    """The axes whose size changes from call to call."""


@dataclass(frozen=True)
class State:
    samples: Samples
    """With inputs of a batch size that the state has room for."""
    carried: tuple[Carried, ...]
    written: tuple[str, ...]
    """All slots that calls write to; those that carry nothing hold caches and notes."""
    is_lazy: bool
    """Whether the first call sets something up."""

    def __str__(self) -> str:
        return listed(list(dict.fromkeys(each.slot for each in self.carried)))

    def start(self) -> list[Any]:
        return [each.start for each in self.carried]

    def notes(self) -> dict[str, str]:
        values = {each.name: torch.as_tensor(each.start) for each in self.carried}
        others = {name: value.tolist() for name, value in values.items() if value.any()}
        return {INITIAL_STATE: json.dumps(others)} if others else {}

    def finding(self) -> Finding:
        names = [each.name for each in self.carried]
        others = ", or with the values under initial_state in the file's metadata" if self.notes() else ""
        return Finding(
            "state_as_inputs",
            f"The model's state is now its last inputs ({listed(names)}) and last outputs ({NEXT}{names[0]} and so "
            f"on). Give each call the outputs of the one before. Start with zeros{others}.",
        )


def with_fixed_inputs(module: nn.Module, samples: Samples, fixed: Collection[int]) -> tuple[nn.Module, Samples]:
    """The arguments at these positions keep the values that they have in `samples`, and are no inputs any more."""
    kept = [index for index in range(len(samples.inputs)) if index not in fixed]

    def binding(original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(self: nn.Module, *inputs: Any) -> Any:
            return original(self, *(dict(enumerate(samples.inputs)) | dict(zip(kept, inputs, strict=True))).values())

        return forward

    names = [name for name in ("forward", STORED_FORWARD) if hasattr(type(module), name)]
    twin = _twin(module, {name: binding(getattr(type(module), name)) for name in names})
    owners = [index for index, value in enumerate(samples.inputs) for _ in tree_leaves(value)]
    return twin, replace(
        samples,
        inputs=tuple(samples.inputs[index] for index in kept),
        names=tuple(samples.names[index] for index in kept),
        free=tuple(free for free, owner in zip(samples.free, owners, strict=True) if owner in kept),
    )


def as_stored(module: nn.Module, samples: Samples) -> tuple[nn.Module, Samples]:
    """Without the further states that jitkit keeps for the rows of a batch, for which a new file has no place."""
    known = find_state(module)
    if known is None or not known.state_names:
        return module, samples
    twin = _twin(module, {"forward": getattr(type(module), STORED_FORWARD)})
    if is_batch(twin, samples):
        return twin, samples
    inputs = samples.make(samples.sizes(1), None) if failure_on(twin, samples.inputs) else samples.inputs
    return twin, replace(samples, inputs=inputs).without_batch()


def find_carried_state(module: nn.Module, samples: Samples) -> State | None:
    """None where no call reads what an earlier one wrote."""
    if (known := find_state(module)) and not known.loaded.may_keep_state:
        return None
    for inputs in (samples.make(samples.sizes(1), None), samples.inputs):
        try:
            with evaluating(module):
                return _observe(module, replace(samples, inputs=inputs))
        except CaptureError:
            raise
        except Exception:  # The state may be for the example's batch size only.
            continue
    return None


def _observe(module: nn.Module, samples: Samples) -> State | None:
    def call() -> Any:
        return stored_forward_of(module)(*cloned(samples.inputs))

    with unchanged(module):
        written = written_by(module, call)
    if not written:
        return None
    starts = {name: tree_leaves(copied(table[key])) for name, table, key in attributes(module) if name in written}
    call()
    slots = slots_of(module, written)
    stamps, laters = list(map(stamp, values_in(slots))), copied(values_in(slots))
    with unchanged(module), _Reads() as reads:
        call()
        afters = [
            [(copied(leaf), not is_untouched([leaf], [old])) for leaf, old in zip(leaves, before, strict=False)]
            for value, before in zip(values_in(slots), stamps, strict=True)
            for leaves in [tree_leaves(value)]
        ]
        grown = [
            name for name, now, old in zip(slots, values_in(slots), stamps, strict=True) if len(stamp(now)) != len(old)
        ]
    carried: list[Carried] = []
    for slot, before, later, after in zip(slots, stamps, map(tree_leaves, laters), afters, strict=True):
        if slot in grown and any(id(leaf) in reads.seen for leaf, _ in before):
            raise CaptureError(
                f"it keeps state between calls in a list that grows ({slot}). Keep it in its own format."
            )
        for position, (last, changed) in enumerate(after):
            old = before[position][0]
            if changed and (
                id(old) in reads.seen if isinstance(old, Tensor) else _matters(module, slot, position, call)
            ):
                stem = identifier(slot.replace("_jitkit_", "") + (f"_{position}" if len(after) > 1 else ""), "state")
                name = unused(stem, [*samples.names, *(each.name for each in carried)])
                start = starts[slot][position] if len(starts.get(slot, ())) == len(after) else None
                carried.append(_carried(slot, position, name, start, later[position], last))
    is_lazy = any(
        len(starts.get(slot, ())) != len(after) or not any(changed for _, changed in after)
        for slot, after in zip(slots, afters, strict=True)
    )
    return State(samples, tuple(carried), written, is_lazy) if carried else None


def _carried(slot: str, position: int, name: str, start: Any, later: Any, last: Any) -> Carried:
    if type(later) is int:
        return Carried(slot, position, name, start or 0, later, ())
    if not isinstance(later, Tensor) or not isinstance(last, Tensor) or later.dim() != last.dim():
        raise CaptureError(
            f"it keeps state between calls that is neither an integer nor a tensor of one rank ({slot}). "
            "Keep the model in its own format."
        )
    growing = tuple(axis for axis in range(later.dim()) if later.shape[axis] != last.shape[axis])
    if not isinstance(start, Tensor) or start.dim() != later.dim() or not (growing or start.numel()):
        start = later.new_zeros([0 if axis in growing else size for axis, size in enumerate(later.shape)])
    return Carried(slot, position, name, start if growing else start.expand_as(later).to(later), later, growing)


def _matters(module: nn.Module, slot: str, position: int, call: Callable[[], Any]) -> bool:
    """Whether the outputs depend on a number, which may only count the calls."""
    slots = slots_of(module, [slot])
    leaves, structure = tree_flatten(values_in(slots))
    if type(leaves[position]) not in (int, float):
        return True
    outputs = []
    for step in (0, 1, 2, 3, 10_007):
        with unchanged(module):
            put(slots, structure.unflatten([*leaves[:position], leaves[position] + step, *leaves[position + 1 :]]))
            try:
                outputs.append(cloned(call()))
            except Exception:  # It is an index, for instance.
                return True
    return any(difference(each, outputs[0]).absolute for each in outputs)


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tensors_in((args, kwargs))))
        return function(*args, **(kwargs or {}))


def with_explicit_state(module: nn.Module, state: State) -> tuple[nn.Module, Iterator[Samples]]:
    """A model that takes and returns its state; and its inputs, first with a free batch size and then without."""
    count, stored = len(state.samples.inputs), getattr(type(module), STORED_FORWARD, type(module).forward)

    def forward(self: nn.Module, *inputs: Any) -> dict[str, Any]:
        slots = slots_of(self, state.written)
        before = values_in(slots)
        try:
            put(slots, copied(before))
            if state.is_lazy:  # Only what this call sets up stays in the graph.
                stored(self, *cloned(inputs[:count]))
            for each, value in zip(state.carried, cloned(inputs[count:]), strict=True):
                table, key = slots[each.slot]
                leaves, structure = tree_flatten(table[key])
                table[key] = structure.unflatten([*leaves[: each.position], value, *leaves[each.position + 1 :]])
            outputs = stored(self, *inputs[:count])
            now = dict(zip(slots, map(tree_leaves, values_in(slots)), strict=True))
        finally:
            put(slots, before)
        following = {NEXT + each.name: now[each.slot][each.position] for each in state.carried}
        return {**(outputs if isinstance(outputs, Mapping) else {"output": outputs}), **following}

    twin = _twin(module, {"forward": forward})
    for slot in state.written:
        path, _, key = slot.rpartition(".")
        if (part := dict(twin.named_modules()).get(path)) is not None:
            # As a buffer it would also be a weight of the new file.
            vars(part).setdefault(key, own_buffers(part).pop(key, None))
    known = find_state(twin)
    takes_batches = known is None or known.batch_method != "looped"
    if known:
        known.loaded = replace(known.loaded, fixed_batch=None, may_keep_state=False)
        known.batch_method = None
    return twin, _readings(twin, state, takes_batches)


def _readings(twin: nn.Module, state: State, takes_batches: bool) -> Iterator[Samples]:
    own = state.samples

    def reading(axes: tuple[int | None, ...]) -> Samples:
        free = [
            {axis: f"{each.name}_{axis}" for axis in each.growing} | ({} if at is None else {at: min(own.batch_axes)})
            for each, at in zip(state.carried, axes, strict=True)
        ]
        inputs, names = zip(*((each.later, each.name) for each in state.carried), strict=True)
        return replace(own, inputs=(*own.inputs, *inputs), names=(*own.names, *names), free=(*own.free, *free))

    shared = reading((None,) * len(state.carried))
    if own.batch_axes:
        size = own.size(min(own.batch_axes))
        options: list[list[Any]] = [
            [axis for axis, length in enumerate(getattr(each.later, "shape", ())) if length == size] or [_NO_AXIS]
            for each in state.carried
        ]
        alike = (tuple(axes[min(rank, len(axes) - 1)] for axes in options) for rank in range(3))
        choices = dict.fromkeys(itertools.islice(itertools.chain(alike, itertools.product(*options)), _MOST_READINGS))
        fitting = (each for each in map(reading, choices) if is_batch(twin, each) and are_separate(twin, each))
        yield from itertools.islice(fitting, 1)
        if takes_batches and _keeps_its_shapes(twin, shared.example().inputs, state):
            yield shared
    yield shared.without_batch()


def _keeps_its_shapes(twin: nn.Module, inputs: tuple[Any, ...], state: State) -> bool:
    """Whether the state that comes out could go in again."""
    if failure_on(twin, inputs):
        return False
    outputs = outputs_of(twin, inputs)
    return all(
        each.growing or not isinstance(each.later, Tensor) or outputs[NEXT + each.name].shape == each.later.shape
        for each in state.carried
    )


def _twin(module: nn.Module, members: dict[str, Any]) -> nn.Module:
    twin = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    twin.__class__ = type(type(module).__name__, (type(module),), members)
    return twin
