"""Several sets of images as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from jitkit.data.split import Images, ImageShape


class JoinedImages(Images):
    pixel_max = 255.0

    def __init__(self, pieces: Sequence[Images]) -> None:
        self.pieces = pieces
        self.in_memory = all(piece.in_memory for piece in pieces)
        self.starts = torch.tensor([0, *map(len, pieces)]).cumsum(0)
        counts: Counter[ImageShape] = Counter()
        for piece in pieces:
            counts[piece.shape] += len(piece)
        [(self.shape, _)] = counts.most_common(1)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        indices, shape = indices.cpu(), shape or self.shape
        batch = torch.empty(len(indices), *shape)
        owners = torch.bucketize(indices, self.starts, right=True) - 1
        for owner in owners.unique().tolist():
            piece, chosen = self.pieces[owner], owners == owner
            batch[chosen] = piece.take(indices[chosen] - self.starts[owner], shape) * (self.pixel_max / piece.pixel_max)
        return batch

    def locate(self, row: int) -> str:
        owner = int((self.starts <= row).sum()) - 1
        return self.pieces[owner].locate(row - int(self.starts[owner]))
