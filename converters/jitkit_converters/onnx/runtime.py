"""Running an ONNX file in onnxruntime, on torch tensors."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from jitkit_converters.errors import JitkitError

_QUIET = 4  # Every failure also arrives as an exception, which is where it is reported.


class Session:
    """An ONNX file in onnxruntime, called as its module would be."""

    def __init__(self, path: Path, device: torch.device | None = None, *, optimize: bool = True) -> None:
        onnxruntime.set_default_logger_severity(_QUIET)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _QUIET
        options.intra_op_num_threads = torch.get_num_threads()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers: list[Any] = ["CPUExecutionProvider"]
        if device is not None and device.type == "cuda" and "CUDAExecutionProvider" in _listed_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}))
        try:
            self._session = onnxruntime.InferenceSession(str(path), options, providers=providers)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise JitkitError(f"onnxruntime cannot load {path.name}: {error}") from error
        # onnxruntime-gpu lists CUDA on every machine, so only a started session tells what works.
        on_cuda = "CUDAExecutionProvider" in self._session.get_providers()
        self.device = device if device is not None and on_cuda else torch.device("cpu")
        self._name = path.name
        self._inputs = [value.name for value in self._session.get_inputs()]

    def __call__(self, *inputs: Any) -> Any:
        feed = {name: _to_numpy(value) for name, value in zip(self._inputs, inputs, strict=False)}
        try:
            outputs = [_to_torch(value) for value in self._session.run(None, feed)]
        except Exception as error:
            raise JitkitError(f"onnxruntime cannot run {self._name}: {error}") from error
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _listed_providers() -> list[str]:
    return list(onnxruntime.get_available_providers())


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous().numpy()
    return None if value is None else np.asarray(value)


def _to_torch(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_torch(item) for item in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
