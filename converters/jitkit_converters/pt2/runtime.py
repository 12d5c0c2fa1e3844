"""Compiling translated code, and what it calls apart from operators."""

import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters.batch import batch_size
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves, tree_map_only


def compiled(code: str, scope: dict[str, Any]) -> Callable[..., Any]:
    name = f"<exported program {hash(code):x}>"
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    exec(compile(code, name, "exec"), scope)
    function: Callable[..., Any] = scope["run"]
    return function


def require(given: Any, exported: Any, name: str) -> None:
    if given != exported:
        raise JitkitError(f"The program was exported for {name}={exported!r}, and cannot take {given!r}.")


def require_shape(tensor: Tensor, sizes: list[int | None]) -> None:
    if tensor.dim() != len(sizes) or any(
        size is not None and size != given for size, given in zip(sizes, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise JitkitError(f"The program was exported for an input of shape [{wanted}], not {list(tensor.shape)}.")


def device_of(module: nn.Module, inputs: list[Any]) -> torch.device:
    tensors = (leaf for source in (tree_leaves(inputs), module.parameters()) for leaf in source)
    return next((each.device for each in tensors if isinstance(each, Tensor)), torch.device("cpu"))


def float_type(inputs: list[Any], stored: torch.dtype) -> torch.dtype:
    return next(
        (each.dtype for each in tree_leaves(inputs) if isinstance(each, Tensor) and each.is_floating_point()), stored
    )


def cast(values: Any, before: torch.dtype, after: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(after) if tensor.dtype == before else tensor, values)


SCOPE: dict[str, Any] = {
    "torch": torch,
    **{function.__name__: function for function in (batch_size, require, require_shape, device_of, float_type, cast)},
}
