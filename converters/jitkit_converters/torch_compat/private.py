"""Private and experimental names of torch. Those that would load sympy are imported when they are called."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import FunctionSchema, Tensor, nn
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import BackwardCFunction as BackwardCFunction
from torch.fx.experimental.proxy_tensor import make_fx as make_fx
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default

# The tables of one module, without those of its children. A write to one passes by the checks of `setattr`.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
schema_of: Callable[[OpOverload], FunctionSchema] = attrgetter("_schema")


def find_schema(target: object) -> FunctionSchema | None:
    """None for a node's target that is no operator."""
    return schema_of(target) if isinstance(target, OpOverload) else None


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_fake(value: object) -> bool:
    """Whether this is a tracer's tensor, which has a shape and no data."""
    return isinstance(value, FakeTensor | FunctionalTensor)


def size_hint(size: Any) -> Any:
    """What a symbolic number is in the traced example. Anything else is returned as it is."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
