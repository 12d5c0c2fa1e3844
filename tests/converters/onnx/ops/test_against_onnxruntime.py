import pytest
import torch

from tests.support.onnx_operator_cases import EDGE_CASES, FLOAT_CASES, QUANTIZED_CASES


@pytest.mark.parametrize("case", FLOAT_CASES + QUANTIZED_CASES + EDGE_CASES, ids=str)
def test_operator_equals_onnxruntime(case):
    torch.testing.assert_close(case.call(), case.in_onnxruntime(), rtol=1e-4, atol=2e-5, equal_nan=True)
