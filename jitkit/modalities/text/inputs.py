"""How tokens fill a model's inputs, and what the model makes of padding and of long texts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.difference import difference
from jitkit.core.state import find_state, format_of, name_of
from jitkit.core.tolerances import precision_of
from jitkit.core.transfer import sent
from jitkit.data.tokenizer import places
from jitkit.modalities.arguments import Arguments
from jitkit.modalities.protocol import Inputs
from jitkit.probing.noise import held_outputs
from jitkit.probing.running import failure_on, tensors_in
from jitkit_converters.errors import JitkitError, listed

ROLES = {
    "padding": r".*(key_padding|^padding|^pad)_?mask",
    "mask": r"((attention|attn|input|token)_?)?masks?",
    "types": r"(token_?|input_?)?(types?|segments?)(_?ids?)?",
    "positions": r"pos(ition)?s?(_?ids?)?",
    "lengths": r"(\w+_)?len(gth)?s?",
    "ids": r"((input|token|word|input_word)_?)?ids|tokens?|text|src",
}
"""What an input holds, by its usual names. "padding" is 1 where "mask" is 0."""
_BY_ORDER = (("ids", "mask", "types"), ("ids", "types", "mask"))
_TRIED_LENGTHS = 7, 12
_USUAL_LENGTHS = 16, 32, 64, 128, 256, 384, 512


@dataclass(frozen=True)
class TokenInputs:
    arguments: Arguments
    roles: dict[str, str]
    """By the name of the input."""
    dtypes: dict[str, torch.dtype]
    pad_id: int
    length: int | None = None
    """Where set, every text is padded to it."""
    left: bool = False

    def inputs(self, ids: Sequence[Tensor], types: Sequence[Tensor], width: int = 0) -> Inputs:
        lengths = torch.tensor([len(row) for row in ids])
        mask = torch.arange(self.length or max(int(lengths.max()), width)) < lengths[:, None]
        mask = mask.flip(1) if self.left else mask

        def padded(rows: Sequence[Tensor], filler: int) -> Tensor:
            return torch.full(mask.shape, filler).masked_scatter_(mask, torch.cat(list(rows)).long())

        values = {"ids": padded(ids, self.pad_id), "types": padded(types, 0), "mask": mask, "padding": ~mask}
        values |= {"positions": (mask.cumsum(1) - 1).clamp_min(0), "lengths": lengths}
        return self.arguments.inputs({name: values[role].to(self.dtypes[name]) for name, role in self.roles.items()})

    def sample(self, model: nn.Module, row: Tensor, length: int, width: int = 0) -> Inputs:
        """Two texts of this length, made of `row`."""
        ids = row[torch.arange(length) % len(row)]
        return sent(self.inputs([ids, ids.flip(0)], [ids * 0] * 2, width), device_of(model))

    def runs(self, model: nn.Module, row: Tensor, length: int) -> bool:
        return failure_on(model, self.sample(model, row, length)) is None

    def ignores_padding(self, model: nn.Module, row: Tensor) -> bool:
        """Whether a text has the same outputs with padding as without, and a head on its tokens could tell those."""
        short, long = _TRIED_LENGTHS
        alone, padded = (tensors_in(held_outputs(model, self.sample(model, row, short, n))) for n in (0, long))
        per_token = [each.shape != other.shape for each, other in zip(alone, padded, strict=True)]
        if any(per_token) and "mask" not in self.roles.values():
            return False
        trimmed = [other[tuple(map(slice, each.shape))] for each, other in zip(alone, padded, strict=True)]
        return difference(trimmed, alone).within(1e-3 if precision_of(model) in (None, torch.float32) else 3e-2)


def role_of(name: str) -> str | None:
    plain = re.sub(r"^(serving_default_|l_)|(:\d+|\.\d+|_)$", "", name.lower())
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, plain)), None)


def takes_tokens(model: nn.Module) -> bool:
    """By the type or the name of its inputs, else by a tokenizer beside it. A wrapper may say so by what it holds."""
    dtype, shape = next(iter(_declared(model).values()), (None, None))
    if dtype is not None:
        return dtype in (torch.int64, torch.int32) and (shape is None or len(shape) == 2)
    if "ids" in map(role_of, Arguments.of(model).names):
        return True
    state = find_state(model)
    return any(places(state.path)) if state else any(map(takes_tokens, filter(find_state, model.modules())))


def ways_to_fill(model: nn.Module, pad_id: int, recorded: Any) -> Iterator[tuple[TokenInputs, bool]]:
    """The ways to fill the inputs, the likeliest first; each with whether it rests on their order alone."""
    arguments, declared = Arguments.of(model), _declared(model)
    named = {name: role for name in arguments.names if (role := role_of(name))}
    if arguments.more_keywords and not named:
        named = {"input_ids": "ids", "attention_mask": "mask"}
    needed, unnamed = arguments.required, [name for name in arguments.required if name not in named]
    # What a module can do without, it makes best itself: RoBERTa counts its positions from 2.
    named = {name: role for name, role in named.items() if name in needed or role != "positions"}
    free = [[role for role in order if role not in named.values()] for order in _BY_ORDER]
    choices = [named | dict(zip(unnamed, roles, strict=False)) for roles in free]
    if isinstance(recorded, dict) and recorded.keys() == choices[0].keys() <= {*arguments.names} and unnamed:
        choices, unnamed = [recorded] if all(role in [*ROLES] for role in recorded.values()) else choices, []
    if "ids" not in choices[0].values() or not choices[0].keys() >= set(needed):
        raise JitkitError(
            f"{name_of(model)} takes {listed(arguments.names)}, which text alone cannot fill. jitkit knows input_ids, "
            "attention_mask, token_type_ids, position_ids and lengths. In Python, give fit a DataLoader of your own."
        )
    for roles in (each for i, each in enumerate(choices) if each not in choices[:i]):
        usual = {name: torch.bool if role == "padding" else torch.int64 for name, role in roles.items()}
        dtypes = {name: declared.get(name, (None,))[0] or dtype for name, dtype in usual.items()}
        ids = next(name for name, role in roles.items() if role == "ids")
        shape = [*(declared[ids][1] or ())] if (own := format_of(model)) and own.declares_shapes else []
        length = shape[1] if len(shape) == 2 and isinstance(shape[1], int) and shape[1] > 0 else None
        yield (
            TokenInputs(arguments, roles, dtypes, pad_id, length),
            len(unnamed) > 1 or bool(unnamed and ids not in unnamed),
        )


def at_traced_length(feed: TokenInputs, model: nn.Module, row: Tensor, likely: Iterable[int | None]) -> TokenInputs:
    """A trace declares no shapes, but its code may hold the length of its example."""
    if feed.length or all(feed.runs(model, row, length) for length in _TRIED_LENGTHS):
        return feed
    traced = [shape[-1] for _, shape in _declared(model).values() if shape and isinstance(shape[-1], int)]
    lengths = dict.fromkeys(filter(None, (*traced, *likely, *_USUAL_LENGTHS)))
    return replace(feed, length=next((length for length in lengths if feed.runs(model, row, length)), None))


def longest_taken(feed: TokenInputs, model: nn.Module, row: Tensor, most: int) -> int:
    """Up to `most`. A table of positions ends somewhere."""
    low, high, length = min(_TRIED_LENGTHS[-1], most), most, most
    while low < high:
        low, high = (length, high) if feed.runs(model, row, length) else (low, length - 1)
        length = (low + high + 1) // 2
    return low


def _declared(model: nn.Module) -> dict[str, tuple[torch.dtype | None, Any]]:
    """The type and shape of each input. Those of a trace are only its example's."""
    state = find_state(model)
    return {spec.name: (spec.dtype, spec.shape) for spec in (state.loaded.signature.inputs if state else ())}
