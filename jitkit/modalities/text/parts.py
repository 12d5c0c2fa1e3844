"""Running a batch in parts by length, so that less of it is padding. The rule reads the lengths alone."""

from __future__ import annotations

from itertools import combinations, pairwise

import torch
from torch import Tensor

_OVERHEAD = {"cpu": 96}
"""What one more pass costs, in tokens: it reads all weights and adds up all gradients again."""
_OVERHEAD_ELSEWHERE = 4096
_MOST_PARTS = 3
_MOST_CUTS = 32
_MOST_TOKENS = {"cpu": 4096}
"""Attention takes memory by the square of the length, so large parts are divided further."""
_MOST_TOKENS_ELSEWHERE = 32768


def by_length(lengths: Tensor, device: str) -> list[Tensor]:
    """The indices of each part, for the least cost in padded tokens."""
    ordered, order = lengths.sort(stable=True)
    sizes, overhead = ordered.tolist(), _OVERHEAD.get(device, _OVERHEAD_ELSEWHERE)
    steps = [i for i in range(1, len(sizes)) if sizes[i] > sizes[i - 1]]
    steps = steps[:: -(len(steps) // _MOST_CUTS + 1)][::-1]
    choices = ((0, *cuts, len(sizes)) for count in range(_MOST_PARTS) for cuts in combinations(steps, count))
    bounds = min(choices, key=lambda each: sum((b - a) * sizes[b - 1] + overhead for a, b in pairwise(each)))
    most = _MOST_TOKENS.get(device, _MOST_TOKENS_ELSEWHERE)
    return [part for a, b in pairwise(bounds) for part in order[a:b].split(max(most // sizes[b - 1], 1))]


def of_equal_length(lengths: Tensor) -> list[Tensor]:
    return [torch.where(lengths == length)[0] for length in lengths.unique()]
