"""Whether onnxruntime works on this machine. It is imported late, since that is the first thing that may fail."""

import contextlib
import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from jitkit_converters.export.errors import first_line


@functools.cache
def load_cuda_libraries() -> str:
    """Those that pip installed, which the provider would not find by itself. Tells which are missing."""
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return "this onnxruntime was built without CUDA; onnxruntime-gpu has it"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    return "; ".join(line for line in printed.getvalue().splitlines() if line.startswith("Failed"))


def check_providers(installed: Mapping[str, str]) -> tuple[list[str], list[tuple[str, Any, str]]]:
    """The providers that start and compute, which are often fewer than those listed."""
    repair = "Run: pip uninstall onnxruntime onnxruntime-gpu, then install one of them."
    verdicts = []
    if {"onnxruntime", "onnxruntime-gpu"} <= installed.keys():
        message = f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. {repair}"
        verdicts.append(("onnxruntime packages", "note", message))
    try:
        import onnxruntime

        # The Azure provider calls a remote service; it computes nothing here.
        listed = [name for name in onnxruntime.get_available_providers() if name != "AzureExecutionProvider"]
    except (ImportError, AttributeError) as error:
        return [], [*verdicts, ("onnxruntime", "failed", f"It does not load: {first_line(error)}\n{repair}")]
    missing = load_cuda_libraries() if torch.cuda.is_available() else ""
    working = [name for name in listed if _starts(onnxruntime, name)]
    message = f"Providers that start: {', '.join(working) or 'none'}."
    if idle := [name for name in listed if name not in working]:
        message += f" Listed, but not starting: {', '.join(idle)}."
    if not working:
        return working, [*verdicts, ("onnxruntime", "failed", f"{message} {repair}")]
    if torch.cuda.is_available() and "CUDAExecutionProvider" not in working:
        advice = (
            f"Cause: {missing}. " * bool(missing)
            + "So ONNX files are evaluated on the CPU; --runtime torch uses the GPU."
        )
        return working, [*verdicts, ("onnxruntime", "note", f"{message} {advice}")]
    return working, [*verdicts, ("onnxruntime", "passed", message)]


def _starts(onnxruntime: Any, provider: str) -> bool:
    from onnx import parser

    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> twice (float[2] x) => (float[2] y) { y = Add(x, x) }'
    )
    onnxruntime.set_default_logger_severity(4)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # It prints a banner when it falls back to the CPU.
            session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
            [result] = session.run(None, {"x": np.array([1, 2], np.float32)})
    except Exception:  # onnxruntime's errors share no base class.
        return False
    return provider in session.get_providers() and result.tolist() == [2, 4]
