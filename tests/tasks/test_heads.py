import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import jitkit
from jitkit.core.state import metadata_of
from tests.support.samples import bars, bars_file, bars_split, mlp_file, onnx_file, run, run_json, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:Kept epoch 0", "ignore:The model (starts near|ends at) chance")

BACKBONES = {
    "pooled": ("(float[N, 32] y) { f = Flatten(x) m = MatMul(f, w) y = Tanh(m) }", {"w": (64, 32)}),
    "a map": ("(float[N, 24, 1, 6] y) { c = Conv(x, w) y = Relu(c) }", {"w": (24, 1, 8, 3)}),
    "tokens": (
        "(float[N, 8, 24] y) { r = Reshape(x, s) t = Transpose<perm = [0, 2, 1]>(r) m = MatMul(t, w) y = Tanh(m) }",
        {"s": np.array([-1, 8, 8]), "w": (8, 24)},
    ),
}


@pytest.mark.parametrize(("kind", "opset"), [("pooled", 17), ("a map", 11), ("a map", 18), ("tokens", 13)])
def test_a_backbone_gets_a_head_whose_scores_come_first(tmp_path, kind, opset):
    text, weights = BACKBONES[kind]
    source = onnx_file(tmp_path / "m.onnx", f"g (float[N, 1, 8, 8] x) => {text}", opset, **weights)
    flags = ["--new-head", "--head-only", "--normalize", "unit", "--epochs", 1]
    result = run_json("train", source, bars_file(tmp_path / "d.npz"), "-o", tmp_path / "t.onnx", *flags)
    onnx.checker.check_model(tmp_path / "t.onnx", full_check=True)
    images, labels = bars(40, seed=1)
    fed = {"x": (images / 255).numpy()}
    scores, features = onnxruntime.InferenceSession(tmp_path / "t.onnx").run(None, fed)
    np.testing.assert_array_equal(features, onnxruntime.InferenceSession(source).run(None, fed)[0])
    assert result["accuracy"] == (scores.argmax(1) == labels.numpy()).mean() > 0.9
    assert result["start"] == "solved head"


@pytest.mark.parametrize("pool", [None, "cls"])
def test_an_attached_head_leaves_out_padding(tmp_path, pool):
    text = "g (int64[N, T] ids, int64[N, T] types, int64[N, T] mask) => (float[N, T, 8] y) { y = Gather(table, ids) }"
    model = jitkit.load(onnx_file(tmp_path / "m.onnx", text, table=(9, 8)))
    ids, mask = torch.arange(60).reshape(12, 5) % 9, (torch.arange(5) <= torch.arange(12)[:, None] % 5).long()
    jitkit.fit(model, (ids, 1 - mask, mask, ids[:, 0] % 3), new_head=True, pool=pool, epochs=1)
    model.save(tmp_path / "t.onnx")
    fed = {"ids": ids.numpy(), "types": ids.numpy() * 0, "mask": mask.numpy()}
    scores, tokens = map(torch.tensor, onnxruntime.InferenceSession(tmp_path / "t.onnx").run(None, fed))
    pooled = torch.stack([row[: 1 if pool else int(n)].mean(0) for row, n in zip(tokens, mask.sum(1), strict=True)])
    torch.testing.assert_close(scores, pooled @ model.classifier.weight.T + model.classifier.bias)


@pytest.mark.filterwarnings("ignore:To take a head")
@pytest.mark.parametrize("loaded", [False, True])
def test_a_module_or_a_torchscript_backbone_gets_a_head(tmp_path, loaded):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.LayerNorm(16))
    if loaded:
        jitkit.save(model, tmp_path / "m.pt", torch.rand(2, 1, 8, 8))
        model = jitkit.load(tmp_path / "m.pt")
    jitkit.fit(model, bars_split(), new_head=True, head_only=True, normalize="unit", epochs=1)
    jitkit.save(model, tmp_path / "t.pt", torch.rand(2, 1, 8, 8))
    images, labels = bars(40, seed=1)
    assert torch.equal(jitkit.load(tmp_path / "t.pt")(images / 255).argmax(1), labels)


def named_model(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx")), bars(32)
    jitkit.fit(model, jitkit.from_arrays(images, ["abcd"[i] for i in labels]), epochs=1, lr=0, normalize="unit")
    return model, jitkit.from_arrays(images, [("B", "x", "d", "B")[i] for i in labels])


def test_classes_that_the_model_names_keep_their_rows(tmp_path):
    model, data = named_model(tmp_path)
    old = weights_of(model)
    jitkit.fit(model, data, new_head=True, epochs=1, lr=0)
    assert metadata_of(model).classes == ("B", "d", "x")
    assert torch.equal(model.w2[:, :2], old["w2"][:, [1, 3]]) and torch.equal(model.b2[:2], old["b2"][[1, 3]])


def test_added_classes_come_after_the_old_ones_which_may_be_forgotten(tmp_path):
    model, data = named_model(tmp_path)
    old = weights_of(model)
    with pytest.warns(UserWarning, match="may forget a, c"):
        jitkit.fit(model, data, add_classes=True, epochs=1, lr=0)
    assert metadata_of(model).classes == ("a", "B", "c", "d", "x") and torch.equal(model.w2[:, :4], old["w2"])


def test_a_head_with_one_output_saves(tmp_path):
    data, target = bars_file(tmp_path / "d.npz", classes=2), tmp_path / "t.onnx"
    result = run_json("train", mlp_file(tmp_path / "m.onnx"), data, "-o", target, "--new-head", "--loss", "bce")
    assert result["accuracy"] > 0.9 and jitkit.load(target)(torch.rand(3, 64)).shape == (3, 1)


@pytest.mark.parametrize("kind", BACKBONES)
def test_predict_does_not_take_features_for_classes(tmp_path, kind):
    text, weights = BACKBONES[kind]
    source = onnx_file(tmp_path / "m.onnx", f"g (float[N, 1, 8, 8] x) => {text}", **weights)
    np.save(tmp_path / "x.npy", bars(3)[0].numpy())
    result = run("predict", source, tmp_path / "x.npy")
    assert result.exit_code == 1 and "--new-head" in result.stderr
