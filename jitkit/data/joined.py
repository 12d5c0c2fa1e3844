"""Several sets of images as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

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
        shape = shape or self.shape
        batch = torch.empty(len(indices), *shape)
        for piece, chosen, rows in self._owners(indices):
            batch[chosen] = piece.take(rows, shape) * (self.pixel_max / piece.pixel_max)
        return batch

    def sizes(self, indices: Tensor) -> Tensor:
        sizes = torch.empty(len(indices), 2, dtype=torch.long)
        for piece, chosen, rows in self._owners(indices):
            sizes[chosen] = piece.sizes(rows)
        return sizes

    def _owners(self, indices: Tensor) -> Iterator[tuple[Images, Tensor, Tensor]]:
        owners = torch.bucketize(indices.cpu(), self.starts, right=True) - 1
        for owner in owners.unique().tolist():
            yield self.pieces[owner], owners == owner, indices.cpu()[owners == owner] - self.starts[owner]

    def reading(self) -> dict[str, Any]:
        return self.pieces[0].reading()

    def following(self, recorded: Mapping[str, Any]) -> Images:
        return JoinedImages([piece.following(recorded) for piece in self.pieces]) if recorded else self

    def locate(self, row: int) -> str:
        owner = int((self.starts <= row).sum()) - 1
        return self.pieces[owner].locate(row - int(self.starts[owner]))
