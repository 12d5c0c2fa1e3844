"""Comparing models that draw random numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.isolation import evaluating
from jitkit.probing.running import cloned, outputs_of
from jitkit_converters.protocol import HELD_NORMAL, HELD_UNIFORM
from jitkit_converters.torch_compat import TorchDispatchMode, find_schema


def draws_noise(module: nn.Module, inputs: tuple[Any, ...], forward: Callable[..., Any] | None = None) -> bool:
    """Whether a call in eval mode moves torch's generators."""
    with evaluating(module):
        have_moved = _watch_generators()
        (forward or module)(*cloned(inputs))
        return have_moved()


@contextmanager
def held_noise(active: bool = True) -> Iterator[None]:
    """Each draw gives a fixed value of its distribution, as in a session with `hold_noise`; rarer kinds are seeded."""
    with torch.random.fork_rng([]), _HeldNoise() if active else nullcontext():
        torch.default_generator.manual_seed(0)
        yield


def held_outputs(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """As `outputs_of`, with any noise held."""
    with evaluating(module):
        have_moved = _watch_generators()
        outputs = cloned(module(*cloned(inputs)))
        if not have_moved():
            return outputs
    with held_noise():
        return outputs_of(module, inputs)


def _watch_generators() -> Callable[[], bool]:
    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]

    before = states()
    return lambda: not all(map(torch.equal, before, states()))


class _HeldNoise(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, schema = function(*args, **(kwargs or {})), find_schema(function)
        if schema is None or torch.Tag.nondeterministic_seeded not in function.tags:
            return result
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        match schema.name.removeprefix("aten::").removesuffix("_").removesuffix("_like"):
            case "randn" | "normal":
                value = given.get("mean", 0) + given.get("std", 1) * HELD_NORMAL
            case "rand" | "uniform":
                value = given.get("from", 0) + (given.get("to", 1) - given.get("from", 0)) * HELD_UNIFORM
            case "randint":
                value = given.get("low", 0) + int((given["high"] - given.get("low", 0)) * HELD_UNIFORM)
            case "bernoulli":
                value = given.get("p", 0.5 if schema.is_mutable else args[0]) > HELD_UNIFORM
            case "multinomial":
                value = args[0].argmax(-1, keepdim=True)
            case "native_dropout" if given["train"] is not False:
                kept = 1 - given["p"] > HELD_UNIFORM
                return args[0] * (1 / (1 - given["p"]) if kept else 0), result[1].fill_(kept)
            case _:
                return result
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
