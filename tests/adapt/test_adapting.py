import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import jitkit
from jitkit.probing.inputs import working_inputs
from tests.support.samples import DIGITS, bars_split, changed, mlp_file, onnx_file, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:The model starts near chance")
QUICK = {"epochs": 2, "batch_size": 16, "lr": 0.01, "normalize": "unit"}


def conv_head_file(path):
    text = """g (float[1, 1, 8, 8] x) => (float[1, 6, 1, 1] y) {
        a = Conv(x, w1) h = Relu(a) c = Conv(h, w2, b2) r = Relu(c) p = GlobalAveragePool(r) y = Softmax<axis = 1>(p)
    }"""
    return onnx_file(path, text, w1=(6, 1, 3, 3), w2=(6, 6, 1, 1), b2=(6,))


def reshaped_head_file(path):
    text = "g (float[N, 64] x) => (float[N, 6] y) { m = Reshape(w, shape) z = MatMul(x, m) y = Add(z, b) }"
    return onnx_file(path, text, w=(8, 8, 6), shape=np.array([64, 6]), b=(1, 6))


HEADS = {
    "MatMul and Add behind a softmax": (lambda path: mlp_file(path, 16, "Softmax"), {"w2", "b2"}),
    "1 x 1 convolution": (conv_head_file, {"w2", "b2"}),
    "a weight through a Reshape": (reshaped_head_file, {"w", "b"}),
    "one output": (lambda path: mlp_file(path, 1, "Sigmoid"), {"w2", "b2"}),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_new_head_is_declared_in_the_saved_file_and_alone_changes(tmp_path, kind):
    make, head = HEADS[kind]
    model = jitkit.load(make(tmp_path / "m.onnx"))
    before = weights_of(model)
    jitkit.fit(model, bars_split(classes=3), new_head=True, head_only=True, **QUICK)
    assert model.save(tmp_path / "t.onnx").runtime == "onnxruntime"
    onnx.checker.check_model(tmp_path / "t.onnx", full_check=True)
    assert onnx.load(tmp_path / "t.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_value == 3
    assert changed(jitkit.load(tmp_path / "t.onnx"), before) == head


@pytest.mark.parametrize("name", ["digits_traced.pt", "digits_scripted.pt", "digits_frozen.pt", "mnist_zoo7.onnx"])
def test_real_files_get_a_new_head(shared, tmp_path, name):
    model = jitkit.load(shared / "models" / name)
    jitkit.fit(model, bars_split(16, side=28), new_head=True, epochs=1, normalize="unit")
    model.save(tmp_path / name)
    assert jitkit.load(tmp_path / name)(torch.rand(2, 1, 28, 28)).shape == (2, 4)


def test_a_model_without_a_last_layer_has_none_to_train_alone():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.LayerNorm(4))
    with pytest.raises(jitkit.JitkitError, match="Cannot find the last layer"):
        jitkit.fit(model, bars_split(), head_only=True)


LAYER_4 = {"features.4.weight", "features.4.bias"}
NORM_5 = {f"features.5.{name}" for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")}
FC = {"fc.weight", "fc.bias"}


@pytest.mark.parametrize(
    ("settings", "free"),
    [
        ({"head_only": True}, FC),
        ({"freeze": "features"}, FC),
        ({"freeze": ["features.[01].*"]}, FC | LAYER_4 | NORM_5),
        ({"freeze": ["*.0.*", "*.1.weight", "*.1.bias"]}, FC | LAYER_4 | NORM_5),
        ({"freeze_batchnorm": True}, FC | LAYER_4 | {"features.0.weight", "features.0.bias"}),
        ({"lora": 2}, {"features.0.weight", "features.4.weight", "fc.weight"}),
    ],
)
def test_frozen_tensors_are_saved_bit_for_bit(tmp_path, settings, free):
    model = jitkit.load(DIGITS)
    before = weights_of(model)
    jitkit.fit(model, bars_split(40, side=28), **settings, **QUICK)
    model.save(tmp_path / "t.pt")
    assert changed(jitkit.load(tmp_path / "t.pt"), before) == free
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in model.parameters())


def test_a_frozen_batchnorm_does_not_count_batches():
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 4))
    before = weights_of(model)
    jitkit.fit(model, bars_split(), freeze_batchnorm=True, **QUICK)
    assert changed(model, before) == {"2.weight", "2.bias"}


@pytest.mark.parametrize(("pattern", "cause"), [("body.*", r"body\.\* matches nothing"), ("*", "Nothing is left")])
def test_a_pattern_must_match_something_and_not_everything(pattern, cause):
    with pytest.raises(jitkit.JitkitError, match=cause):
        jitkit.fit(jitkit.load(DIGITS), bars_split(side=28), freeze=pattern, **QUICK)


def test_lora_changes_weights_by_its_rank_and_leaves_the_graph(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    before = weights_of(model)
    history = jitkit.fit(model, bars_split(), lora=2, val=bars_split(), **QUICK)
    model.save(tmp_path / "t.onnx")
    assert onnx.load(tmp_path / "t.onnx").graph.node == onnx.load(tmp_path / "m.onnx").graph.node
    assert torch.linalg.matrix_rank(model.w1 - before["w1"], atol=1e-5) == 2
    assert jitkit.evaluate(tmp_path / "t.onnx", bars_split()).loss == pytest.approx(history.best.val_loss, rel=1e-4)


def test_the_body_has_its_own_rate(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    before = weights_of(model)
    jitkit.fit(model, bars_split(), epochs=1, lr=0.1, body_lr=0.001, normalize="unit")
    # Adam's first step moves each weight by the rate.
    steps = {name: float((tensor - before[name]).abs().max()) for name, tensor in model.state_dict().items()}
    assert steps == pytest.approx({"w1": 0.001, "b1": 0.001, "w2": 0.1, "b2": 0.1}, rel=1e-3)


def test_lora_reaches_the_weights_of_an_onnx_lstm(fixtures):
    model = jitkit.load(fixtures / "onnx" / "lstm_legacy.onnx")
    before, inputs = weights_of(model), working_inputs(model)
    loss = lambda outputs, targets: tree_leaves(outputs)[0].square().mean()  # noqa: E731
    jitkit.fit(model, [(*inputs, "unused")], lora=2, loss=loss, epochs=3, lr=0.01)
    stacks = [tensor - before[name] for name, tensor in model.state_dict().items() if tensor.dim() == 3]
    assert stacks and all(torch.linalg.matrix_rank(stack.flatten(0, 1), atol=1e-5) == 2 for stack in stacks)
