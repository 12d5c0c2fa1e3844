"""Choosing a device, and finding the one that a module is on."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from jitkit_converters.errors import JitkitError


def resolve_device(name: str | torch.device) -> torch.device:
    """ "auto" takes a GPU if there is one. A named device that is missing is refused."""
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


def seed_devices(seed: int, device: torch.device) -> None:
    """The CPU and `device`. torch.manual_seed also seeds all that are absent, which takes longer than a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
