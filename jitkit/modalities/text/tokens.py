"""The tokens of every row of a text column, or of a pair of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from jitkit.data.columns import Numbers, Texts
from jitkit.data.tokenizer import Text, Tokenizer
from jitkit_converters.errors import JitkitError

_CHUNK = 2048


@dataclass(frozen=True)
class Tokens:
    ids: Tensor
    """Of all rows, one after another."""
    types: Tensor
    lengths: Tensor
    ends: Tensor
    uncut: Tensor
    """The lengths before any row was cut."""
    empty: list[int]
    """The rows in which a text is missing."""

    @staticmethod
    def of(columns: Sequence[Numbers | Texts], tokenizer: Tokenizer, max_length: int) -> Tokens:
        ids, types, lengths, uncut, empty = [], [], list[int](), list[int](), list[int]()
        for rows in torch.arange(len(columns[0])).split(_CHUNK):
            texts = texts_at(columns, rows)
            encoded = tokenizer.encode(texts)
            empty += [len(uncut) + i for i, text in enumerate(texts) if not (text and all(text))]
            uncut += map(len, encoded)
            long = [i for i, each in enumerate(encoded) if len(each) > max_length]
            cut = tokenizer.encode([texts[i] for i in long], max_length) if long else []
            for i, each in zip(long, cut, strict=True):
                encoded[i] = each
            lengths += map(len, encoded)
            ids.append(np.fromiter(chain.from_iterable(each.ids for each in encoded), np.int32))
            types.append(np.fromiter(chain.from_iterable(each.type_ids for each in encoded), np.int16))
        if 0 in lengths:
            raise JitkitError(f"The text at {columns[0].locate(lengths.index(0))} has no tokens. Fill or remove it.")
        sizes, joined = torch.tensor(lengths), (torch.from_numpy(np.concatenate(each)) for each in (ids, types))
        return Tokens(next(joined), next(joined), sizes, sizes.cumsum(0), torch.tensor(uncut), empty)

    def take(self, rows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The ids and the types."""
        spans = list(map(slice, (self.ends[rows] - self.lengths[rows]).tolist(), self.ends[rows].tolist()))
        return [self.ids[span] for span in spans], [self.types[span] for span in spans]


def texts_at(columns: Sequence[Numbers | Texts], rows: Tensor) -> list[Text]:
    taken = [column.texts(rows) for column in columns]
    return list(taken[0]) if len(taken) == 1 else list(zip(*taken, strict=True))
