import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from jitkit_converters.onnx.reader import read
from tests.support.onnx_samples import assert_equals_onnxruntime, model_from, take_step, write_model, written

ONE, ONES, ZEROS = np.float32(1), np.ones(4, "f"), np.zeros(4, "f")
PENALTY = np.float32(-99)
ANGLES = np.arange(8)[:, None] / 100 ** np.linspace(0, 1, 2)
BATCH_NORM = {"s": (4,), "b": (4,), "m": (4,), "v": ONES * 2}


def parameters(loaded):
    return {name for name, _ in loaded.module.named_parameters()}


def codes(loaded):
    return [finding.code for finding in loaded.findings]


@pytest.mark.parametrize(
    ("body", "tensors", "trained"),
    [
        ("y = Add(h, t)", {"t": (4,)}, True),
        ("y = Add(t, h)", {"t": ZEROS}, True),
        ("y = Mul(h, t)", {"t": ONES}, True),
        ("y = Add(h, t)", {"t": (1, 8, 4)}, True),
        ("y = Add(h, t)", {"t": (1,)}, True),
        ("u = Transpose(t) y = MatMul(h, u)", {"t": (4, 4)}, True),
        ("u = Reshape(t, s) y = MatMul(h, u)", {"t": (16,), "s": [4, 4]}, True),
        ("u = Cast<to=1>(t) y = MatMul(h, u)", {"t": np.eye(4)}, True),
        ("u = Identity(t) y = MatMul(h, u)", {"t": (4, 4)}, True),
        ("u = Mul(t, k) y = MatMul(h, u)", {"t": (4, 4), "k": np.eye(4, dtype="f")}, True),
        ("u = MeanVarianceNormalization<axes=[0]>(t) y = MatMul(h, u)", {"t": (4, 4)}, True),
        ("u = Expand(t, s) y = Concat<axis=1>(u, h)", {"t": (1, 1, 4), "s": [2, 1, 4]}, True),
        ("c = Less(x, h) y = Where(c, t, h)", {"t": (4,)}, True),
        ("c = Less(x, h) u = Expand(t, s) y = Where(c, h, u)", {"t": (1, 1, 4), "s": [2, 8, 4]}, True),
        ("c = Less(x, h) y = Where(c, t, h)", {"t": ZEROS}, False),
        ("c = Less(x, h) u = Mul(t, k) y = Where(c, u, h)", {"t": ONES, "k": PENALTY}, False),
        ("c = Less(x, h) u = Where(c, t, x) y = Add(u, h)", {"t": (4,)}, False),
        ("y = Add(h, t)", {"t": np.float32(1e-5)}, False),
        ("y = Mul(h, t)", {"t": (1,)}, False),
        ("u = Expand(t, s) y = MatMul(h, u)", {"t": ONE, "s": [4, 4]}, False),
        ("y = Div(h, t)", {"t": (4,)}, False),
        ("u = Abs(h) y = Pow(u, t)", {"t": ONES * 2}, False),
        ("y = Mul(h, t)", {"t": np.array([1, 0, 1, 1], "f")}, False),
        ("y = Add(h, t)", {"t": np.array([0, -1e4, 0, 0], "f")}, False),
        ("y = Add(h, t)", {"t": np.array([0, -np.inf, 0, 0], "f")}, False),
        ("y = Add(h, t)", {"t": np.hstack([np.sin(ANGLES), np.cos(ANGLES)]).astype("f")}, False),
        ("y = Mul(h, t)", {"t": np.hstack([np.cos(ANGLES)] * 2).astype("f")}, False),
        ("u = Sub(k, t) v = Mul(u, m) y = Add(h, v)", {"t": np.tri(8, 4, dtype="f"), "k": ONE, "m": PENALTY}, False),
        ("i = ArgMax<axis=2, keepdims=0>(h) y = Gather(t, i)", {"t": np.sin(ANGLES).astype("f")}, False),
        ("y = Resize(h, , t)", {"t": np.array([1, 1, 2], "f")}, False),
        ("u = Sub(h, t) y = Div(u, d)", {"t": (4,), "d": ONES * 2}, False),
    ],
)
def test_use_decides_what_is_trained(tmp_path, body, tensors, trained):
    text = f"g (float[2,8,4] x) => (float[?,?,?] y) {{ h = MatMul(x, w) {body} }}"
    path = write_model(tmp_path, text, {"w": (4, 4), **tensors})
    loaded, x = read(path), torch.randn(2, 8, 4)
    assert parameters(loaded) == ({"w", "t"} if trained else {"w"})
    assert_equals_onnxruntime(loaded.module, path, x)
    if trained:
        take_step(loaded.module, x)
        assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), x)


def test_normalization_of_the_input_is_not_trained(tmp_path):
    text = "g (float[n,3,4,4] x) => (float[n,2,4,4] y) { a = Sub(x, mean) b = Mul(a, gain) y = Conv(b, w) }"
    path = write_model(tmp_path, text, {"mean": (3, 1, 1), "gain": (3, 1, 1), "w": (2, 3, 1, 1)})
    assert parameters(read(path)) == {"w"}


@pytest.mark.parametrize("constant", ["value = float[4] {1, 2, 3, 5}", "value_floats = [1.0, 2.0, 3.0, 5.0]"])
def test_constant_nodes_train_and_stay_constant_nodes(tmp_path, constant):
    path = write_model(tmp_path, f"g (float[n,4] x) => (float[n] y) {{ w = Constant<{constant}>() y = MatMul(x, w) }}")
    loaded, x = read(path), torch.randn(3, 4)
    take_step(loaded.module, x)
    saved = written(loaded, tmp_path)
    assert_equals_onnxruntime(loaded.module, saved, x)
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Constant", "MatMul"]


NAMES = ["fc.weight", "fc", "/a/b:0", "training", "forward.save", "a..b", ".lead", "trail.", "0", "_modules", "é 名"]
NAMES += ["x'); raise SystemExit #", "line\nraise SystemExit", '"""', "{0}\\", ".".join("a" * 2000)]


@pytest.fixture
def oddly_named(tmp_path):
    values = ["x", *(f"out{name}" for name in NAMES)]
    nodes = [onnx.helper.make_node("MatMul", [values[i], w], [values[i + 1]], w) for i, w in enumerate(NAMES)]
    model = model_from("g (float[n,2] x) => (float[n,2] y) { }", dict.fromkeys(NAMES, (2, 2)))
    model.graph.node.extend([*nodes, onnx.helper.make_node("Tanh", values[-1:], ["y"])])
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_names_are_the_files_own_and_never_become_code(oddly_named):
    module = read(oddly_named).module
    assert sorted(dict(module.named_parameters())) == sorted(module.state_dict()) == sorted(NAMES)
    assert_equals_onnxruntime(module.train().eval(), oddly_named, torch.randn(3, 2), tolerance=1e-4)
    module.load_state_dict({name: torch.eye(2) for name in NAMES})
    torch.testing.assert_close(module(torch.ones(1, 2)), torch.ones(1, 2).tanh())


def test_a_copy_has_weights_of_its_own(fixtures):
    module, x = read(fixtures / "onnx/patch_attention_legacy.onnx").module, torch.randn(1, 3, 8, 8)
    before, twin = module(x), copy.deepcopy(module)
    torch.testing.assert_close(twin(x), before)
    take_step(twin, x)
    assert torch.equal(module(x), before) and not torch.equal(twin(x), before)


def test_parametrizations_reach_the_code_and_the_file(tmp_path):
    path = write_model(tmp_path, 'g (float[n,4] x) => (float[n,2] y) { y = MatMul(x, "fc.w") }', {"fc.w": (4, 2)})
    loaded, x = read(path), torch.randn(3, 4)
    expected = x @ loaded.module.fc.w.tanh()
    nn.utils.parametrize.register_parametrization(loaded.module.fc, "w", nn.Tanh())
    torch.testing.assert_close(loaded.module(x), expected)
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), x)


def test_batch_norm_trains_as_torchs_does(tmp_path):
    text = "g (float[n,4] x) => (float[n,4] y) { y = BatchNormalization(x, s, b, m, v) }"
    loaded, twin, x = read(write_model(tmp_path, text, BATCH_NORM)), nn.BatchNorm1d(4), torch.randn(6, 4)
    module = loaded.module
    twin.load_state_dict(
        {"weight": module.s, "bias": module.b, "running_mean": module.m, "running_var": module.v}, False
    )
    assert parameters(loaded) == {"s", "b"} and not module.training
    torch.testing.assert_close(module.train()(x), twin(x))
    torch.testing.assert_close(module.state_dict()["v"], twin.running_var)
    torch.testing.assert_close(module.eval()(x), twin.eval()(x))
    assert_equals_onnxruntime(module, written(loaded, tmp_path), x)


def test_statistics_that_two_nodes_share_are_never_updated(tmp_path):
    body = "h = BatchNormalization(x, s, b, m, v) y = BatchNormalization(h, s, b, m, v)"
    path = write_model(tmp_path, f"g (float[n,4] x) => (float[n,4] y) {{ {body} }}", BATCH_NORM)
    loaded = read(path)
    assert_equals_onnxruntime(loaded.module.train(), path, torch.randn(6, 4))
    assert codes(loaded) == ["shared_weights", "fixed_statistics"]


@pytest.mark.parametrize(
    ("mode", "in_train", "in_eval"), [(None, True, False), (False, False, False), (True, True, True)]
)
def test_dropout_follows_train_mode_unless_it_is_fed_one(tmp_path, mode, in_train, in_eval):
    text = f"g (float[n] x) => (float[n] y) {{ y = Dropout(x, p{'' if mode is None else ', mode'}) }}"
    loaded = read(write_model(tmp_path, text, {"p": np.float32(0.5), "mode": np.bool_(mode)}))
    drops = [bool((loaded.module.train(on)(torch.ones(64)) == 0).any()) for on in (True, False)]
    assert drops == [in_train, in_eval]
    assert codes(loaded) == ([] if mode is None else ["fixed_training_mode"])


MERGED = """g (float[n,4] x) => (float[n,4] y) {
    s2 = Identity(s) v = Identity(s) b2 = Identity(b) m = Identity(b2)
    h = LayerNormalization(x, s, b) y = BatchNormalization(h, s2, b2, m, v) }"""


@pytest.mark.parametrize("ir_version", [3, 8])
def test_merged_tensors_train_apart(tmp_path, ir_version):
    path = write_model(tmp_path, MERGED, {"s": ONES, "b": ZEROS}, ir_version=ir_version)
    loaded, x = read(path), torch.randn(6, 4)
    assert parameters(loaded) == {"s", "b", "s2", "b2"} and codes(loaded) == ["merged_weights"]
    assert written(loaded, tmp_path).read_bytes() == path.read_bytes()
    take_step(loaded.module, x)
    take_step(loaded.module, x, lr=0.02)
    loaded.module.train()(x)
    assert len({tuple(tensor.tolist()) for tensor in loaded.module.state_dict().values()}) == 6
    saved = written(loaded, tmp_path)
    assert "Identity" not in [node.op_type for node in onnx.load(saved).graph.node]
    assert_equals_onnxruntime(loaded.module.eval(), saved, x)


def test_tied_weights_stay_one_parameter(tmp_path):
    text = "g (float[n,4] x) => (float[n,4] y) { u = Identity(w) h = MatMul(x, w) y = MatMul(h, u) }"
    loaded = read(write_model(tmp_path, text, {"w": (4, 4)}))
    assert parameters(loaded) == {"w"} and codes(loaded) == ["shared_weights"]


def test_layers_that_a_scan_runs_through_train(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y) {
        y = Scan<num_scan_inputs=2, body=layer (float[n,4] h, float[4,4] k, float[4] c) => (float[n,4] o) {
            t = Transpose(k)
            p = MatMul(h, t)
            o = Add(p, c)
        }>(x, w, b)
    }"""
    assert parameters(read(write_model(tmp_path, text, {"w": (3, 4, 4), "b": (3, 4)}))) == {"w", "b"}


@pytest.mark.parametrize(("start", "trained"), [((1, 4), {"w", "start"}), (ZEROS[None], {"w"})])
def test_a_weight_that_a_loop_hands_on_trains_and_so_does_a_learned_first_state(tmp_path, start, trained):
    text = """g (float[1,4] x) => (float[1,4] y) {
        y, last = Loop<body=step (int64 i, bool c, float[1,4] h, float[4,4] k) => (bool d, float[1,4] o, float[4,4] l) {
            d = Identity(c)
            p = MatMul(h, k)
            o = Add(p, x)
            l = Identity(k)
        }>(rounds, , start, w)
    }"""
    loaded = read(write_model(tmp_path, text, {"w": (4, 4), "start": start, "rounds": np.int64(2)}))
    assert parameters(loaded) == trained
    take_step(loaded.module, x := torch.randn(1, 4))
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), x)


def test_a_learned_first_state_of_a_recurrent_layer_trains(tmp_path):
    text = "g (float[5,1,4] x) => (float[5,1,1,3] y) { y = LSTM<hidden_size=3>(x, w, r, , , h, c) }"
    tensors = {"w": (1, 12, 4), "r": (1, 12, 3), "h": (1, 1, 3), "c": np.zeros((1, 1, 3), "f")}
    loaded = read(write_model(tmp_path, text, tensors))
    assert parameters(loaded) == {"w", "r", "h"}
    take_step(loaded.module, x := torch.randn(5, 1, 4))
    assert loaded.module.h.grad.any()
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), x)
