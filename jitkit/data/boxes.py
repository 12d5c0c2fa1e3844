"""The column of each image's true boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

BOXES = "boxes"
"""The name of the column."""
LABEL, CROWD = 4, 5


@dataclass(frozen=True, eq=False)
class Boxes:
    """A box is a row: x1, y1, x2, y2 in its image's pixels, its class number, and 1 if it holds a crowd."""

    each: Sequence[Tensor]
    files: Sequence[str]
    """The annotation file of each image, or the image where it has none."""
    ids: tuple[int, ...] | None = None
    """COCO's own number for each class."""
    in_memory = True

    def __len__(self) -> int:
        return len(self.each)

    def take(self, rows: Tensor, /) -> Tensor:
        """[N, the most boxes, 6], filled up with -1."""
        return pad_sequence([self.each[row] for row in rows.tolist()], batch_first=True, padding_value=-1)

    def locate(self, row: int, /) -> str:
        return self.files[row]

    def labels(self, rows: Tensor) -> Tensor:
        return torch.cat([self.each[row][:, LABEL] for row in rows.tolist()]).long()

    def renumbered(self, numbers: Sequence[int]) -> Boxes:
        """With `numbers[k]` for class k."""
        joined = torch.cat(list(self.each))
        joined[:, LABEL] = joined.new_tensor(numbers)[joined[:, LABEL].long()]
        return replace(self, each=joined.split([len(boxes) for boxes in self.each]), ids=None)
