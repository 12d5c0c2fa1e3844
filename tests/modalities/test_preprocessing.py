import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import jitkit
from jitkit.core.state import metadata_of
from jitkit.modalities.options import Options

QUICK = {"epochs": 1, "lr": 1e-3, "val_fraction": 0}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
PROCESSOR = {
    "do_resize": True,
    "size": {"shortest_edge": 20},
    "do_center_crop": True,
    "crop_size": {"height": 16, "width": 16},
    "resample": 3,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.4],
}


def classifier(folder, shape="3, 16, 16", files=(), **metadata):
    """Its three scores are the brightest values of three filters."""
    graph = f"""<ir_version: 8, opset_import: ["": 17]> g (float[N, {shape}] x) => (float[N, 3] y) {{
        c = Conv(x, w)
        p = GlobalMaxPool(c)
        y = Flatten(p) }}"""
    model = onnx.parser.parse_model(graph)
    weight = np.random.default_rng(0).normal(size=(3, int(shape[0]), 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, folder / "model.onnx")
    for name, content in dict(files).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / "model.onnx"


def tensor_of(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255


TIMM = {
    "input_size": [3, 16, 16],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.4],
}


@pytest.mark.parametrize("files", [{"preprocessor_config.json": PROCESSOR}, {"config.json": {"pretrained_cfg": TIMM}}])
def test_a_configuration_gives_what_pillow_would(tmp_path, files):
    [fed] = jitkit.preprocess(classifier(tmp_path, "3, H, W", files), PHOTO)
    mean, std = (torch.tensor(PROCESSOR[key])[:, None, None] for key in ("image_mean", "image_std"))
    expected = tensor_of(PHOTO.resize((28, 20), Image.Resampling.BICUBIC).crop((6, 2, 22, 18)))
    torch.testing.assert_close(fed * std + mean, expected, atol=1.5 / 255, rtol=0)


@pytest.mark.parametrize(
    "content", [PROCESSOR, "{", "[" * 9999, {"image_mean": "x", "image_std": 0}, {"crop_size": 1e99, "size": []}]
)
def test_a_configuration_that_is_damaged_or_for_another_model_is_passed_over(tmp_path, content):
    path = classifier(tmp_path, "1, 16, 16", {"preprocessor_config.json": content})
    with pytest.warns(UserWarning, match="Passed over .*preprocessor_config.json"):
        [fed] = jitkit.preprocess(path, PHOTO)
    assert torch.equal(fed, jitkit.preprocess(path, PHOTO, normalize="unit", config=False)[0])


def test_the_record_repeats_all_that_shaped_the_inputs(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 17, (6, 10, 20, 3), np.uint8)
    reading, feeding = (
        {"pixel_max": 16, "invert": True, "transpose": True},
        {"resize": "letterbox", "channel_order": "bgr"},
    )
    model = jitkit.load(classifier(tmp_path))
    [expected] = jitkit.preprocess(model, pixels, normalize="signed", **reading, **feeding)
    jitkit.fit(model, jitkit.from_arrays(pixels, [0, 1, 2] * 2, **reading), normalize="signed", **feeding, **QUICK)
    model.save(tmp_path / "tuned.onnx")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    for inputs in (pixels, jitkit.from_arrays(pixels, [0] * 6), jitkit.from_arrays(pixels, [0] * 6, **reading)):
        assert torch.equal(jitkit.preprocess(tmp_path / "tuned.onnx", inputs)[0], expected)
    assert torch.equal(jitkit.preprocess(model, pixels, channel_order="rgb")[0], expected.flip(1))
    torch.testing.assert_close(jitkit.preprocess(model, pixels, invert=False)[0][..., 4:12], -expected[..., 4:12])
    torch.testing.assert_close(jitkit.preprocess(model, pixels * np.float32(255 / 16))[0], expected)


def test_a_record_of_version_1_outranks_a_configuration(tmp_path):
    record = {"version": 1, "normalization": {"name": "unit", "mean": [0], "std": [1]}, "input_shape": [3, 8, 8]}
    path = classifier(tmp_path, "3, H, W", {"preprocessor_config.json": PROCESSOR}, jitkit=json.dumps(record))
    expected = tensor_of(PHOTO.resize((8, 8), Image.Resampling.BILINEAR))
    torch.testing.assert_close(jitkit.preprocess(path, PHOTO)[0], expected, atol=1.5 / 255, rtol=0)


def test_a_wrapper_is_fed_as_its_model_and_keeps_a_record(tmp_path):
    inner = jitkit.load(classifier(tmp_path, files={"preprocessor_config.json": PROCESSOR}))
    wrapper = nn.Sequential(inner, nn.Linear(3, 2))
    assert torch.equal(jitkit.preprocess(wrapper, PHOTO)[0], jitkit.preprocess(inner, PHOTO)[0])
    jitkit.fit(wrapper, jitkit.from_arrays(np.stack([PHOTO] * 2), ["a", "b"]), channel_order="bgr", **QUICK)
    assert metadata_of(wrapper).classes == ("a", "b")
    assert torch.equal(jitkit.preprocess(wrapper, PHOTO)[0], jitkit.preprocess(inner, PHOTO, channel_order="bgr")[0])


def test_with_a_free_size_an_answer_does_not_depend_on_the_other_images(tmp_path):
    path, images = classifier(tmp_path, "3, H, W"), [PHOTO, PHOTO.resize((20, 30)), PHOTO.rotate(180)]
    alone = [jitkit.predict(path, image)[0].score for image in images]
    assert [each.score for each in jitkit.predict(path, images)] == pytest.approx(alone)


NAMES = ["owl", "cat", "dog"]
STATED = [
    {"files": {"config.json": {"id2label": {"2": "dog", "0": "owl", "1": "cat"}}}},
    {"files": {"labels.txt": "owl\r\ncat\r\ndog\r\n\r\n", "config.json": {"id2label": {"0": "a", "1": "b"}}}},
    {"names": "{0: 'owl', 1: 'cat', 2: 'dog'}"},
]


@pytest.mark.parametrize("stated", STATED)
def test_stated_class_names_number_the_data(tmp_path, stated):
    path, pixels = classifier(tmp_path, **stated), np.random.default_rng(1).integers(0, 256, (12, 16, 16, 3), np.uint8)
    answers = jitkit.predict(path, pixels)
    assert [each.name for each in answers] == [NAMES[each.label] for each in answers]
    for labels in ([each.label for each in answers], [each.name.title() for each in answers]):
        assert jitkit.evaluate(path, jitkit.from_arrays(pixels, labels), normalize="unit").accuracy == 1
    with pytest.warns(UserWarning, match="passed over"):
        assert jitkit.evaluate(path, jitkit.from_arrays(pixels, ["x", "y"] * 6)).samples == 12


def test_a_checkpoint_from_before_resize_keeps_its_choices():
    options = Options().resuming({"--normalize": "mnist", "--input-shape": [1, 28, 28]})
    assert (options.normalize, options.input_shape, options.config) == ("mnist", (1, 1, 28, 28), False)


def test_statistics_outrank_accuracy_on_digits_of_another_kind(shared):
    """Coarse digits that fill their frame score a little better with a wrong scaling."""
    test = jitkit.load_data(shared / "data/mnist").test
    coarse = nn.functional.interpolate(test.images.take(torch.arange(256))[..., 4:24, 5:23].float(), 8, mode="area")
    split = jitkit.from_arrays(coarse, test.labels[:256])
    assert jitkit.evaluate(shared / "models/mnist_onnx2c_bn.onnx", split).normalization == "unit"
