"""Changing single torch calls while a model of any format runs."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_BATCH_NORMS = {"batch_norm", "native_batch_norm", "_native_batch_norm_legit"}
_TRAINING = 5  # The position of `training` in each of them.
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def call_name(function: Callable[..., Any]) -> str:
    """The same name for `torch.softmax`, `Tensor.softmax`, `F.softmax` and `aten.softmax.int`."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def running_statistics(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The stored mean and variance, if this call is a BatchNorm that has them."""
    if call_name(function) not in _BATCH_NORMS:
        return []
    first = 1 if function is nn.functional.batch_norm else 3
    names = ("running_mean", "running_var")
    found = [args[first + i] if first + i < len(args) else kwargs.get(name) for i, name in enumerate(names)]
    return [value for value in found if isinstance(value, Tensor)]


class StoredStatistics(TorchFunctionMode):
    """BatchNorm uses its stored statistics and leaves them alone: everywhere, or where they are among `only`.

    It also does so wherever it gets one value for each channel, which has no statistics of its own.
    """

    def __init__(self, only: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self._only = None if only is None else {id(tensor) for tensor in only}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        statistics = running_statistics(function, args, kwargs)
        if statistics and (self._covers(statistics) or (args and args[0].numel() == statistics[0].numel())):
            if len(args) > _TRAINING:
                args = (*args[:_TRAINING], False, *args[_TRAINING + 1 :])
            else:
                kwargs = {**kwargs, "training": False}
        return function(*args, **kwargs)

    def _covers(self, statistics: list[Tensor]) -> bool:
        return self._only is None or any(id(tensor) in self._only for tensor in statistics)


class Calls(TorchFunctionMode):
    """Lists the calls with one of `names`. Those whose position is `skipped` return their input instead."""

    def __init__(self, names: Collection[str], skipped: Callable[[int], bool] = lambda position: False) -> None:
        super().__init__()
        self._names, self._skipped = names, skipped
        self.seen: list[str] = []
        self.last_inputs: deque[Tensor] = deque(maxlen=2)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = call_name(function).strip("_")
        if name in self._names and args and isinstance(args[0], Tensor):
            self.seen.append(name)
            self.last_inputs.append(args[0])
            if self._skipped(len(self.seen) - 1):
                return args[0]
        return function(*args, **(kwargs or {}))


class ViewsAsReshapes(TorchFunctionMode):
    """A stored `view` fails on channels-last data, which its author never saw."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call_name(function) in ("view", "view_as", "_unsafe_view") and not args[0].is_contiguous():
            args = (args[0].contiguous(), *args[1:])
        return function(*args, **(kwargs or {}))


class CheckedStates(TorchFunctionMode):
    """torch's fused recurrent kernels trust the batch size of their initial state, and overrun it if it is wrong."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The other overload takes packed sequences, and has no `batch_first` at its end.
        if call_name(function) in _RECURRENT and len(args) == 9 and args[0].dim() == 3:
            states, size = args[1] if isinstance(args[1], list | tuple) else [args[1]], args[0].shape[int(not args[8])]
            if any(state.shape[1] != size for state in states):
                raise ValueError(f"A recurrent layer's initial state is not for a batch of {size}.")
        return function(*args, **(kwargs or {}))
