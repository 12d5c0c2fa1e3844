import pytest
import torch

from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.runtime import Session
from tests.support.onnx_samples import write_model


def test_bfloat16_goes_to_onnxruntime_by_address(tmp_path):
    text = "g (bfloat16[n,3] x) => (bfloat16[3,n] y, float[n,3] z) { z = Cast<to=1>(x) y = Transpose(x) }"
    x = torch.randn(3, 2).bfloat16().T
    torch.testing.assert_close(Session(write_model(tmp_path, text))(x), (x.T, x.float()), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["patch_attention_legacy", "cnn_qdq"])
def test_cuda_gives_the_cpus_outputs(fixtures, name):
    path, x = fixtures / f"onnx/{name}.onnx", torch.randn(1, 3, 8, 8)
    expected = Session(path)(x).cuda()
    torch.testing.assert_close(Session(path, torch.device("cuda"))(x.cuda()), expected, rtol=0, atol=1e-2)
    torch.testing.assert_close(read(path).module.cuda()(x.cuda()), expected, rtol=0, atol=1e-2)
