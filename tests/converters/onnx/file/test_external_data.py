import os
import shutil
import signal
import subprocess
import sys

import onnx
import pytest
import torch

import jitkit
from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.description import describe
from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.writeback.publishing import publish
from tests.support.onnx_samples import assert_equals_onnxruntime, take_step, write_model, written

LINEAR = "g (float[n,64] x) => (float[n,64] y) { h = MatMul(x, w) y = Div(h, scale) }"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    return write_model(tmp_path / "models", LINEAR, {"w": (64, 64), "scale": (64,)}, side_file="weights.bin")


def listing(folder):
    return {item.name: item.stat().st_size for item in folder.iterdir()}


def staged_with(value, path):
    loaded = read(path)
    loaded.module.w.data.fill_(value)
    return written(loaded, path.parent.parent)


def weight_in(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]).mean()


def test_saving_onto_its_own_path_keeps_the_side_files_name_and_size(path):
    model, x, before = jitkit.load(path), torch.randn(2, 64), listing(path.parent)
    for _ in range(3):
        take_step(model, x)
        model.save(path)
        assert_equals_onnxruntime(model, path, x, tolerance=1e-4)
        assert listing(path.parent).keys() == before.keys()
        assert listing(path.parent)["weights.bin"] == before["weights.bin"]


def test_saving_needs_the_original_no_more(path, tmp_path):
    loaded = read(path)
    shutil.rmtree(path.parent)
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), torch.randn(2, 64), tolerance=1e-4)


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
def test_a_side_file_that_another_model_uses_is_never_overwritten(path, keep):
    target, backup = path.with_name("tuned.onnx"), path.with_name("backup.onnx")
    publish(staged_with(1, path), target)
    keep(target, backup)
    publish(staged_with(2, path), target)
    assert (weight_in(backup), weight_in(target)) == (1, 2)


KILLED = """
import os, signal, sys
from pathlib import Path
from jitkit_converters.onnx.writeback.publishing import publish

def die_at(step, replace=os.replace):
    def counted(*paths):
        nonlocal step
        if (step := step - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)
    os.replace = counted

for step, folder in enumerate(map(Path, sys.argv[1:])):
    if not (child := os.fork()):
        die_at(step)
        publish(folder / "staging1/model.onnx", folder / "models/model.onnx")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_before_any_rename_leaves_a_whole_model(tmp_path):
    paths = []
    for step in range(5):
        (tmp_path / f"{step}/models").mkdir(parents=True)
        # The new side file is laid out differently, so the old model with it would be no model at all.
        paths.append(
            write_model(tmp_path / f"{step}/models", LINEAR, {"w": (64, 64), "scale": (1,)}, side_file="w.bin")
        )
        staged_with(7, paths[-1])
    old = weight_in(paths[0])
    command = [sys.executable, "-c", KILLED, *(path.parent.parent for path in paths)]
    statuses = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert statuses == [str(-signal.SIGKILL)] * 4 + ["0"]
    assert [weight_in(path) for path in paths] == [old, old, 7, 7, 7]
    for path in paths:
        publish(staged_with(8, path), path)
        assert weight_in(path) == 8 and listing(path.parent).keys() == {"model.onnx", "w.bin"}


def test_a_full_disk_leaves_the_old_files_whole(path):
    resource = pytest.importorskip("resource")
    model, before = jitkit.load(path), {item.name: item.read_bytes() for item in path.parent.iterdir()}
    staged, limits = staged_with(1, path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(JitkitError, match="Cannot write"):
            model.save(path)
        with pytest.raises(OSError, match="too large"):
            publish(staged, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {item.name: item.read_bytes() for item in path.parent.iterdir()} == before


def test_a_hugging_face_cache_is_read_and_its_blobs_are_left_alone(path, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, item in enumerate(path.parent.iterdir()):
        shutil.copy(item, blobs / str(number))
        (snapshot / item.name).symlink_to(f"../../blobs/{number}")
    before = {item.name: item.read_bytes() for item in blobs.iterdir()}
    assert_equals_onnxruntime(read(snapshot / path.name).module, path, torch.randn(2, 64), tolerance=1e-4)
    publish(staged_with(3, path), snapshot / path.name)
    assert weight_in(snapshot / path.name) == 3
    assert {item.name: item.read_bytes() for item in blobs.iterdir()} == before


def point_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", ["../outside.bin", "..\\outside.bin", "a/../../outside.bin", "absolute", "link"])
def test_a_side_file_outside_the_folder_is_refused(path, tmp_path, location):
    outside = shutil.copy(path.with_name("weights.bin"), tmp_path / "outside.bin")
    path.with_name("link").symlink_to(outside)
    point_at(path, location=str(outside) if location == "absolute" else location)
    with pytest.raises(JitkitError, match="outside the model's folder"):
        read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "'weights.bin', which is missing"),
        (b"\0" * 99, "cut short"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_a_missing_or_short_side_file_is_named(path, content, message):
    side = path.with_name("weights.bin")
    side.unlink() if content is None else side.write_bytes(content)
    with pytest.raises(JitkitError, match=message):
        read(path)
    assert describe(path).extra_files == ("weights.bin",)


@pytest.mark.parametrize("entries", [{"offset": "-4"}, {"length": "12"}, {"offset": "9" * 30}, {"offset": "x"}])
def test_a_wrong_offset_or_length_is_refused(path, entries):
    point_at(path, **entries)
    with pytest.raises(JitkitError, match=r"claims|cut short"):
        read(path)


def test_a_small_side_file_cannot_be_read_into_a_large_model(tmp_path):
    tensors = {"w": (64, 64), **{f"copy{index}": (64, 64) for index in range(70)}}
    path = write_model(tmp_path, LINEAR, tensors, side_file="side")
    point_at(path, offset="0")
    os.truncate(tmp_path / "side", 4 * 64 * 64)
    with pytest.raises(JitkitError, match="more than 64 times"):
        read(path)


def test_a_model_that_outgrows_protobuf_gets_a_side_file(tmp_path, monkeypatch):
    loaded = read(write_model(tmp_path, LINEAR, {"w": (64, 64), "scale": (64,)}))
    monkeypatch.setattr("jitkit_converters.onnx.writeback.source_file._INLINE_LIMIT", 4096)
    saved = written(loaded, tmp_path)
    assert describe(saved).extra_files == ("model.onnx.data",)
    assert_equals_onnxruntime(loaded.module, saved, torch.randn(2, 64), tolerance=1e-4)
