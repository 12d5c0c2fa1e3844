"""A source's samples as batches of inputs and targets, and one process's share of them."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from jitkit.core.transfer import fits_on_device, prefetched, sent
from jitkit.data.loader import Item, Loader
from jitkit.data.split import Split
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit.tasks.protocol import Batch, Task, sample_count
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves, tree_map, tree_map_only

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Shard:
    """Which of several processes this is."""

    rank: int = 0
    count: int = 1

    def of(self, size: int) -> slice:
        """This process's samples in a batch. One that would get none gets the first, which it must not count."""
        return slice(self.rank, None, self.count) if self.rank < size else slice(0, 1)


@dataclass(eq=False)
class Batches(ABC):
    source: Any
    preprocessor: Preprocessor
    task: Task
    device: torch.device
    shard: Shard
    size: int | None = None
    """None where the source makes its own batches."""
    features: Sequence[Tensor] | None = None
    """Where set, batches hold rows of these as their inputs: what a frozen part of the model made of each sample."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def epoch(self, seed: int | None = None, start: int = 0) -> Iterator[Batch]:
        """The batches from number `start` on: shuffled and augmented by `seed`, or in order."""

    def in_parts(self, seed: int | None = None, start: int = 0) -> Iterator[list[Batch]]:
        """As `epoch`, each batch in the parts that run fastest. The first of them has the targets of the whole."""
        return ([batch] for batch in self.epoch(seed, start))

    @abstractmethod
    def examples(self) -> Iterator[tuple[Inputs, int]]:
        """Inputs of each shape that is known to come, the commonest first, with how often it comes in an epoch."""

    @abstractmethod
    def probe(self) -> Inputs:
        """A few real samples."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Differs for other data."""

    def _batch(self, prepared: Prepared, targets: Any, whole: Any, size: int, positions: Tensor | None) -> Batch:
        targets = self.task.encode(sent(targets, self.device), prepared.geometry)
        inputs = self.task.arguments(prepared.inputs, targets)
        return Batch(inputs, targets, whole, self.shard.rank < size, positions, prepared.geometry)


class SplitBatches(Batches):
    source: Split
    size: int
    _resident: Any = None

    def __len__(self) -> int:
        return len(self._sizes())

    def epoch(self, seed: int | None = None, start: int = 0) -> Iterator[Batch]:
        """Without a seed no step is taken, so each part comes as a batch of its own."""
        return chain.from_iterable(self._epoch(seed, start, parted=seed is None))

    def in_parts(self, seed: int | None = None, start: int = 0) -> Iterator[list[Batch]]:
        return self._epoch(seed, start, parted=True)

    def _epoch(self, seed: int | None, start: int, parted: bool) -> Iterator[list[Batch]]:
        split, generator = self.source, torch.Generator().manual_seed(seed or 0)
        order = torch.arange(len(split)) if seed is None else torch.randperm(len(split), generator=generator)
        wholes = order.split(self._sizes())[start:]
        fetched = self._each(partial(self._fetch, parted=parted and self.features is None), wholes)
        for number, (whole, (parts, all_targets)) in enumerate(zip(wholes, fetched, strict=True), start):
            draws, batches = None if seed is None else self._draws(seed + number + 1, len(whole)), list[Batch]()
            for positions, raw, targets in parts:
                if self.features is not None:
                    geometry = self.preprocessor.geometry(split, positions, self.device)
                    prepared = Prepared(self._rows(tuple(self.features), positions), geometry)
                else:
                    raw = sent(raw, self.device) if self._resident is None else self._rows(self._resident, positions)
                    prepared = self.preprocessor(raw, draws)
                counted = self.task.targets(split, whole[:0]) if batches else all_targets
                batches.append(self._batch(prepared, targets, counted, len(whole), positions))
            yield batches

    def examples(self) -> Iterator[tuple[Inputs, int]]:
        shares = Counter(len(range(size)[self.shard.of(size)]) for size in self._sizes())
        return ((self.inputs(torch.arange(size)), count) for size, count in shares.items() if self.preprocessor.uniform)

    def probe(self) -> Inputs:
        return self.inputs(torch.arange(4) % len(self.source))

    def fingerprint(self) -> str:
        rows = self.source.rows
        if not self._in_memory:  # Decoding a folder that is larger than memory would cost an epoch.
            rows = rows[:: max(len(rows) // 256, 1)]
        pieces = (column.take(piece) for column in self.source.columns.values() for piece in rows.split(256))
        return f"{len(self.source)} samples, {digest_of([self.source.labels], pieces)}"

    def inputs(self, positions: Tensor) -> Inputs:
        """Without augmentation."""
        return self.preprocessor.inputs(self.source, positions, self.device)

    def prepared(self, pieces: Sequence[Tensor]) -> Iterator[Prepared]:
        """The samples at each of these positions, without targets or augmentation."""
        loaded = self._each(lambda positions: self.preprocessor.load(self.source, positions), pieces)
        return (self.preprocessor(sent(raw, self.device)) for raw in loaded)

    def keep_on_device(self) -> None:
        """Copy the stored samples to a GPU once, if they take under a quarter of its free memory."""
        if self.device.type != "cuda" or not self._in_memory or not self.preprocessor.uniform:
            return
        split, load = self.source, self.preprocessor.load
        needed = sum(leaf.nbytes for leaf in tree_leaves(load(split, torch.arange(1))) if isinstance(leaf, Tensor))
        if fits_on_device(needed * len(split), torch.cuda.mem_get_info(self.device)[0]):
            pieces = [sent(load(split, piece), self.device) for piece in torch.arange(len(split)).split(4096)]
            self._resident = tree_map(lambda *p: torch.cat(p) if isinstance(p[0], Tensor) else p[0], *pieces)

    @property
    def _in_memory(self) -> bool:
        return all(column.in_memory for column in self.source.columns.values())

    def _sizes(self) -> list[int]:
        """A single sample at the end would make a noisy step of its own, so it joins the batch before it."""
        full, rest = divmod(len(self.source), self.size)
        sizes = [self.size] * full + [rest] * bool(rest)
        if full and rest == 1:
            sizes[-2:] = [self.size + rest]
        return sizes

    def _each(self, fetch: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        return map(fetch, items) if self._in_memory and self.device.type != "cuda" else prefetched(fetch, items)

    def _fetch(self, whole: Tensor, parted: bool) -> tuple[list[tuple[Tensor, Any, Any]], Any]:
        """The positions, samples and targets of each part of this process's share; and the targets of the whole."""
        split, share = self.source, whole[self.shard.of(len(whole))]
        all_targets, at_hand = self.task.targets(split, whole), self.features is not None or self._resident is not None
        parts = []
        for positions in self.preprocessor.parts(split, share) if parted else [share]:
            raw = None if at_hand else self.preprocessor.load(split, positions)
            if self.device.type == "cuda":
                raw = tree_map_only(Tensor, Tensor.pin_memory, raw)
            targets = all_targets if torch.equal(positions, whole) else self.task.targets(split, positions)
            parts.append((positions, raw, targets))
        return parts, all_targets

    def _rows(self, stored: Any, positions: Tensor) -> Any:
        index = sent(positions, self.device)
        return tree_map_only(Tensor, lambda tensor: tensor[index], stored)

    def _draws(self, seed: int, size: int) -> Draws:
        generator = torch.Generator().manual_seed(seed)
        return lambda count: sent(torch.rand(size, count, generator=generator)[self.shard.of(size)], self.device)


class LoaderBatches(Batches):
    source: Loader

    def __len__(self) -> int:
        return self.source.batch_count

    def epoch(self, seed: int | None = None, start: int = 0) -> Iterator[Batch]:
        if self.shard.count > 1 and self.source.is_sharded:
            raise JitkitError("jitkit splits each batch among the processes itself. Leave out the DistributedSampler.")
        return map(self._share, self.source.items(seed, start))

    def examples(self) -> Iterator[tuple[Inputs, int]]:
        yield self.probe(), len(self)

    def probe(self) -> Inputs:
        return tuple(tree_map_only(Tensor, Tensor.detach, self._share(self.source.first).inputs))

    def fingerprint(self) -> str:
        targets = self.task.checked(self.source.labels)
        return f"{len(self)} batches, {digest_of([self.probe() if self.shard.count == 1 else (), targets])}"

    def _share(self, item: Item) -> Batch:
        whole = self.task.checked(item[1])
        size = sample_count(whole)

        def mine(tensor: Tensor) -> Tensor:
            return tensor[self.shard.of(size)] if self.shard.count > 1 and tensor.shape[:1] == (size,) else tensor

        inputs, targets = tree_map_only(Tensor, mine, (item[0], whole))
        return self._batch(self.preprocessor(sent(inputs, self.device)), targets, whole, size, None)


def digest_of(*streams: Iterable[Any]) -> str:
    """Of the tensors and plain values in them, in their order."""
    digest = hashlib.sha256()
    for leaf in (leaf for stream in streams for value in stream for leaf in tree_leaves(value)):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(leaf if isinstance(leaf, bytes) else repr(leaf).encode())
    return digest.hexdigest()[:16]
