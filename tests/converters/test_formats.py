import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import jitkit
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import Format, Loaded, Signature, ValueSpec
from tests.support.samples import DIGITS


class Matrix(Format):
    """A dense layer without bias, as text. It is its own source file, since it holds nothing but weights."""

    name = format = "matrix"
    runtime, suffixes, magic = "jitkit", (".matrix",), (b"MATRIX",)

    def read(self, path):
        weight = torch.tensor(json.loads(path.read_text().removeprefix("MATRIX")))
        module = nn.Linear(*reversed(weight.shape), bias=False).eval()
        module.weight.data = weight
        return Loaded(module, Signature((ValueSpec("x", torch.float32, ("batch", weight.shape[1])),), ()), self)

    def write(self, module, path, metadata):
        path.write_text(f"MATRIX{module.weight.tolist()}")
        return []

    def export(self, capture, path, options):
        return self.write(capture.module, path, options.metadata)


def test_a_format_is_added_by_one_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "matrix", Matrix())
    layer, x = nn.Linear(3, 2, bias=False), torch.rand(5, 3)
    assert jitkit.save(layer, tmp_path / "a.matrix", x).format == "matrix"
    model = jitkit.load((tmp_path / "a.matrix").rename(tmp_path / "unnamed"))
    model.weight.data *= 2
    torch.testing.assert_close(jitkit.load(model.save(tmp_path / "b.matrix").path)(x), 2 * layer(x))


def test_a_torchscript_file_is_loaded_and_saved_without_onnx_or_the_exporter(tmp_path):
    script = (
        "import sys, jitkit; jitkit.load(sys.argv[1]).save(sys.argv[2])\n"
        "print(*{'onnx', 'onnxruntime', 'jitkit_converters.export.program'} & sys.modules.keys())"
    )
    assert not subprocess.check_output([sys.executable, "-c", script, DIGITS, tmp_path / "m.pt"]).strip()


def test_an_exported_program_is_described(tmp_path):
    program = torch.export.export(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), (torch.rand(4, 3),))
    torch.export.save(program, tmp_path / "m.pt2", extra_files={"notes.txt": "x"})
    described = FORMATS["pt2"].describe(tmp_path / "m.pt2")
    assert described.operators == {"aten.linear.default": 1, "aten.relu.default": 1}
    assert [(each.name, each.shape) for each in described.tensors] == [("0.weight", (2, 3)), ("0.bias", (2,))]
    assert (described.signature.inputs[0].shape, described.extra_files) == ((4, 3), ("notes.txt",))
    assert torch.__version__ in described.producer


@pytest.mark.parametrize(("name", "runnable"), [("m.pt", True), ("m.py", False), ("m.safetensors", False)])
def test_only_a_file_that_loads_is_runnable(tmp_path, name, runnable):
    assert jitkit.save(nn.Linear(3, 2), tmp_path / name, torch.rand(2, 3)).runnable is runnable
