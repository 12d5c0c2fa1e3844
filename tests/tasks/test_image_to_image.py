"""Models that make images, measured against onnxruntime and the metrics' definitions."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch.nn import functional as F

import jitkit
from jitkit.modalities.image.tiles import tiled
from tests.support.conversions import opened
from tests.support.samples import run_json
from tests.support.shapes import drawn, enlarger_file, pairs_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES, TEST_SEEDS = ("inputs", "targets"), range(1000, 1004)


def pair(seed, size=(16, 16), mode="L"):
    small = Image.fromarray(drawn(seed, size)[0]).convert(mode)
    return small, small.resize((2 * size[1], 2 * size[0]), Image.Resampling.BILINEAR)


def of_mixed_sizes(seed):
    return pair(seed, (33 + seed % 3 * 4, 41))


def ssim_by_definition(x, y):
    line = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    weights = np.outer(line, line) / line.sum() ** 2
    a, b = (sliding_window_view(each, (11, 11)) for each in (x, y))

    def mean(values):
        return (values * weights).sum((2, 3), keepdims=True)

    u, v = mean(a), mean(b)
    spreads, shared = mean((a - u) ** 2) + mean((b - v) ** 2), mean((a - u) * (b - v))
    return ((2 * u * v + 1e-4) * (2 * shared + 9e-4) / ((u**2 + v**2 + 1e-4) * (spreads + 9e-4))).mean()


def expected(file, make):
    made, scores = [], []
    for small, large in map(make, TEST_SEEDS):
        x = opened(file)(torch.tensor(np.array(small))[None, None] / 255)[0, 0].clamp(0, 1).double().numpy()
        y = np.array(large) / 255
        made.append(x)
        scores.append((-10 * np.log10(((x - y) ** 2).mean()), ssim_by_definition(x, y)))
    return made, dict(zip(("psnr", "ssim"), np.mean(scores, 0), strict=True))


@pytest.mark.parametrize(
    ("make", "sizes"), [(pair, ("16, 16", "32, 32")), (of_mixed_sizes, ("H, W", "A, B"))], ids=["fixed", "free"]
)
def test_training_raises_the_psnr_that_onnxruntime_gives(tmp_path, make, sizes):
    data, file = pairs_folder(tmp_path / "d", make, NAMES), enlarger_file(tmp_path / "m.onnx", *sizes)
    tuned, page = tmp_path / "tuned.onnx", tmp_path / "report.html"
    result = run_json("train", file, data, "-o", tuned, "--epochs", 4, "--report", page)
    made, metrics = expected(tuned, make)
    assert result["initial_metrics"] == pytest.approx(expected(file, make)[1], rel=1e-4)
    assert result["metrics"] == pytest.approx(metrics, rel=1e-4)
    assert metrics["psnr"] > result["initial_metrics"]["psnr"] and page.read_text().count('alt="Input"') == 4
    answers = run_json("predict", tuned, data / "test/inputs", "-o", tmp_path / "out", "--task", "regression")
    for answer, pixels in zip(answers["predictions"], made, strict=True):
        np.testing.assert_allclose(np.array(Image.open(answer["output"])), pixels * 255, atol=0.501)


def test_a_file_of_fixed_size_runs_tile_by_tile_as_a_free_one_runs_whole(tmp_path):
    data, fixed = pairs_folder(tmp_path / "d", of_mixed_sizes, NAMES), enlarger_file(tmp_path / "m.onnx")
    metrics = expected(enlarger_file(tmp_path / "free.onnx", "H, W", "A, B"), of_mixed_sizes)[1]
    assert jitkit.evaluate(fixed, data).metrics == pytest.approx(metrics, rel=1e-4)
    unchanged = jitkit.fit(jitkit.load(fixed), data, epochs=1, lr=0, augment=["flip"]).epochs[0]
    assert unchanged.loss == pytest.approx(unchanged.val_loss, rel=0.3)  # So the targets follow the windows.
    history = jitkit.fit(jitkit.load(fixed), data, epochs=6, lr=0.02, augment=["flip"])
    assert history.metrics["psnr"] > history.initial_metrics["psnr"] + 1


def test_tiles_cover_any_size_once():
    for height, width, side in torch.randint(2, 50, (30, 3), generator=torch.Generator().manual_seed(0)).tolist():
        image = torch.rand(1, 1, height, width)
        made = tiled(lambda x: F.interpolate(x, scale_factor=3), image, (side, side + 1), 3)
        assert made.equal(F.interpolate(image, scale_factor=3))


def test_an_output_on_another_scale_than_the_input_is_found(tmp_path):
    data = pairs_folder(tmp_path / "d", pair, NAMES)
    raw = enlarger_file(tmp_path / "raw.onnx", after="k = Constant<value = float {255}>() y = Mul(z, k)")
    metrics = expected(enlarger_file(tmp_path / "m.onnx"), pair)[1]
    assert jitkit.evaluate(raw, data).metrics == pytest.approx(metrics, rel=1e-4)


def test_a_model_of_brightness_leaves_a_colour_image_its_colours(tmp_path):
    small, large = pair(0, mode="RGB")
    [answer] = jitkit.predict(enlarger_file(tmp_path / "m.onnx"), small, output=tmp_path / "out")
    assert np.abs(np.array(Image.open(answer.output)) - np.array(large, float)).mean() < 12


def test_pairs_of_another_scale_than_the_models_are_refused(tmp_path):
    data = pairs_folder(tmp_path / "d", lambda seed: (pair(seed)[0],) * 2, NAMES)
    with pytest.raises(jitkit.JitkitError, match="makes 32 x 32, but its target is 16 x 16"):
        jitkit.evaluate(enlarger_file(tmp_path / "m.onnx"), data)
    assert jitkit.evaluate(tmp_path / "m.onnx", data, resize="squash").metrics["psnr"] > 20


def test_an_image_of_nan_is_not_written(tmp_path):
    file = enlarger_file(tmp_path / "m.onnx", after="n = Neg(z) y = Sqrt(n)")
    with pytest.raises(jitkit.JitkitError, match="is NaN"):
        jitkit.predict(file, pair(0)[0], output=tmp_path / "out")


def test_a_loader_of_pairs_is_measured_under_a_loss_of_ones_own(tmp_path):
    x, y = (torch.tensor(np.array([pair(seed)[side] for seed in TEST_SEEDS]))[:, None] / 255 for side in (0, 1))
    file = enlarger_file(tmp_path / "m.onnx")
    result = jitkit.evaluate(file, [(x, y)], task="image-to-image", loss=F.l1_loss)
    assert result.metrics == pytest.approx(expected(file, pair)[1], rel=1e-4)
    assert result.loss == pytest.approx(float(F.l1_loss(opened(file)(x), y)))
