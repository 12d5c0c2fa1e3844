import itertools

import onnx
import pytest
import torch

import jitkit
from jitkit.inference.bench import time_in_turns
from jitkit.inference.runtimes import Runtime
from tests.support.samples import DIGITS, mlp_file, onnx_file, run, run_json


def test_each_file_is_timed_in_its_own_runtime_and_counted_with_its_side_file(tmp_path):
    onnx.save(onnx.load(path := mlp_file(tmp_path / "m.onnx", batch=1)), path, save_as_external_data=True, location="w")
    results = run_json("bench", path, DIGITS, "--seconds", 0.01)["results"]
    assert [(each["model"], each["runtime"], each["batch_size"], each["bytes"]) for each in results] == [
        (str(path), "onnxruntime", 1, path.stat().st_size + (tmp_path / "w").stat().st_size),
        (str(DIGITS), "torch", 1, DIGITS.stat().st_size),
    ]
    assert all(0 < each["median_ms"] <= each["p95_ms"] for each in results)


def test_every_batch_size_and_thread_count_is_timed(tmp_path):
    results = jitkit.bench(mlp_file(tmp_path / "m.onnx", batch=1), batch_size=(1, 3), threads=(1, 2), seconds=0)
    assert [(each.threads, each.inputs) for each in results] == [*itertools.product((1, 2), ("[1, 64]", "[3, 64]"))]
    assert torch.get_num_threads() == 1
    assert run("bench", tmp_path / "m.onnx", "--batch-size", "0").exit_code == 2


def test_a_file_with_open_sizes_takes_the_inputs_of_one_that_states_them(tmp_path):
    free = onnx_file(tmp_path / "f.onnx", "g (float[N, 1, H, W] x) => (float[N, 1, H, W] y) { y = Relu(x) }")
    assert {each.inputs for each in jitkit.bench(free, DIGITS, seconds=0)} == {"[1, 1, 28, 28]"}
    with pytest.warns(UserWarning, match="--input-shape"):
        jitkit.bench(free, seconds=0)


def test_files_take_turns_and_the_warm_up_is_not_counted():
    calls, cpu = [], torch.device("cpu")
    runtimes = [Runtime(torch.nn.Identity(), name, cpu, lambda name=name: calls.append(name)) for name in "ab"]
    latencies = time_in_turns(runtimes, [(), ()], 0)
    assert "".join(calls) == "ab" * 8 and [each.runs for each in latencies] == [5, 5]
