"""Windows neither renames, replaces nor removes a file that is open or mapped. Linux shows which those are."""

import os
import shutil
import tempfile
from pathlib import Path

import onnx
import pytest
import torch

import jitkit
from tests.support.samples import bars_file, onnx_file

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")


@pytest.fixture
def held(monkeypatch):
    """The files that were in use when they were moved, replaced or removed; and then "checked"."""
    found = set()

    def watched(function):
        def call(*paths, **options):
            used = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
            used |= set(map(os.path.realpath, Path("/proc/self/fd").iterdir()))
            places = [os.path.realpath(path) for path in paths]
            found.update(["checked"], (name for name in used if any(map(Path(name).is_relative_to, places))))
            return function(*paths, **options)

        return call

    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(shutil, "rmtree", watched(shutil.rmtree))
    return found


def wide_file(path):
    """Its side file is large enough for onnxruntime to map it."""
    text = "g (float[N, 64] x) => (float[N, 4] y) { a = MatMul(x, u) b = Add(a, c) y = MatMul(b, v) }"
    model = onnx.load(onnx_file(path, text, u=(64, 4096), c=(4096,), v=(4096, 4)))
    onnx.save(model, path, save_as_external_data=True, location="m.onnx.data")
    return path


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"dtype": "int8"}, {"dtype": "float16", "embed_preprocessing": True}])
def test_an_onnx_file_with_a_side_file_replaces_itself(tmp_path, held, options):
    path = wide_file(tmp_path / "m.onnx")
    data = {"data": bars_file(tmp_path / "d.npz"), "normalize": "unit"} if options else {}
    jitkit.evaluate(path, bars_file(tmp_path / "d.npz"), normalize="unit")
    jitkit.load(path).save(path, **options, **data)
    assert held == {"checked"}


def test_the_copy_that_onnxruntime_runs_of_a_loaded_model_is_removed_after_use(tmp_path, held, monkeypatch):
    model, data = jitkit.load(wide_file(tmp_path / "m.onnx")), bars_file(tmp_path / "d.npz")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert jitkit.evaluate(model, data, normalize="unit", runtime="onnxruntime").runtime == "onnxruntime"
    assert held == {"checked"} and not list(temporary.rglob("*.onnx*"))


@pytest.mark.parametrize("name", ["m.pt", "m.pt2", "m.py", "m.safetensors"])
def test_other_files_replace_themselves(tmp_path, held, name):
    model, path, x = jitkit.load(wide_file(tmp_path / "m.onnx")), tmp_path / name, torch.rand(2, 64)
    model.save(path, x)
    if path.suffix in (".pt", ".pt2"):
        model = jitkit.load(path)
    else:
        jitkit.load_weights(model, tmp_path / "m.safetensors")
    model.save(path, x)
    assert held == {"checked"}
