"""Changes to torch itself, each for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

_MODULE_CALL, _MODULE_GETATTR = nn.Module.__call__, nn.Module.__getattr__


@contextmanager
def _patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def untraced(module: nn.Module, real_tensors: dict[str, Tensor]) -> Iterator[None]:
    """Undoes what a tracer does for all threads: it swaps the module's tensors for fakes, and patches nn.Module."""
    with (
        _patched(nn.Module, "__call__", _MODULE_CALL),
        _patched(nn.Module, "__getattr__", _MODULE_GETATTR),
        _reparametrize_module(module, real_tensors),
    ):
        yield
