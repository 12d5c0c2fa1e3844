import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import jitkit
from jitkit.core.results import ACCURACY, Evaluation, Metric
from jitkit.shipping.measuring import loss_of
from tests.support import table_samples
from tests.support.drawn_shapes import shapes_folder
from tests.support.samples import DEMO, DIGITS, bars, bars_file, mlp_file, onnx_file, run, run_json
from tests.support.shapes import drawn, pairs_folder, segmenter_file
from tests.support.text_samples import write_text_files

RANDOM = np.random.default_rng(1)
CNN = """g (float[N, 2, 8, 8] x) => (float[N, 4] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    r = Relu(a)
    b = Conv<pads = [1, 1, 1, 1]>(r, w2, b2)
    c = Clip(b, low, high)
    s = Add(r, c)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)
    g = Sigmoid(p)
    m = Mul(p, g)
    j = Concat<axis = 1>(m, p)
    v = GlobalAveragePool(j)
    f = Flatten(v)
    h = Gemm<transB = 1>(f, w3, b3)
    y = MatMul(h, w4)
}"""
IMAGES = RANDOM.normal(0, 2, (16, 2, 8, 8)).astype(np.float32)


def cnn_file(path):
    shapes = {"w1": (8, 2, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "b2": (8,), "w3": (6, 16), "b3": (6,), "w4": (6, 4)}
    return onnx_file(path, CNN, low=np.array(0, np.float32), high=np.array(6, np.float32), **shapes)


def outputs(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)})[0]


def error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_plain(path):
    assert not [name for name in operators(path) if "uantize" in name or "Integer" in name or name.startswith("Q")]
    stored = {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert stored <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}


class Once(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": IMAGES}])

    def get_next(self):
        return next(self.feeds, None)


def test_calibrated_int8_is_small_and_reports_what_eval_measures(tmp_path):
    data, small = bars_file(tmp_path / "d.npz", classes=10, side=28), tmp_path / "s.onnx"
    result = run_json("convert", DIGITS, small, "--dtype", "int8", "--data", data, "--normalize", "mnist")
    assert result["bytes"] == small.stat().st_size < 0.35 * result["source_bytes"]
    assert "QuantizeLinear" in operators(small) and "BatchNormalization" not in operators(small)
    assert result["source_metrics"] == run_json("eval", DIGITS, data, "--normalize", "mnist")["metrics"]
    assert result["metrics"] == run_json("eval", small, data)["metrics"]  # The file records what it was calibrated on.
    compared = run_json("compare", DIGITS, small, "--data", data, "--normalize", "mnist", "--tolerance", 1)
    assert compared["metrics"] == [result["source_metrics"], result["metrics"]]
    x = np.load(DEMO / "fashion.npz")["x_test"][:8, None].astype(np.float32) / 255
    assert outputs(small, x).shape == (8, 10)


@pytest.mark.parametrize(
    ("dtype", "calibrated", "allowed"), [("int8", 1, 0.05), ("int8", 0, 0.05), ("float16", 0, 0.005)]
)
def test_a_smaller_dtype_keeps_the_interface_and_the_answers(tmp_path, dtype, calibrated, allowed):
    source, target = cnn_file(tmp_path / "m.onnx"), tmp_path / "t.onnx"
    model, data = jitkit.load(source), (torch.from_numpy(IMAGES), torch.arange(16) % 4)
    model.extra_files["author"] = "someone"
    jitkit.save(model, target, dtype=dtype, data=data if calibrated else None)
    assert 0 < error(outputs(target, IMAGES), outputs(source, IMAGES)) < allowed
    assert ("DynamicQuantizeLinear" in operators(target)) == (dtype == "int8" and not calibrated)
    assert jitkit.load(target).signature == model.signature and jitkit.load(target).extra_files == {"author": "someone"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "t.onnx"]


@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator, None])
def test_float32_undoes_the_quantizer_and_brings_back_the_activations_it_dropped(tmp_path, form, activations):
    source, small, plain = cnn_file(tmp_path / "m.onnx"), tmp_path / "q.onnx", tmp_path / "p.onnx"
    if form is None:
        quantization.quantize_dynamic(source, small, weight_type=activations)
    else:
        quantization.quantize_static(source, small, Once(), form, per_channel=True, activation_type=activations)
    assert jitkit.save(jitkit.load(small), plain, dtype="float32").findings == ()
    assert_plain(plain)
    wider = 3 * IMAGES  # Beyond the calibrated ranges, where only a true float model agrees.
    assert error(outputs(plain, wider), outputs(source, wider)) < 0.03
    assert (operators(plain).count("Relu"), operators(plain).count("Clip")) == (1, 1)
    weights = [[p for p in jitkit.load(path).parameters() if p.shape == (8, 8, 3, 3)] for path in (source, plain)]
    torch.testing.assert_close(*weights, atol=0.01, rtol=0)


def test_float32_undoes_embeddings_and_recurrent_layers(tmp_path):
    text = """g (int64[T, N] x) => (float[T, 1, N, 3] y) {
        e = Gather(table, x)
        h = LSTM<hidden_size = 8>(e, w, r)
        y = MatMul(h, out)
    }"""
    source = onnx_file(tmp_path / "m.onnx", text, table=(200, 6), w=(1, 32, 6), r=(1, 32, 8), out=(8, 3))
    jitkit.save(jitkit.load(source), small := tmp_path / "q.onnx", dtype=torch.int8)
    jitkit.save(jitkit.load(small), plain := tmp_path / "p.onnx", dtype="float32")
    assert "DynamicQuantizeLSTM" in operators(small) and operators(plain) == operators(source)
    assert_plain(plain)
    tokens = RANDOM.integers(200, size=(5, 2))
    assert error(outputs(plain, tokens), outputs(source, tokens)) < 0.05


@pytest.mark.parametrize("zero_points", ["", ", zeros"])
def test_float32_unpacks_four_bit_matrices(tmp_path, zero_points):
    text = f"""g (float[M, 40] x) => (float[M, 4] y) {{
        y = com.microsoft.MatMulNBits<K = 40, N = 4, bits = 4, block_size = 16>(x, packed, scales{zero_points})
    }}"""
    packed, zeros = (RANDOM.integers(256, size=shape, dtype=np.uint8) for shape in ((4, 3, 8), (8,)))
    model = onnx.load(source := onnx_file(tmp_path / "m.onnx", text, packed=packed, scales=(12,), zeros=zeros))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, source)
    run_json("convert", source, plain := tmp_path / "p.onnx", "--dtype", "float32")
    x = RANDOM.normal(size=(3, 40)).astype(np.float32)
    assert error(outputs(plain, x), outputs(source, x)) < 1e-5
    assert [tuple(p.shape) for p in jitkit.load(plain).parameters() if p.requires_grad] == [(40, 4)]


def test_float32_widens_a_half_precision_file(fixtures, tmp_path):
    source = fixtures / "onnx" / "cnn_float16.onnx"
    jitkit.save(model := jitkit.load(source), plain := tmp_path / "p.onnx", dtype="float32")
    assert_plain(plain)
    x = torch.rand(1, *model.signature.inputs[0].shape[1:]).to(model.signature.inputs[0].dtype).numpy()
    assert error(outputs(plain, x.astype(np.float32)), outputs(source, x)) < 0.01


def test_values_beyond_float16_stay_in_float32(tmp_path):
    text = "g (float[N, 4] x) => (float[N, 2] y) { a = MatMul(x, large) b = Mul(a, small) y = MatMul(b, w) }"
    large, small = np.diag([1e5, 2e5, 3e5, 1]).astype(np.float32), np.full(4, 1e-5, np.float32)
    source, x = onnx_file(tmp_path / "m.onnx", text, large=large, small=small, w=(4, 2)), torch.rand(8, 4)
    saved = jitkit.save(jitkit.load(source), tmp_path / "h.onnx", dtype="float16", data=(x, torch.arange(8) % 2))
    assert [finding.code for finding in saved.findings] == ["kept_in_float32"]
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(
        str(saved.path)
    )  # It truly computes in halves.
    assert error(evaluator.run(None, {"x": x.numpy()})[0], outputs(source, x.numpy())) < 0.005


def test_a_transposed_input_of_a_float16_layer_loads(shared, tmp_path):
    saved = jitkit.save(jitkit.load(shared / "models" / "tract_bidi_lstm.onnx"), tmp_path / "h.onnx", dtype="float16")
    assert saved.max_abs_diff < 0.01


def test_lost_points_name_the_layer_to_blame_and_keep_float_spares_it(tmp_path):
    """One huge hidden unit, which the next layer ignores, takes up the whole range of that layer's input."""
    text = """g (float[N, 64] x) => (float[N, 4] y) {
        [first] a = MatMul(x, w1)
        [second] b = MatMul(a, w2)
        [third] y = MatMul(b, w3)
    }"""
    rows = np.repeat(np.eye(4), 16, 0)
    w1, w2 = np.c_[rows, np.full(64, 1e4)], np.r_[np.eye(4), np.zeros((1, 4))]
    weights = {name: w.astype(np.float32) for name, w in {"w1": w1, "w2": w2, "w3": np.eye(4)}.items()}
    command = ("convert", onnx_file(tmp_path / "m.onnx", text, **weights), tmp_path / "q.onnx", "--dtype", "int8")
    command += ("--data", bars_file(tmp_path / "d.npz"), "--normalize", "unit")
    printed = run(*command)
    assert printed.exit_code == 0 and "Median ms" in printed.stdout
    assert "Warning: The accuracy went from 100.00% to 25.00%" in printed.stderr and "second (100%)." in printed.stderr
    spared = run_json(*command, "--keep-float", "sec*")
    assert spared["metrics"]["accuracy"] == 1 and spared["findings"] == []
    assert "closest are second" in run_json(*command, "--keep-float", "secnd", status=1)["error"]


@pytest.mark.parametrize(
    ("metric", "before", "after", "lost"),
    [
        (ACCURACY, 0.8, 0.78, None),
        (ACCURACY, 0.8, 0.77, "3.0 points"),
        (Metric("mae", "mae", higher_is_better=False), 0.5, 0.505, None),
        (Metric("mae", "mae", higher_is_better=False), 0.5, 0.515, "3.0%"),
        (Metric("psnr", "psnr"), 30, 27, "10.0%"),
    ],
)
def test_a_loss_is_judged_by_the_first_metric_of_the_task(metric, before, after, lost):
    results = (Evaluation(None, 1, 1, metrics={metric.name: value}, legend=(metric,)) for value in (before, after))
    message = loss_of(*results)
    assert message is None if lost is None else f"{lost} worse" in message


def test_samples_without_labels_calibrate_a_fixed_batch(tmp_path):
    np.save(data := tmp_path / "images.npy", bars(20)[0][:, 0].numpy())
    source = mlp_file(tmp_path / "m.onnx", batch=3)
    result = run_json("convert", source, source, "--dtype", "int8", "--data", data, "--normalize", "unit")
    assert result["metrics"] is None and result["max_abs_diff"] < 0.2 and "QuantizeLinear" in operators(source)
    compared = run_json("compare", mlp_file(tmp_path / "f.onnx"), source, "--data", data, "--tolerance", 0.2)
    assert (compared["samples"], compared["metrics"]) == (20, [None, None]) and compared["max_abs_diff"] > 0


def test_a_model_with_state_is_quantized_without_data_only(tmp_path):
    class Smoothing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(self.level.copy_(0.5 * self.level + x.mean(0)) + x)

    model, x = Smoothing(8, 3), torch.rand(4, 8)
    model.register_buffer("level", torch.zeros(8))
    assert 0 < jitkit.save(model, tmp_path / "q.onnx", x, dtype="int8").max_abs_diff < 0.05
    with pytest.raises(jitkit.JitkitError, match="its state is passed in"):
        jitkit.save(model, tmp_path / "q.onnx", x, dtype="int8", data=(x, torch.arange(4) % 3))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.pt", {"dtype": "int8"}, "--dtype is for .onnx files"),
        ("t.onnx", {"dtype": "int4"}, "does not write int4"),
        ("t.onnx", {"keep_float": "a"}, "goes with --dtype"),
        ("t.onnx", {"data": "somewhere"}, "go with --dtype"),
        ("t.onnx", {"dtype": "int8", "keep_float": "*"}, "no convolution, linear layer"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, name, options, message):
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.save(jitkit.load(mlp_file(tmp_path / "m.onnx")), tmp_path / name, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("kind", ["boxes", "masks", "table", "text"])
def test_int8_is_calibrated_and_measured_for_every_kind_of_model(fixtures, tmp_path, kind):
    source, data = tmp_path / "m.onnx", tmp_path / "data"
    if kind == "boxes":
        source, data = fixtures / "detectors" / "ssd.onnx", shapes_folder(data, train=4, test=4)
    elif kind == "masks":
        segmenter_file(source), pairs_folder(data, drawn, counts=(4, 2))
    elif kind == "table":
        values, labels = table_samples.features(60)
        data = table_samples.table_file(
            tmp_path / "d.csv", {"kind": labels.tolist()}, **table_samples.columns_of(values)
        )
        linear = table_samples.linear_file(tmp_path / "linear.onnx")
        run_json("train", linear, data, "-o", source, "--label-column", "kind", "--epochs", 1)
    else:
        write_text_files(tmp_path)
        data = tmp_path / "questions"
        run_json("train", tmp_path / "encoder" / "model.onnx", data, "-o", source, "--new-head", "--epochs", 1)
    flags = ("--normalize", "unit") if kind in ("boxes", "masks") else ()
    result = run_json("convert", source, small := tmp_path / "q.onnx", "--dtype", "int8", "--data", data, *flags)
    measured = [run_json("eval", source, data, *flags)["metrics"], run_json("eval", small, data)["metrics"]]
    assert "QuantizeLinear" in operators(small)
    assert [result["source_metrics"], result["metrics"]] == [pytest.approx(each, abs=1e-4) for each in measured]
    assert run_json("compare", source, small, "--data", data, "--tolerance", 9, *flags)["metrics"] == measured


def test_a_target_that_is_the_data_or_the_weights_is_refused(tmp_path):
    source, data, weights = mlp_file(tmp_path / "m.onnx"), bars_file(tmp_path / "d.npz"), mlp_file(tmp_path / "w.onnx")
    before = [data.read_bytes(), weights.read_bytes()]
    for arguments in ((data, "--dtype", "int8", "--data", data), (weights, "--weights", weights)):
        assert "Name another file" in run_json("convert", source, *arguments, status=1)["error"]
    with pytest.raises(jitkit.JitkitError, match="Name another file"):
        jitkit.save(jitkit.load(source), data, dtype="int8", data=data)
    assert [data.read_bytes(), weights.read_bytes()] == before
