import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import jitkit
from jitkit.core.results import ACCURACY, Epoch, Evaluation
from jitkit.probing.untrained import is_untrained
from jitkit.training.selection import is_best
from tests.support.samples import DIGITS, bars, bars_file, bars_split, changed, mlp_file, run, run_json, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:Kept epoch 0", "ignore:The model starts near chance")


def test_the_rate_follows_how_sensitive_the_model_is(tmp_path):
    def rate(factor):
        """The same function, with the second layer's weights `factor` times as large."""
        model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
        with torch.no_grad():
            model.w1 /= factor
            model.b1 /= factor
            model.w2 *= factor
        return jitkit.fit(model, bars_split(), epochs=1, normalize="unit").recipe.lr

    assert 5 < rate(10) / rate(100) < 15


def test_a_solved_head_is_near_the_optimum_and_a_given_rate_solves_none(tmp_path):
    def history(**settings):
        model = jitkit.load(mlp_file(tmp_path / "m.onnx", 10))
        return jitkit.fit(model, bars_split(200), new_head=True, epochs=1, normalize="unit", **settings)

    solved, given = history(), history(lr=1e-3)
    assert (solved.start, solved.initial.accuracy) == ("solved head", 1) and solved.initial.loss < 0.1
    assert given.start == "random head" and given.initial.loss > 1.2


def test_a_solved_regression_head_equals_least_squares():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(400, 3)
    with torch.no_grad():
        features = functional.pad(model[:2](x), (0, 1), value=1.0)
    y = features @ torch.randn(6, 1) * 100 + 300 + torch.randn(400, 1)
    least = functional.mse_loss(features @ torch.linalg.lstsq(features, y).solution, y).item()
    history = jitkit.fit(model, (x, y), val=(x, y), new_head=True, head_only=True, epochs=1)
    assert history.initial.loss == pytest.approx(least, rel=0.05)


def test_a_regressor_reaches_targets_of_another_scale_and_its_start_stays_epoch_0():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    x = torch.randn(300, 8) * 50 + 200
    y = (x[:, :1] - x[:, 1:2]) * 1000 + 3e5
    before = jitkit.evaluate(model, (x, y)).metrics
    history = jitkit.fit(model, (x, y), val=(x, y), batch_size=32)
    assert history.initial_metrics == pytest.approx(before) and before["r2"] < -1 < 0.8 < history.metrics["r2"]


def test_untrained_networks_are_told_from_trained_ones():
    fresh = nn.Sequential(nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3), nn.Linear(64, 10))
    assert is_untrained(fresh) and not is_untrained(jitkit.load(DIGITS))


@pytest.mark.parametrize(
    ("results", "kept"),
    [
        ([(45, 0.5)], 0),  # A tie.
        ([(47, 0.6)], 0),  # Two samples, and a higher loss.
        ([(48, 0.6)], 1),
        ([(45, 0.4)], 1),
        ([(44, 0.1)], 0),
        ([(48, 0.4), (47, 0.3)], 2),
        ([(47, 0.3), (49, 0.4)], 1),
        ([(46, 0.3), (48, 0.4), (50, 0.45)], 3),
    ],
)
def test_two_samples_of_a_small_fold_decide_nothing(results, kept):
    start, epochs, best = Evaluation(0.9, 0.5, 50, metrics={"accuracy": 0.9}), [], 0
    for number, (right, loss) in enumerate(results, 1):
        epochs.append(Epoch(number, 0.0, right / 50, loss, 0.0, 0.0))
        best = number if is_best(epochs, best, start, ACCURACY, anneals=False) else best
    assert best == kept


def test_the_later_epoch_wins_a_near_tie_when_the_rate_anneals():
    start = Evaluation(0.9, 0.5, 50, metrics={"accuracy": 0.9})
    epochs = [Epoch(1, 0.0, 0.98, 0.2, 0.0, 0.0), Epoch(2, 0.0, 0.96, 0.3, 0.0, 0.0)]
    assert is_best(epochs, 1, start, ACCURACY, anneals=True) and not is_best(epochs, 1, start, ACCURACY, anneals=False)


def test_a_harmful_run_saves_its_start_and_says_so_last(tmp_path):
    data, good, target = bars_file(tmp_path / "d.npz"), tmp_path / "good.onnx", tmp_path / "t.onnx"
    run_json("train", mlp_file(tmp_path / "m.onnx"), data, "-o", good, "--normalize", "unit", "--epochs", 10)
    result = run("train", good, data, "-o", target, "--lr", 30)
    assert result.exit_code == 0 and result.output.splitlines()[-1].startswith("Kept epoch 0")
    assert not changed(jitkit.load(target), weights_of(jitkit.load(good)))


def test_a_run_that_ends_at_chance_says_so_last(tmp_path):
    paths = mlp_file(tmp_path / "m.onnx"), bars_file(tmp_path / "d.npz"), "-o", tmp_path / "t.onnx"
    result = run("train", *paths, "--lr", 1e-9, "--new-head", "--normalize", "unit")
    assert result.exit_code == 0 and "Before:" not in result.output
    assert "ends at chance" in (last := result.output.splitlines()[-1]) and "too low" in last


def test_data_without_a_test_split_is_reported_on_val(tmp_path):
    (x, y), (val_x, val_y) = bars(64), bars(23, seed=1)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_val=val_x, y_val=val_y)
    result = run_json("train", mlp_file(tmp_path / "m.onnx"), tmp_path / "d.npz", "-o", tmp_path / "t.onnx")
    assert result["samples"] == 23 and "also chose the epoch" in result["notes"][0]


def test_skewed_data_does_not_spoil_a_good_model(shared):
    digits = jitkit.load_data(shared / "data" / "mnist" / "t10k-images-idx3-ubyte.gz").train
    common = (digits.labels < 2) | (torch.arange(len(digits)) % 40 == 0)
    skewed, others = digits.subset(common.nonzero()[:250, 0]), digits.subset(slice(9000, None))
    model = jitkit.load(shared / "models" / "mnist_burn_bn.onnx")
    before = jitkit.evaluate(model, others, normalize="mnist").accuracy
    with pytest.warns(UserWarning, match="skewed|may forget"):
        jitkit.fit(model, skewed, normalize="mnist", epochs=2)
    assert jitkit.evaluate(model, others).accuracy > before - 0.01


def test_a_resumed_run_keeps_its_solved_head_and_its_rate(tmp_path):
    def trained(**settings):
        model = jitkit.load(mlp_file(tmp_path / "m.onnx", 10))
        return model, jitkit.fit(model, bars_split(), new_head=True, epochs=3, **settings)

    def interrupt(epoch):
        raise KeyboardInterrupt

    whole, expected = trained()
    with pytest.raises(KeyboardInterrupt):
        trained(checkpoint_dir=tmp_path, callback=interrupt)
    resumed, history = trained(checkpoint_dir=tmp_path, resume=True)
    assert not changed(resumed, weights_of(whole)) and history.recipe == expected.recipe
