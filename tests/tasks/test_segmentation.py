"""Segmenters, measured against onnxruntime and counts made here."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import jitkit
from jitkit.core.progress import Progress
from jitkit.core.state import state_of
from jitkit.probing.maps import find_map
from tests.support.conversions import opened
from tests.support.samples import changed, mlp_file, run, run_json, weights_of
from tests.support.shapes import drawn, pairs_folder, segmenter_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEST_SEEDS = range(1000, 1004)
TO_LAST = "t = Transpose<perm = [0, 2, 3, 1]>(z)"
DOUBLED = 'k = Constant<value = float[4] {1, 1, 2, 2}>() y = Resize<mode = "linear">(s, , k)'
ENDINGS = {
    "logits at stride 2": {"output": "float[N, K, 12, 16]", "stride": 2},
    "softmax, then resize": {"ending": f"s = Softmax<axis = 1>(z) {DOUBLED}", "stride": 2, "batch": 1},
    "channels last": {"ending": f"{TO_LAST} y = Softmax(t)", "output": "float[N, 24, 32, K]"},
    "flat": {
        "ending": f"{TO_LAST} k = Constant<value = int64[3] {{0, 768, -1}}>() f = Reshape(t, k) y = Softmax(f)",
        "output": "float[N, 768, K]",
    },
    "argmax": {"ending": "y = ArgMax<axis = 1, keepdims = 0>(z)", "output": "int64[N, 24, 32]"},
    "softmax, argmax, cast": {
        "ending": f"{TO_LAST} s = Softmax(t) n = ArgMax<axis = 3>(s) y = Cast<to = 1>(n)",
        "output": "float[N, 24, 32, 1]",
        "batch": 1,
    },
}


def with_void(seed):
    image, mask = drawn(seed)
    mask[:2] = 255
    return image, mask


def as_input(seed):
    return torch.tensor(drawn(seed)[0]).permute(2, 0, 1)[None] / 255


def scores_of(predicted, truths, count=3):
    a, b = (np.concatenate([x[t != 255] for x, t in zip(each, truths, strict=True)]) for each in (predicted, truths))
    iou = np.array([((a == k) & (b == k)).sum() / ((a == k) | (b == k)).sum() for k in range(count)])
    return {"miou": iou.mean(), "dice": (2 * iou / (1 + iou)).mean(), "pixel_accuracy": (a == b).mean()}


def written(model, data, folder, **options):
    predictions = jitkit.predict(model, data / "test/images", output=folder, **options)
    return [np.array(Image.open(item.output)) for item in predictions]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return pairs_folder(tmp_path_factory.mktemp("shapes"), with_void)


def test_metrics_and_masks_are_those_of_onnxruntime(tmp_path, shapes):
    file = segmenter_file(tmp_path / "m.onnx")
    logits = torch.cat([opened(file)(as_input(seed)) for seed in TEST_SEEDS])
    truths = [with_void(seed)[1] for seed in TEST_SEEDS]
    losses = F.cross_entropy(logits, torch.tensor(np.stack(truths)).long(), ignore_index=255)
    for runtime in ("auto", "torch"):
        result = jitkit.evaluate(file, shapes, normalize="unit", runtime=runtime, loss="cross-entropy")
        assert result.metrics == pytest.approx(scores_of(logits.argmax(1).numpy(), truths))
        assert (result.accuracy, result.samples, result.loss) == (None, 4, pytest.approx(float(losses)))
    masks = written(file, shapes, tmp_path / "out", normalize="unit", task="segmentation")
    np.testing.assert_array_equal(masks, logits.argmax(1))


@pytest.mark.parametrize("name", ENDINGS)
def test_a_new_head_learns_behind_any_ending(tmp_path, shapes, name):
    file, tuned = segmenter_file(tmp_path / "m.onnx", 5, **ENDINGS[name]), tmp_path / "tuned.onnx"
    result = run_json("train", file, shapes, "-o", tuned, "--new-head", "--epochs", 5, "--lr", 0.05)
    assert result["metrics"]["miou"] > 0.75 and result["runtime"] == "onnxruntime"
    masks = written(tuned, shapes, tmp_path / "out")
    assert result["metrics"] == pytest.approx(scores_of(masks, [with_void(seed)[1] for seed in TEST_SEEDS]))
    before, after = (opened(each)(as_input(0)) for each in (file, tuned))
    assert list(after.shape) == [3 if size == 5 else size for size in before.shape] and after.dtype == before.dtype


@pytest.mark.parametrize("ending", ["Identity", "Sigmoid"])
def test_one_channel_learns_black_and_white_masks(tmp_path, ending):
    data = pairs_folder(tmp_path / "d", lambda seed: (drawn(seed)[0], (drawn(seed)[1] == 1).astype(np.uint8) * 255))
    file, tuned = segmenter_file(tmp_path / "m.onnx", 1, f"y = {ending}(z)"), tmp_path / "tuned.onnx"
    result = run_json("train", file, data, "-o", tuned, "--new-head", "--epochs", 5, "--normalize", "unit")
    masks = [(opened(tuned)(as_input(seed))[0, 0] > 0.5 * (ending == "Sigmoid")).numpy() for seed in TEST_SEEDS]
    assert result["metrics"] == pytest.approx(scores_of(masks, [drawn(seed)[1] == 1 for seed in TEST_SEEDS], 2))
    assert result["metrics"]["miou"] > 0.75


def test_masks_follow_letterbox_and_augmentation_and_come_back_in_their_own_size(tmp_path):
    def make(seed):
        return drawn(seed, (40 + seed % 3 * 9, 50))

    data, tuned, page = pairs_folder(tmp_path / "d", make), tmp_path / "tuned.onnx", tmp_path / "report.html"
    flags = "--resize", "letterbox", "--augment", "flip,crop,rotate", "--epochs", 6, "--lr", 0.03, "--report", page
    result = run_json("train", segmenter_file(tmp_path / "m.onnx"), data, "-o", tuned, *flags)
    masks = written(tuned, data, tmp_path / "out")
    assert result["metrics"] == pytest.approx(scores_of(masks, [make(seed)[1] for seed in TEST_SEEDS]))
    assert result["metrics"]["miou"] > 0.8 and page.read_text().count('alt="Truth"') == 4


def test_a_model_that_predicts_only_background_is_called_out(tmp_path, shapes):
    model = jitkit.load(segmenter_file(tmp_path / "m.onnx"))
    next(p for p in model.parameters() if p.shape == (3,)).data[0] = 100
    model.save(tmp_path / "lazy.onnx")
    assert "takes every pixel for class 0" in run("eval", tmp_path / "lazy.onnx", shapes).stderr


def test_colours_keep_their_classes_on_data_that_lacks_one(tmp_path):
    colours = np.array([(0, 0, 0), (0, 0, 200), (200, 0, 0)], np.uint8)
    data = pairs_folder(tmp_path / "d", lambda seed: (drawn(seed)[0], colours[drawn(seed)[1]]))
    fewer = pairs_folder(tmp_path / "e", lambda seed: (drawn(seed)[0], colours[drawn(seed)[1] // 2 * 2]), counts=(0, 2))
    model = jitkit.load(segmenter_file(tmp_path / "m.onnx"))
    before = weights_of(model)
    jitkit.fit(model, data, epochs=2, head_only=True)
    assert len(changed(model, before)) == 2
    counts = {item.name: item.samples for item in jitkit.evaluate(model, fewer).classes}
    assert counts["#0000c8"] == 0 and counts["#c80000"] == sum((drawn(seed)[1] == 2).sum() for seed in (1000, 1001))


def test_a_loader_of_masks_is_measured_alike(shapes):
    torch.manual_seed(0)
    model, masks = nn.Conv2d(3, 3, 1), torch.tensor(np.stack([with_void(seed)[1] for seed in TEST_SEEDS]))
    batches = [(torch.cat([as_input(seed) for seed in TEST_SEEDS]), masks)]
    jitkit.fit(model, batches, task="segmentation", epochs=2, lr=0.1)
    expected = scores_of(model(batches[0][0]).argmax(1).numpy(), masks.numpy())
    assert jitkit.evaluate(model, batches, task="segmentation").metrics == pytest.approx(expected)


def test_what_does_not_fit_is_refused(tmp_path, shapes):
    with pytest.raises(jitkit.JitkitError, match=r"has the class 2, .* only 2 output .*--new-head"):
        jitkit.evaluate(segmenter_file(tmp_path / "m.onnx", 2), shapes)
    with pytest.raises(jitkit.JitkitError, match="no scores for each pixel"):
        jitkit.evaluate(mlp_file(tmp_path / "mlp.onnx"), shapes)
    with pytest.raises(jitkit.JitkitError, match="--output is for masks"):
        jitkit.predict(tmp_path / "mlp.onnx", shapes / "test/images", output=tmp_path / "out")


@pytest.mark.parametrize("method", ["mapped", "looped"])
@pytest.mark.parametrize("name", ["softmax, then resize", "softmax, argmax, cast"])
def test_logits_are_found_in_a_file_that_runs_sample_by_sample(tmp_path, monkeypatch, name, method):
    monkeypatch.setattr("jitkit.runtime.batching.choose_method", lambda *arguments: method)
    model = jitkit.load(segmenter_file(tmp_path / "m.onnx", **ENDINGS[name]))
    x, stride = torch.cat([as_input(seed) for seed in range(3)]), ENDINGS[name].get("stride", 1)
    plain = segmenter_file(tmp_path / "z.onnx", output=f"float[N, K, {24 // stride}, {32 // stride}]", stride=stride)
    logits = find_map(model, (x,), (24, 32)).logits(model, x).movedim(-1, 1)
    torch.testing.assert_close(logits, F.interpolate(opened(plain)(x), (24, 32), mode="bilinear"))
    assert state_of(model).batch_method == method


def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, shapes):
    class Stopping(Progress):
        def step(self, epoch, done, total):
            if (epoch, done) == (2, 2):
                raise KeyboardInterrupt

    file, settings = segmenter_file(tmp_path / "m.onnx", 5), {"new_head": True, "epochs": 2}
    whole, resumed = jitkit.load(file), jitkit.load(file)
    assert jitkit.fit(whole, shapes, **settings).start == "solved head"
    with pytest.raises(KeyboardInterrupt):
        jitkit.fit(jitkit.load(file), shapes, checkpoint_dir=tmp_path / "run", progress=Stopping(), **settings)
    jitkit.fit(resumed, shapes, checkpoint_dir=tmp_path / "run", resume=True, **settings)
    assert not changed(resumed, weights_of(whole))
