"""What runs a model: torch, or the runtime of its file's format."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jitkit.core.devices import device_of, resolve_device
from jitkit.core.progress import Progress
from jitkit.core.state import ModelState, find_state, name_of, state_of
from jitkit.model import load
from jitkit_converters.errors import JitkitError

ModelLike = nn.Module | str | os.PathLike[str]


@dataclass(frozen=True)
class Runtime:
    """A model, and what runs it."""

    model: nn.Module
    name: str
    device: torch.device
    session: Callable[..., Any] | None = None


def open_runtime(
    model: ModelLike, runtime: str, device: str | torch.device | None, progress: Progress, anywhere: bool = False
) -> Runtime:
    """With "auto", an ONNX file runs in onnxruntime, and anything else, loaded models included, in torch.

    With `anywhere`, onnxruntime may use the CPU where it cannot use the named device.
    """
    if runtime not in ("auto", "torch", "onnxruntime"):
        raise JitkitError(f"There is no runtime called {runtime}. Use auto, torch or onnxruntime.")
    if isinstance(model, nn.Module):
        if device is not None and resolve_device(device) != device_of(model):
            model = copy.deepcopy(model).to(resolve_device(device))  # The caller's model stays where it is.
        return _as_it_stands(model) if runtime == "onnxruntime" else Runtime(model, "torch", device_of(model))
    target = resolve_device(device or "cpu")
    loaded = load(model)
    if runtime == "onnxruntime" or (runtime == "auto" and state_of(loaded).format == "onnx"):
        try:
            opened = _in_onnxruntime(loaded, Path(model), target)
        except JitkitError as error:
            if runtime == "onnxruntime":
                raise
            progress.warn(f"Running in torch, because {error}")
        else:
            if opened.device != target and device != "auto" and not anywhere:
                raise JitkitError(f"onnxruntime cannot use {target} here. Use --runtime torch, or --device cpu.")
            return opened
    return Runtime(loaded.to(target), "torch", target)


def _in_onnxruntime(model: nn.Module, path: Path, device: torch.device) -> Runtime:
    from jitkit.runtime.sessions import onnxruntime_forward

    session = onnxruntime_forward(path, _onnx_state(model), device)
    return Runtime(model, "onnxruntime", session.device, session)


def _as_it_stands(model: nn.Module) -> Runtime:
    """A loaded model in onnxruntime, with the weights that it has now and not those of its file."""
    state = _onnx_state(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        state.loaded.source_file.write(model, Path(folder, "model.onnx"), None)
        return _in_onnxruntime(model, Path(folder, "model.onnx"), device_of(model))


def _onnx_state(model: nn.Module) -> ModelState:
    state = find_state(model)
    if state is None or state.format != "onnx":
        raise JitkitError(f"onnxruntime runs ONNX files, and {name_of(model)} is none. Use --runtime torch.")
    return state
