import gzip
import io
import pickle
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import save as safetensors_bytes

import jitkit
from tests.support.samples import DIGITS, mlp_file, run, run_json


def torch_saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return buffer.getvalue()


LAYER = torch.nn.Linear(2, 2)
BROKEN = {
    "is empty": b"",
    "truncated": DIGITS.read_bytes()[:50_000],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n<!DOCTYPE html><html></html>",
    "text file": b"404: Not Found",
    "nothing but zeros": bytes(4096),
    "weights but no model .*state_dict": torch_saved(LAYER.state_dict()),
    "weights but no model": torch_saved(LAYER.state_dict(), _use_new_zipfile_serialization=False),
    "weights but no model .*safetensors": safetensors_bytes({"w": torch.ones(2)}),
    "pickled nn.Module": torch_saved(LAYER),
    "Python pickle": pickle.dumps({"a": 1}),
    "Keras .HDF5": b"\x89HDF\r\n\x1a\n" + bytes(64),
    "Keras model": zipped("config.json", "model.weights.h5"),
    "TFLite": b"\x1c\0\0\0TFL3" + bytes(64),
    "GGUF": b"GGUF\3\0\0\0" + bytes(64),
    "ORT format": b"\x14\0\0\0ORTM" + bytes(64),
    "gzip": gzip.compress(b"model"),
    "zip archive but no model": zipped("notes.txt"),
    "not a model file": b"\xfe\x01\x02\x03" * 9,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_file_that_is_no_model_is_explained(tmp_path, cause):
    (tmp_path / "model.pt").write_bytes(BROKEN[cause])
    with pytest.raises(jitkit.JitkitError, match=f"model.pt .*{cause}"):
        jitkit.load(tmp_path / "model.pt")


def test_a_missing_file_and_a_folder_are_explained(tmp_path):
    with pytest.raises(jitkit.JitkitError, match="does not exist"):
        jitkit.load(tmp_path / "absent.onnx")
    mlp_file(tmp_path / "inside.onnx")
    with pytest.raises(jitkit.JitkitError, match=r"is a folder.*inside\.onnx"):
        jitkit.load(tmp_path)


def test_the_content_tells_the_format_whatever_the_suffix(tmp_path):
    shutil.copy(DIGITS, tmp_path / "модель 1.onnx")
    assert "fc.weight" in jitkit.load(tmp_path / "модель 1.onnx").state_dict()
    assert "w1" in jitkit.load(mlp_file(tmp_path / "a.onnx").rename(tmp_path / "a.pt")).state_dict()


def test_a_refusal_has_status_1_and_a_traceback_only_on_request(tmp_path):
    (tmp_path / "model.pt").touch()
    command = ("eval", tmp_path / "model.pt", tmp_path)
    assert "is empty" in run_json(*command, status=1)["error"]
    assert "Traceback" not in run(*command).stderr
    assert "Traceback" in run(*command, "--debug").stderr
    assert "Traceback" in run("--debug", *command).stderr
