import json

import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import TensorProto, helper
from torch import nn

import jitkit
from jitkit.cli import program

LAYERS = "input 1x6x6, conv 2, relu, flatten, dense 3, softmax"


def inspect(*arguments):
    result = CliRunner().invoke(program, ["inspect", *map(str, arguments)], color=True)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture(scope="module", params=[".pt", ".onnx"])
def classifier(request, tmp_path_factory):
    return jitkit.new(LAYERS).save(tmp_path_factory.mktemp("inspect") / f"small{request.param}").path


def write_chain(path, nodes, batch="N"):
    """An ONNX file from (operator, name) pairs, each fed by the one before."""
    names = ["x", *(f"{name}_out" for _, name in nodes)]
    made = [helper.make_node(op, [a], [b], name) for (op, name), a, b in zip(nodes, names, names[1:], strict=False)]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 4])] for name in (names[0], names[-1])]
    model = helper.make_model(helper.make_graph(made, "g", *ports), opset_imports=[helper.make_opsetid("", 17)])
    model.ir_version, model.producer_name = 8, nodes[0][1]
    helper.set_model_props(model, {"author": nodes[0][1]})
    onnx.save(model, path)
    return path


def test_json_describes_the_model(classifier):
    report = inspect(classifier, "--json")
    assert report["format"] == {".pt": "torchscript", ".onnx": "onnx"}[classifier.suffix]
    assert (report["inputs"][0]["shape"][1:], report["outputs"][0]["shape"][1:]) == ([1, 6, 6], [3])
    assert {weight["name"]: (weight["shape"], weight["trainable"]) for weight in report["parameters"]} == {
        name: (list(parameter.shape), True) for name, parameter in jitkit.new(LAYERS).named_parameters()
    }
    assert report["head"] == {"parameters": ["dense1.weight", "dense1.bias"], "outputs": 3, "ends_in": ["softmax"]}
    weighted = [(layer["outputs"][0][1:], layer["parameters"]) for layer in report["layers"] if layer["parameters"]]
    assert weighted == [([2, 4, 4], 20), ([3], 99)]


def test_text_shows_the_head_and_the_count(classifier):
    text = inspect(classifier)
    assert "then softmax" in text and "119 values in 4 tensor(s); 119 train." in text


def test_code_is_python(classifier):
    text = inspect(classifier, "--code")
    compile(text, "code", "exec")
    assert "softmax" in text


def test_a_file_that_cannot_run_lists_all_that_is_missing(tmp_path):
    path = write_chain(tmp_path / "odd.onnx", [("Frobnicate", "a"), ("Relu", "b"), ("Twiddle", "c")])
    report = inspect(path, "--json")
    assert [layer["kind"] for layer in report["layers"]] == ["Frobnicate", "Relu", "Twiddle"]
    assert [finding["code"] for finding in report["findings"]] == ["cannot_run"]
    assert all(name in " ".join(report["missing"]) for name in ("Frobnicate", "Twiddle"))


def test_a_model_that_fails_on_its_input_is_still_described(classifier):
    report = inspect(classifier, "--input-shape", "1,1,2,2", "--json")
    assert "not_run" in [finding["code"] for finding in report["findings"]]
    assert len(report["parameters"]) == 4


@pytest.mark.parametrize("pattern", ["n{0}", "/block{1}/unit{0}/Tanh"], ids=["flat", "nested"])
def test_a_thousand_layers_fit_a_page(tmp_path, pattern):
    path = write_chain(tmp_path / "deep.onnx", [("Tanh", pattern.format(n, n // 100)) for n in range(1000)])
    assert len(inspect(path).splitlines()) < 60
    assert len(inspect(path, "--all").splitlines()) > 1000


@pytest.mark.parametrize("operator", ["Relu", "Odd"])
def test_names_do_not_reach_the_terminal_as_escape_codes(tmp_path, operator):
    path = write_chain(tmp_path / "loud.onnx", [(operator, "a\x1b]0;title\x07\x9b31m")])
    for flags in ([], ["--code"]) if operator == "Relu" else ([],):
        assert not set(inspect(path, *flags)) & set("\x1b\x07\x9b")


def test_intermediates_carry_gradients_in_either_format(classifier):
    network, model, x = jitkit.new(LAYERS), jitkit.load(classifier), torch.rand(3, 1, 6, 6)
    name = next(layer["name"] for layer in inspect(classifier, "--json")["layers"] if layer["parameters"])
    output, values = jitkit.intermediates(model, name, x)
    features = network.conv1(x)
    expected = nn.Sequential(*list(network)[1:])(features)
    torch.testing.assert_close((output, values[name]), (expected, features))
    torch.testing.assert_close(
        *map(torch.autograd.grad, (output[:, 0].sum(), expected[:, 0].sum()), (values[name], features))
    )


def test_an_unknown_name_suggests_the_closest(classifier):
    model, x = jitkit.load(classifier), torch.rand(1, 1, 6, 6)
    name = next(iter(jitkit.intermediates(model, None, x)[1]))
    with pytest.raises(jitkit.JitkitError, match=f"closest are .*'{name}'"):
        jitkit.intermediates(model, f"{name}x", x)


def test_a_value_survives_the_next_step_in_place_and_a_second_call_has_its_own_name():
    layer, x = nn.Linear(4, 4), torch.randn(8, 4)
    _, values = jitkit.intermediates(nn.Sequential(layer, nn.ReLU(inplace=True), layer), ["0", "0#2"], x)
    torch.testing.assert_close(values, {"0": layer(x), "0#2": layer(layer(x).relu())})


def test_a_frozen_file_names_its_steps(fixtures):
    path = fixtures / "torchscript" / "small_residual_frozen.pt"
    model, layers = jitkit.load(path), inspect(path, "--json")["layers"]
    x = torch.rand(2, *inspect(path, "--json")["inputs"][0]["shape"][1:])
    output, values = jitkit.intermediates(model, [layer["name"] for layer in layers], x)
    torch.testing.assert_close(output, model(x))
    assert "conv2d_1" in values


def test_intermediates_of_a_file_fixed_at_one_sample_take_a_batch(tmp_path):
    model, x = jitkit.load(write_chain(tmp_path / "one.onnx", [("Tanh", "a"), ("Relu", "b")], 1)), torch.randn(5, 4)
    torch.testing.assert_close(jitkit.intermediates(model, "a_out", x)[1]["a_out"], x.tanh())


def test_text_that_is_no_utf8_is_shown(tmp_path):
    path = write_chain(tmp_path / "latin.onnx", [("Relu", "first")])
    model = onnx.load(path)
    model.graph.node[0].name = "caf@"
    helper.set_model_props(model, {"caf@": "caf@"})
    path.write_bytes(model.SerializeToString().replace(b"caf@", "café".encode("latin-1")))
    assert inspect(path, "--json")["metadata"] == {"caf\ufffd": "caf\ufffd"}
