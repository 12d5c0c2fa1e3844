import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional

import jitkit
from jitkit.modalities.image.layout import Layout
from jitkit.modalities.image.normalization import PRESETS
from tests.support.samples import (
    DIGITS,
    bars,
    bars_split,
    changed,
    digits_twin,
    mlp_file,
    mlp_twin,
    onnx_file,
    weights_of,
)


def test_all_metrics_equal_a_count_by_hand_and_nothing_changes():
    images, labels = bars(70, 10, 28)
    model = jitkit.load(DIGITS).train()
    before = weights_of(model)
    result = jitkit.evaluate(model, jitkit.from_arrays(images, labels), batch_size=32, normalize="unit", top_k=3)
    logits = digits_twin()(images / 255).detach()
    said = logits.argmax(1)
    confusion = torch.zeros(10, 10).index_put_((labels, said), torch.ones(70), accumulate=True)
    assert (result.samples, result.accuracy) == (70, int((said == labels).sum()) / 70)
    assert result.loss == pytest.approx(float(functional.cross_entropy(logits, labels)), rel=1e-5)
    assert result.top_k_accuracy == int((logits.topk(3).indices == labels[:, None]).sum()) / 70
    assert torch.equal(torch.tensor(result.confusion).float(), confusion)
    for k, item in enumerate(result.classes):
        assert item.recall == pytest.approx(float(confusion[k, k] / 7))
        assert item.precision == (pytest.approx(float(confusion[k, k] / confusion[:, k].sum())) if k in said else None)
    assert result.mistakes[0].position == int(functional.cross_entropy(logits, labels, reduction="none").argmax())
    assert model.training and not changed(model, before)


@pytest.mark.parametrize("ending", ["Identity", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("runtime", "batch"), [("torch", "N"), ("auto", 1), ("auto", 4)])
def test_the_loss_is_that_of_the_logits(tmp_path, ending, runtime, batch):
    path, (images, labels) = mlp_file(tmp_path / "m.onnx", ending=ending, batch=batch), bars(30)
    result = jitkit.evaluate(path, jitkit.from_arrays(images, labels), normalize="unit", runtime=runtime)
    expected = functional.cross_entropy(mlp_twin(jitkit.load(path).state_dict(), images / 255), labels)
    assert result.loss == pytest.approx(float(expected), rel=1e-4)
    assert (result.runtime, result.device) == ("torch" if runtime == "torch" else "onnxruntime", "cpu")


def test_logits_survive_a_softmax_that_rounds_to_zero(tmp_path):
    model, (images, labels) = jitkit.load(mlp_file(tmp_path / "m.onnx", ending="Softmax")), bars(30)
    expected = functional.cross_entropy(mlp_twin(model.state_dict(), images.float()), labels)
    assert expected > 100
    result = jitkit.evaluate(model, jitkit.from_arrays(images, labels), normalize="raw")
    assert result.loss == pytest.approx(float(expected), rel=1e-5)


def test_onnxruntime_gets_the_weights_that_a_loaded_model_has_now(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    model.w2.data *= -3
    ours, theirs = (jitkit.evaluate(model, bars_split(), normalize="unit", runtime=r) for r in ("torch", "onnxruntime"))
    assert theirs.loss == pytest.approx(ours.loss, rel=1e-5)


def test_channels_last_images_are_transposed_not_reshaped(tmp_path):
    text = "g (float[N, 6, 5, 3] x) => (float[N, 4] y) { f = Flatten(x) y = MatMul(f, w) }"
    path = onnx_file(tmp_path / "m.onnx", text, w=(90, 4))
    images = np.random.default_rng(0).integers(256, size=(9, 6, 5, 3), dtype=np.uint8)
    x = ((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    logits = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]
    predictions = jitkit.predict(path, images, normalize="imagenet", runtime="torch")
    assert [item.label for item in predictions] == logits.argmax(1).tolist()
    assert [item.score for item in predictions] == pytest.approx(torch.tensor(logits).softmax(1).amax(1).tolist(), 1e-4)


@pytest.mark.parametrize(
    ("name", "black", "white"), [("raw", 0, 255), ("unit", 0, 1), ("signed", -1, 1), ("mnist", -0.4242, 2.8215)]
)
def test_bytes_and_floats_are_normalised_alike(name, black, white):
    for pixels, top in ((torch.tensor([0, 255], dtype=torch.uint8), 255), (torch.tensor([0.0, 1.0]), 1)):
        assert Layout((2,), (1, 1, 2)).arranged(pixels.reshape(1, 1, 1, 2), top, PRESETS[name])[
            0
        ].tolist() == pytest.approx([black, white], abs=1e-4)


@pytest.mark.parametrize(("name", "normalize"), [("digits_traced.pt", "unit"), ("mnist_burn_bn.onnx", "mnist")])
def test_auto_finds_the_normalisation_that_a_model_was_trained_with(shared, name, normalize):
    split = jitkit.load_data(shared / "data" / "mnist" / "t10k-images-idx3-ubyte.gz").train.subset(slice(300))
    assert jitkit.evaluate(shared / "models" / name, split).normalization == normalize


def test_without_a_hint_from_the_labels_auto_follows_the_first_batchnorm():
    images, labels = bars(64)
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(1, momentum=1), torch.nn.Flatten(), torch.nn.Linear(64, 4))
    model(images / 127.5 - 1)
    assert jitkit.evaluate(model, jitkit.from_arrays(images, labels[torch.randperm(64)])).normalization == "signed"


def test_a_model_with_no_stored_shape_gets_a_usual_one_that_keeps_the_batch():
    class Viewing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.view(-1, 784))

    model, (images, labels) = Viewing(784, 4), bars(12, side=56)
    result = jitkit.evaluate(model, jitkit.from_arrays(images, labels), normalize="unit")
    assert result.samples == 12
    assert (
        result.loss
        == jitkit.evaluate(model, jitkit.from_arrays(images, labels), normalize="unit", input_shape=(1, 784)).loss
    )


def test_of_several_outputs_the_one_with_a_score_for_each_class_is_used():
    class Pair(torch.nn.Linear):
        def forward(self, x):
            return x.flatten(1), super().forward(x.flatten(1))

    model, (images, labels) = Pair(64, 4), bars(12)
    expected = functional.cross_entropy(model(images / 255)[1], labels).item()
    assert jitkit.evaluate(model, jitkit.from_arrays(images, labels), normalize="unit").loss == pytest.approx(expected)


def test_outputs_that_are_nan_count_as_wrong(tmp_path):
    model = jitkit.load(mlp_file(tmp_path / "m.onnx"))
    model.b2.data[0] = torch.nan
    with pytest.warns(UserWarning, match="NaN for 96 samples"):
        assert jitkit.evaluate(model, bars_split(), normalize="unit").accuracy == 0


def test_images_that_do_not_fit_and_labels_beyond_the_outputs_are_refused(tmp_path):
    text = "g (float[N, 10] x) => (float[N, 4] y) { y = MatMul(x, w) }"
    with pytest.raises(jitkit.JitkitError, match="Images of 1 x 8 x 8 do not fit"):
        jitkit.evaluate(onnx_file(tmp_path / "m.onnx", text, w=(10, 4)), bars_split())
    with pytest.raises(jitkit.JitkitError, match=r"label 4 at .*--new-head"):
        jitkit.evaluate(mlp_file(tmp_path / "m.onnx"), bars_split(classes=5))


KNOWN = [
    ("reference_untrained.pt", "unit", 6.70),
    ("digits_scripted.pt", "unit", 98.45),
    ("digits_traced.pt", "unit", 98.45),
    ("digits_frozen.pt", "unit", 98.45),
    ("mnist_scripted_tuple.ts", "mnist", 93.73),
    ("mnist_zoo7.onnx", "unit", 98.90),
    ("mnist_zoo12.onnx", "unit", 98.90),
    ("mnist_burn_bn.onnx", "mnist", 99.16),
    ("mnist_onnxmlir.onnx", "mnist", 92.54),
    ("mnist_rten_external/mnist.onnx", "mnist", 94.66),
    ("mnist_omlt_mlp.onnx", "unit", 97.81),
    ("mnist_onnx2c_bn.onnx", "unit", 91.89),
    ("mnist_keras2onnx_nhwc.onnx", "unit", 98.04),
]


@pytest.mark.parametrize(("name", "normalize", "percent"), KNOWN)
def test_real_classifiers_have_their_known_accuracy(shared, name, normalize, percent):
    images = shared / "data" / "mnist" / "t10k-images-idx3-ubyte.gz"
    result = jitkit.evaluate(shared / "models" / name, images, normalize=normalize)
    assert (result.samples, result.accuracy * 100) == (10_000, pytest.approx(percent, abs=0.03))


def test_one_colour_image_and_a_list_of_images_are_predicted_as_a_batch_is():
    images = bars(2, 10, 28)[0][:, 0].numpy()
    colour = np.stack([images[0]] * 3, -1)
    expected = [item.score for item in jitkit.predict(DIGITS, images, normalize="unit")]
    for given, count in ((colour, 1), (Image.fromarray(colour), 1), (list(images), 2)):
        scores = [item.score for item in jitkit.predict(DIGITS, given, normalize="unit")]
        assert scores == pytest.approx(expected[:count], abs=0.01)
