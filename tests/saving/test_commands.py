"""`jitkit convert` and `jitkit compare`."""

import json

import onnx
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import jitkit
from jitkit.cli import program
from jitkit.core.state import metadata_of
from jitkit.saving import check_conversion
from tests.support.architectures import ARCHITECTURES
from tests.support.conversions import Function, assert_same, opened


def run(*arguments, status=0):
    result = CliRunner().invoke(program, [*map(str, arguments), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.fixture
def small(tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    jitkit.save(module, tmp_path / "small.pt", torch.rand(1, 1, 28, 28))
    return module, tmp_path / "small.pt"


@pytest.mark.parametrize(("name", "suffix"), [("lstm_legacy", ".pt"), ("small_residual_dynamo", ".py")])
def test_an_onnx_file_fixed_at_one_sample_converts_to_any_batch(tmp_path, fixtures, name, suffix):
    source, target = fixtures / "onnx" / f"{name}.onnx", tmp_path / f"model{suffix}"
    result = run("convert", source, target)
    assert result["output"] == str(target) and result["max_abs_diff"] < 1e-5
    (x,), original = ARCHITECTURES[name.rpartition("_")[0]].inputs(7), opened(source)
    assert_same(opened(target)(x), torch.cat([original(row) for row in x.split(1)]))


def test_free_batch_repairs_an_onnx_file_and_keeps_its_names(tmp_path, fixtures):
    source, target = fixtures / "onnx" / "small_residual_legacy.onnx", tmp_path / "free.onnx"
    run("convert", source, target, "--free-batch")
    (x,), original = ARCHITECTURES["small_residual"].inputs(7), opened(source)
    assert_same(opened(target)(x), torch.cat([original(row) for row in x.split(1)]))
    before, after = onnx.load(source), onnx.load(target)
    assert {node.name for node in before.graph.node} <= {node.name for node in after.graph.node}
    assert after.opset_import == before.opset_import


@pytest.mark.parametrize(
    ("source", "suffix"), [("record-1.onnx", ".pt"), ("record-1.pt", ".pt2"), ("record-1.pt", ".onnx")]
)
def test_the_record_goes_along(tmp_path, fixtures, source, suffix):
    run("convert", fixtures / "stored" / source, tmp_path / f"model{suffix}")
    record = metadata_of(jitkit.load(fixtures / "stored" / source))
    assert record.normalization is not None
    assert metadata_of(jitkit.load(tmp_path / f"model{suffix}")) == record


def test_other_weights_are_put_in_and_compare_tells_them_apart(tmp_path, small):
    module, source = small
    state = module.state_dict() | {"1.bias": module[1].bias.detach() + 0.25}
    torch.save(state, tmp_path / "weights.pth")
    run("convert", source, tmp_path / "other.py", "--weights", tmp_path / "weights.pth")
    result = run("compare", source, tmp_path / "other.py", status=1)
    assert not result["ok"] and result["agreement"] == 1
    assert result["max_abs_diff"] == pytest.approx(0.25, abs=1e-5)
    assert run("compare", source, tmp_path / "other.py", "--tolerance", result["passing_tolerance"])["ok"]


def test_compare_says_when_outputs_have_other_shapes(tmp_path, small):
    jitkit.save(nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), tmp_path / "other.pt", torch.rand(1, 1, 28, 28))
    assert "[2, 3]" in run("compare", small[1], tmp_path / "other.pt", status=1)["mismatch"]


def test_compare_sees_a_difference_that_only_negative_inputs_show(tmp_path):
    for name, layer in (("a.pt", nn.ReLU()), ("b.pt", nn.LeakyReLU(0.2))):
        jitkit.save(layer, tmp_path / name, torch.rand(1, 8))
    assert not run("compare", tmp_path / "a.pt", tmp_path / "b.pt", status=1)["ok"]


def test_a_target_is_refused_before_training_and_leaves_nothing(tmp_path):
    module = Function(lambda self, x: x * float(x.sum()))
    with pytest.raises(jitkit.JitkitError, match="Python number"):
        check_conversion(module, tmp_path / "tuned.pt", torch.rand(2, 4))
    check_conversion(nn.Linear(4, 2), tmp_path / "tuned.pt", torch.rand(2, 4))
    assert not any(tmp_path.iterdir())


def test_a_converted_classifier_agrees_with_its_source_on_data(tmp_path, fixtures):
    source = fixtures / "stored" / "record-1.onnx"
    run("convert", source, tmp_path / "model.pt")
    result = run("compare", source, tmp_path / "model.pt", "--data", fixtures / "stored" / "bars.npz")
    assert (result["samples"], result["agreement"], result["runtimes"]) == (40, 1, ["onnxruntime", "torch"])


def test_a_traced_file_gets_its_source_back(tmp_path, shared):
    run("convert", shared / "models" / "digits_traced.pt", tmp_path / "digits.py", "--input-shape", "1,1,28,28")
    source, converted = jitkit.load(shared / "models" / "digits_traced.pt"), opened(tmp_path / "digits.py")
    assert [name for name, _ in converted.named_modules()] == [name for name, _ in source.named_modules()]
    assert all(type(layer).__module__.startswith("torch.nn") for layer in list(converted.modules())[1:])
