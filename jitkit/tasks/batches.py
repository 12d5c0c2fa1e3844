"""Batches of images or from a DataLoader, and one process's share of them."""

from __future__ import annotations

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from jitkit.data.split import Split
from jitkit.modalities.image.augment import AUGMENTATIONS, DRAWS
from jitkit.modalities.image.layout import Preprocessing
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ValueSpec
from jitkit_converters.torch_compat import tree_leaves, tree_map_only

T = TypeVar("T")
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Shard:
    """Which of several processes this is."""

    rank: int = 0
    count: int = 1

    def of(self, size: int) -> slice:
        """This process's samples in a batch. One that would get none gets the first, which it must not count."""
        return slice(self.rank, None, self.count) if self.rank < size else slice(0, 1)


@dataclass(frozen=True)
class Batch:
    """One process's share of a batch."""

    inputs: tuple[Any, ...]
    targets: Any
    whole: Any
    """The targets of all processes, on the CPU."""
    counted: bool = True
    positions: Tensor | None = None
    """Where these samples are in their split."""


class Batches(Protocol):
    def __len__(self) -> int: ...

    def epoch(self, seed: int | None = None, start: int = 0) -> Iterator[Batch]:
        """The batches from number `start` on: shuffled by `seed`, or in order."""

    def fingerprint(self) -> str:
        """Differs for other data."""


class ImageBatches:
    def __init__(
        self,
        split: Split,
        preprocessing: Preprocessing,
        size: int,
        device: torch.device,
        shard: Shard | None = None,
        augment: Sequence[str] = (),
    ) -> None:
        self.split, self.size, self.device, self.augment = split, size, device, tuple(augment)
        self._preprocessing, self._shard = preprocessing, shard or Shard()
        self._resident: Tensor | None = None
        self.features: Sequence[Tensor] | None = None
        """Where set, batches hold rows of these in place of images: what a frozen part of the model made of them."""

    def __len__(self) -> int:
        return len(self.sizes())

    def sizes(self) -> list[int]:
        """A single sample at the end would make a noisy step of its own, so it joins the batch before it."""
        full, rest = divmod(len(self.split), self.size)
        sizes = [self.size] * full + [rest] * bool(rest)
        if full and rest == 1:
            sizes[-2:] = [self.size + rest]
        return sizes

    def own_sizes(self) -> list[int]:
        """The sizes of this process's shares."""
        return [len(range(size)[self._shard.of(size)]) for size in self.sizes()]

    def keep_on_device(self) -> None:
        """Copy the pixels to a GPU once, if they take under a quarter of its free memory."""
        if self.device.type == "cuda" and self.split.images.in_memory:
            needed = self._pixels(torch.arange(1)).nbytes * len(self.split)
            if fits_on_device(needed, torch.cuda.mem_get_info(self.device)[0]):
                pieces = torch.arange(len(self.split)).split(4096)
                self._resident = torch.cat([self._pixels(piece).to(self.device) for piece in pieces])

    def epoch(self, seed: int | None = None, start: int = 0) -> Iterator[Batch]:
        count = len(self.split)
        generator = torch.Generator().manual_seed(seed or 0)
        order = torch.arange(count) if seed is None else torch.randperm(count, generator=generator)
        wholes = order.split(self.sizes())

        def fetch(number: int) -> tuple[int, Tensor | None]:
            at_hand = self.features is not None or self._resident is not None
            return number, None if at_hand else self._pixels(wholes[number][self._shard.of(len(wholes[number]))])

        numbers = range(start, len(wholes))
        slow = not self.split.images.in_memory or self.device.type == "cuda"
        for number, pixels in prefetched(fetch, numbers) if slow else map(fetch, numbers):
            yield self._batch(wholes[number], pixels, None if seed is None else seed + number + 1)

    def inputs(self, positions: Tensor) -> Tensor:
        """These samples as the model takes them, without augmentation."""
        return self._preprocessing(self._pixels(positions).to(self.device), self.split.images.white)

    def padded_inputs(self, size: int) -> Iterator[Tensor]:
        """All samples in order, in batches of exactly `size`: the last sample fills up the last batch."""
        count = len(self.split)
        pieces = torch.arange(math.ceil(count / size) * size).clamp(max=count - 1).split(size)
        fetch, numbers = lambda number: self.inputs(pieces[number]), range(len(pieces))
        return map(fetch, numbers) if self.split.images.in_memory else prefetched(fetch, numbers)

    def fingerprint(self) -> str:
        split, digest = self.split, hashlib.sha256()
        digest.update(tensor_bytes(split.labels))
        positions = torch.arange(len(split))
        if not split.images.in_memory:  # Decoding a folder that is larger than memory would cost an epoch.
            positions = positions[:: max(len(split) // 256, 1)]
        for piece in positions.split(256):
            digest.update(tensor_bytes(split.images.take(split.rows[piece], split.images.shape)))
        return f"{len(split)} samples, {digest.hexdigest()[:16]}"

    def _pixels(self, positions: Tensor) -> Tensor:
        pixels = self.split.images.take(self.split.rows[positions], self._preprocessing.layout.image)
        return pixels.pin_memory() if self.device.type == "cuda" else pixels

    def _batch(self, whole: Tensor, pixels: Tensor | None, seed: int | None) -> Batch:
        mine = self._shard.of(len(whole))
        positions, labels = whole[mine], self.split.labels[whole]
        if self.features is not None:
            index = _sent(positions, self.device)
            inputs = tuple(feature[index] for feature in self.features)
        else:
            if pixels is None:
                assert self._resident is not None
                pixels = self._resident[_sent(positions, self.device)]
            pixels = _sent(pixels, self.device)
            if seed is not None and self.augment:
                draws = torch.rand(len(whole), DRAWS, generator=torch.Generator().manual_seed(seed))[mine]
                pixels = pixels if pixels.dtype == torch.uint8 else pixels.float()
                for name in self.augment:
                    pixels = AUGMENTATIONS[name](pixels, _sent(draws, self.device))
            inputs = (self._preprocessing(pixels, self.split.images.white),)
        return Batch(inputs, _sent(labels[mine], self.device), labels, self._shard.rank < len(whole), positions)


class LoaderBatches:
    """Batches from any iterable of (inputs..., targets), or of dicts with a "labels" entry."""

    def __init__(
        self, loader: Iterable[Any], inputs: Sequence[ValueSpec], device: torch.device, shard: Shard | None = None
    ) -> None:
        if isinstance(loader, Iterator):
            raise JitkitError("An iterator can be read only once. Pass the DataLoader itself, or a list of batches.")
        self._loader, self._device, self._shard = loader, device, shard or Shard()
        self._names = [spec.name for spec in inputs]
        self._takes_one_tensor = [spec.kind for spec in inputs] == ["tensor"]
        self.checked: Callable[[Any], Any] = lambda targets: targets
        """Sees the targets of each batch while they are still on the CPU."""
        if self._shard.count > 1 and "Distributed" in type(getattr(loader, "sampler", None)).__name__:
            raise JitkitError("jitkit splits each batch among the processes itself. Leave out the DistributedSampler.")
        try:
            self._length = len(loader) if isinstance(loader, Sized) else sum(1 for _ in loader)
        except TypeError:  # A DataLoader has a length only if its data set has.
            self._length = sum(1 for _ in loader)
        if not self._length:
            raise JitkitError("The DataLoader gives no batches.")

    def __len__(self) -> int:
        return self._length

    def epoch(self, seed: int | None = None, start: int = 0) -> Iterator[Batch]:
        # The loader draws from a random stream of its own, so that skipping batches leaves the later ones alike.
        state = torch.Generator().manual_seed(seed or 0).get_state()
        own = getattr(self._loader, "generator", None)
        if isinstance(own, torch.Generator):
            own.manual_seed(seed or 0)
        items = (item for item in self._loader)

        def drawn() -> Iterator[Any]:
            nonlocal state
            while True:
                with torch.random.fork_rng([]):
                    torch.set_rng_state(state)
                    item = next(items, None)
                    state = torch.get_rng_state()
                if item is None:
                    return
                yield item

        return map(self._batch, islice(drawn(), start, None))

    def fingerprint(self) -> str:
        digest, first = hashlib.sha256(), next(self.epoch())
        for leaf in tree_leaves((first.inputs, first.whole)) if self._shard.count == 1 else tree_leaves(first.whole):
            digest.update(tensor_bytes(leaf) if isinstance(leaf, Tensor) else repr(leaf).encode())
        return f"{self._length} batches, {digest.hexdigest()[:16]}"

    def _batch(self, item: Any) -> Batch:
        inputs, whole = self._parted(item)
        whole = self.checked(whole)
        size = sample_count(whole)

        def mine(tensor: Tensor) -> Tensor:
            batched = self._shard.count > 1 and tensor.shape[:1] == (size,)
            return _sent(tensor[self._shard.of(size)] if batched else tensor, self._device)

        inputs, targets = tree_map_only(Tensor, mine, (inputs, whole))
        return Batch(inputs, targets, whole, self._shard.rank < size)

    def _parted(self, item: Any) -> tuple[tuple[Any, ...], Any]:
        if isinstance(item, Mapping) and (key := next((k for k in _LABEL_KEYS if k in item), None)):
            item = ({name: value for name, value in item.items() if name != key}, item[key])
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise JitkitError('Each batch must be (inputs..., targets), or a dict with a "labels" entry.')
        *inputs, targets = item
        if len(inputs) == 1 and isinstance(inputs[0], Mapping) and self._names:
            named = [inputs[0][name] for name in self._names if name in inputs[0]]
            if list(self._names[: len(named)]) == [name for name in self._names if name in inputs[0]] and named:
                return tuple(named), targets
            if self._takes_one_tensor and len(inputs[0]) == 1:
                return tuple(inputs[0].values()), targets
            if len(self._names) > 1 or self._takes_one_tensor:
                raise JitkitError(f"A batch has the keys {list(inputs[0])}, but the model takes {list(self._names)}.")
        if len(inputs) == 1 and isinstance(inputs[0], tuple | list) and len(self._names) != 1:
            return tuple(inputs[0]), targets
        return tuple(inputs), targets


def sample_count(values: Any) -> int:
    return next((len(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.dim()), 1)


def fits_on_device(needed: int, free: int) -> bool:
    # Twice the bytes are held while the pieces are joined, and the model needs the rest.
    return needed * 4 <= free


def prefetched(fetch: Callable[[int], T], numbers: Iterable[int]) -> Iterator[T]:
    """`fetch` of each number, in order, computed a few ahead by worker threads."""
    workers = min(max(math.ceil((os.cpu_count() or 2) / 2), 2), 8)
    pending: deque[Future[T]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for number in numbers:
            pending.append(pool.submit(fetch, number))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    """To a GPU from pinned memory, which is the only copy that the host does not wait for."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
