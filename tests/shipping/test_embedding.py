import json

import numpy as np
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image

import jitkit
from jitkit.modalities.image.normalization import PRESETS
from tests.support.samples import bars_file, mlp_file, onnx_file, run_json
from tests.support.shapes import drawn, pairs_folder, segmenter_file

SIZES = ((31, 50), (47, 20), (9, 13), (12, 16))
HALF_A_STEP = {name: 0.5 / 255 / min(preset.std) for name, preset in PRESETS.items()}
"""jitkit resizes for such a file too, and has to round to bytes."""


def passing_file(path, declared="float[N, 3, 12, 16]"):
    """Returns its input, so that every pixel can be compared."""
    return onnx_file(path, f"g ({declared} x) => (float[N, K] y) {{ c = Cast<to = 1>(x) y = Flatten(c) }}", opset=13)


def picture(height, width):
    return np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)


def outputs(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


@pytest.mark.filterwarnings("ignore:The model takes images of any size")
@pytest.mark.parametrize(
    ("declared", "options"),
    [
        ("float[N, 3, 12, 16]", {"normalize": "imagenet"}),
        ("float[N, 3, 12, 16]", {"normalize": "imagenet", "resize": "crop", "channel_order": "bgr"}),
        ("float[N, 3, 12, 16]", {"normalize": "raw", "resize": "letterbox"}),
        ("float[N, 12, 16, 3]", {"normalize": "signed", "resize": "crop"}),
        ("float[N, 1, 12, 16]", {"normalize": "mnist"}),
        ("float[N, 144]", {"normalize": "unit"}),
        ("float[N, 3, H, W]", {"normalize": "unit"}),
        ("float[N, 3, H, W]", {"normalize": "unit", "input_shape": (1, 3, 10, 14)}),
        ("uint8[N, 12, 16, 3]", {}),
        ("int8[N, 3, 12, 16]", {}),
    ],
)
def test_the_graph_preprocesses_as_predict_does(tmp_path, declared, options):
    model, target = jitkit.load(passing_file(tmp_path / "m.onnx", declared)), tmp_path / "e.onnx"
    jitkit.save(model, target, embed_preprocessing=True, **options)
    embedded = jitkit.load(target)
    for pixels in (picture(*size) for size in SIZES):
        [expected] = jitkit.preprocess(model, Image.fromarray(pixels), **options)
        allowed = 1 if "int8" in declared else 1e-4 * float(expected.abs().max())
        assert np.abs(outputs(target, np.stack([pixels] * 2)) - expected.flatten(1).numpy()).max() <= allowed
        assert np.abs(embedded(torch.from_numpy(pixels)[None]).numpy() - expected.flatten(1).numpy()).max() <= allowed
        own = embedded(*jitkit.preprocess(embedded, Image.fromarray(pixels)))
        assert (own - expected.flatten(1)).abs().max() <= allowed + HALF_A_STEP[options.get("normalize", "raw")]


def test_a_configuration_gives_the_steps_and_they_are_pillows(tmp_path):
    settings = {"do_resize": True, "size": {"shortest_edge": 20}, "crop_size": 16, "resample": 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({**settings, "image_mean": 0.5, "image_std": 0.25}))
    source, target = passing_file(tmp_path / "m.onnx", "float[N, 3, H, W]"), tmp_path / "e.onnx"
    run_json("convert", source, target, "--embed-preprocessing")
    pixels = picture(40, 60)
    expected = np.array(Image.fromarray(pixels).resize((30, 20), Image.Resampling.BICUBIC))[2:18, 7:23]
    actual = (outputs(target, pixels[None]).reshape(3, 16, 16).transpose(1, 2, 0) * 0.25 + 0.5) * 255
    assert np.abs(actual - expected).max() < 1.5  # Pillow rounds after each axis.


@pytest.mark.parametrize("switches", [(), ("--invert", "--transpose")])
def test_a_tuned_file_in_int8_takes_raw_batches_and_measures_as_before(tmp_path, switches):
    reading = ("--normalize", "signed", *switches)
    source, data = mlp_file(tmp_path / "m.onnx", batch=1), bars_file(tmp_path / "d.npz")
    tuned, target = tmp_path / "t.onnx", tmp_path / "e.onnx"
    trained = run_json("train", source, data, "-o", tuned, "--epochs", 8, "--lr", 0.03, "--batch-size", 16, *reading)
    result = run_json("convert", tuned, target, "--embed-preprocessing", "--dtype", "int8", "--data", data)
    assert trained["accuracy"] == result["metrics"]["accuracy"] == run_json("eval", target, data)["accuracy"] == 1
    stored = np.load(data)
    large = stored["x_test"][..., None].repeat(3, 1).repeat(2, 2).repeat(3, 3)
    assert (outputs(target, large).argmax(1) == stored["y_test"]).all()
    assert run_json("compare", tuned, target, "--data", data, "--tolerance", 0.1)["agreement"] == 1


def test_a_guessed_scaling_is_not_built_in(tmp_path):
    result = run_json(
        "convert", passing_file(tmp_path / "m.onnx"), tmp_path / "e.onnx", "--embed-preprocessing", status=1
    )
    assert "Give --normalize" in result["error"] and not (tmp_path / "e.onnx").exists()


def test_embedded_steps_do_not_train_and_stay_exact_in_float16(tmp_path):
    model, target, half = jitkit.load(mlp_file(tmp_path / "m.onnx")), tmp_path / "e.onnx", tmp_path / "h.onnx"
    jitkit.save(model, target, embed_preprocessing=True, normalize="mnist", resize="letterbox")
    embedded = jitkit.load(target)
    assert {name for name, p in embedded.named_parameters() if p.requires_grad} == {"w1", "b1", "w2", "b2"}
    jitkit.save(embedded, half, dtype="float16")
    wide = picture(600, 3001)[None]  # float16 cannot count its columns.
    [halved] = ReferenceEvaluator(str(half)).run(None, {"x": wide})
    np.testing.assert_allclose(halved, outputs(target, wide), atol=0.02)


@pytest.mark.parametrize(("folders", "channels"), [(("images", "masks"), 2), (("inputs", "targets"), 3)])
def test_masks_and_pairs_are_measured_by_their_own_metrics(tmp_path, folders, channels):
    for number, size in enumerate([(33, 40), (48, 36)] * 2):
        pixels = picture(*size)
        for folder, image in zip(folders, (pixels, pixels if channels == 3 else pixels[..., 0] // 128), strict=True):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(image).save(tmp_path / folder / f"{number}.png")
    text = f"g (float[N, 3, H, W] x) => (float[N, {channels}, H, W] y) {{ y = Conv(x, w) }}"
    source, target = onnx_file(tmp_path / "m.onnx", text, w=(channels, 3, 1, 1)), tmp_path / "e.onnx"
    flags = ("--normalize", "unit", "--input-shape", "1,3,32,32")
    result = run_json("convert", source, target, "--embed-preprocessing", "--data", tmp_path, *flags)
    assert result["source_metrics"] == run_json("eval", source, tmp_path, *flags)["metrics"]
    assert result["metrics"] == pytest.approx(result["source_metrics"], abs=0.01)
    assert run_json("eval", target, tmp_path)["metrics"] == pytest.approx(result["metrics"])


def test_class_names_from_a_configuration_go_into_the_record(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd")
    (tmp_path / "elsewhere").mkdir()
    source, target, image = mlp_file(tmp_path / "m.onnx"), tmp_path / "elsewhere" / "e.onnx", Image.new("RGB", (8, 8))
    jitkit.save(jitkit.load(source), target, embed_preprocessing=True, normalize="unit")
    assert jitkit.predict(target, image)[0].name == jitkit.predict(source, image, normalize="unit")[0].name in "abcd"


def test_an_untuned_detector_still_finds_its_boxes(shared, tmp_path):
    source, photo = shared / "models" / "yolox_nano.onnx", min((shared / "data" / "camvid").rglob("images/*.*"))
    jitkit.save(jitkit.load(source), tmp_path / "e.onnx", embed_preprocessing=True)
    before, after = (jitkit.predict(path, photo)[0].boxes[0] for path in (source, tmp_path / "e.onnx"))
    assert after.label == before.label and after.box == pytest.approx(before.box, abs=1)


@pytest.mark.parametrize(("fraction", "flags", "cause"), [(0.8, (), "only the centre"), (1, ("--transpose",), "swaps")])
def test_steps_that_would_misplace_masks_are_refused(tmp_path, fraction, flags, cause):
    (tmp_path / "config.json").write_text(json.dumps({"crop_pct": fraction, "mean": 0.5, "std": 0.5}))
    source, data = segmenter_file(tmp_path / "m.onnx"), pairs_folder(tmp_path / "data", drawn, counts=(2, 2))
    result = run_json("convert", source, tmp_path / "e.onnx", "--embed-preprocessing", "--data", data, *flags, status=1)
    assert cause in result["error"] and not (tmp_path / "e.onnx").exists()


def test_switches_that_are_given_with_the_data_are_embedded(tmp_path):
    source, data, target = mlp_file(tmp_path / "m.onnx"), bars_file(tmp_path / "d.npz"), tmp_path / "e.onnx"
    flags = ("--data", data, "--normalize", "unit", "--invert", "--transpose")
    run_json("convert", source, target, "--embed-preprocessing", *flags)
    grey = np.load(data)["x_test"][:4]
    expected = outputs(source, (1 - grey.transpose(0, 2, 1).reshape(4, 64) / 255).astype(np.float32))
    np.testing.assert_allclose(outputs(target, grey[..., None].repeat(3, 3)), expected, atol=1e-4)
