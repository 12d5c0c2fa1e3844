"""ONNX's own node tests, run through jitkit's reader."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.ops.dtypes import from_numpy, to_numpy
from jitkit_converters.onnx.reader import read

EXPECTED_FAILURES = Path(__file__).parents[2] / "tests/converters/onnx/ops/expected_failures.txt"
CORE_TYPES = {
    getattr(onnx.TensorProto, name)
    for name in ["BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FLOAT16", "FLOAT", "DOUBLE"]
}
RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


@dataclass(frozen=True)
class Result:
    name: str
    core: bool
    outcome: str
    """passed, refused (at load), raised (at the call), imprecise, random or wrong"""
    detail: str = ""


def collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


def expected_failures():
    """The outcome that each listed case has."""
    return dict(line.split() for line in EXPECTED_FAILURES.read_text().splitlines() if not line.startswith("#"))


def is_random(case):
    """Whether the expected values come from numpy's generator, which no runtime shares."""
    drops = "training_dropout" in case.name and "zero_ratio" not in case.name
    return drops or any(node.op_type in RANDOM_OPERATORS for node in case.model.graph.node)


def is_core(case):
    graph = case.model.graph
    plain = all(value.type.tensor_type.elem_type in CORE_TYPES for value in (*graph.input, *graph.output))
    return plain and not is_random(case) and not any(node.domain for node in graph.node)


def as_arrays(value):
    if isinstance(value, list | tuple):
        return [as_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    return None if value is None else np.asarray(value)


def as_tensors(value):
    if isinstance(value, list):
        return [as_tensors(item) for item in value]
    return None if value is None else from_numpy(value.copy())


def difference(actual, expected, rtol, atol):
    """How two results differ, or None. With an infinite `atol`, only shapes and types count."""
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return "another number of results"
        return next(filter(None, (difference(*pair, rtol, atol) for pair in zip(actual, expected, strict=True))), None)
    if expected is None or not isinstance(actual, np.ndarray):
        return None if actual is expected else f"{type(actual).__name__} for {type(expected).__name__}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biuOSU" and atol != np.inf:
        return None if np.array_equal(actual, expected) else "other values"
    with np.errstate(invalid="ignore"):  # Signalling NaNs
        actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    close = np.isclose(actual, expected, rtol, min(atol, 1e300), equal_nan=True)
    return None if close.all() else f"{actual[~close][0].real} for {expected[~close][0].real}"


def judge(case, path):
    onnx.save(case.model, path)
    try:
        module = read(path).module
    except JitkitError as error:
        return "refused", str(error)
    for inputs, outputs in case.data_sets:
        try:
            with torch.no_grad():
                result = module(*as_tensors(as_arrays(inputs)))
        except Exception as error:
            return "raised", f"{type(error).__name__}: {error}"
        actual, expected = as_arrays([result] if len(outputs) == 1 else result), as_arrays(outputs)
        if is_random(case):
            problem = difference(actual, expected, 0, np.inf)
            return ("wrong", problem) if problem else ("random", "")
        if problem := difference(actual, expected, 1e-3, 1e-5):
            return "wrong" if difference(actual, expected, 1e-2, 1e-3) else "imprecise", problem
    return "passed", ""


def run(cases):
    with tempfile.TemporaryDirectory() as folder:
        return [Result(case.name, is_core(case), *judge(case, Path(folder) / "case.onnx")) for case in cases]
