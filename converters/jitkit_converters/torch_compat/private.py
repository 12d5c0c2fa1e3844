"""Private and experimental names of torch. Those that would load sympy are imported when they are needed."""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any, Self

import torch
from torch import FunctionSchema, Tensor, nn
from torch._C import DisableTorchFunction
from torch._C import _AutoDispatchBelowAutograd as below_autograd
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    MappingKey,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_structure,
)

aten = torch.ops.aten
ASSERT_ASYNC = aten._assert_async.msg
BATCH_NORM_NO_TRAINING = aten._native_batch_norm_legit_no_training.default
CPU_FLASH_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ENCODER_LAYER = aten._transformer_encoder_layer_fwd.default
PACK_PADDED = aten._pack_padded_sequence.default
PACKING = (torch._pack_padded_sequence, aten._pack_padded_sequence, PACK_PADDED)
UNSAFE_VIEW = aten._unsafe_view.default
ASSERT_CODE = torch._assert.__code__
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
"""The attributes behind `own_buffers` and its kin, for generated code and for a module's pickled state."""
LIFTED_TENSOR = "lifted_tensor"
"""How torch.export starts the name of a tensor that the code makes from literals. Each trace numbers these anew."""
VMAP_OPERATOR = "_add_batch_dim"
COMPILER_MODULE = "torch._dynamo"
"""What torch imports at the first trace or optimizer, which takes as long as importing torch."""

functorch_is_active = torch._C._are_functorch_transforms_active
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
schema_of: Callable[[OpOverload], FunctionSchema] = attrgetter("_schema")
op_name: Callable[[OpOverload], str] = attrgetter("_opname")
overload_name: Callable[[OpOverload], str] = attrgetter("_overloadname")
size_expr: Callable[[torch.SymInt], Any] = attrgetter("node.expr")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table, without those of its children. A write to it passes by the checks of `setattr`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def fetch(module: Any, path: tuple[str, ...]) -> Tensor:
    """A parameter or a buffer, also one whose name `getattr` would take for something else."""
    for parent in path[:-1]:
        module = module._modules[parent]
    tensor = module._parameters.get(path[-1])
    if tensor is None:
        tensor = module._buffers.get(path[-1])
    # A parametrization, such as LoRA, turns the name into a property.
    return getattr(module, path[-1]) if tensor is None else tensor


def hook_count(part: nn.Module) -> int:
    return sum(map(len, (part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks)))


def has_hooks(part: nn.Module) -> bool:
    return bool(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks)


_MODULE_CALL = nn.Module.__call__


def forward_of(part: Any) -> Any:
    """What to call for `part(...)`: its `forward`, which is quicker, unless `__call__` has more to do or is patched."""
    if type(part).__call__ is not _MODULE_CALL:
        return part
    if (
        has_hooks(part)
        or "_compiled_call_impl" in part.__dict__
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
    ):
        return part
    return part.forward


class MovingModule(nn.Module):
    """After `.to()` and its kin, `_jitkit_move` gets the function that converted each tensor."""

    _jitkit_move: Callable[..., None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._jitkit_move(fn)
        return self


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in oneDNN, on ordinary tensors. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def find_schema(target: object) -> FunctionSchema | None:
    """None for a node's target that is no operator."""
    return schema_of(target) if isinstance(target, OpOverload) else None


def dispatcher_overloads(namespace: str, name: str) -> dict[str, OpOverload]:
    """An operator's overloads by name, without those that belong to the TorchScript interpreter."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not isinstance(packet, OpOverloadPacket):
        return {}
    names = {each: f"{namespace}::{name}.{each}".removesuffix(".default") for each in packet.overloads()}
    return {each: getattr(packet, each) for each, full in names.items() if torch._C._dispatch_has_kernel(full)}


def is_fake(value: object) -> bool:
    """Whether this is a tracer's tensor, which has a shape and no data."""
    return isinstance(value, FakeTensor | FunctionalTensor)


def is_traced_literal(tensor: Tensor) -> bool:
    """Whether the tracer knows the value of its fake tensor."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def version_of(tensor: Tensor) -> int | None:
    """How often the tensor has been written to; None for one that does not count."""
    with DisableTorchFunction():
        return None if tensor.is_inference() else tensor._version


def shares_memory(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def size_hint(size: Any) -> Any:
    """What a symbolic number is in the traced example. Anything else is returned as it is."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def shape_guards(size: Any) -> set[Any]:
    """What the trace that `size` belongs to assumed of its sizes, as sympy expressions."""
    return {size.node.shape_env.replace(guard.expr) for guard in size.node.shape_env.guards}


def is_data_dependent(error: BaseException) -> bool:
    """Whether the tracer needed a number that only the input's values give."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


def drop_shape_guards(program: torch.export.ExportedProgram, values: list[Any], free: Collection[str]) -> None:
    """Lets the symbols named in `free` take any size. Only those in `values` stay, as the loader warns of others."""
    from torch.fx.experimental.symbolic_shapes import free_symbols
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    used = free_symbols([x for x in values if isinstance(x, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)])
    program._guards_code = []
    program._range_constraints = {
        symbol: ValueRanges(min(bounds.lower, 2), int_oo) if str(symbol) in free else bounds
        for symbol, bounds in program.range_constraints.items()
        if symbol in used
    }
