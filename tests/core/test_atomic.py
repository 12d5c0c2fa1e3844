import os
import runpy
import signal
import stat
import sys

import onnx
import pytest
import torch
from torch import nn

import jitkit
from jitkit.core.atomic import scratch_folder
from tests.support.samples import bars_file, mlp_file, run_json

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and signals")


def with_side_file(path):
    onnx.save(onnx.load(mlp_file(path)), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_a_replaced_model_and_its_side_file_keep_their_permissions(tmp_path):
    path = with_side_file(tmp_path / "m.onnx")
    path.chmod(0o640)
    (tmp_path / "w.bin").chmod(0o600)
    jitkit.load(path).save(path)
    assert {f.name: stat.S_IMODE(f.stat().st_mode) for f in tmp_path.iterdir()} == {"m.onnx": 0o640, "w.bin": 0o600}


@pytest.mark.parametrize("victim", ["w.bin", "data/d.npz", "tokenizer.json"])
@pytest.mark.parametrize("flag", ["-o", "--report"])
def test_an_output_that_is_an_input_is_refused(tmp_path, victim, flag):
    (tmp_path / "data").mkdir()
    (tmp_path / "tokenizer.json").write_text("{}")
    model, _ = with_side_file(tmp_path / "m.onnx"), bars_file(tmp_path / "data" / "d.npz")
    before = (tmp_path / victim).read_bytes()
    result = run_json("train", model, tmp_path / "data", "-o", tmp_path / "t.onnx", flag, tmp_path / victim, status=1)
    assert "Name another file" in result["error"] and (tmp_path / victim).read_bytes() == before


def test_a_save_clears_what_the_dead_left_and_spares_the_living(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    if not (child := os.fork()):
        with scratch_folder(tmp_path) as folder:
            (folder / "half.onnx").write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(list(tmp_path.glob(".jitkit-*/*/half.onnx"))) == 1
    with scratch_folder(tmp_path) as living:
        model.save(tmp_path / "t.onnx")
        assert list(tmp_path.glob(".jitkit-*")) == [living.parent]


def test_source_and_its_weights_belong_together_after_every_rename(tmp_path, monkeypatch):
    old, new, x = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(1, 2)
    target, rename, seen = tmp_path / "m.py", os.replace, []
    jitkit.save(old, target, x)

    def checked(source, destination):
        rename(source, destination)
        answer = runpy.run_path(str(target))["load"]()(x)
        seen.append([torch.allclose(answer, model(x)) for model in (old, new)].index(True))

    monkeypatch.setattr(os, "replace", checked)
    jitkit.save(new, target, x)
    assert seen == [0, 1, 1, 1] and sorted(f.name for f in tmp_path.iterdir()) == ["m.py", "m.safetensors"]
