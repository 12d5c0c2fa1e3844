"""The task of docs/extending.md, added from outside as that page does."""

import re
from pathlib import Path

import onnxruntime
import pytest

import jitkit
from jitkit.tasks.kinds import TASKS
from tests.support.samples import bars, bars_file, mlp_file, run_json


@pytest.fixture
def counting():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    exec(re.search(r"```python\n(.*?= Counting\n)", page, re.DOTALL)[1], {"__name__": "builtins"})
    yield
    del TASKS["counting"]


def test_a_task_from_outside_trains_evaluates_and_predicts(counting, tmp_path):
    model, data, tuned = mlp_file(tmp_path / "m.onnx", 1), bars_file(tmp_path / "d.npz", 600), tmp_path / "t.onnx"
    flags = ["--task", "counting", "--lr", 0.01, "--batch-size", 8, "--report", tmp_path / "r.html"]
    result = run_json("train", model, data, "-o", tuned, *flags)
    images, labels = bars(40, seed=1)
    [logs] = onnxruntime.InferenceSession(tuned).run(None, {"x": (images.flatten(1) / 255).numpy()})
    counts = 2.718281828 ** logs[:, 0]
    assert result["metrics"] == {"miscount": pytest.approx(abs(counts - labels.numpy()).mean(), rel=1e-4)}
    assert result["metrics"]["miscount"] < result["initial_metrics"]["miscount"] / 2 and result["accuracy"] is None
    by_epoch = [epoch["metrics"]["miscount"] for epoch in result["epochs"]]
    assert by_epoch[result["best_epoch"] - 1] == min(by_epoch)
    assert jitkit.evaluate(tuned, data).metrics == pytest.approx(result["metrics"])
    assert [item.count for item in jitkit.predict(tuned, images)] == pytest.approx(counts.tolist(), rel=1e-4)
    assert "Mean miscount" in (tmp_path / "r.html").read_text()
