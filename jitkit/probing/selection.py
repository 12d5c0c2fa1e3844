"""Where a model starts to pick among its own results, as a detector with NMS inside does."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core.intercept import call_name
from jitkit.core.isolation import evaluating

SUPPRESSIONS = frozenset({"nms", "survivors"})
_SELECTIONS = SUPPRESSIONS | {"sort", "argsort", "topk", "nonzero", "masked_select"}


def is_selection(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    name = call_name(function)
    if name in ("index", "__getitem__") and len(args) > 1:
        indices = args[1] if isinstance(args[1], list | tuple) else [args[1]]
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
    return name in _SELECTIONS or (name == "where" and len(args) == 1)


def selects(model: nn.Module, inputs: tuple[Any, ...]) -> bool:
    """Whether the model runs on these inputs, and picks. Its outputs then need not have a row for each sample."""
    with suppress(Exception), evaluating(model), Selections() as seen:
        model(*inputs)
        return bool(seen.names)
    return False


class Selections(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_selection(function, args):
            self.names.add(call_name(function))
        return function(*args, **(kwargs or {}))
