import pytest
import torch
from torch.testing import assert_close

import jitkit
from jitkit_converters.torchscript.reader import read
from tests.support.architectures import ARCHITECTURES


def codes(model):
    return [finding.code for finding in model.findings]


@pytest.mark.parametrize(
    ("name", "code"), [("small_residual_traced.pt", "mode_repaired"), ("traced_in_training.pt", "traced_in_training")]
)
def test_traced_dropout_and_batchnorm_follow_the_mode(name, code, archives):
    model, original = jitkit.load(archives / name), ARCHITECTURES["small_residual"].build()
    original.load_state_dict(model.state_dict())
    (x,) = ARCHITECTURES["small_residual"].inputs(4)
    for training in (False, True, False):
        outputs = []
        for each in (model, original):
            torch.manual_seed(1)
            outputs.append(each.train(training)(x))
        assert_close(*outputs)
        assert_close(model.state_dict(), original.state_dict())
    assert codes(model) == [code]


def test_file_traced_in_training_is_saved_in_eval_mode(archives, tmp_path):
    saved = jitkit.load(archives / "traced_in_training.pt").save(tmp_path / "out.pt")
    assert [finding.code for finding in saved.findings] == ["saved_in_eval_mode"]
    assert codes(jitkit.load(tmp_path / "out.pt")) == ["mode_repaired"]


@pytest.mark.parametrize(
    "call",
    [
        "torch.scaled_dot_product_attention(x, x, x, None, 0.5)",
        "torch.rrelu(x, 0.1, 0.9, True)",
        "torch.feature_dropout(x, 0.5, True)",
    ],
)
def test_other_random_operators_of_a_trace_follow_the_mode(call, crafted):
    model, x = read(crafted(f"return {call}", training=True)).module, torch.randn(2, 8, 8)
    assert torch.equal(model(x), model(x))
    assert not torch.equal(model.train()(x), model(x))


def test_literal_mode_in_scripted_code_is_the_authors_choice(crafted):
    model = read(crafted("if True:\n  x = torch.dropout(x, 0.5, True)\nreturn x")).module
    assert (model(torch.ones(100)) == 0).any()


@pytest.mark.parametrize("name", ["traced_1_0.pt", "traced_1_2.pt", "traced_1_4.pt"])
def test_statistics_of_an_old_trace_are_buffers_that_move_in_training(name, archives):
    model = jitkit.load(archives / "old" / name).train()
    model(torch.randn(4, 1, 4, 4))
    assert dict(model.named_buffers())["features.1.running_mean"].abs().min() > 0


@pytest.mark.parametrize(
    ("name", "code"),
    [("fixed_view.pt", "batch_repaired"), ("fixed_at_two.pt", "batch_repaired"), ("fixed_loop.pt", "batch_mapped")],
)
def test_fixed_batch_is_reported(name, code, archives):
    assert code in codes(jitkit.load(archives / name))


@pytest.mark.parametrize(
    "body",
    [
        "torch.view(torch.select(x, 0, 0), [-1])",
        "torch.squeeze(x)",
        "torch.flatten(x)",
        "torch.slice(x, 0, 0, 1)",
        "torch.add(x, torch.zeros([2, 1, 4]))",
        "torch.reshape(x, [4, 1, -1])",
    ],
)
def test_trace_that_may_depend_on_its_batch_says_so(body, crafted):
    assert read(crafted(f"return {body}")).fixed_batch == 1


@pytest.mark.parametrize(
    "name", ["small_residual_traced.pt", "transformer_traced.pt", "lstm_traced.pt", "lstm_scripted.pt"]
)
def test_file_that_takes_any_batch_is_left_alone(name, archives):
    assert read(archives / name).fixed_batch is None


def test_device_literal_is_reported_and_saved_as_it_was(archives, entries_of, tmp_path):
    model = jitkit.load(archives / "cuda.pt")
    model.save(tmp_path / "out.pt")
    assert "device_repaired" in codes(model)
    assert any(b'"cuda:0"' in data for data in entries_of(tmp_path / "out.pt").values())


def test_half_file_trains_in_float32_and_answers_in_the_callers_dtype(archives, inputs_of, tune):
    (x,) = inputs_of("half.pt")
    model = tune(jitkit.load(archives / "half.pt"), (x,))
    assert all(each.dtype == torch.float32 and each.isfinite().all() for each in model.parameters())
    assert (model(x).dtype, model(x.float()).dtype) == (torch.float16, torch.float32)
    assert "half_precision" in codes(model)


def test_parameters_saved_without_requires_grad_train(archives):
    model = jitkit.load(archives / "requires_grad_off.pt")
    assert all(each.requires_grad for each in model.parameters())
    assert codes(model) == ["requires_grad_off"]


def test_frozen_weights_become_parameters_with_readable_names(archives):
    model = jitkit.load(archives / "small_residual_frozen.pt")
    layers = ("conv_0", "conv_1", "linear_0")
    assert list(model.state_dict()) == [f"{layer}.{role}" for layer in layers for role in ("weight", "bias")]
    assert "BatchNorm was folded" in model.findings[0].message


def test_frozen_masks_and_preprocessing_stay_constant(archives):
    model = jitkit.load(archives / "preprocessing_frozen.pt")
    assert list(model.state_dict()) == ["linear_0.weight", "linear_0.bias", "offset_0.bias"]


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_every_weight_of_the_original_trains_in_the_frozen_file(name, archives):
    model = jitkit.load(archives / f"{name}_frozen.pt")
    model.train()(*ARCHITECTURES[name].inputs(2)).square().sum().backward()
    # Freezing merges and transposes tensors, so each is known by its largest value.
    trained = {float(each.detach().max()) for each in model.parameters() if each.grad is not None}
    assert trained == {float(each.detach().max()) for each in ARCHITECTURES[name].build().parameters()}
