"""Running an ONNX file in onnxruntime, on torch tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.onnx.file import noise, protos
from jitkit_converters.onnx.ops.dtypes import DTYPES
from jitkit_converters.onnx.providers import load_cuda_libraries

_QUIET = 4  # Every failure also arrives as an exception, which is where it is reported.
_ELEMENT_TYPES = {dtype: number for number, dtype in DTYPES.items()}


class Session:
    """An ONNX file in onnxruntime, called as its module would be. Results are on the device of the first input."""

    def __init__(
        self,
        path: Path,
        device: torch.device | None = None,
        *,
        optimize: bool = True,
        outputs: Sequence[str] = (),
        hold_noise: bool = False,
    ) -> None:
        """`outputs` names values of the graph to give in place of the file's own outputs."""
        onnxruntime.set_default_logger_severity(_QUIET)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _QUIET
        options.intra_op_num_threads = torch.get_num_threads()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers: list[Any] = ["CPUExecutionProvider"]
        self.cuda_failure = load_cuda_libraries() if device is not None and device.type == "cuda" else ""
        """Why the CUDA provider did not start, as far as is known."""
        if device is not None and device.type == "cuda" and not self.cuda_failure:
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}))
        source = _edited(path, outputs, hold_noise, options) if outputs or hold_noise else str(path)
        try:
            self._session = self._started(source, options, providers)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise JitkitError(f"onnxruntime cannot load {path.name}: {error}") from error
        # onnxruntime-gpu lists CUDA on every machine, so only a started session tells what works.
        on_cuda = "CUDAExecutionProvider" in self._session.get_providers()
        self.device = device if device is not None and on_cuda else torch.device("cpu")
        self._name = path.name
        self._inputs = [value.name for value in self._session.get_inputs()]
        types = [value.type for value in (*self._session.get_inputs(), *self._session.get_outputs())]
        # numpy has no bfloat16, so such tensors go by address on the CPU too.
        self._binds = all(name.startswith("tensor(") for name in types) and "tensor(string)" not in types
        self._binds = self._binds and (on_cuda or "tensor(bfloat16)" in types)

    def _started(self, source: Any, options: Any, providers: list[Any]) -> Any:
        """onnxruntime's own fallback to the CPU would print to standard output."""
        try:
            return onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=0)
        except Exception as error:
            if len(providers) == 1:
                raise
            self.cuda_failure = first_line(error)
            return self._started(source, options, providers[1:])

    def __call__(self, *inputs: Any) -> Any:
        feed = dict(zip(self._inputs, inputs, strict=False))
        try:
            if self._binds and all(isinstance(value, Tensor) for value in inputs):
                outputs = self._run_bound(feed)
            else:
                arrays = self._session.run(None, {name: _to_numpy(value) for name, value in feed.items()})
                outputs = [_to_torch(value) for value in arrays]
        except Exception as error:
            raise JitkitError(f"onnxruntime cannot run {self._name}: {error}") from error
        home = next((value.device for value in inputs if isinstance(value, Tensor)), torch.device("cpu"))
        outputs = [value.to(home) if isinstance(value, Tensor) else value for value in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run_bound(self, feed: Mapping[str, Tensor]) -> list[Any]:
        """Run on torch's own memory, so that nothing passes through the host."""
        binding, kind, index = self._session.io_binding(), self.device.type, self.device.index or 0
        tensors = {name: value.detach().to(self.device).contiguous() for name, value in feed.items()}
        for name, tensor in tensors.items():
            binding.bind_input(name, kind, index, _ELEMENT_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())
        for output in self._session.get_outputs():
            binding.bind_output(output.name, kind, index)
        if kind == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # onnxruntime computes on a stream of its own.
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        results = [_copied(value, self.device) for value in binding.get_outputs()]
        if kind == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # The copies must end before their sources are freed.
        return results


def _copied(value: Any, device: torch.device) -> Tensor:
    """An output in memory that torch owns."""
    dtype, shape = DTYPES[value.element_type()], value.shape()
    result = torch.empty(shape, dtype=dtype, device=device)
    if result.numel():
        memory = _Memory(value.data_ptr(), result.nbytes)
        source = torch.as_tensor(memory if device.type == "cuda" else np.asarray(memory), device=device)
        result.reshape(-1).view(torch.uint8).copy_(source)
    return result


class _Memory:
    """Bytes at an address, in the two protocols by which numpy and torch take foreign memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        self.__cuda_array_interface__ = self.__array_interface__


def _edited(path: Path, outputs: Sequence[str], hold_noise: bool, options: Any) -> bytes:
    model = protos.parse(path)
    if hold_noise:
        noise.hold_noise(model)
    if outputs:
        del model.graph.output[:]
    for name in outputs:
        model.graph.output.add(name=name)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return bytes(model.SerializeToString())


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous().numpy()
    return None if value is None else np.asarray(value)


def _to_torch(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_torch(item) for item in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.dtype != object else value
