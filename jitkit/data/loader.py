"""The user's own batches, as a source of samples."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset

from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
Item = tuple[tuple[Any, ...], Any]
"""The inputs and the targets of one batch. Where there are no targets, each sample has an empty row."""


class Loader:
    """From a DataLoader, a list of batches, a Dataset, or a tuple of tensors or arrays (inputs..., targets)."""

    source = "the DataLoader"
    classes = None
    _targets_at: str | int | None = -1

    def __init__(self, data: Any, batch_size: int, shuffle: bool = False) -> None:
        if isinstance(data, tuple) and data and all(isinstance(part, Tensor | np.ndarray) for part in data):
            if len({part.shape[:1] for part in data}) > 1:
                shapes = ", ".join(str(list(part.shape)) for part in data)
                raise JitkitError(f"Inputs and targets must have a row for each sample, but have the shapes {shapes}.")
            data = TensorDataset(*map(torch.as_tensor, data))
        if isinstance(data, Dataset):
            data = DataLoader(data, batch_size, shuffle=shuffle and not isinstance(data, IterableDataset))
        if not isinstance(data, Iterable) or isinstance(data, Tensor):
            raise JitkitError(f"A {type(data).__name__} is not data. Use jitkit.load_data, or give a DataLoader.")
        if isinstance(data, Iterator):
            raise JitkitError("An iterator can be read only once. Pass the DataLoader itself, or a list of batches.")
        self._batches = data
        self.is_sharded = "Distributed" in type(getattr(data, "sampler", None)).__name__
        self.shuffles = isinstance(getattr(data, "sampler", None), RandomSampler)
        try:
            self.batch_count = len(data) if isinstance(data, Sized) else sum(1 for _ in data)
        except TypeError:  # A DataLoader has a length only if its data set has.
            self.batch_count = sum(1 for _ in data)
        if not self.batch_count:
            raise JitkitError("The DataLoader gives no batches.")

    def with_targets_at(self, place: str | int | None) -> Loader:
        """A key, -1 for the last entry, or None for batches without targets."""
        other = copy.copy(self)
        other._targets_at = place
        return other

    @cached_property
    def first_batch(self) -> Any:
        """As the user made it."""
        return next(self._drawn(0))

    @property
    def first(self) -> Item:
        return self._divided(self.first_batch)

    @property
    def labels(self) -> Any:
        """Those of the first batch."""
        return self.first[1]

    def items(self, seed: int | None = None, start: int = 0) -> Iterator[Item]:
        return map(self._divided, islice(self._drawn(seed or 0), start, None))

    def _drawn(self, seed: int) -> Iterator[Any]:
        """The loader draws from a random stream of its own, so that skipping batches leaves the later ones alike."""
        state = torch.Generator().manual_seed(seed).get_state()
        if isinstance(own := getattr(self._batches, "generator", None), torch.Generator):
            own.manual_seed(seed)
        items = (item for item in self._batches)
        while True:
            with torch.random.fork_rng([]):
                torch.set_rng_state(state)
                item = next(items, None)
                state = torch.get_rng_state()
            if item is None:
                return
            yield item

    def _divided(self, batch: Any) -> Item:
        place = self._targets_at
        if isinstance(batch, Mapping) and place == -1:
            place = next((key for key in LABEL_KEYS if key in batch), LABEL_KEYS[0])
        if isinstance(batch, Mapping) and (place is None or place in batch):
            inputs: tuple[Any, ...] = ({name: value for name, value in batch.items() if name != place},)
        elif isinstance(batch, tuple | list) and (place is None or (place == -1 and len(batch) > 1)):
            # A tokenizer's output is a mapping but no dict, and torch would not find the tensors in it.
            inputs = tuple(dict(x) if isinstance(x, UserDict) else x for x in batch[: -1 if place else None])
        elif place is None:
            inputs = (batch,)
        else:
            raise JitkitError('Each batch must be (inputs..., targets), or a dict with a "labels" entry.')
        if place is not None:
            return inputs, batch[place]
        return inputs, torch.empty(next((len(x) for x in tree_leaves(inputs) if getattr(x, "ndim", 0)), 1), 0)
