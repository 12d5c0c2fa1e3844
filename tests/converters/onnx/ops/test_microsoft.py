"""Two inputs of com.microsoft operators, each settled against its specification."""

import numpy as np
import onnx
import torch

from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.runtime import Session
from tests.support.onnx_samples import assert_equals_onnxruntime, model_from


def written(path, text, tensors):
    model = model_from(text, tensors)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path


def test_a_first_prompt_counts_on_from_its_first_position_id(tmp_path):
    text = """g (float[2,3,32] q) => (float[2,3,32] y) {
        y, a, b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
            q, k, v, , , l, t, c, s, p)
    }"""
    tensors = {"k": (2, 3, 16), "v": (2, 3, 16), "c": (16, 8), "s": (16, 8), "p": [[4, 1, 7], [2, 2, 0]]}
    path = written(tmp_path / "m.onnx", text, tensors | {"l": np.int32([2, 2]), "t": np.int32([3])})
    assert_equals_onnxruntime(read(path).module, path, torch.randn(2, 3, 32))


def test_packed_zero_points_follow_the_groups_as_float_ones_do(tmp_path):
    text = """g (float[2,64] x) => (float[2,3] y) {
        y = com.microsoft.MatMulNBits<K=64, N=3, bits=4, block_size=16>(x, b, s, z, i) }"""
    random, x = np.random.default_rng(0), torch.randn(2, 64)
    zeros = random.integers(0, 16, 12, np.uint8)
    tensors = {"b": random.integers(0, 256, (3, 4, 8), np.uint8), "s": random.random(12, np.float32) / 9}
    tensors["i"] = random.permutation(np.arange(64, dtype=np.int32) // 16)
    packed = written(tmp_path / "packed.onnx", text, tensors | {"z": zeros[::2] | zeros[1::2] << 4})
    floats = written(tmp_path / "floats.onnx", text, tensors | {"z": zeros.astype("f")})
    torch.testing.assert_close(read(packed).module(x), Session(floats, optimize=False)(x))
