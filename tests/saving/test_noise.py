"""Models that draw noise, or whose rounding grows, save; real errors in them still do not."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import jitkit
from jitkit.core.state import remember_inputs
from jitkit_converters.onnx.runtime import Session
from tests.support.conversions import Function, opened
from tests.support.samples import onnx_file, run, run_json

NOISE = {
    "normal": "n = RandomNormalLike<mean=1.0, scale=2.0>(h)",
    "uniform": "n = RandomUniform<low=1.0, high=3.0, shape=[4]>()",
    "bernoulli": "p = Sigmoid(h) n = Bernoulli(p)",
    "multinomial": "k = Multinomial<sample_size=4>(h) n = Cast<to=1>(k)",
    "dropout": "n = Dropout(h, ratio, on)",
}


def noisy(path, kind):
    text = f"g (float[N,3] x) => (float[N,4] y) {{ h = MatMul(x, w) {NOISE[kind]} y = Add(h, n) }}"
    extra = {"ratio": np.array(0.5, np.float32), "on": np.array(True)} if kind == "dropout" else {}
    return onnx_file(path, text, w=(3, 4), **extra)


def is_random(forward):
    return len({tuple(forward(torch.ones(8, 3)).flatten().tolist()) for _ in range(4)}) > 1


def refuses_a_small_error(model, path):
    model.register_forward_hook(lambda module, inputs, output: output * 1.001)
    with pytest.raises(jitkit.JitkitError, match="outputs differ from the model's"):
        model.save(path)


@pytest.mark.parametrize("kind", NOISE)
def test_a_random_model_saves_and_stays_random(tmp_path, kind):
    model = jitkit.load(noisy(tmp_path / "m.onnx", kind))
    saved = model.save(tmp_path / "saved.onnx")
    assert saved.runtime == "onnxruntime" and saved.max_abs_diff < 1e-5
    assert is_random(Session(saved.path, optimize=False))
    refuses_a_small_error(model, tmp_path / "wrong.onnx")


def test_noise_and_dropout_that_is_on_by_design_survive_conversion(tmp_path):
    module = Function(lambda self, x: torch.cat([functional.dropout(x + 1, 0.5, True) + 1, x + torch.randn_like(x)], 1))
    converted = opened(jitkit.save(module, tmp_path / "m.onnx", torch.rand(2, 3)).path)
    assert is_random(lambda x: converted(x)[:, :3]) and is_random(lambda x: converted(x)[:, 3:])


def test_doctor_and_compare_hold_the_noise_too(tmp_path):
    path = noisy(tmp_path / "m.onnx", "normal")
    assert run_json("doctor", path)["ok"]
    assert run_json("compare", path, jitkit.load(path).save(tmp_path / "m.pt").path)["ok"]


def test_rounding_is_judged_against_the_original(tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) t = Tanh(h) big = Mul(t, k) y = Sin(big) }"
    path = onnx_file(tmp_path / "m.onnx", text, w=(64, 64), k=np.array(2e4, np.float32))
    model = jitkit.load(path)
    saved = model.save(tmp_path / "saved.onnx")
    assert saved.max_abs_diff > 1e-4 and [finding.code for finding in saved.findings] == ["runtimes_differ"]
    checks = {check["name"]: check["status"] for check in json.loads(run("doctor", path, "--json").stdout)["checks"]}
    assert checks["equals onnxruntime"] == "passed"
    refuses_a_small_error(model, tmp_path / "wrong.onnx")


def test_saving_verifies_on_a_batch_that_training_saw(tmp_path):
    model = jitkit.load(jitkit.save(nn.Linear(3, 2), tmp_path / "m.pt", torch.rand(2, 3)).path)
    model.register_forward_hook(lambda module, inputs, output: output + (inputs[0].max() > 50))
    model.save(tmp_path / "unseen.pt")
    remember_inputs(model, (torch.full((2, 3), 100.0),))
    with pytest.raises(jitkit.JitkitError, match="outputs differ"):
        model.save(tmp_path / "seen.pt")


def test_doctor_takes_an_output_with_an_entry_for_each_sample(shared):
    assert run_json("doctor", shared / "models" / "wine_sklearn.onnx")["ok"]
