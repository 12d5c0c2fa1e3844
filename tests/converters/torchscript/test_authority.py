"""An input that a TorchScript file accepts gets the file's own answer."""

import pytest
import torch
from torch.testing import assert_close

import jitkit
from tests.support import axis_programs
from tests.support.conversions import opened


@pytest.mark.reference
def test_random_programs_give_the_answer_of_torch_jit(tmp_path):
    results = {result for seed in (*range(100), 389) for result in axis_programs.check(seed, tmp_path / "program.pt")}
    assert results == {"same", "widened", "changed"}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("body", "original", "shape"),
    [
        ("torch.reshape(torch.cumsum(torch.reshape(x, [1, 1, -1]), 2), [-1])", lambda x: x.cumsum(0), (9,)),
        ("torch.sum(torch.reshape(x, [1, -1, 3]), [1])", lambda x: x.sum(0, keepdim=True), (5, 3)),
        ("torch.sub(x, torch.select(x, 0, 0))", lambda x: x - x[0], (5, 3)),
        ("torch.flatten(x)", torch.flatten, (5, 3)),
        ("torch.nonzero(torch.gt(torch.select(x, 0, 0), 0))", lambda x: (x[0] > 0).nonzero(), (3, 20)),
    ],
)
def test_a_first_axis_of_time_or_points_is_no_batch(crafted, body, original, shape, training):
    model, x = jitkit.load(crafted(f"return {body}")).train(training), torch.randn(shape)
    assert_close(model(x[:1]), original(x[:1]))
    assert_close(model(x), original(x))
    assert "batch_mapped" not in [finding.code for finding in model.findings]


def test_one_file_keeps_the_answers_that_it_has_and_gains_others(crafted):
    model, x = jitkit.load(crafted("return torch.cumsum(torch.view(x, [1, 6]), 1)")), torch.randn(4, 6)
    for _ in range(2):
        assert_close(model(x), x.cumsum(1))
        assert_close(model(x[0].view(2, 3)), x[:1].cumsum(1))


def test_code_that_ignores_samples_is_run_on_each(crafted):
    model, x = jitkit.load(crafted("return torch.stack([torch.neg(torch.select(x, 0, 0))])")), torch.randn(4, 6)
    assert_close(model(x), -x)


def test_without_recorded_inputs_nothing_shows_that_mixed_rows_are_samples(crafted):
    model = jitkit.load(crafted("return torch.sub(x, torch.mean(torch.view(x, [1, -1]), [1]))"))
    assert_close(model(x := torch.randn(4, 6)), x - x.mean())


def test_the_stand_in_keeps_a_trace_of_eval_mode_so_whatever_mode_is_stored(crafted):
    x = torch.randn(4, 6)
    assert_close(jitkit.jit.load(crafted("return torch.dropout(x, 0.5, False)", training=True))(x), x)


def test_a_list_that_is_only_reversed_is_state(crafted):
    model = jitkit.load(crafted("torch.reverse(self.g)\nreturn torch.mul(x, self.g[0])", attributes={"g": [1.0, 2.0]}))
    assert [model(torch.ones(1, 1)).item() for _ in range(3)] == [2, 1, 2]
    assert "stateful" in [finding.code for finding in model.findings]


def test_a_bare_signal_is_filtered_along_time_also_in_onnx(shared, tmp_path):
    model, x = jitkit.load(shared / "traps" / "bare_signal.pt"), torch.randn(50)
    expected = torch.conv1d(x[None], model.taps.weight, model.taps.bias, padding=2)[0]
    assert_close(model(x), expected)
    assert_close(opened(model.save(tmp_path / "m.onnx", x[:20]).path)(x), expected)


def test_a_varying_number_of_rows_does_not_fail_training(shared):
    model, x = jitkit.load(shared / "traps" / "varying_count.pt").train(), torch.randn(1, 3, 16, 16)
    cells = model.conv(x)[0].flatten(1).T
    assert_close(model(x), cells[cells[:, 4] > 0])


@pytest.mark.parametrize("start", ["torch.requires_grad_(torch.detach(x))", "x"])
def test_a_model_that_takes_gradients_evaluates_trains_and_saves(crafted, tmp_path, start):
    body = f"""p = {start}
energy = torch.sum(torch.mul(torch.mul(p, p), self.k))
return torch.autograd.grad([energy], [p], None, None, True)[0]"""
    model, x = jitkit.load(crafted(body, parameters={"k": torch.ones(3)})), torch.randn(32, 3)
    with torch.inference_mode():
        assert_close(model(x.clone()), 2 * x)
    data = torch.utils.data.DataLoader(list(zip(x, 3 * x, strict=True)), 8)
    assert jitkit.evaluate(model, data, loss="mse").loss == pytest.approx(float(x.square().mean()))
    jitkit.fit(model, data, loss="mse", lr=0.05, epochs=15)
    assert_close(jitkit.load(model.save(tmp_path / "m.pt", x).path)(x), 3 * x, rtol=0.05, atol=0)


def test_the_backward_pass_inside_a_model_is_converted_with_it(crafted, tmp_path):
    body = """p = torch.requires_grad_(torch.detach(x))
energy = torch.sum(torch.tanh(torch.matmul(p, self.w)))
return torch.autograd.grad([energy], [p], None, None, True)[0]"""
    w, x = torch.randn(3, 4), torch.randn(7, 3)
    saved = jitkit.load(crafted(body, parameters={"w": w})).save(tmp_path / "m.onnx", x[:2])
    assert_close(opened(saved.path)(x), (1 - (x @ w).tanh() ** 2) @ w.T)
