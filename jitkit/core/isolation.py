"""Running a module and leaving no trace of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of


@contextmanager
def unchanged(module: nn.Module) -> Iterator[None]:
    """Afterwards the modes, buffers and attributes of `module`, and the random state, are as they were before."""
    attributes = [vars(part) for part in module.modules()]
    values = [value for held in attributes for value in held.values()]
    containers = attributes + [value for value in values if isinstance(value, list | dict)]
    contents = [container.copy() for container in containers]
    tensors = [*module.buffers(), *(value for value in values if isinstance(value, Tensor))]
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors if not tensor.requires_grad]
    device = device_of(module)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            container.update(content) if isinstance(container, dict) else container.extend(content)
        for tensor, copy in copies:
            # Writing an equal value would still invalidate a backward pass that the caller has under way.
            if not torch.equal(tensor, copy):
                tensor.data = copy


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and nothing changed afterwards."""
    with unchanged(module), torch.no_grad():
        module.eval()
        yield
