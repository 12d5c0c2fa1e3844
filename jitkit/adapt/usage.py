"""How a running model uses its tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core.intercept import running_statistics
from jitkit.core.isolation import evaluating


@contextmanager
def requiring_grad(model: nn.Module, trained: Iterable[Tensor]) -> Iterator[None]:
    """Of the model's parameters, only `trained` require gradients within the block."""
    wanted = {id(parameter) for parameter in trained}
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        for parameter, _ in before:
            parameter.requires_grad_(id(parameter) in wanted)
        yield
    finally:
        for parameter, flag in before:
            parameter.requires_grad_(flag)


def batch_norms(model: nn.Module, inputs: tuple[Any, ...]) -> list[list[Tensor]]:
    """The scale, bias and statistics of each BatchNorm that keeps statistics."""
    with evaluating(model), _BatchNorms() as seen:
        model(*inputs)
    return seen.layers


class _BatchNorms(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[list[Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if running_statistics(function, args, kwargs):
            self.layers.append([value for value in (*args[1:], *kwargs.values()) if isinstance(value, Tensor)])
        return function(*args, **kwargs)
