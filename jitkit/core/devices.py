"""Choosing a device, and finding the one that a module is on."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from jitkit_converters.errors import JitkitError


def resolve_device(name: str | torch.device) -> torch.device:
    """ "auto" takes a GPU if there is one. Under torchrun, "cuda" is this process's. A missing device is refused."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise JitkitError(f"There is no device called {name}. Use auto, cpu, cuda, cuda:N or mps.")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda" and device.index is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    count = torch.cuda.device_count() if device.type == "cuda" else int(torch.backends.mps.is_available())
    if (device.index or 0) >= count:
        raise JitkitError(
            f"The device {device} is not available: torch finds {count or 'no'} {device.type} device(s). "
            "Use --device cpu, or run `jitkit doctor`."
        )
    if device.index is None:
        return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)
    return device


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def emulates(device: torch.device, precision: str) -> bool:
    """Whether this is a CPU without instructions for `precision`, which is "fp32", "bf16" or "fp16"."""
    if device.type != "cpu" or precision == "fp32":
        return False
    return not any(present for name, present in torch.cpu.get_capabilities().items() if precision in name)


@contextmanager
def explaining_memory(batch_size: int | None) -> Iterator[None]:
    """Turns running out of memory into a refusal that suggests a batch size."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, RuntimeError) and not any(sign in str(error).lower() for sign in signs):
            raise
        advice = "Use smaller batches."
        if batch_size and batch_size > 1:
            half = batch_size // 2
            advice = f"Try --batch-size {half}; in training, --accumulate 2 with it keeps the size of each step."
        raise JitkitError(f"Out of memory. {advice}") from error


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Seeds, streams and graphs go to the current GPU, wherever the tensors are."""
    other = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if other else nullcontext()


def forked_random(device: torch.device) -> AbstractContextManager[Any]:
    """Afterwards the generators of the CPU and of `device` are as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def seed_devices(seed: int, device: torch.device) -> None:
    """The CPU and `device`. torch.manual_seed would slowly seed every GPU, whose state nobody puts back."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with made_current(device):
            torch.get_device_module(device).manual_seed(seed)
