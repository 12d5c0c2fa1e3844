"""The sizes in a model's code that change with its number of classes, as a run of the model has shown them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["shape", "parts", "range"]
"""The shape of a reshape or an output, the lengths of a split, or the start and end of a slice."""
Sizes = tuple[int | None, ...]
OPEN_END = 1 << 31


@dataclass(frozen=True)
class SizeChanges:
    growth: Mapping[tuple[Kind, Sizes], Sequence[int]] = field(default_factory=dict)
    """For each list of sizes as it is now, what to add to each."""

    def of(self, kind: Kind, sizes: Sequence[int | None]) -> dict[int, int]:
        """What to add to these stored sizes, by position. None stands for one that is computed, and follows."""
        for (known_kind, known), growth in self.growth.items():
            if known_kind == kind and len(known) == len(sizes):
                stated = [i for i, size in enumerate(sizes) if size is not None and (kind != "shape" or size > 0)]
                same = all(min(sizes[i] or 0, OPEN_END) == known[i] or (kind, i) == ("shape", 0) for i in stated)
                if same and (changes := {i: growth[i] for i in stated if growth[i]}):
                    return changes
        return {}
