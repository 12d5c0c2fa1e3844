"""More than one process, under torchrun. With one, everything here does nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from jitkit.core.devices import resolve_device
from jitkit.core.results import Evaluation
from jitkit.tasks.batches import Shard
from jitkit.tasks.protocol import MetricAccumulator
from jitkit_converters.errors import JitkitError


def this_shard() -> Shard:
    if distributed.is_available() and distributed.is_initialized():
        return Shard(distributed.get_rank(), distributed.get_world_size())
    return Shard()


@contextmanager
def joined(device: str | torch.device) -> Iterator[torch.device]:
    """Join the processes that torchrun started, if it did, and give this one's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ or distributed.is_initialized():
        yield resolve_device(device)
        return
    target = resolve_device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
    distributed.init_process_group("nccl" if target.type == "cuda" and distributed.is_nccl_available() else "gloo")
    try:
        yield target
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error) or "NCCL" in str(error):
            message = "Another process of this run has stopped. With --checkpoint-dir, --resume goes on from there."
            raise JitkitError(message) from error
        raise
    finally:
        distributed.destroy_process_group()


def summed(tensor: Tensor) -> Tensor:
    if this_shard().count > 1:
        distributed.all_reduce(tensor)
    return tensor


def result_of(metric: MetricAccumulator, device: torch.device) -> Evaluation:
    """Over the samples of all processes."""
    if this_shard().count > 1:
        metric.sums = {name: summed(torch.as_tensor(metric.sums[name], device=device)) for name in sorted(metric.sums)}
        shares: list[Any] = [None] * this_shard().count
        distributed.all_gather_object(shares, metric.records)
        metric.records = [record for share in shares for record in share]
    return metric.result()


def take_from_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite these tensors with those of the first process."""
    for tensor in tensors if this_shard().count > 1 else ():
        shared = tensor.detach().contiguous()
        distributed.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def agreed(value: Any) -> Any:
    """The first process's value, where all have worked one out and rounding may have set them apart."""
    return from_first(lambda: value)


def from_first(make: Callable[[], Any]) -> Any:
    """What `make` gives in the first process, or the refusal that it raises there. Only that one needs the disk."""
    shard = this_shard()
    if shard.count == 1:
        return make()
    box: list[Any] = [None]
    if shard.rank == 0:
        try:
            box[0] = make()
        except JitkitError as error:
            box[0] = JitkitError(str(error))
    distributed.broadcast_object_list(box, 0)
    if isinstance(box[0], JitkitError):
        raise box[0]
    return box[0]
