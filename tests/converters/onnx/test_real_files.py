"""Files as exporters, quantizers and other people leave them."""

import numpy as np
import onnx
import pytest
import torch

import jitkit
from jitkit.core.state import state_of
from jitkit_converters.batch import running_batch
from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.runtime import Session
from jitkit_converters.onnx.writeback.free_batch import write_free_batch
from tests.support.onnx_samples import assert_equals_onnxruntime, take_step, write_model, written

NETWORKS = ("small_residual", "lstm", "patch_attention", "transformer")
EXPORTED = [f"{name}_{exporter}" for name in NETWORKS for exporter in ("dynamo", "legacy")]
QUANTIZED = ["cnn_qdq", "cnn_qoperator", "cnn_dynamic"]


def example(fixtures, name):
    with np.load(fixtures / f"onnx/{name}.npz") as stored:
        return fixtures / f"onnx/{name}.onnx", torch.from_numpy(stored["x"]), torch.from_numpy(stored["y"])


@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_at_batch_1_equals_its_original_at_batch_5_and_trains(fixtures, tmp_path, name):
    path, x, y = example(fixtures, name)
    model = jitkit.load(path)
    torch.testing.assert_close(model(x), y)
    assert {finding.code for finding in model.findings if finding.code.startswith("batch")} <= {"batch_repaired"}
    take_step(model, x)
    saved = written(state_of(model).loaded, tmp_path)
    assert_equals_onnxruntime(model, saved, x[:1])
    assert onnx.load(saved).graph.input == onnx.load(path).graph.input


@pytest.mark.parametrize("name", [*EXPORTED, *QUANTIZED, "cnn_float16"])
def test_an_untrained_model_is_saved_byte_for_byte(fixtures, tmp_path, name):
    path = fixtures / f"onnx/{name}.onnx"
    assert written(read(path), tmp_path).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", EXPORTED)
def test_the_batch_of_a_file_can_be_freed(fixtures, tmp_path, name):
    path, x, y = example(fixtures, name)
    write_free_batch(read(path), tmp_path / "free.onnx", None)
    onnx.checker.check_model(tmp_path / "free.onnx", full_check=True)
    torch.testing.assert_close(Session(tmp_path / "free.onnx")(x), y)
    assert read(tmp_path / "free.onnx").fixed_batch is None


def test_sizes_of_resize_and_shapes_built_from_pieces_follow_the_batch(tmp_path):
    text = """g (float[1,2,2,2] x) => (float[1,?] y) { r = Resize(x, , , sizes) s = Shape<start=3>(r)
        t = Concat<axis=0>(one, s, rest) h = Reshape(r, t) y = Reshape(h, flat) }"""
    path = write_model(tmp_path, text, {"sizes": [1, 2, 4, 4], "one": [1], "rest": [-1], "flat": [1, -1]})
    loaded, x = read(path), torch.randn(3, 2, 2, 2)
    expected = torch.cat([Session(path)(sample[None]) for sample in x])
    with running_batch(3):
        torch.testing.assert_close(loaded.module(x), expected)
    write_free_batch(loaded, tmp_path / "free.onnx", None)
    torch.testing.assert_close(Session(tmp_path / "free.onnx")(x), expected)


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_weights_train_as_floats_and_are_saved_as_integers(fixtures, tmp_path, name):
    path, x, _ = example(fixtures, name)
    loaded, x = read(path), x[:1]
    assert_equals_onnxruntime(loaded.module, path, x)
    floats = sorted(read(fixtures / "onnx/cnn_float16.onnx").module.parameters(), key=torch.numel)
    for ours, original in zip(sorted(loaded.module.parameters(), key=torch.numel), floats, strict=True):
        torch.testing.assert_close(ours.flatten().sort()[0], original.flatten().sort()[0], atol=0.004, rtol=0)
    take_step(loaded.module, x, lr=0.01)
    saved = written(loaded, tmp_path)
    assert_equals_onnxruntime(loaded.module, saved, x)
    before, after = (onnx.load(file).graph.initializer for file in (path, saved))
    assert [tensor.data_type for tensor in before] == [tensor.data_type for tensor in after]
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 6


@pytest.mark.parametrize(
    "body",
    [
        "a, k, z = DynamicQuantizeLinear(x) i = MatMulInteger(a, q, z) f = Cast<to=1>(i) m = Mul(k, s) y = Mul(f, m)",
        "f = Cast<to=1>(q) w = Mul(f, s) y = MatMul(x, w)",
    ],
)
def test_scales_that_are_multiplied_in_afterwards_are_not_trained(tmp_path, body):
    tensors = {"q": np.arange(-6, 6, dtype="b").reshape(4, 3), "s": np.array([0.01, 0.02, 0.03], "f")}
    loaded, x = (
        read(write_model(tmp_path, f"g (float[n,4] x) => (float[n,3] y) {{ {body} }}", tensors)),
        torch.rand(2, 4),
    )
    torch.testing.assert_close(loaded.module.state_dict(), {"q": torch.from_numpy(tensors["q"] * tensors["s"])})
    take_step(loaded.module, x)
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), x)


def test_int4_blocks_train(tmp_path):
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    text = "g (float[n,4] x) => (float[n,3] y) { w = DequantizeLinear<axis=0, block_size=2>(q, s) y = MatMul(x, w) }"
    tensors = {"q": (np.arange(12) - 6).reshape(4, 3).astype(int4), "s": np.arange(1, 7, dtype="f").reshape(2, 3) / 50}
    path = write_model(tmp_path, text, tensors, opset=21, ir_version=10)
    loaded, x = read(path), torch.randn(2, 4)
    torch.testing.assert_close(loaded.module(x), x @ loaded.module.q)
    take_step(loaded.module, x)
    saved = written(loaded, tmp_path)
    assert saved.read_bytes() != path.read_bytes()
    assert_equals_onnxruntime(loaded.module, saved, x)


def test_an_int32_bias_beyond_float32_keeps_its_bits(tmp_path):
    text = "g (float[n,2] x) => (float[n,2] y) { b = DequantizeLinear(q, s) y = Gemm(x, w, b) }"
    path = write_model(tmp_path, text, {"q": np.array([2**30 + 1, 7], "i"), "s": np.float32(1e-9), "w": (2, 2)})
    assert written(read(path), tmp_path).read_bytes() == path.read_bytes()


def test_float16_trains_in_float32_and_is_saved_as_float16(fixtures, tmp_path):
    path, x, y = example(fixtures, "cnn_float16")
    loaded = read(path)
    assert {parameter.dtype for parameter in loaded.module.parameters()} == {torch.float32}
    torch.testing.assert_close(loaded.module(x), y, atol=1e-3, rtol=0)
    take_step(loaded.module, x.half())
    saved = written(loaded, tmp_path)
    assert {tensor.data_type for tensor in onnx.load(saved).graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert_equals_onnxruntime(loaded.module, saved, x[:1].half(), tolerance=5e-3)
    next(loaded.module.parameters()).data.fill_(1e5)
    with pytest.raises(JitkitError, match="float16 cannot hold"):
        written(loaded, tmp_path)


RESHAPED_HEAD = """g (float[1,10] x) => (float[1,10] y) <float[1,10] h> {
    a = Reshape(x, flat) u = Reshape(w, square) h = MatMul(a, u) z = Add(h, b) y = Reshape(z, flat) }"""


def test_a_new_head_changes_the_shapes_after_it_and_no_others(tmp_path):
    tensors = {"flat": [1, 10], "square": [10, 10], "w": (2, 5, 10), "b": (10,)}
    loaded, x = read(write_model(tmp_path, RESHAPED_HEAD, tensors)), torch.randn(1, 10)
    head = {"w": torch.randn(2, 5, 3), "b": torch.randn(3)}
    resized = loaded.source_file.resize_head(loaded.module, head, 10, 3)
    assert resized.module is loaded.module and resized.signature.outputs[0].shape == (1, 3)
    torch.testing.assert_close(resized.module(x), x @ head["w"].reshape(10, 3) + head["b"])
    saved = written(resized, tmp_path)
    onnx.checker.check_model(saved, full_check=True)
    assert_equals_onnxruntime(resized.module, saved, x)
    with pytest.raises(JitkitError, match=r"no longer fits.*shape"):
        written(loaded, tmp_path)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_head_can_be_resized(fixtures, tmp_path, name):
    path, x, _ = example(fixtures, name)
    loaded = read(path)
    shapes = {name: parameter.shape for name, parameter in loaded.module.named_parameters() if 10 in parameter.shape}
    head = {name: torch.randn([3 if size == 10 else size for size in shape]) / 10 for name, shape in shapes.items()}
    resized = loaded.source_file.resize_head(loaded.module, head, 10, 3)
    assert resized.module(x[:1]).shape == (1, 3)
    assert_equals_onnxruntime(resized.module, written(resized, tmp_path), x[:1])


def test_metadata_is_kept_and_the_record_replaced(fixtures, tmp_path):
    model = onnx.load(fixtures / "onnx/cnn_qdq.onnx")
    onnx.helper.set_model_props(model, {"author": "someone", "jitkit": "old"})
    onnx.save(model, tmp_path / "model.onnx")
    loaded = read(tmp_path / "model.onnx")
    assert loaded.metadata == read(written(loaded, tmp_path)).metadata == "old"
    saved = onnx.load(written(loaded, tmp_path, "new"))
    assert {entry.key: entry.value for entry in saved.metadata_props} == {"author": "someone", "jitkit": "new"}


SHARED = {
    "models/burn_gru_bidirectional": None,
    "models/mnist_burn_bn": None,
    "models/mnist_keras2onnx_nhwc": None,
    "models/mnist_omlt_mlp": None,
    "models/mnist_onnx2c_bn": None,
    "models/mnist_onnxmlir": None,
    "models/mnist_rten_external/mnist": None,
    "models/mnist_zoo7": None,
    "models/mnist_zoo12": None,
    "models/ppocr_cls": lambda: [torch.rand(2, 3, 48, 192)],
    "models/silero_vad": lambda: [torch.randn(2, 576), torch.zeros(2, 2, 128), torch.tensor(16000)],
    "models/skl2onnx_linear": None,
    "models/squeezenet_caffe2_fp16": None,
    "models/tract_bidi_lstm": lambda: [torch.randint(5, (2, 6), dtype=torch.uint8)],
    "models/tract_qlstm_scan": None,
    "traps/constants_batch1": None,
    "traps/folded_batchnorm": None,
    "traps/gru_default": None,
    "traps/merged_weights": None,
    "traps/nhwc_softmax": None,
    "traps/qdq": None,
}


def made_up(loaded):
    specs = loaded.signature.inputs
    return [torch.rand([n if isinstance(n, int) else 3 for n in spec.shape]).to(spec.dtype) for spec in specs]


@pytest.mark.parametrize("name", SHARED)
def test_collected_files_equal_onnxruntime_before_and_after_training(shared, tmp_path, name):
    loaded = read(shared / f"{name}.onnx")
    inputs = SHARED[name]() if SHARED[name] else made_up(loaded)
    tolerance = 1e-3 if "fp16" in name else 1e-4
    assert_equals_onnxruntime(loaded.module, shared / f"{name}.onnx", *inputs, tolerance=tolerance)
    outputs = torch.utils._pytree.tree_leaves(loaded.module(*inputs))
    sum((y * torch.randn_like(y)).sum() for y in outputs if y.requires_grad).backward()
    for key, parameter in loaded.module.named_parameters():
        assert parameter.requires_grad != key.endswith("stft.forward_basis_buffer")
        assert parameter.grad is not None or not parameter.requires_grad or key.startswith("8k/")
    torch.optim.Adam(loaded.module.parameters(), 1e-3).step()
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), *inputs, tolerance=tolerance)


def test_opset_1_equals_the_same_network_in_opset_7(shared):
    module, x = read(shared / "models/mnist_cntk_opset1.onnx").module, torch.rand(1, 1, 28, 28)
    assert len(list(module.parameters())) == 6
    assert_equals_onnxruntime(module, shared / "models/mnist_zoo7.onnx", x, tolerance=1e-4)
