import copy
import json

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import jitkit
from jitkit.probing.running import outputs_of
from tests.support.conversions import Function, opened
from tests.support.samples import changed, run_json, weights_of


class Recurrent(nn.Module):
    """Writes its state in place, as exported policies do."""

    def __init__(self):
        super().__init__()
        self.fc, self.mix = nn.Linear(3, 4), nn.Linear(4, 4)
        self.register_buffer("hidden", torch.full((1, 4), 0.5))

    def forward(self, x):
        hidden = (self.fc(x) + self.mix(self.hidden)).tanh()
        self.hidden.copy_(hidden)
        return hidden * 2


@pytest.fixture(scope="module", params=[".pt", ".pt2"])
def stored(request, tmp_path_factory):
    module, path = Recurrent(), tmp_path_factory.mktemp("state") / f"policy{request.param}"
    return module, jitkit.save(module, path, torch.randn(1, 3)).path


@torch.no_grad()
def alone(module, steps):
    """[step, row, feature], with a copy of `module` for each row."""
    twins = [copy.deepcopy(module) for _ in steps[0]]
    return torch.stack([torch.cat([twin(row[None]) for twin, row in zip(twins, x, strict=True)]) for x in steps])


@pytest.mark.parametrize("rows", [1, 3])
def test_each_row_has_its_own_state_and_gradients_end_with_the_call(stored, rows):
    module, model, steps = stored[0], jitkit.load(stored[1]).train(), torch.randn(3, rows, 3)
    expected = alone(module, steps)
    for step, x in enumerate(steps):
        outputs_of(model, (x[:1],))  # A check in between leaves no trace.
        model.zero_grad()
        y = model(x)
        y.sum().backward()
        assert_close(y, expected[step])
    assert_close(model.mix.weight.grad, (2 - expected[2] ** 2 / 2).T @ expected[1] / 2)
    model.hidden.fill_(0.5)
    assert_close(model(steps[0]), expected[0])
    assert "stateful" in [finding.code for finding in model.findings]


@pytest.mark.parametrize("rows", [1, 4])
def test_fit_evaluate_and_save_leave_the_state_alone(stored, rows, tmp_path):
    model, x = jitkit.load(stored[1]), torch.randn(10, 3)
    before, data = weights_of(model), DataLoader(list(zip(x, torch.ones(10, 4), strict=True)), rows)
    start = jitkit.evaluate(model, data, loss="mse").loss
    jitkit.fit(model, data, loss="mse", lr=0.02, epochs=10)
    assert jitkit.evaluate(model, data, loss="mse").loss < start / 2
    saved = jitkit.load(model.save(tmp_path / stored[1].name).path)
    assert changed(model, before) == changed(saved, before) == {"fc.weight", "fc.bias", "mix.weight", "mix.bias"}


def test_a_sample_of_a_split_does_not_inherit_the_state_of_another(stored):
    images = torch.randint(256, (6, 1, 1, 3), dtype=torch.uint8)
    model, split = jitkit.load(stored[1]), jitkit.from_arrays(images, torch.arange(6) % 4)
    expected = nn.functional.cross_entropy(alone(stored[0], images.view(1, 6, 3) / 255)[0], torch.arange(6) % 4)
    for size in (1, 2, 6):
        assert jitkit.evaluate(model, split, batch_size=size, normalize="unit").loss == pytest.approx(float(expected))


def test_in_onnx_the_state_is_passed_in_and_out(stored, tmp_path):
    saved, steps = jitkit.load(stored[1]).save(tmp_path / "m.onnx", torch.randn(1, 3)), torch.randn(10, 3, 3)
    proto, run = onnx.load(saved.path), opened(saved.path)
    assert [value.name for value in (*proto.graph.input[1:], *proto.graph.output[1:])] == ["hidden", "next_hidden"]
    start = json.loads({entry.key: entry.value for entry in proto.metadata_props}["initial_state"])
    hidden = torch.tensor(start["hidden"]).repeat(3, 1)
    for x, expected in zip(steps, alone(stored[0], steps), strict=True):
        y, hidden = run(x, hidden)
        assert_close(y, expected)
    assert run_json("compare", stored[1], saved.path)["ok"]


def test_what_is_only_noted_or_cached_is_no_input(tmp_path):
    def noting(self, x):
        self.ramp = torch.arange(3.0) if self.ramp is None else self.ramp
        self.calls += 1
        return x + self.ramp

    saved = jitkit.save(Function(noting, calls=0, ramp=None), tmp_path / "m.onnx", torch.rand(2, 3))
    assert_close(opened(saved.path)(torch.zeros(1, 3)), torch.arange(3.0)[None])


def test_an_integer_that_chooses_a_branch_can_be_fixed(tmp_path):
    module, x = Function(lambda self, x, rate: x * 2 if rate == 8000 else x), torch.rand(3, 4)
    saved = jitkit.save(module, tmp_path / "m.py", (x, 8000), input_shapes=["1,4", "=8000"])
    assert "input_fixed" in [finding.code for finding in saved.findings]
    assert_close(opened(saved.path)(x), x * 2)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "width", "rate"), [("unitree_g1_motion.pt", 47, ()), ("silero_vad.jit", 512, (16000,))]
)
def test_real_models_convert_with_the_same_outputs_over_ten_steps(shared, tmp_path, name, width, rate):
    model, reference = jitkit.load(shared / "models" / name), torch.jit.load(shared / "models" / name).eval()
    path = jitkit.save(model, tmp_path / "m.onnx", input_shapes=[f"={each}" for each in rate]).path
    inputs, run = onnx.load(path).graph.input[1:], opened(path)
    state = [torch.zeros([axis.dim_value or 1 for axis in value.type.tensor_type.shape.dim]) for value in inputs]
    for x in torch.randn(10, 1, width):
        y, *state = run(x, *state)
        assert_close(y, reference(x, *rate), rtol=1e-4, atol=1e-4)
