"""Which of a module's buffers and attributes a call changes."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from jitkit.core.isolation import attributes
from jitkit_converters.torch_compat import own_buffers, own_modules, tree_leaves, version_of

Slots = dict[str, tuple[dict[str, Any], str]]
"""By dotted name, the table that holds a value and its key there."""


def slots_of(module: nn.Module, names: Collection[str]) -> Slots:
    # Every call comes here, and most state lies in the module itself or a submodule, where it takes no search.
    slots = {}
    for name in names:
        *path, key = name.split(".")
        holder: Any = module
        for part in path:
            holder = None if holder is None else own_modules(holder).get(part)
        if holder is None or key not in (table := own_buffers(holder) if key in own_buffers(holder) else vars(holder)):
            return {name: (table, key) for name, table, key in attributes(module) if name in names}
        slots[name] = table, key
    return slots


def values_in(slots: Slots) -> list[Any]:
    return [table[key] for table, key in slots.values()]


def put(slots: Slots, values: list[Any]) -> None:
    for (table, key), value in zip(slots.values(), values, strict=True):
        table[key] = value


def stamp(value: Any) -> list[tuple[Any, int | None]]:
    return [(leaf, version_of(leaf) if isinstance(leaf, Tensor) else None) for leaf in tree_leaves(value)]


def is_untouched(value: Any, before: list[tuple[Any, int | None]]) -> bool:
    """Whether nothing was assigned or written since `stamp`. Values would not tell: a reset may write zeros again."""
    now = stamp(value)
    return len(now) == len(before) and all(
        (a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)) and version == earlier
        for (a, version), (b, earlier) in zip(now, before, strict=True)
    )


def written_by(module: nn.Module, call: Callable[[], Any]) -> tuple[str, ...]:
    """Makes the call, and leaves its changes."""
    before = {name: stamp(table[key]) for name, table, key in attributes(module)}
    call()
    return tuple(name for name, table, key in attributes(module) if not is_untouched(table[key], before.get(name, [])))
