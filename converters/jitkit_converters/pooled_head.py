"""A head for a model that gives features and no scores."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from jitkit_converters.torch_compat import tree_leaves


class PooledHead(nn.Linear):
    """A dense layer on one of a model's outputs, pooled over its tokens or pixels."""

    output = 0
    axes: tuple[int, ...] = ()
    """Those to take the mean over."""
    first = False
    """Takes the first token instead."""
    mask: int | None = None
    """The input that marks the tokens that count."""

    def features(self, outputs: Any, inputs: Sequence[Any]) -> Tensor:
        x: Tensor = tree_leaves(outputs)[self.output]
        if self.first:
            x = x[:, 0]
        elif self.mask is not None:
            mask = inputs[self.mask].to(x.dtype).unsqueeze(2)
            x = (x * mask).mean(1) / mask.mean(1)
        elif self.axes:
            x = x.mean(self.axes)
        return x.flatten(1)
