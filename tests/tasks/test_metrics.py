"""Metrics against values worked out by hand. The model returns its input, so the inputs are the outputs."""

import pytest
import torch
from torch import nn

import jitkit
from tests.support.samples import bars, mlp_file


def metrics(outputs, targets, **options):
    data = torch.as_tensor(outputs).float(), torch.tensor(targets)
    return jitkit.evaluate(nn.Identity(), data, batch_size=2, **options).metrics


def test_a_class_that_is_only_predicted_counts_in_f1_and_not_in_balanced_accuracy():
    found = metrics(torch.eye(4)[[0, 0, 1, 1, 2]], [0, 0, 0, 1, 1])
    expected = {"accuracy": 3 / 5, "balanced_accuracy": (2 / 3 + 1 / 2) / 2, "macro_f1": (4 / 5 + 1 / 2 + 0) / 3}
    assert found == pytest.approx(expected) and list(found) == list(expected)


def test_each_of_several_labels_is_a_question_of_its_own():
    found = metrics([[1, 1], [1, -1], [-1, -1]], [[1.0, 1.0], [0.0, 1.0], [0.0, 1.0]])
    assert found == pytest.approx(
        {"accuracy": 3 / 6, "balanced_accuracy": (3 / 4 + 1 / 3) / 2, "macro_f1": (2 / 3 + 1 / 2) / 2}
    )


@pytest.mark.parametrize("loss", ["auto", nn.L1Loss()])
def test_regression_metrics_survive_a_large_offset(loss):
    found = metrics([[10001], [10002], [10006]], [[10001.0], [10003.0], [10005.0]], loss=loss)
    assert found == pytest.approx({"mae": 2 / 3, "rmse": (2 / 3) ** 0.5, "r2": 1 - 2 / 8})


def test_an_unknown_loss_is_the_only_measure():
    assert metrics([[1], [2]], [[0.5], [3.0]], loss=lambda outputs, targets: (outputs * targets).mean()) == {}


def test_whole_numbers_can_be_values_and_the_file_remembers_it(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx")), bars(64)
    history = jitkit.fit(model, jitkit.from_arrays(images, labels * 3), task="regression", new_head=True, lr=0.01)
    assert list(history.metrics) == ["mae", "rmse", "r2"] and history.best.val_accuracy is None
    model.save(tmp_path / "t.onnx")
    values = [item.values[0] for item in jitkit.predict(tmp_path / "t.onnx", images)]
    assert values == pytest.approx(model(images.flatten(1) / 255)[:, 0].tolist(), abs=1e-5)
