"""Checkpoints, and runs in more than one process. The runs are real processes, stopped by real signals."""

import json
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import jitkit
from jitkit.training.checkpoint import FILE_NAME, read_checkpoint
from tests.support.samples import (
    DIGITS,
    STORED_SETTINGS,
    bars,
    bars_file,
    bars_split,
    changed,
    mlp_file,
    run_json,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model starts near chance")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# The command line, but saving at every step, and sending itself a signal at one of them.
STOPPING = """
import os, sys
from jitkit.cli import main
from jitkit.training import loop
number, at, rank = map(int, sys.argv[1:4])
del sys.argv[1:4]
loop._CHECKPOINT_SECONDS, factor = (0 if number == 9 else 60), loop.rate_factor
def rate_factor(recipe, step, steps):
    if step == at and int(os.environ.get("RANK", 0)) == rank:
        os.kill(os.getpid(), number)
    return factor(recipe, step, steps)
loop.rate_factor = rate_factor
main()
"""


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)], capture_output=True, text=True, timeout=600
    )


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@posix
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, stop, status):
    data = bars_file(tmp_path / "d.npz", side=28)
    train = [
        "train",
        DIGITS,
        data,
        "--epochs",
        3,
        "--batch-size",
        16,
        "--augment",
        "shift",
        "--new-head",
        "--device",
        "cpu",
    ]
    whole = run_json(*train, "-o", tmp_path / "whole.pt")
    train += ["-o", tmp_path / "resumed.pt", "--checkpoint-dir", tmp_path / "state"]
    assert subprocess.run([sys.executable, "-c", STOPPING, *map(str, [int(stop), 10, 0, *train])]).returncode == status
    assert read_checkpoint(tmp_path / "state").position.step in (3, 4) and not (tmp_path / "resumed.pt").exists()
    assert "unfinished run" in run_json(*train, status=1)["error"]
    resumed = run_json(*train, "--resume")
    assert not changed(jitkit.load(tmp_path / "resumed.pt"), weights_of(jitkit.load(tmp_path / "whole.pt")))
    assert [epoch["loss"] for epoch in resumed["epochs"]] == [epoch["loss"] for epoch in whole["epochs"]]


class StopAt(jitkit.Progress):
    def __init__(self, number=signal.SIGINT):
        self.number = number

    def step(self, epoch, done, total):
        if (epoch, done) == (2, 1):
            signal.raise_signal(self.number)


@posix
def test_a_closed_terminal_saves_the_run_unless_it_is_under_nohup(tmp_path):
    def fit():
        model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
        return jitkit.fit(model, bars_split(), checkpoint_dir=tmp_path, resume=True, progress=StopAt(signal.SIGHUP))

    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt, match="--resume"):
            fit()
        assert len(read_checkpoint(tmp_path).position.epochs) == 1
        (tmp_path / FILE_NAME).unlink()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert len(fit().epochs) == 5
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_checkpoint_folder_has_one_owner(tmp_path):
    def fit(**settings):
        jitkit.fit(jitkit.load(mlp_file(tmp_path / "m.onnx")), bars_split(), checkpoint_dir=tmp_path, **settings)

    with pytest.raises(jitkit.JitkitError, match="Another run is using"):
        fit(callback=lambda epoch: fit(resume=True))
    fit(resume=True)


@pytest.mark.parametrize("flags", [[], ["--new-head"], ["--lora", 2, "--lr", 0.01]])
def test_a_requeued_run_whose_output_replaced_its_input_succeeds(tmp_path, flags):
    model, data = mlp_file(tmp_path / "m.onnx", 6), bars_file(tmp_path / "d.npz")
    train = ["train", model, data, "-o", model, "--checkpoint-dir", tmp_path / "state", "--resume", *flags]
    first, saved = run_json(*train), model.read_bytes()
    again = run_json(*train)
    assert model.read_bytes() == saved
    assert all(again[key] == first[key] for key in ("metrics", "initial_metrics", "best_epoch", "epochs", "lr"))
    assert "--epochs was 5" in run_json(*train, "--epochs", 6, status=1)["error"]
    mlp_file(model, 7)
    assert "another run" in run_json(*train, status=1)["error"]


@pytest.mark.parametrize("settings", [{"lora": 2}, {"head_only": True}, {"optimizer": "sgd", "accumulate": 2}, None])
def test_every_kind_of_run_resumes_to_the_same_bits(tmp_path, settings):
    images, labels = bars(40, side=28)
    data = bars_split(40, side=28) if settings else DataLoader(TensorDataset(images / 255, labels), 8, shuffle=True)
    settings = {"epochs": 3, "batch_size": 8, **(settings or {})}
    whole, resumed = jitkit.load(DIGITS), jitkit.load(DIGITS)
    jitkit.fit(whole, data, **settings)
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        jitkit.fit(jitkit.load(DIGITS), data, checkpoint_dir=tmp_path, progress=StopAt(), **settings)
    jitkit.fit(resumed, data, checkpoint_dir=tmp_path, resume=True, **settings)
    assert not changed(resumed, weights_of(whole))


def test_resuming_another_run_is_refused_with_what_differs(tmp_path):
    def fit(model=None, data=None, **settings):
        model = model or jitkit.load(mlp_file(tmp_path / "m.onnx"))
        settings = {"epochs": 1, "lr": 0.1, "normalize": "unit", **settings}
        return jitkit.fit(model, data or bars_split(), checkpoint_dir=tmp_path / "state", resume=True, **settings)

    with pytest.warns(UserWarning, match="no checkpoint yet"):
        fit()
    with pytest.raises(jitkit.JitkitError, match=r"--lr was 0\.1 and is now 0\.2"):
        fit(lr=0.2)
    with pytest.raises(jitkit.JitkitError, match="the training data was"):
        fit(data=jitkit.from_arrays(*bars(96, seed=5)))
    with pytest.raises(jitkit.JitkitError, match="the model's weights was"):
        fit(model=jitkit.load(mlp_file(tmp_path / "other.onnx", outputs=5)))
    stored = bytearray((tmp_path / "state" / FILE_NAME).read_bytes())
    stored[-1] ^= 1
    (tmp_path / "state" / FILE_NAME).write_bytes(stored)
    with pytest.raises(jitkit.JitkitError, match="checksum"):
        fit()


@pytest.mark.filterwarnings("ignore:The last bits")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_resumes(fixtures, tmp_path, version):
    stored = fixtures / "stored"
    shutil.copy(stored / f"checkpoint-{version}.safetensors", tmp_path / FILE_NAME)
    first = read_checkpoint(tmp_path).position.epochs
    model = jitkit.load(stored / "start.onnx")
    history = jitkit.fit(model, stored / "bars.npz", checkpoint_dir=tmp_path, resume=True, **STORED_SETTINGS)
    assert len(first) == 1 and history.epochs[0] == first[0]
    ending = jitkit.load(stored / f"record-{version}.onnx")
    torch.testing.assert_close(model.state_dict(), ending.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The last bits")
def test_a_checkpoint_of_version_1_keeps_the_choices_that_it_was_started_with(fixtures, tmp_path):
    stored = fixtures / "stored"
    shutil.copy(stored / "checkpoint-1.safetensors", tmp_path / FILE_NAME)
    model = jitkit.load(stored / "start.onnx")
    recipe = jitkit.fit(model, stored / "bars.npz", checkpoint_dir=tmp_path, resume=True, epochs=2).recipe
    assert (recipe.lr, recipe.batch_size, recipe.schedule) == (0.01, 16, "cosine")
    torch.testing.assert_close(
        model.state_dict(), jitkit.load(stored / "record-1.onnx").state_dict(), rtol=0, atol=1e-4
    )


@posix
def test_two_processes_equal_one_and_resume_after_a_worker_dies(tmp_path):
    # 121 samples leave uneven shards, and the 13 of validation a last batch that one process gets nothing of.
    model, data = mlp_file(tmp_path / "m.onnx"), bars_file(tmp_path / "d.npz", 134)
    train = [
        "train",
        model,
        data,
        "--epochs",
        3,
        "--batch-size",
        3,
        "--accumulate",
        5,
        "--lr",
        0.003,
        "--device",
        "cpu",
    ]
    train += ["--class-weights", "1,2,3,4", "--augment", "shift", "--normalize", "unit"]
    one = run_json(*train, "-o", tmp_path / "one.onnx")
    train += ["-o", tmp_path / "two.onnx", "--checkpoint-dir", tmp_path / "state", "--json"]
    (tmp_path / "stopping.py").write_text(STOPPING)
    assert torchrun(tmp_path / "stopping.py", 9, 12, 1, *train).returncode != 0
    assert len(read_checkpoint(tmp_path / "state").position.epochs) == 1
    finished = torchrun("-m", "jitkit", *train, "--resume")
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("Epoch 3:") == 1
    for ours, theirs in zip(json.loads(finished.stdout)["epochs"], one["epochs"], strict=True):
        assert ours["val_accuracy"] == theirs["val_accuracy"]
        assert (ours["loss"], ours["val_loss"]) == pytest.approx((theirs["loss"], theirs["val_loss"]), abs=1e-4)
    weights = [jitkit.load(tmp_path / name).state_dict() for name in ("one.onnx", "two.onnx")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
