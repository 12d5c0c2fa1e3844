"""One small call of translated TorchScript against torch.jit.load's, on one thread. Needs a torch that has that.

python -m tools.benchmarks.torchscript_call ../shared/models/silero_vad.jit
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import jitkit

ROUNDS, CALLS = 15, 100


def seconds(model: Callable[..., Any], chunk: torch.Tensor) -> float:
    start = time.process_time()
    for _ in range(CALLS):
        model(chunk, 16000)
    return (time.process_time() - start) / CALLS


@torch.no_grad()
def main(path: str) -> None:
    torch.set_num_threads(1)
    models, chunk = (torch.jit.load(path), jitkit.load(path)), torch.randn(1, 512)
    rounds = [[seconds(model, chunk) for model in models] for _ in range(ROUNDS + 1)][1:]
    reference, own = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    speed = statistics.median(theirs / ours for theirs, ours in rounds)
    print(f"torch.jit {reference:.0f} us, jitkit {own:.0f} us of CPU time: {speed:.2f} of its speed")


if __name__ == "__main__":
    main(sys.argv[1])
