"""The GPU path's logic, as far as a CPU shows it, and the path itself where there is a GPU."""

import ast
import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import jitkit
from jitkit.core import devices, tolerances
from jitkit.training import acceleration, replay
from jitkit.training.checkpoint import read_checkpoint
from jitkit.training.optimizers import make_optimizer
from jitkit.training.recipe import Recipe
from tests.support.samples import DIGITS, bars_split, mlp_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RUN = {"epochs": 3, "batch_size": 8, "lr": 0.01, "schedule": "cosine", "normalize": "unit", "clip_norm": 1}


class Closures:
    """Stands in for CUDA: a recorded step sees only the tensors that it was recorded with."""

    replays = 0

    def rehearse(self, work):
        return work(), False

    def record(self, work):
        def again():
            Closures.replays += 1
            return work()

        return again


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_replayed_steps_follow_the_batches_and_the_schedule(tmp_path, monkeypatch, optimizer):
    path, settings = mlp_file(tmp_path / "m.onnx"), RUN | {"optimizer": optimizer, "class_weights": [1, 2, 3, 4]}
    plain, replayed = jitkit.load(path), jitkit.load(path)
    jitkit.fit(plain, bars_split(), **settings)
    monkeypatch.setattr(replay, "CudaRecorder", Closures)
    monkeypatch.setattr(Closures, "replays", 0)
    monkeypatch.setattr(acceleration, "_is_replayable", lambda *_: True)
    jitkit.fit(replayed, bars_split(), **settings)
    assert Closures.replays == 27
    torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd"}, {"class_weights": "balanced"}, {"lora": 2}])
def test_cuda_graphs_equal_plain_steps(tmp_path, settings):
    path = mlp_file(tmp_path / "m.onnx")
    plain, replayed = jitkit.load(path, "cuda"), jitkit.load(path, "cuda")
    jitkit.fit(plain, bars_split(), fast=False, **RUN, **settings)
    jitkit.fit(replayed, bars_split(), checkpoint_dir=tmp_path, **RUN, **settings)
    assert "steps as CUDA graphs" in read_checkpoint(tmp_path).choices["fast paths"]
    torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_compile_accumulates_on_a_gpu():
    history = jitkit.fit(jitkit.load(DIGITS, "cuda"), bars_split(side=28), compile=True, accumulate=2, **RUN)
    assert history.best.val_accuracy > 0.9


def test_compile_has_its_gradients_before_the_first_of_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    model, seen = jitkit.load(mlp_file(tmp_path / "m.onnx")), []
    model.w1.register_hook(lambda gradient: seen.append(model.w1.grad is not None))
    jitkit.fit(model, bars_split(32), compile=True, accumulate=2, val_fraction=0, **RUN)
    assert seen == [True] * 12


def test_fused_sgd_survives_a_skipped_first_step_and_a_late_gradient():
    def trained(fast):
        early, late = nn.Parameter(torch.ones(64)), nn.Parameter(torch.ones(64))
        optimizer = make_optimizer(Recipe(optimizer="sgd", fast=fast), [([early, late], 0.1)])
        scaler = torch.amp.GradScaler("cpu")
        for loss in (lambda: early * torch.inf, lambda: early, lambda: early * late, lambda: early * late):
            optimizer.zero_grad()
            scaler.scale(loss().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return early, late

    torch.testing.assert_close(trained(True), trained(False))


@pytest.fixture
def two_gpus(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def switched(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switched)


@pytest.mark.parametrize("name", ["cuda", torch.device("cuda")])
def test_each_process_takes_its_own_gpu(two_gpus, monkeypatch, name):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.resolve_device(name) == torch.device("cuda:1")


def test_work_on_the_cpu_seeds_no_gpu(tmp_path, monkeypatch):
    seeded, model = [], jitkit.load(mlp_file(tmp_path / "m.onnx"))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    jitkit.fit(model, bars_split(), head_only=True, epochs=2)
    model.save(tmp_path / "t.pt")
    jitkit.save(torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), tmp_path / "e.py", torch.randn(2, 3, 8))
    assert seeded == []


def test_the_gpu_that_trains_is_the_one_that_is_seeded(two_gpus, monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda seed: seeded.append(torch.cuda.current_device()))
    devices.seed_devices(1, torch.device("cuda:1"))
    assert seeded == [1]


def test_the_generator_of_mps_is_put_back(monkeypatch):
    restored = []
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: "before")
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: restored.append(state))
    with devices.forked_random(torch.device("mps:0")):
        assert not restored
    assert restored == ["before"]


def test_checks_on_a_gpu_allow_for_tf32(monkeypatch):
    monkeypatch.setattr(tolerances, "device_of", lambda module: torch.device("cuda:0"))
    assert tolerances.of_file(jitkit.load(DIGITS)) > 2**-10


ON_A_PRETEND_DEVICE = """
import sys, torch, pretend_gpu
kind, model = sys.argv[1:]
torch.mps.get_rng_state = torch.mps.set_rng_state = lambda *_: None
torch.backends.cudnn.conv.fp32_precision = "ieee"
pretend_gpu.install(kind)
import jitkit
from tests.support.samples import bars_split

class Steps(jitkit.Progress):
    def step(self, epoch, done, total):
        if done == 2:
            pretend_gpu.SYNCS.clear()
        if done == 6:
            print([*pretend_gpu.SYNCS])

settings = {"class_weights": "balanced", "augment": "crop,flip", "progress": Steps()}
jitkit.fit(jitkit.load(model, kind), bars_split(72, side=28), epochs=1, batch_size=8, new_head=True, **settings)
"""


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_run_keeps_a_devices_rules_and_its_steps_never_wait_for_cuda(shared, kind):
    code = f"import sys; sys.path.append({str(shared)!r})\n{ON_A_PRETEND_DEVICE}"
    done = subprocess.run([sys.executable, "-c", code, kind, DIGITS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert [wait for wait in ast.literal_eval(done.stdout) if kind == "cuda" or "non_blocking" in wait] == []
