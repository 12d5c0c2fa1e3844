import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.support.onnx_operator_cases import case, fraction, normal


def call(name, opset, *inputs, **attributes):
    return case(name, opset).operator.function(*inputs, **attributes)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.ParameterList([normal(4, 3, 3, 3), normal(4), fraction(4), normal(1, 8, 4), normal(1, 8, 2)])

    def forward(self, x):
        kernel, vector, variance, w, r = self.w
        x = call("Pad", 13, x, [0, 0, 1, 0, 0, 0, 0, 1], mode="reflect")
        x = call("Conv", 11, x, kernel, vector, auto_pad="SAME_UPPER", strides=[2, 2])
        x = call("BatchNormalization", 9, x, vector, vector, vector.detach(), variance.detach())
        x = call("Resize", 13, call("Clip", 13, x, 0.0, 6.0), None, None, [x.shape[0], 4, 7, 9], mode="linear")
        x = call("Resize", 13, x, None, [1.0, 1.0, 1.5, 1.5])
        x = call("MaxPool", 12, x, kernel_shape=[2, 2], pads=[0, 0, 1, 1], ceil_mode=1, strides=[2, 2])
        x = call("AveragePool", 11, x, kernel_shape=[2, 2], pads=[0, 0, 1, 1])
        x = call("Transpose", 13, call("Reshape", 13, x, [x.shape[0], 0, -1]), perm=[0, 2, 1])
        x = call("Concat", 13, call("Expand", 13, vector, [x.shape[0], 1, 1]), x, axis=1)
        x = call("LayerNormalization", 17, call("Slice", 13, x, [0, 0], [x.shape[0], 5], [0, 1]), vector)
        x = call("Attention", 23, x, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1)[0]
        x = call("Gather", 13, call("LSTM", 14, x, w, r, layout=1)[0], -1, axis=1)
        return call("Softmax", 11, call("Gemm", 13, call("Flatten", 13, x), r[0], transB=1))


def test_common_operators_are_captured_with_a_free_batch():
    module = Classifier()
    program = torch.export.export(module, (normal(2, 3, 8, 7),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    other = normal(5, 3, 8, 7)
    torch.testing.assert_close(program.module()(other), module(other))


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names += (
            [function.__name__] * isinstance(result, torch.Tensor | tuple) * (not isinstance(result, torch.Size))
        )
        return result


image, channels = normal(2, 3, 8, 8), fraction(3)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "kernel"),
    [
        ("Conv", [image, normal(4, 3, 3, 3)], {"pads": [1] * 4}, "conv2d"),
        ("Conv", [image, normal(4, 3, 3, 3)], {"auto_pad": "SAME_UPPER"}, "conv2d"),
        ("ConvTranspose", [image, normal(3, 3, 3, 3)], {"strides": [2, 2], "pads": [1] * 4}, "conv_transpose2d"),
        ("BatchNormalization", [image, *[channels] * 4], {}, "batch_norm"),
        ("LayerNormalization", [image, normal(8)], {}, "layer_norm"),
        ("MaxPool", [image], {"kernel_shape": [3, 3], "pads": [1] * 4, "ceil_mode": 1}, "max_pool2d"),
        ("AveragePool", [image], {"kernel_shape": [2, 2]}, "avg_pool2d"),
        ("Gemm", [normal(2, 3), normal(3, 3), channels], {"transB": 1}, "linear"),
        ("Clip", [image, 0.0, 6.0], {}, "hardtanh"),
        ("Resize", [image, None, [1.0, 1.0, 2.0, 2.0]], {}, "interpolate"),
        ("Resize", [image, None, None, [2, 3, 5, 11]], {"mode": "linear"}, "interpolate"),
        ("Softmax", [normal(2, 3)], {}, "softmax"),
    ],
)
@pytest.mark.parametrize("opset", [11, 21])
def test_common_operator_is_one_torch_call(name, inputs, attributes, kernel, opset):
    with Calls() as calls:
        call(name, opset, *inputs, **attributes)
    assert calls.names == [kernel]
