"""`bench`: how long model files take, each in its own runtime."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkit.core.atomic import side_files
from jitkit.core.devices import explaining_memory
from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress
from jitkit.core.state import state_of
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.modalities.options import PreprocessOptions, ShapeLike
from jitkit.probing.inputs import GivenShapes, input_specs, runnable_inputs
from jitkit.probing.running import cloned, failure_on, spelled_inputs, tensors_in
from jitkit.probing.samples import samples_for
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_map_only

Inputs = tuple[Any, ...]
_TURNS = 5
_WARM_UP_CALLS = 3
_MOST_CALLS_A_TURN = 200


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p95_ms: float
    runs: int


@dataclass(frozen=True)
class Timing:
    model: str
    runtime: str
    batch_size: int
    median_ms: float
    """For one call, with the whole batch."""
    p95_ms: float
    bytes: int
    """With its side files."""
    threads: int
    device: str
    runs: int
    inputs: str


def bench(
    *models: str | os.PathLike[str],
    batch_size: int | Sequence[int] = 1,
    threads: int | Sequence[int] | None = None,
    input_shape: ShapeLike = None,
    seconds: float = 1.0,
    runtime: str = "auto",
    device: str | torch.device = "cpu",
    progress: Progress | None = None,
) -> list[Timing]:
    """Time files on made-up inputs, for about `seconds` each: by thread count, then by batch size, then in order."""
    sizes = [batch_size] if isinstance(batch_size, int) else list(batch_size)
    counts = [threads] if isinstance(threads, int) else list(threads or [torch.get_num_threads()])
    if not models or min(sizes + counts) < 1:
        raise JitkitError("bench needs a model file, and batch sizes and thread counts of at least 1.")
    progress, shapes, results = progress or Progress(), PreprocessOptions(input_shape=input_shape).shapes, []
    for count in counts:
        with _using_threads(count):
            opened = [open_runtime(model, runtime, device, progress) for model in models]
            examples = _examples(opened, shapes, progress)
            for size in sizes:
                batches = [_at_batch_size(each, inputs, size) for each, inputs in zip(opened, examples, strict=True)]
                with explaining_memory(size):
                    latencies = time_in_turns(opened, batches, seconds)
                for model, each, inputs, latency in zip(models, opened, batches, latencies, strict=True):
                    file = {"model": str(model), "runtime": each.name, "bytes": size_of(state_of(each.model).path)}
                    setting = {"batch_size": size, "threads": count, "device": str(each.device)}
                    results.append(Timing(**vars(latency), **file, **setting, inputs=spelled_inputs(inputs)))  # type: ignore[arg-type]
    return results


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *side_files(path)) if file.is_file())


def time_in_turns(runtimes: Sequence[Runtime], inputs: Sequence[Inputs], seconds: float) -> list[Latency]:
    """Taking turns, all meet the same load on the machine. A turn is long enough to fill the caches again."""
    calls = [partial(_timed, *pair) for pair in zip(runtimes, inputs, strict=True)]
    times: list[list[float]] = [[] for _ in calls]
    with ExitStack() as stack:
        for each in runtimes:
            stack.enter_context(evaluating(each.model))
        for call in calls * _WARM_UP_CALLS:
            call()
        for _ in range(_TURNS):
            for call, taken in zip(calls, times, strict=True):
                taken += _turn(call, seconds / _TURNS)
    return [Latency(float(np.median(each)), float(np.percentile(each, 95)), len(each)) for each in times]


def _turn(call: Callable[[], float], seconds: float) -> list[float]:
    end, taken = time.perf_counter() + seconds, [call()]
    while time.perf_counter() < end and len(taken) <= _MOST_CALLS_A_TURN:
        taken.append(call())
    return taken[1:] or taken


def _timed(runtime: Runtime, inputs: Inputs) -> float:
    inputs = cloned(inputs)  # A model may write into them.
    _finish(runtime.device)
    start = time.perf_counter()
    (runtime.session or runtime.model)(*inputs)
    _finish(runtime.device)
    return 1e3 * (time.perf_counter() - start)


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def _using_threads(count: int) -> Iterator[None]:
    """Other runtimes take their number from torch's when they start."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _examples(opened: Sequence[Runtime], shapes: GivenShapes, progress: Progress) -> list[Inputs]:
    """A file that leaves sizes open takes the inputs of one that states them, so that their times compare."""

    def states_sizes(runtime: Runtime) -> bool:
        declared = [spec.shape for spec in input_specs(runtime.model, shapes) if spec.kind == "tensor"]
        return all(shape is not None and all(isinstance(size, int) for size in shape[1:]) for shape in declared)

    examples = {i: runnable_inputs(each.model, shapes) for i, each in enumerate(opened) if states_sizes(each)}
    for index, each in enumerate(opened):
        if index not in examples:
            fitting = (inputs for inputs in examples.values() if not failure_on(each.model, inputs))
            if (inputs := next(fitting, None)) is None:
                inputs = samples_for(each.model, None, shapes).inputs
                name = state_of(each.model).path.name
                progress.warn(f"{name} leaves the size of its input open. --input-shape gives the one to time.")
            examples[index] = inputs
    return [examples[index] for index in range(len(opened))]


def _at_batch_size(runtime: Runtime, inputs: Inputs, size: int) -> Inputs:
    samples = samples_for(runtime.model, inputs, None)
    if not samples.batch_axes and size != 1 and [size] != [len(x) for x in tensors_in(inputs) if x.dim()][:1]:
        raise JitkitError(f"{state_of(runtime.model).path.name} takes no batch of samples. Leave out --batch-size.")
    made = samples.make(samples.sizes(size), None)
    return tuple(tree_map_only(Tensor, lambda tensor: tensor.to(runtime.device), made))
