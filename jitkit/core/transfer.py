"""Getting batches to a device without making it wait."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from jitkit_converters.torch_compat import tree_map_only

T = TypeVar("T")
U = TypeVar("U")


def sent(values: T, device: torch.device) -> T:
    """With every tensor on `device`. To a GPU from pinned memory, the only copy that the host does not wait for."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.device.type == "cpu":
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return tree_map_only(Tensor, move, values)


def fits_on_device(needed: int, free: int) -> bool:
    # Twice the bytes are held while the pieces are joined, and the model needs the rest.
    return needed * 4 <= free


def prefetched(fetch: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`fetch` of each item, in order, computed a few ahead by worker threads."""
    workers = min(max(math.ceil((os.cpu_count() or 2) / 2), 2), 8)
    pending: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(fetch, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
