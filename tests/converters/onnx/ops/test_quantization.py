import inspect
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from jitkit_converters.onnx.ops import dtypes, quantization
from tests.support.onnx_operator_cases import QUANTIZED_CASES

# The inputs that hold quantized values, where those are not just the first.
CODES = {
    "MatMulInteger": (0, 1),
    "ConvInteger": (0, 1),
    "QLinearMatMul": (0, 3),
    "QLinearConv": (0, 3, 8),
    "QLinearAdd": (0, 3),
    "QLinearMul": (0, 3),
    "QLinearConcat": (2, 5),
    "QLinearWhere": (1, 4),
    "QGemm": (0, 3, 6),
    "MatMulIntegerToFloat": (0, 1),
    "DynamicQuantizeMatMul": (0, 1),
    "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
    "QAttention": (0, 1),
    "DynamicQuantizeLSTM": (0, 1, 2),
}


@pytest.mark.parametrize("item", QUANTIZED_CASES, ids=str)
def test_codes_held_as_floats_give_the_same_numbers_and_get_a_gradient(item):
    codes = {index: item.inputs[index].float().clone().requires_grad_() for index in CODES.get(item.name, (0,))}
    carried = replace(item, inputs=tuple(codes.get(index, value) for index, value in enumerate(item.inputs)))
    y, expected = carried.call(carry=True)[0], item.call()[0]
    torch.testing.assert_close(y, expected.float(), rtol=1e-6, atol=0)
    assert expected.is_floating_point() or "carry" in inspect.signature(item.operator.function).parameters
    gradients = torch.autograd.grad(y, list(codes.values()), torch.randn_like(y))
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int4])
def test_rounding_has_the_gradient_of_torchs_fake_quantization(dtype):
    x = (4 * torch.randn(200)).requires_grad_()
    scale, zero = torch.tensor(0.03125), dtypes.narrow(torch.tensor(3), dtype)
    y = quantization.dequantize_linear(quantization.quantize_linear(x, scale, zero, carry=True), scale, zero)
    expected = torch.fake_quantize_per_tensor_affine(x, 0.03125, 3, *dtypes.integer_range(dtype))
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_quantized_convolution_has_the_gradient_of_the_float_one():
    x, w = (torch.randint(0, 20, shape).float().requires_grad_() for shape in [(2, 2, 4, 4), (3, 2, 2, 2)])
    zero, (a, b, c) = torch.tensor(10, dtype=torch.int8), torch.tensor([0.1, 0.2, 0.5])
    y = quantization.qlinear_conv(x, a, zero, w, b, zero, c, zero, carry=True)
    expected = F.conv2d((x - 10) * a, (w - 10) * b) / c
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [x, w]), torch.autograd.grad(expected.sum(), [x, w]))


def test_autocast_leaves_sums_of_codes_exact():
    a, b = torch.randint(0, 256, (3, 50)), torch.randint(-128, 128, (50, 4))
    with torch.autocast("cpu", torch.bfloat16):
        sums = quantization.matmul_integer(a.float(), b.float(), carry=True)
    assert sums.tolist() == (a @ b).tolist()
