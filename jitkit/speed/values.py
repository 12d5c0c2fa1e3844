"""Noticing where a batch's values decide more than other values. The tracer would keep that batch's decisions."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.overrides import TorchFunctionMode

from jitkit.core.intercept import call_name
from jitkit.probing.selection import is_selection
from jitkit_converters.torch_compat import tree_leaves

_READS = {"tolist", "numpy", "array", "argwhere", "nonzero_numpy", "bincount", "pack_padded_sequence"}
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial")
_SIZED_BY_ARGUMENT = {"repeat_interleave", "tensor_split"}
_SAME_SHAPE = {"sort", "argsort", "topk"}


class ValueReads(TorchFunctionMode):
    """`found` is whether something made of inputs, trained weights or chance became Python numbers, or set a shape."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._changing, self.found = WeakSet(tensor.untyped_storage() for tensor in inputs), False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), call_name(function).strip("_")
        if name.startswith(_RANDOM) or self._changes((args, kwargs)):
            written = tree_leaves(args[0] if name == "setitem" else result)
            self._changing.update(leaf.untyped_storage() for leaf in written if isinstance(leaf, Tensor))
            self.found |= name in _READS or name.startswith("unique")
            self.found |= is_selection(function, args) and name not in _SAME_SHAPE
            self.found |= name in _SIZED_BY_ARGUMENT and self._changes(args[1:] or kwargs or args)
            self.found |= name == "one_hot" and [*args[1:], (kwargs or {}).get("num_classes", -1)][0] < 0
        return result

    def _changes(self, values: Any) -> bool:
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        return any(tensor.requires_grad or tensor.untyped_storage() in self._changing for tensor in tensors)
