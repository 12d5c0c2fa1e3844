"""Changes to torch itself, each for the length of a `with` block."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import SymBool, Tensor, fx, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import detect_fake_mode
from torch.fx._symbolic_trace import _Patcher
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes

from jitkit_converters.torch_compat.private import DisableTorchFunction, FakeTensor, OpOverload, is_data_dependent

_CALL, _GETATTR, _TOLIST = nn.Module.__call__, nn.Module.__getattr__, FakeTensor.tolist
_PATCH_METHOD = _Patcher.patch_method
_TORCH = threading.RLock()


@contextmanager
def _patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def exclusive(tracing: bool = False) -> Iterator[None]:
    """One thread at a time, for work that needs torch's process-wide state: its tracers, and its generator.

    A tracer replaces methods of nn.Module for all threads. With `tracing`, the others keep the real ones.
    """
    owner = threading.get_ident()

    def patch_here(patcher: Any, cls: type, name: str, new: Callable[..., Any], *more: Any, **named: Any) -> None:
        old = getattr(cls, name)

        @functools.wraps(new)
        def by_thread(*args: Any, **kwargs: Any) -> Any:
            return (new if threading.get_ident() == owner else old)(*args, **kwargs)

        _PATCH_METHOD(patcher, cls, name, by_thread, *more, **named)

    with _TORCH, _patched(_Patcher, "patch_method", patch_here) if tracing else nullcontext():
        yield


@contextmanager
def untraced(module: nn.Module, real_tensors: dict[str, Tensor]) -> Iterator[None]:
    """Undoes what a tracer does for all threads: it swaps the module's tensors for fakes, and patches nn.Module."""
    call, attribute = _patched(nn.Module, "__call__", _CALL), _patched(nn.Module, "__getattr__", _GETATTR)
    with call, attribute, _reparametrize_module(module, real_tensors):
        yield


@contextmanager
def eagerly() -> Iterator[None]:
    """Computes on real tensors in the middle of a trace."""
    with DisableTorchFunction(), _disable_current_modes(), temporarily_clear_interpreter_stack():
        yield


@contextmanager
def outside_the_trace(fakes: list[Any]) -> Iterator[None]:
    """Computes on a tracer's tensors, and the tracer records none of it."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes(), detect_fake_mode(fakes) or nullcontext():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> AbstractContextManager[Any]:
    """As `functional_call`, for a function other than the module's own `forward`."""
    return _reparametrize_module(module, tensors, tie_weights=True)


def node_meta(**meta: Any) -> AbstractContextManager[None]:
    """Gives the nodes that are traced within it this metadata."""
    return _patched(fx.traceback, "current_meta", {key: each for key, each in meta.items() if each is not None})


def answering_tolist(answer: Callable[[Tensor], Any]) -> AbstractContextManager[None]:
    """A fake tensor has its own `tolist`, which no mode sees. This asks `answer` first, which may give None."""
    return _patched(FakeTensor, "tolist", lambda fake: _TOLIST(fake) if (found := answer(fake)) is None else found)


def answering_conditions(answer: Callable[[SymBool], bool]) -> AbstractContextManager[None]:
    """`answer` decides each data-dependent condition on numbers, as in `if x.sum().item() > 0`."""
    guard = SymBool.__bool__

    def truth(condition: SymBool) -> bool:
        try:
            return guard(condition)
        except RuntimeError as error:
            if not is_data_dependent(error) or get_proxy_mode() is None:  # Without a mode, a kernel asks.
                raise
        return answer(condition)

    return _patched(SymBool, "__bool__", truth)


@contextmanager
def replaced_decompositions(operators: Iterable[OpOverload], kernel: Callable[..., Any]) -> Iterator[None]:
    """The tracer finds the shapes of these operators with `kernel`."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    before = {op: op.py_kernels[key] for op in operators if key in op.py_kernels}

    def install(kernels: dict[OpOverload, Any]) -> None:
        for op, each in kernels.items():
            op.py_kernels[key] = each
            op._dispatch_cache.clear()

    install(dict.fromkeys(before, kernel))
    try:
        yield
    finally:
        install(before)


def type_promotion_without_new_symbols() -> AbstractContextManager[None]:
    """The ONNX exporter's pass for dtypes runs each `item()` again, and a later `cond` trips over the new symbol."""
    from torch.onnx._internal.exporter import _fx_passes

    promote = _fx_passes.insert_type_promotion_nodes

    def without_new_symbols(module: fx.GraphModule) -> Any:
        mode = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
        with mode.shape_env.ignore_fresh_unbacked_symbols() if mode and mode.shape_env else nullcontext():
            return promote(module)

    return _patched(_fx_passes, "insert_type_promotion_nodes", without_new_symbols)
