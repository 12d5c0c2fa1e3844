import csv
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import jitkit
from tests.support.samples import DEMO, DIGITS, bars, bars_file, mlp_file, run, run_json

QUICK = ("--epochs", 3, "--batch-size", 16, "--lr", 0.03)


@pytest.fixture
def job(tmp_path):
    return mlp_file(tmp_path / "m.onnx", ending="Softmax", batch=1), bars_file(tmp_path / "d.npz")


def test_help_answers_without_torch():
    script = (
        "import sys; from jitkit.cli import program\n"
        "for name in ['', *program.list_commands(None)]:\n"
        "    program([*name.split(), '--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert "Fine-tune MODEL on DATA" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_the_demo_starts_below_40_and_ends_above_75_percent(tmp_path):
    result = run_json("demo", "-o", tmp_path / "demo.pt")
    assert result["initial_accuracy"] < 0.4 and result["accuracy"] >= 0.75
    assert run_json("eval", tmp_path / "demo.pt", DEMO / "fashion.npz")["accuracy"] == result["accuracy"]


def test_train_reports_the_saved_file_and_eval_needs_no_flag(job, tmp_path):
    result = run_json(
        "train", *job, "-o", tmp_path / "t.onnx", "--epochs", 1, "--lr", 0.01, "--mean", 0.2, "--std", 0.1
    )
    session, (images, labels) = onnxruntime.InferenceSession(result["output"]), bars(40, seed=1)
    said = [session.run(None, {"x": ((x.reshape(1, 64) / 255 - 0.2) / 0.1).numpy()})[0].argmax() for x in images]
    assert result["accuracy"] == np.mean(np.array(said) == labels.numpy())
    assert result["best_epoch"] == 1 and {"epoch", "loss", "val_accuracy", "seconds"} <= result["epochs"][0].keys()
    measured = run_json("eval", tmp_path / "t.onnx", job[1])
    assert (measured["accuracy"], measured["loss"], measured["samples"]) == (result["accuracy"], result["loss"], 40)
    assert run_json("eval", tmp_path / "t.onnx", job[1], "--split", "train")["samples"] == 120


def test_train_prints_its_choices_and_holds_out_a_test_split(job, tmp_path):
    images, labels = bars(100)
    np.savez(tmp_path / "all.npz", images=images.numpy(), labels=labels.numpy())
    result = run("train", job[0], tmp_path / "all.npz", "-o", tmp_path / "t.onnx", "--epochs", 1)
    for line in (
        "Test split: 10 samples",
        "Normalisation:",
        "Learning rate:",
        "Schedule:",
        "w1",
        "Before training",
        "Epoch 1:",
    ):
        assert line in result.stderr
    assert "in onnxruntime on cpu" in result.stdout


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["-o", "absent/t.onnx"], 1, "does not exist"),
        (["-o", "d.npz"], 1, "Name another file"),
        (["--device", "cuda:99"], 1, "not available"),
        (["--freeze", "nothing"], 1, "matches nothing"),
        (["--input-shape", "1,3,9"], 1, "do not fit"),
        (["--report", "t.onnx"], 1, "Name another file"),
        (["--lr", "1e30", "--optimizer", "sgd", "--batch-size", "8"], 1, "Try a lower rate"),
        (["--epochs", "0"], 2, "--epochs must be"),
        (["--device", "tpu"], 2, "use auto"),
        (["--resume"], 2, "--checkpoint-dir"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_the_output_alone(job, tmp_path, monkeypatch, flags, status, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.onnx").write_text("precious")
    result = run("train", *job, "-o", "t.onnx", *flags)
    assert (result.exit_code, (tmp_path / "t.onnx").read_text()) == (status, "precious")
    assert cause in result.stderr and "Epoch" not in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_full_disk_keeps_the_old_file_and_the_trained_weights(tmp_path):
    import onnx

    # A long description makes the model too large for the limit, while its weights alone fit.
    model = onnx.load(mlp_file(tmp_path / "m.onnx"))
    model.doc_string = "x" * 100_000
    onnx.save(model, tmp_path / "m.onnx")
    before = (tmp_path / "m.onnx").read_bytes()
    script = (
        "import resource, sys; sys.dont_write_bytecode = True; from jitkit.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); main()"
    )
    train = ["train", "m.onnx", bars_file(tmp_path / "d.npz"), "-o", "m.onnx", *QUICK, "--normalize", "unit"]
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, train)], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1 and "File too large" in result.stderr
    assert (tmp_path / "m.onnx").read_bytes() == before
    rescued = jitkit.load(tmp_path / "m.onnx")
    jitkit.load_weights(rescued, tmp_path / re.search(r"kept in (\S+)\. ", result.stderr)[1])
    assert jitkit.evaluate(rescued, tmp_path / "d.npz", normalize="unit").accuracy == 1


def write_folder(folder, names, numbers):
    for i, (image, label) in enumerate(zip(*bars(80), strict=True)):
        if int(label) in numbers:
            (folder / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).resize((16, 16)).convert("RGB").save(folder / names[label] / f"{i}.png")
    return folder


def test_class_names_are_stored_and_matched_by_name(tmp_path):
    names, tuned = ["ant", "bee", "cat", "dog"], tmp_path / "t.onnx"
    folder = write_folder(tmp_path / "all", names, range(4))
    run_json("train", mlp_file(tmp_path / "m.onnx", 10), folder, "-o", tuned, "--new-head", "--stream", *QUICK)
    assert run_json("eval", tuned, write_folder(tmp_path / "two", names, (1, 3)))["accuracy"] == 1
    assert {item["name"] for item in run_json("predict", tuned, folder / "cat")["predictions"]} == {"cat"}
    strangers = write_folder(tmp_path / "other", ["ant", "elk"], (0, 1))
    assert re.search("does not know: elk.*--new-head", run_json("eval", tuned, strangers, status=1)["error"])


def test_names_stay_text_in_the_terminal_the_report_and_the_table(job, tmp_path):
    names = ["<script>alert(1)</script>", "=SUM(A1)", "\x1b[31mred", '"><img src=x>']
    data, tuned = bars_file(tmp_path / "named.npz", names=names), tmp_path / "t.onnx"
    run_json("train", job[0], data, "-o", tuned, "--epochs", 1, "--lr", 1e-5, "--report", tmp_path / "r.html")

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes).get("src", "data:")[:5]))

    tags = []
    Page().feed((tmp_path / "r.html").read_text())
    assert {("svg", "data:"), ("img", "data:"), ("table", "data:")} <= set(tags)
    assert all(tag != "script" and source == "data:" for tag, source in tags)
    shown = run("eval", tuned, data).stdout
    assert "\\x1b[31mred" in shown and "\x1b" not in shown
    run_json("predict", tuned, data, "--top-k", 4, "--csv", tmp_path / "p.csv")
    cells = [cell for row in csv.reader((tmp_path / "p.csv").read_text().splitlines()) for cell in row]
    assert "'=SUM(A1)" in cells and not any(cell.startswith("=") for cell in cells)


def test_tensorboard_gets_each_epoch(job, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = run_json("train", *job, "-o", tmp_path / "t.onnx", *QUICK, "--tensorboard", tmp_path / "log")
    logged = events.EventAccumulator(str(tmp_path / "log")).Reload().Scalars("loss")
    assert [point.value for point in logged] == pytest.approx([epoch["loss"] for epoch in result["epochs"]])


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_train_saves_in_the_format_of_the_suffix(tmp_path, suffix):
    data, tuned = bars_file(tmp_path / "d.npz", 48, side=28), tmp_path / f"t{suffix}"
    result = run_json("train", DIGITS, data, "-o", tuned, *QUICK, "--new-head", "--normalize", "signed")
    assert jitkit.load(tuned)(torch.rand(5, 1, 28, 28)).shape == (5, 4)
    assert run_json("eval", tuned, data)["loss"] == pytest.approx(result["loss"])
