import copy
import pickle
import zipfile

import onnx
import pytest
import torch

import jitkit
from tests.support.samples import DIGITS, mlp_file


def stored(path):
    if path.suffix == ".onnx":
        return {entry.key: entry.value.encode() for entry in onnx.load(path).metadata_props if entry.key != "jitkit"}
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if "/extra/" in name and not name.endswith("jitkit.json")]
        return {name.partition("/extra/")[2]: archive.read(name) for name in names}


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".pt2"])
def test_extra_files_are_converted_edited_and_removed(tmp_path, suffix):
    model, path = jitkit.load(mlp_file(tmp_path / "source.onnx")), tmp_path / f"m{suffix}"
    model.extra_files = {"labels.txt": "süß", "note": b"old", "gone": "x"}
    model.save(path)
    again = jitkit.load(path)
    assert again.extra_files == {"labels.txt": "süß", "note": "old", "gone": "x"}
    edited = copy.deepcopy(again)
    edited.extra_files["note"] = "new"
    del edited.extra_files["gone"]
    pickle.loads(pickle.dumps(edited)).save(path)
    assert stored(path) == {"labels.txt": "süß".encode(), "note": b"new"} and "gone" in again.extra_files
    if suffix == ".pt2":
        torch.export.load(path, extra_files=(files := {"note": ""}))
        assert files["note"] == "new"


def test_what_a_format_cannot_hold_is_reported(tmp_path):
    model = jitkit.load(DIGITS)
    model.extra_files |= {"blob": b"\xff\x00", "../outside": "x"}
    [finding] = model.save(tmp_path / "m.pt").findings
    assert "'../outside'" in finding.message and jitkit.load(tmp_path / "m.pt").extra_files == {"blob": b"\xff\x00"}
    assert [finding.code for finding in model.save(tmp_path / "m.safetensors").findings] == ["extra_files_dropped"]
    for name, content, message in (("jitkit.json", "{}", "own record"), ("count", 3, "text or bytes")):
        model.extra_files = {name: content}
        with pytest.raises(jitkit.JitkitError, match=message):
            model.save(tmp_path / "m.pt")
