import numpy as np
import pytest
import torch

from jitkit_converters.onnx.rewriting.rewriter import change_dtype
from jitkit_converters.onnx.runtime import Session
from jitkit_converters.protocol import Precision
from tests.support.onnx_samples import write_model


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "a = Gemm<transB=1>(x, w, b) y = Gemm<transB=1>(a, w, b)",
        "a = Gemm<transB=1>(x, w, b) y = MatMul(a, w)",
        "i = ArgMax<axis=1, keepdims=0>(x) a = Gather(w, i) y = Gemm<transB=1>(a, w, b)",
        "a = MatMul(x, w) y = Gemm<transB=1, alpha=0.01, beta=2.0>(a, w, b)",
        "a = MatMul(x, w) y = MatMul(a, b)",
    ],
)
def test_tied_weights_scaled_products_and_vectors_keep_their_answers(tmp_path, body, calibrated):
    random = np.random.default_rng(0)
    weight = (random.standard_normal((32, 32)) * np.linspace(0.2, 2, 32)).astype("f")
    result = "float[n]" if body.endswith("(a, b)") else "float[n,32]"
    source = write_model(tmp_path, f"g (float[n,32] x) => ({result} y) {{ {body} }}", {"w": weight, "b": (32,)})
    x = torch.from_numpy(random.standard_normal((8, 32)).astype("f"))
    change_dtype(source, tmp_path / "small.onnx", Precision("int8", [[x]] * calibrated), None)
    actual, expected = Session(tmp_path / "small.onnx")(x), Session(source)(x)
    assert 0 < (actual - expected).norm() / expected.norm() < 0.04
