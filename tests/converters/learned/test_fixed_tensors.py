import numpy as np
import pytest
import torch
from torch import nn

import jitkit
from jitkit_converters.learned.patterns import formula_of, is_regular
from tests.support.onnx_samples import write_model


def trained(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def messages(model):
    return {finding.code: finding.message for finding in model.findings}


def fourier(size):
    spectrum = torch.fft.rfft(torch.eye(size)).T
    return torch.cat([spectrum.real, spectrum.imag]) * torch.hann_window(size)


def mel(bands, bins):
    edges = (torch.linspace(0, np.log(bins), bands + 2).exp() - 1)[:, None]
    rise, fall = torch.arange(bins) - edges[:-2], edges[2:] - torch.arange(bins)
    return torch.minimum(rise / (edges[1:-1] - edges[:-2]), fall / (edges[2:] - edges[1:-1])).clamp(min=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_formulas_are_told_from_learned_values(dtype):
    cosines = torch.cos(torch.pi / 40 * (torch.arange(40) + 0.5) * torch.arange(13)[:, None])
    blur = torch.tensor([1.0, 2, 1]).outer(torch.tensor([1.0, 2, 1])).expand(4, 1, 3, 3)
    formulas = [fourier(16), fourier(400)[:, None], fourier(64).T, cosines, mel(8, 33), mel(80, 201).T, blur]
    formulas += [torch.hann_window(32), torch.arange(16.0).view(1, 16, 1, 1), 1e4 ** -torch.linspace(0, 1, 8)]
    formulas += [torch.tensor([1.0, 2, 1]).outer(torch.tensor([1.0, 0, -1]))[None, None]]
    formulas += [torch.tensor([103.939, 116.779, 123.68]), 1 / torch.tensor([0.229, 0.224, 0.225])]
    formulas += [torch.stack(torch.meshgrid([torch.arange(6.0).log1p()] * 2, indexing="ij"), -1)]
    formulas += [1e4 ** (torch.arange(16) // 2 / 8)]
    assert all(formula_of(each.to(dtype)) for each in formulas)
    generator = torch.Generator().manual_seed(0)
    for shape in [(5, 4), (8,), (64, 64), (16, 1, 3, 3), (4096,), (3, 3), (3,)] * 10:
        noise = torch.randn(shape, generator=generator)
        for values in (noise, noise.relu(), (1 + 0.02 * noise).bfloat16(), torch.zeros(shape), torch.ones(shape)):
            assert formula_of(values.to(dtype)) is None
        assert not is_regular(noise.to(dtype))
    assert not is_regular((1 + 0.02 * torch.randn(4096, generator=generator)).bfloat16())


POSITIVE = np.array([0.3, 1.7, 2.9, 0.8], "f")
SCALES, TYPED = np.sqrt(POSITIVE), np.array([0.1, 0.8, -1.5, 0.1], "f")
RMS_NORM = "s = Mul(x, x) m = ReduceMean<axes=[2]>(s) r = Sqrt(m) i = Div(one, r) n = Mul(x, i)"
LINEAR = "h = MatMul(x, w) a = Add(h, c)"


@pytest.mark.parametrize(
    ("body", "tensors", "learned"),
    [
        ("a = Mul(x, t) b = Add(a, u) y = MatMul(b, w)", {"t": SCALES, "u": (4,)}, ""),
        ("a = Mul(x, t) b = Add(a, u) y = MatMul(b, w)", {"t": (16, 4), "u": (16, 4)}, "t u"),
        (f"{RMS_NORM} b = Mul(n, t) y = MatMul(b, w)", {"one": np.float32(1), "t": SCALES}, "t"),
        ("a = Sub(x, t) h = MatMul(a, w) b = Add(h, c) y = Add(b, t)", {"t": (4,), "c": (4,)}, "c"),
        (f"{LINEAR} y = Add(a, t)", {"c": TYPED, "t": TYPED}, "c"),
        (f"{LINEAR} y = Add(a, t)", {"c": (4,), "t": (4,)}, "c t"),
        (f"{LINEAR} b = Softplus(a) y = Mul(b, t)", {"c": (4,), "t": SCALES}, "c"),
        (f"{LINEAR} b = Tanh(a) y = Mul(b, t)", {"c": (4,), "t": SCALES * np.sign(TYPED)}, "c t"),
        ("h = MatMul(x, w) a = Softmax(h) b = Mul(a, t) y = MatMul(b, w)", {"t": np.arange(4, dtype="f")}, ""),
        ("h = MatMul(x, w) y = MatMul(t, h)", {"t": np.tri(16, dtype="f")}, ""),
        ("a = Add(x, u) b = Mul(a, t) y = MatMul(b, w)", {"t": np.tile(SCALES, (16, 1)), "u": (16, 4)}, ""),
        ("a = MatMul(x, t) b = Add(a, u) y = MatMul(b, w)", {"t": np.diag(POSITIVE), "u": (4,)}, ""),
        ("a = Mul(x, x) b = Log(a) c = Mul(b, t) y = MatMul(c, w)", {"t": SCALES}, ""),
        ("a = Add(x, t) y = MatMul(a, w)", {"t": (1, 16, 4)}, "t"),
        ("m = ReduceMax(x) a = Div(x, m) b = Mul(a, t) c = Add(b, u) y = MatMul(c, w)", {"t": (4,), "u": (4,)}, "t u"),
        ("h = MatMul(x, w) a = Tanh(h) b = Mul(a, t) y = Add(b, u)", {"t": SCALES, "u": (4,)}, ""),
        ("h = MatMul(x, w) a = Tanh(h) b = Mul(a, t) y = MatMul(b, u)", {"t": (4,), "u": (4, 4)}, "t u"),
        ("h = MatMul(x, w) a = Add(h, c) b = Mul(a, t) y = Add(b, u)", {"c": (4,), "t": POSITIVE, "u": (4,)}, "c"),
        ("h = MatMul(x, w) y = Mul(h, t)", {"t": np.tile(POSITIVE, (16, 1))}, ""),
        ("h = MatMul(x, w) a = Softmax(h) y = MatMul(a, t)", {"t": np.arange(4, dtype="f")[:, None]}, ""),
    ],
)
def test_place_and_values_decide_what_trains_in_onnx(tmp_path, body, tensors, learned):
    path = write_model(tmp_path, f"g (float[n,16,4] x) => (float[?,?,?] y) {{ {body} }}", {"w": (4, 4), **tensors})
    model = jitkit.load(path)
    assert trained(model) == {"w", *learned.split()}
    for name in dict(model.named_parameters()).keys() - trained(model):
        assert f" {name}" in messages(model)["held_fixed"]


def test_a_grid_between_layers_stays_fixed_and_a_finding_names_the_inputs_mean(tmp_path):
    body = "a = Sub(x, mean) h = MatMul(a, w) b = Relu(h) c = Add(b, grid) y = MatMul(c, w)"
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 6, dtype="f")] * 2))
    tensors = {"w": (6, 6), "mean": (6,), "grid": grid}
    model = jitkit.load(write_model(tmp_path, f"g (float[2,6,6] x) => (float[2,6,6] y) {{ {body} }}", tensors))
    assert trained(model) == {"w"} and "mean" in messages(model)["constants_left_out"]


@pytest.mark.parametrize(
    ("name", "count", "fixed"),
    [
        ("box_decoding.onnx", 8, ["prior_wh", "prior_xy", "strides"]),
        ("action_limits.onnx", 80, ["c0", "c1"]),
        ("frozen_complex.pt", 18, []),
        ("partly_off.pt", None, ["mean", "variance"]),
    ],
)
def test_only_learned_numbers_of_the_traps_train(shared, name, count, fixed):
    model = jitkit.load(shared / "traps" / name)
    assert count in (None, sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad))
    assert trained(model).isdisjoint(fixed)
    assert all(each in " ".join(messages(model).values()) for each in fixed)


def fitted(path, inputs, **settings):
    """The names of the tensors that one epoch changes, and the model."""
    model = jitkit.load(path)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    outputs = model(*inputs).detach()
    batches = [(*inputs, torch.randn_like(outputs))]
    jitkit.fit(model, batches, loss=nn.MSELoss(), epochs=2, lr=0.01, **settings)
    return {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}, model


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({}, {"fc.weight", "fc.bias"}),
        ({"unfreeze": "c0"}, {"fc.weight", "fc.bias", "c0"}),
        ({"freeze": "*", "unfreeze": "c?"}, {"c0", "c1"}),
        ({"freeze": "fc", "unfreeze": "*"}, {"c0", "c1"}),
    ],
)
def test_unfreeze_overrules(shared, settings, changed):
    assert fitted(shared / "traps/action_limits.onnx", [torch.randn(4, 3)], **settings)[0] == changed


@pytest.mark.parametrize("name", ["complex_weights.pt", "frozen_complex.pt"])
def test_complex_weights_train_and_save(shared, tmp_path, name):
    x = torch.randn(4, 1, 16)
    changed, model = fitted(shared / "traps" / name, [x], clip_value=1.0, checkpoint_dir=tmp_path / "run")
    assert changed == set(model.state_dict())
    model.save(tmp_path / name, x)
    torch.testing.assert_close(jitkit.load(tmp_path / name)(x), model(x))


def test_a_numbered_matrix_answers_to_its_layers_name(fixtures):
    path, x = fixtures / "onnx/patch_attention_legacy.onnx", torch.randn(2, 3, 8, 8)
    assert fitted(path, [x], lora=2, lora_target="qkv")[0] == {"onnx::MatMul_79"}
    assert "onnx::MatMul_79" not in fitted(path, [x], freeze="qkv.*")[0]
    with pytest.raises(jitkit.JitkitError, match=r"matches none .* qkv\.weight"):
        fitted(path, [x], lora=2, lora_target="query")


def test_a_dropout_that_its_author_left_on_stays_on(shared):
    model, x = jitkit.load(shared / "traps/dropout_on_purpose.pt"), torch.randn(16, 3)
    assert not torch.equal(model(x), model(x)) and "dropout_left_on" in messages(model)
