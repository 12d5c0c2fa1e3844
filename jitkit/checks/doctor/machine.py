"""Whether this machine computes and learns correctly."""

from __future__ import annotations

import contextlib
import copy
import platform
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.checks.doctor.verdict import Verdict
from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit_converters.export.errors import first_line
from jitkit_converters.formats import FORMATS

_PACKAGES = ("torch", "numpy", *(name for each in FORMATS.values() for name in each.packages), "pillow")
_LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "dense": (lambda: nn.Linear(16, 8), (4, 16)),
    "convolution": (lambda: nn.Conv2d(3, 4, 3, padding=1), (2, 3, 6, 6)),
    "LSTM": (lambda: nn.LSTM(4, 5, batch_first=True), (2, 6, 4)),
}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def devices() -> dict[str, str]:
    """Each device that torch finds, with what it is."""
    found = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} thread(s)"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.backends.mps.is_available():
        found["mps"] = "Apple GPU"
    return found


def check_runtimes(installed: Mapping[str, str]) -> tuple[list[str], list[Verdict]]:
    """The execution providers that work, and the verdicts on each format's runtime."""
    results = [each.check_runtime(installed) for each in FORMATS.values()]
    return [name for names, _ in results for name in names], [Verdict(*row) for _, rows in results for row in rows]


def check_device(device: str) -> Iterator[Verdict]:
    checks: dict[str, Callable[[str], tuple[bool, str]]] = {"exact fit": _exact_fit, "learning": _learning}
    checks |= {name: partial(_layer, name) for name in _LAYERS}
    for name, check in checks.items():
        try:
            with torch.random.fork_rng([]), torch.enable_grad():
                torch.default_generator.manual_seed(0)
                passed, message = check(device)
        except RuntimeError as error:
            passed, message = False, f"torch raised: {first_line(error)}\nInstall a torch build for this device."
        yield Verdict(f"{device}: {name}", "passed" if passed else "failed", message)


def _line(device: str) -> tuple[nn.Linear, Tensor, Tensor]:
    """A random linear model, and whole numbers that weights of 1 and a bias of 10 fit with no rounding."""
    inputs = torch.tensor([[1, 2, -1], [-2, 0, 1], [0, -1, -2], [2, -2, 0], [-1, 1, 2], [1, 1, 1]]).float()
    return nn.Linear(3, 1).to(device), inputs.to(device), (inputs.sum(1, keepdim=True) + 10).to(device)


def _descend(model: nn.Module, inputs: Tensor, targets: Tensor, steps: int) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    return loss.detach()


def _exact_fit(device: str) -> tuple[bool, str]:
    model, inputs, targets = _line(device)
    nn.init.ones_(model.weight)
    nn.init.constant_(model.bias, 10)
    loss = _descend(model, inputs, targets, steps=3)
    still = all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())
    if loss == 0 and still and (model.weight == 1).all() and (model.bias == 10).all():
        return True, "Weights 1 and bias 10 give zero loss and gradients, and SGD leaves them alone."
    problem = f"Weights 1 and bias 10 fit exactly, yet the loss is {loss:g}, or gradients or weights moved."
    return False, _with_evidence(problem, _state(model, inputs, targets))


def _learning(device: str) -> tuple[bool, str]:
    model, inputs, targets = _line(device)
    _descend(model, inputs, targets, steps=200)
    error = float(torch.cat([model.weight[0] - 1, model.bias - 10]).detach().abs().max())
    if error < 1e-2:
        return True, f"From a random start, SGD finds them to within {error:.0e}."
    problem = f"From a random start, SGD ends {error:g} away from weights 1 and bias 10."
    return False, _with_evidence(problem, _state(model, inputs, targets))


def _state(model: nn.Module, inputs: Tensor, targets: Tensor) -> dict[str, Tensor | None]:
    gradients = {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    return {"inputs": inputs, "targets": targets, **model.state_dict(), "outputs": model(inputs), **gradients}


def _layer(name: str, device: str) -> tuple[bool, str]:
    make, shape = _LAYERS[name]
    layer, inputs = make(), torch.randn(shape)
    expected = _both_ways(copy.deepcopy(layer).double(), inputs.double())
    actual = _both_ways(layer.to(device), inputs.to(device))
    gaps = {key: difference(actual[key], expected[key]).relative for key in expected}
    tolerance = tolerances.CPU_KERNELS if device == "cpu" else tolerances.GPU_KERNELS
    wrong = next((key for key, gap in gaps.items() if gap > tolerance), None)
    if wrong is None:
        return True, f"Forward and backward agree with float64 on the CPU (within {tolerance:g})."
    problem = f"The {wrong} and that of float64 on the CPU differ by {gaps[wrong]:.2g} of the largest value."
    shown = {"inputs": inputs, **layer.state_dict(), "output": actual["output"], wrong: actual[wrong]}
    return False, _with_evidence(problem, {**shown, f"expected {wrong}": expected[wrong]})


def _both_ways(layer: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    leaves = {"inputs": inputs.detach().requires_grad_(), **dict(layer.named_parameters())}
    result = layer(leaves["inputs"])
    output = result[0] if isinstance(result, tuple) else result
    direction = torch.arange(output.numel()).cos().reshape(output.shape).to(output)
    gradients = torch.autograd.grad(output, list(leaves.values()), direction)
    return {"output": output, **{f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}}


def _with_evidence(problem: str, tensors: Mapping[str, Tensor | None]) -> str:
    def shown(tensor: Tensor | None) -> str:
        return "none" if tensor is None else np.array2string(tensor.numpy(force=True), 100, 5, threshold=40)

    lines = [f"{name}:\n{shown(tensor)}" for name, tensor in tensors.items()]
    return "\n".join([f"{problem} Do not train on this device: reinstall torch, or update the driver.", *lines])
