"""The program in real processes, with pipes, disks and locales that let it down."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

import jitkit
from jitkit.core.state import metadata_of
from tests.support.samples import DIGITS, bars, bars_file, bars_split, mlp_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and resource limits")


def program(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "jitkit", *map(str, arguments)], **options)


def test_a_run_outlives_a_dead_reader_and_a_full_disk_under_its_log(tmp_path):
    reader, pipe = os.pipe()
    os.close(reader)
    paths = mlp_file(tmp_path / "m.onnx"), bars_file(tmp_path / "d.npz"), "-o", tmp_path / "t.onnx"
    with open("/dev/full", "w") as full:
        done = program("train", *paths, "--report", tmp_path / "r.html", stdout=full, stderr=pipe)
    os.close(pipe)
    assert done.returncode == 0 and (tmp_path / "r.html").exists()
    assert jitkit.evaluate(tmp_path / "t.onnx", tmp_path / "d.npz").accuracy > 0.9


@pytest.mark.parametrize("target", ["t.onnx", "t.pt"])
def test_the_process_of_a_run_ends_with_the_runs_own_words(tmp_path, target):
    model = DIGITS if target == "t.pt" else mlp_file(tmp_path / "m.onnx")
    paths = model, bars_file(tmp_path / "d.npz"), "-o", tmp_path / target
    done = program("train", *paths, "--normalize", "unit", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.stdout.splitlines()[-1].startswith(f"To use {target}")


def test_a_run_outlives_checkpoints_that_do_not_fit(tmp_path):
    import resource

    model, limits = jitkit.load(mlp_file(tmp_path / "m.onnx")), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="Cannot write.*The run goes on"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
        try:
            history = jitkit.fit(model, bars_split(), checkpoint_dir=tmp_path / "state")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(history.epochs) == 5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_class_names_match_under_a_c_locale_and_are_escaped_where_they_cannot_be_shown(tmp_path):
    for number, (image, label) in enumerate(zip(*bars(20, 2), strict=True)):
        (folder := tmp_path / "data" / ("猫", "café")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(folder / f"{number}.png")
    model = jitkit.load(mlp_file(tmp_path / "m.onnx", 2))
    jitkit.fit(model, tmp_path / "data", epochs=1)
    model.save(tmp_path / "m.onnx")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "cp1252"}
    done = program(
        "eval", tmp_path / "m.onnx", tmp_path / "data", "--json", env=os.environ | plain, capture_output=True
    )
    assert tuple(each["name"] for each in json.loads(done.stdout)["classes"]) == metadata_of(model).classes
    assert b"\\u732b" in done.stderr and "café".encode("cp1252") in done.stderr
