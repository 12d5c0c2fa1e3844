"""Names from a model stay text in generated Python and TorchScript."""

import ast

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper, save
from torch import nn

import jitkit
from jitkit_converters.export.names import identifiers
from jitkit_converters.source.spelling import literal
from jitkit_converters.torchscript.export.syntax import quoted
from tests.support.conversions import Function, assert_same, opened

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)
NAMES = ['a")(exit(7)) #', "b'\nraise SystemExit\n#", "c\\", "class", "ﬁ", "{0}\x011,0\x02"]
HARMLESS = ["two words", "größe", "exit(7)", "onnx::Conv_1", "7"]


@pytest.mark.parametrize(
    ("suffix", "names"), [(".pt", NAMES), (".py", NAMES), (".pt2", NAMES), (".pt", HARMLESS), (".py", HARMLESS)]
)
def test_odd_names_of_modules_parameters_and_outputs_stay_text(tmp_path, suffix, names):
    def run(self, x):
        return {name: getattr(self, name)(x) * getattr(self, name + "w") for name in names}

    members = {name: nn.Linear(2, 2) for name in names} | {name + "w": nn.Parameter(torch.randn(2)) for name in names}
    module, x = type("raise SystemExit#", (Function,), {})(run, **members), torch.randn(7, 2)
    saved = jitkit.save(module, tmp_path / f"model{suffix}", x)
    converted = opened(tmp_path / f"model{suffix}")
    assert [finding.code for finding in saved.findings] == (["renamed"] if names is NAMES else [])
    assert (set(converted.state_dict()) == set(module.state_dict())) == (names is HARMLESS)
    assert list(converted(x)) == names
    assert_same(converted(x), module(x))


@pytest.mark.parametrize("suffix", [".pt", ".py", ".pt2"])
def test_odd_names_in_an_onnx_file_stay_text(tmp_path, suffix):
    names = [*NAMES, "a.b", "a", "training", "x..y", "onnx::MatMul_1"]
    weights = [torch.randn(2, 2) for _ in names]
    steps = ["):\n import os #", *(f"{name}/out" for name in names)]
    nodes = [helper.make_node("MatMul", [steps[i], name], [steps[i + 1]]) for i, name in enumerate(names)]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n;\n", 2])] for name in (steps[0], steps[-1])]
    stored = [numpy_helper.from_array(weight.numpy(), name) for weight, name in zip(weights, names, strict=True)]
    graph = helper.make_graph(nodes, "graph", *ends, stored)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "odd.onnx")
    jitkit.load(tmp_path / "odd.onnx").save(tmp_path / f"model{suffix}")
    converted, x = opened(tmp_path / f"model{suffix}"), torch.randn(7, 2)
    assert len(list(converted.parameters())) == len(names)
    torch.testing.assert_close(converted(x), torch.linalg.multi_dot([x, *weights]), rtol=1e-3, atol=1e-3)


@SEEDED
@given(st.text())
def test_any_text_is_one_string_literal(text):
    assert ast.literal_eval(literal(text)) == text
    assert ast.literal_eval(quoted(text)) == text
    assert "\n" not in literal(text) + quoted(text)


@SEEDED
@given(st.lists(st.text() | st.sampled_from(["self", "torch", "x", "x_2", "lambda", "1"]), max_size=6))
def test_any_names_give_distinct_parameters(names):
    function = ast.parse(f"def forward(self, {', '.join(identifiers(names))}): pass").body[0]
    parameters = [argument.arg for argument in function.args.args]
    assert len(set(parameters)) == len(names) + 1 and "torch" not in parameters
