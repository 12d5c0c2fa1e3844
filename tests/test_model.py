import copy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import jitkit
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import metadata_of
from jitkit.modalities.image.normalization import PRESETS
from jitkit.saving import same_format as saving
from tests.support.samples import DIGITS, digits_twin, mlp_file, onnx_file


def test_a_loaded_model_is_the_module_that_was_traced():
    model, twin, x = jitkit.load(DIGITS), digits_twin(), torch.rand(5, 1, 28, 28)
    assert isinstance(model, jitkit.Model) and not model.training
    for training in (False, True):
        results = []
        for module in (model, twin):
            torch.manual_seed(1)
            results.append(module.train(training)(x))
        torch.testing.assert_close(*results)


def test_a_copy_trains_and_saves_apart(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "a.onnx", batch=1))
    other = copy.deepcopy(model)
    other.b2.data += 1
    other.save(tmp_path / "b.onnx")
    x = torch.rand(3, 64)
    torch.testing.assert_close(jitkit.load(tmp_path / "b.onnx")(x), model(x) + 1)


def test_weights_that_are_not_finite_are_a_finding(tmp_path):
    weight = np.array([[1, np.nan]], np.float32)
    path = onnx_file(tmp_path / "m.onnx", "g (float[N, 1] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=weight)
    assert [finding.code for finding in jitkit.load(path).findings] == ["weights_not_finite"]


def test_a_missing_device_is_refused():
    with pytest.raises(jitkit.JitkitError, match="cuda:99 is not available"):
        jitkit.load(DIGITS, "cuda:99")


@pytest.mark.parametrize("name", ["record-1.onnx", "record-1.pt"])
def test_a_stored_record_of_version_1_opens_whole(fixtures, name):
    record = metadata_of(jitkit.load(fixtures / "stored" / name))
    assert record == ModelMetadata(vars(PRESETS["mnist"]), (64,), ("a", "b", "c", "d"), "cross-entropy")


@pytest.mark.parametrize("name", ["record-2.onnx", "record-2.pt"])
def test_a_stored_record_of_version_2_opens_whole(fixtures, name):
    record = metadata_of(jitkit.load(fixtures / "stored" / name))
    assert record == ModelMetadata(
        vars(PRESETS["mnist"]), (64,), ("a", "b", "c", "d"), "cross-entropy", None, "image", {"invert": True}
    )


@pytest.mark.parametrize("text", ['{"version": 99}', "{", "[]", '{"version": 1, "classes": [1]}'])
def test_an_unreadable_record_is_a_finding_and_survives_saving(tmp_path, text):
    proto = onnx.load(mlp_file(tmp_path / "m.onnx"))
    onnx.helper.set_model_props(proto, {"jitkit": text})
    onnx.save(proto, tmp_path / "m.onnx")
    model = jitkit.load(tmp_path / "m.onnx")
    assert [finding.code for finding in model.findings] == ["record_unreadable"]
    model.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").metadata_props[0].value == text


def test_a_failed_check_leaves_the_old_file(tmp_path):
    target = shutil.copy(DIGITS, tmp_path / "m.pt")
    model = jitkit.load(target)
    model.fc.register_forward_hook(lambda module, inputs, output: output + 1)
    with pytest.raises(jitkit.JitkitError, match="outputs differ"):
        model.save(target)
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]
    assert target.read_bytes() == DIGITS.read_bytes()


def test_saving_names_the_runtime_that_checked(tmp_path):
    assert jitkit.load(DIGITS).save(tmp_path / "m.pt").runtime == "jitkit"
    assert jitkit.load(mlp_file(tmp_path / "m.onnx")).save(tmp_path / "m.onnx").runtime == "onnxruntime"


def test_saving_says_so_where_no_input_can_be_made_up(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "working_inputs", lambda model: None)
    saved = jitkit.load(DIGITS).save(tmp_path / "m.pt")
    assert saved.runtime is None and saved.findings[-1].code == "unverified"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent/m.pt", "does not exist"), (".", "is a folder"), ("m.tflite", "no format"), ("m.ptl", "mobile")],
)
def test_a_target_that_cannot_be_written_is_refused(tmp_path, name, cause):
    with pytest.raises(jitkit.JitkitError, match=cause):
        jitkit.load(DIGITS).save(tmp_path / name)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_during_a_write_leaves_the_old_file(tmp_path):
    target = shutil.copy(DIGITS, tmp_path / "m.pt")
    script = (
        "import os, sys, jitkit\n"
        "model = jitkit.load(sys.argv[1]); model.fc.bias.data += 1\n"
        "os.fsync = lambda handle: os.kill(os.getpid(), 9)\n"
        "model.save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, target]).returncode == -9
    assert target.read_bytes() == DIGITS.read_bytes()


@pytest.mark.reference
def test_a_saved_file_runs_in_torch_jit(tmp_path):
    model, x = jitkit.load(DIGITS), torch.rand(4, 1, 28, 28)
    model.fc.weight.data *= 2
    model.save(tmp_path / "m.pt")
    torch.testing.assert_close(torch.jit.load(tmp_path / "m.pt")(x), model(x))


def test_safetensors_whose_header_length_starts_like_a_pickle_are_still_weights(tmp_path):
    (tmp_path / "w").write_bytes((128).to_bytes(8, "little") + b'{"__metadata__":{}}'.ljust(128))
    with pytest.raises(jitkit.JitkitError, match="safetensors"):
        jitkit.load(tmp_path / "w")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_in_another_precision_is_still_checked_on_saving(tmp_path, dtype):
    for path in (DIGITS, mlp_file(tmp_path / "m.onnx")):
        assert jitkit.load(path).to(dtype).save(tmp_path / f"t{path.suffix}").max_abs_diff < 1e-4
    example = torch.rand(2, 1, 28, 28, dtype=dtype)
    assert jitkit.load(DIGITS).to(dtype).save(tmp_path / "t.pt", example).max_abs_diff < 1e-4
