"""What enters a model's last layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jitkit.core.intercept import call_name
from jitkit_converters.torch_compat import tree_leaves, tree_map_only

FOLDS = 4
"""For cross-validation. Row i lies in fold i modulo this."""
_LAYERS = {"linear", "addmm", "mm", "matmul", "convolution", "conv1d", "conv2d", "conv3d"}


@dataclass(frozen=True)
class HeadSamples:
    """A row for each sample or pixel."""

    features: Tensor
    logits: Tensor
    targets: Tensor
    as_batch: Callable[[Tensor, Tensor], tuple[Any, Any]] = lambda logits, targets: (logits, targets)
    """Some logits and their targets, as the task takes them."""
    slack: float = 0.05
    """How far the logits may be from linear in the features, as a share of their size."""


def row_of(inputs: tuple[Any, ...], index: int) -> tuple[Any, ...]:
    """No value can be carried out of a mapped call, and a single sample needs none."""
    return tuple(tree_map_only(Tensor, lambda x: x[index : index + 1] if x.dim() else x, inputs))


class LayerInput(TorchFunctionMode):
    """Keeps what enters the layer that has `weight`, which may be transposed or reshaped on its way there."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._forms, self.entered = [weight], list[Tensor]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
        places = [i for i, tensor in enumerate(tensors) if any(tensor is form for form in self._forms)]
        if places and call_name(function).strip("_") in _LAYERS:
            self.entered.append(tensors[places[0] - 1].float().clone())
        elif places and isinstance(result, Tensor) and result.numel() == self._forms[0].numel():
            self._forms.append(result)
        return result

    def features(self, count: int, width: int) -> Tensor | None:
        """A 1 x 1 convolution before a mean is a dense layer after it."""
        pooled = [x.flatten(2).mean(2) if x.dim() > 2 and x.shape[1] == width else x for x in self.entered]
        if sum(x.numel() for x in pooled) != count * width:
            return None
        return torch.cat([x.reshape(-1, width) for x in pooled])
