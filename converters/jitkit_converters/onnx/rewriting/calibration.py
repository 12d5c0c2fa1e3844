"""Running a model on real inputs, for the ranges of its values."""

import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime import quantization

from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line

Feed = dict[str, np.ndarray]
Ranges = dict[str, tuple[float, float]]


def feeds_for(model: ir.Model, batches: Sequence[Sequence[Any]]) -> list[Feed]:
    dtypes = {str(value.name): value.dtype.numpy() if value.dtype else None for value in model.graph.inputs}
    return [
        {name: np.asarray(value, dtype) for (name, dtype), value in zip(dtypes.items(), batch, strict=False)}
        for batch in batches
    ]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def ranges_of(path: Path, feeds: Sequence[Feed], op_types: Sequence[str] | None = None) -> Ranges:
    """Of the float values around these operators, or around all. `path` lies in a scratch folder."""
    probe = str(path.with_name("ranges.onnx"))
    calibrator = quantization.create_calibrator(path, op_types, probe, use_external_data_format=True)
    calibrator.collect_data(Reader(feeds))
    found = calibrator.compute_data()
    return {name: (found[name].lowest.item(), found[name].highest.item()) for name in found}


def open_session(path: Path, level: Any, optimized: Path | None = None) -> Any:
    """With `optimized`, the graph as onnxruntime has rewritten it is written there."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = torch.get_num_threads(), level
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


@contextlib.contextmanager
def using_onnxruntime(job: str) -> Iterator[None]:
    """Its tools print, advise through the root logger, and raise errors that share no base class."""
    onnxruntime.set_default_logger_severity(4)
    root, before = logging.getLogger(), logging.root.manager.disable
    root.addHandler(handler := logging.NullHandler())  # Or their first message would configure the caller's logging.
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            yield
    except (JitkitError, OSError, MemoryError):
        raise
    except Exception as error:
        raise JitkitError(
            f"onnxruntime cannot {job} this model: {first_line(error)}\n"
            "--rebuild writes the graph afresh first, and --keep-float leaves layers out."
        ) from error
    finally:
        logging.disable(before)
        root.removeHandler(handler)
