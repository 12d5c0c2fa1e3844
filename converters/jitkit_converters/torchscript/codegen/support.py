"""What repaired code calls besides operators."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.torch_compat import tree_leaves, tree_map_only
from jitkit_converters.torchscript.codegen.objects import ScriptModule
from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.faults import OverLimit
from jitkit_converters.torchscript.ops.dtypes import CODES, DTYPES, HALVES

_steps: ContextVar[Iterator[int] | None] = ContextVar("jitkit_steps", default=None)


@contextmanager
def limited_steps() -> Iterator[None]:
    """For stored code that runs while loading, and so must come to an end."""
    token = _steps.set(count())
    try:
        yield
    finally:
        _steps.reset(token)


def count_step() -> None:
    if not torch.compiler.is_compiling() and (steps := _steps.get()) and next(steps) > limits.RESTORE_STEPS:
        raise OverLimit(f"restoring its objects takes more than {limits.RESTORE_STEPS:,} steps")


def count_batch(norm: ScriptModule) -> bool:
    """The mode of a traced BatchNorm, which in training also counts the batch as the original did."""
    if norm.training and isinstance(norm.num_batches_tracked, Tensor):
        norm.num_batches_tracked.add_(1)
    return norm.training


def at_least_float32(code: int) -> int:
    return CODES[torch.float32] if DTYPES[code] in HALVES else code


def in_callers_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a file in half precision: its method takes any float dtype, and answers in the one it was called with."""

    @functools.wraps(method)
    def run(self: ScriptModule, *args: Any, **kwargs: Any) -> Any:
        own = DTYPES[self._jitkit_dtype]
        halves = [leaf.dtype for leaf in tree_leaves((args, kwargs)) if getattr(leaf, "dtype", own) in HALVES]
        if own in HALVES or not halves:
            return method(self, *args, **kwargs)
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(own) if x.dtype in HALVES else x, (args, kwargs))
        return tree_map_only(Tensor, lambda x: x.to(halves[0]) if x.dtype == own else x, method(self, *args, **kwargs))

    return run
