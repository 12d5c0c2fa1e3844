"""Whole steps as CUDA graphs. For a small model, launching the kernels takes longer than running them."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from jitkit.tasks.protocol import Batch
from jitkit_converters.torch_compat import tree_leaves, tree_map_only

Step = Callable[[Batch, Tensor], Tensor]
"""From a batch, and what its summed loss is divided by, to that sum."""

_REHEARSALS = 3
"""Steps that run plainly first, so that the optimizer's state and the libraries' workspaces exist."""


class CudaRecorder:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def rehearse(self, work: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Runs `work`, and tells whether the host had to wait. A capture of such work would fail."""
        mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True) as seen, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result, any("called a synchronizing" in str(each.message) for each in seen)

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Does not run `work`; each call of the result does."""
        graph = torch.cuda.CUDAGraph()
        # Worker threads go on pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@dataclass(frozen=True)
class _Recorded:
    tensors: list[Tensor]
    """Where the graph reads a batch's inputs and targets."""
    replay: Callable[[], Tensor]


class Replayer:
    """Runs `step` from a graph for each shape of batch that keeps coming. The rates are tensors that it reads."""

    def __init__(self, step: Step, optimizer: Optimizer, device: torch.device) -> None:
        self._step, self._optimizer, self._recorder = step, optimizer, CudaRecorder()
        self._total = torch.zeros((), device=device)
        self._rates = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        self._seen: Counter[Hashable] = Counter()
        self._recorded: dict[Hashable, _Recorded] = {}
        self.usable = True

    def __call__(self, batch: Batch, total: float, factor: float) -> Tensor:
        leaves = tree_leaves((batch.inputs, batch.targets))
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)
        self._total.fill_(total or 1)
        for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"] * factor)
        self._seen[key] += 1
        if self._seen[key] <= _REHEARSALS:
            with self._rates_on_device(capturing=False):
                loss, waited = self._recorder.rehearse(lambda: self._step(batch, self._total))
            self.usable = not waited or self._seen[key] == 1
            return loss
        if key not in self._recorded:
            self._recorded[key] = self._record(batch)
        recorded = self._recorded[key]
        for place, value in zip(recorded.tensors, (leaf for leaf in leaves if isinstance(leaf, Tensor)), strict=True):
            place.copy_(value)
        return recorded.replay()

    def _record(self, batch: Batch) -> _Recorded:
        inputs, targets = tree_map_only(Tensor, Tensor.clone, (batch.inputs, batch.targets))
        fixed = replace(batch, inputs=inputs, targets=targets)

        def work() -> Tensor:
            with self._rates_on_device(capturing=True):
                return self._step(fixed, self._total)

        tensors = [leaf for leaf in tree_leaves((inputs, targets)) if isinstance(leaf, Tensor)]
        return _Recorded(tensors, self._recorder.record(work))

    @contextmanager
    def _rates_on_device(self, capturing: bool) -> Iterator[None]:
        groups = self._optimizer.param_groups
        before = [dict(group) for group in groups]
        try:
            for group, rate in zip(groups, self._rates, strict=True):
                group.update(lr=rate, capturable=capturing)
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.clear()
                group.update(values)
