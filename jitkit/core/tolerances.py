"""How far two results may be apart, each as a share of the largest value of an output."""

import torch
from torch import nn

from jitkit.core.devices import device_of
from jitkit.core.state import find_state
from jitkit_converters.protocol import Loaded

REPEATED_RUN = 1e-5  # A GPU may add in another order each time.
SPLIT_GRAPH = 1e-4
CPU_KERNELS = 1e-4  # Against float64.
FINITE_DIFFERENCES = 1e-4  # In float64, as a share of the usual slope.
CONVERSION = 1e-3
NEW_FILE = 8e-4  # Below CONVERSION, so that an error of 0.1% is never written.
TIMES_ROUNDING = 4  # How much further apart two runtimes may be than the model is known to round.
GPU_KERNELS = 5e-3  # cuDNN computes in TF32 by default, which keeps three digits.
SAMPLEWISE_CAPTURE = 1e-2  # This only picks how to capture a model; the result is verified as any conversion is.
THREE_DIGITS = 2e-2  # Half precision, and the TF32 convolutions of a GPU against the CPU.

_HALVES = (torch.float16, torch.bfloat16)


def of_file(module: nn.Module) -> float:
    """For a faithful copy. The reader knows the file's precision, and allows more for float16 and int8."""
    state = find_state(module)
    own = state.loaded.tolerance if state else Loaded.tolerance
    return max(own, GPU_KERNELS) if device_of(module).type == "cuda" else own


def of_batching(module: nn.Module) -> float:
    """For a batch against its samples alone, which other kernels compute."""
    return 10 * of_file(module) if device_of(module).type == "cpu" else max(of_file(module), THREE_DIGITS)


def of_saving(module: nn.Module) -> float:
    rough = precision_of(module) in _HALVES or device_of(module).type != "cpu"
    return max(of_file(module), THREE_DIGITS if rough else 0)


def of_conversion(module: nn.Module, least: float = CONVERSION) -> float:
    half = any(parameter.dtype in _HALVES for parameter in module.parameters())
    return max(of_file(module), THREE_DIGITS if half else least)


def precision_of(module: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
