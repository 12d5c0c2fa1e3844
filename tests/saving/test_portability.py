"""Spellings that other runtimes need. tools/benchmarks/foreign_runtimes.py runs the files in those."""

import re
import zipfile

import onnx
import torch
from torch import nn

import jitkit


class Squeezing(nn.Module):
    def forward(self, x):
        return x.squeeze((1, -1, 2)) + x.squeeze(1).squeeze(-1)


def test_gelu_is_spelled_as_the_legacy_exporter_does(tmp_path):
    module = nn.Sequential(nn.GELU(), nn.GELU("tanh"))
    assert jitkit.save(module, tmp_path / "m.onnx", 3 * torch.randn(2, 9)).max_abs_diff < 1e-5
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [node.op_type for node in graph.node[:5]] == ["Div", "Erf", "Add", "Mul", "Mul"]
    assert graph.node[3].input == [graph.input[0].name, graph.node[2].output[0]]


def test_squeeze_takes_no_list(tmp_path):
    jitkit.save(Squeezing(), tmp_path / "m.pt", x := torch.randn(2, 1, 3, 1))
    code = zipfile.ZipFile(tmp_path / "m.pt").read("archive/code/__torch__.py").decode()
    assert "squeeze" in code and not re.search(r"squeeze.*\[", code)
    torch.testing.assert_close(jitkit.load(tmp_path / "m.pt")(x), Squeezing()(x))


class Gated(nn.Module):
    def forward(self, x):
        x = x.permute(0, 3, 1, 2)
        gate = nn.functional.hardsigmoid(nn.functional.adaptive_avg_pool2d(x, 1))
        return (gate * x).flatten(1) + torch.ones(1, 1).expand(x.shape[0], -1)


def test_pooling_gates_and_shapes_are_spelled_as_opencv_needs(tmp_path):
    jitkit.save(Gated(), tmp_path / "m.onnx", torch.randn(2, 4, 5, 3))
    nodes = {node.op_type: [each.name for each in node.attribute] for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert (nodes["HardSigmoid"], nodes["Shape"]) == (["alpha"], []) and not {"Range", "Gather"} & nodes.keys()
