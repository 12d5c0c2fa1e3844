"""The arguments that a model takes, and how named values become those."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch import nn

from jitkit.core.state import find_state
from jitkit_converters.errors import JitkitError

_HOOKED = "_jitkit_takes_keywords"


@dataclass(frozen=True)
class Keywords:
    """As the last of a batch's inputs: the names under which the others go to a `forward` that takes keywords."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Arguments:
    parameters: tuple[Parameter, ...]
    """Of `forward`, without *args and **kwargs."""
    names: tuple[str, ...]
    """Theirs, as a file spells them. Those of ONNX need not be Python's."""
    more_positional: bool = False
    more_keywords: bool = False

    @staticmethod
    def of(model: nn.Module) -> Arguments:
        try:
            every = inspect.signature(model.forward).parameters.values()
        except ValueError:  # A ScriptModule's method has none.
            return Arguments((), (), more_positional=True)
        named = tuple(each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        if (state := find_state(model)) is None:
            kinds = {each.kind for each in every}
            more = Parameter.VAR_POSITIONAL in kinds, Parameter.VAR_KEYWORD in kinds
            return Arguments(named, tuple(each.name for each in named), *more)
        specs = state.loaded.signature.inputs
        if len(named) != len(specs):
            defaults = [Parameter.empty if spec.required else None for spec in specs]
            named = tuple(Parameter(f"_{i}", Parameter.POSITIONAL_ONLY, default=d) for i, d in enumerate(defaults))
        return Arguments(named, tuple(spec.name for spec in specs))

    @property
    def required(self) -> list[str]:
        return [name for name, each in zip(self.names, self.parameters, strict=True) if each.default is each.empty]

    @property
    def most(self) -> float:
        """How many can be given by position."""
        return math.inf if self.more_positional else sum(each.kind != each.KEYWORD_ONLY for each in self.parameters)

    def taken(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that the model has a name for, under that name."""
        own = {each.name: name for name, each in zip(self.names, self.parameters, strict=True)}
        own |= {name: name for name in self.names}
        return {own.get(key, key): value for key, value in given.items() if key in own or self.more_keywords}

    def inputs(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        """By position where that is possible. Otherwise the model must have been through `accept_keywords`."""
        taken = self.taken(given)
        if not taken or not taken.keys() >= set(self.required):
            raise JitkitError(f"A batch has the keys {list(given)}, but the model takes {list(self.names)}.")
        if not self._by_position(taken):
            return (*taken.values(), Keywords(tuple(taken)))
        pairs = list(zip(self.names, self.parameters, strict=True))[: max(map(self.names.index, taken)) + 1]
        return tuple(taken.get(name, each.default) for name, each in pairs)

    def place(self, name: str, given: Sequence[str]) -> int:
        """Where `inputs` puts the value with this name."""
        return (self.names if self._by_position(given) else given).index(name)

    def _by_position(self, given: Iterable[str]) -> bool:
        return all(name in self.names and self.names.index(name) < self.most for name in given)


def accept_keywords(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Let `model(*inputs)` work, as the pipeline calls it. The hook stays, and leaves all other calls alone."""
    if inputs and isinstance(inputs[-1], Keywords) and not vars(model).get(_HOOKED):
        model.register_forward_pre_hook(_as_keywords, prepend=True, with_kwargs=True)
        vars(model)[_HOOKED] = True


def _as_keywords(_: nn.Module, args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], Any] | None:
    return ((), dict(zip(args[-1].names, args, strict=False))) if args and isinstance(args[-1], Keywords) else None
