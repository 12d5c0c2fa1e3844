"""Tiny detectors of each layout, on drawn shapes. tools/fixtures/detectors.py makes them."""

import ast
import json
import signal
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import jitkit
from jitkit import JitkitError
from jitkit.core.sections import class_colour
from tests.support.data_samples import write_files
from tests.support.drawn_shapes import CLASSES, annotated_files, coco_document, scenes, shapes_folder
from tests.support.samples import changed, onnx_file, run_json, weights_of

DETECTORS = Path(__file__).parents[3] / "fixtures" / "detectors"
FAST = {"new_head": True, "lr": 1e-2, "schedule": "one-cycle", "val_fraction": 0, "batch_size": 4, "fast": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return jitkit.load_data(shapes_folder(tmp_path_factory.mktemp("shapes")))


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """The saved file of each detector, trained once."""
    folder = tmp_path_factory.mktemp("trained")

    def file(name):
        if not (folder / name).exists():
            jitkit.fit(
                model := jitkit.load(DETECTORS / name),
                shapes.train,
                epochs=9 if name == "yolov5_nms.onnx" else 5,
                **FAST,
            )
            model.save(folder / name)
        return folder / name

    return file


def with_classes(folder, *names):
    files = annotated_files("yolo", {"train": list(scenes(4))})
    return jitkit.load_data(write_files(folder, files | {"data.yaml": f"names: [{', '.join(names)}]"}))


@pytest.mark.parametrize("name", sorted(path.name for path in DETECTORS.iterdir()))
def test_each_layout_learns_drawn_shapes(shapes, trained, name):
    result = jitkit.evaluate(trained(name), shapes.test)
    assert result.metrics["map50"] > 0.5
    assert result.runtime == ("onnxruntime" if name.endswith(".onnx") else "torch")


@pytest.mark.parametrize("name", ["yolov5.pt", "yolov8.pt", "ssd.pt", "yolov5.onnx", "yolov8.onnx", "ssd.onnx"])
def test_no_prior_stride_or_anchor_changes(trained, name):
    """With the last layers at zero, the boxes are the priors alone."""
    boxes = []
    for model in (jitkit.load(DETECTORS / name), jitkit.load(trained(name))):
        for key, parameter in model.named_parameters():
            if key.startswith(("heads.", "sides.", "offsets.")):
                parameter.data.zero_()
        output = model(torch.rand(1, 3, 64, 64))
        boxes.append(output[1] if "ssd" in name else output[:, :4] if "v8" in name else output[..., :4])
    assert torch.equal(*boxes)


def test_the_applications_own_decoder_reads_the_saved_file(trained):
    onnx.checker.check_model(file := trained("yolov5.onnx"), full_check=True)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    names = ast.literal_eval(session.get_modelmeta().custom_metadata_map["names"])
    assert names == dict(enumerate(CLASSES)) and session.get_outputs()[0].shape == [1, 240, 7]
    image, _ = next(scenes(1, 5, (64, 64)))
    pixels = np.float32(image).transpose(2, 0, 1)[None] / 255
    [[rows]] = session.run(None, {session.get_inputs()[0].name: pixels})
    x, y, width, height, objectness, *classes = rows[(rows[:, 4:5] * rows[:, 5:]).max(1).argmax()]
    best = jitkit.predict(file, image)[0].boxes[0]
    expected = np.clip([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 0, 64)
    assert best.box == pytest.approx(expected, abs=1e-3) and best.name == names[np.argmax(classes)]
    assert best.score == pytest.approx(objectness * max(classes), abs=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["yolov5.pt", "yolov8.pt", "yolox.pt", "ssd.pt"])
def test_torch_jit_runs_the_saved_file(trained, name):
    image, files = torch.rand(1, 3, 64, 64), {"config.txt": ""}
    expected = torch.jit.load(trained(name), _extra_files=files)(image)
    torch.testing.assert_close(jitkit.load(trained(name))(image), expected)
    assert not name.startswith("yolov") or json.loads(files["config.txt"]) == {"nc": 2, "names": list(CLASSES)}


def average_precision(truth, found, name, least):
    """COCO's definition, written out."""
    boxes = [[box[:4] for box in image if CLASSES[box[4]] == name] for image in truth]
    ranked = sorted((-b.score, n, b.box) for n, each in enumerate(found) for b in each.boxes if b.name == name)
    total, hits = sum(map(len, boxes)), []
    for _, image, a in ranked:
        shared = [np.prod(np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None)) for b in boxes[image]]
        areas = [(b[2] - b[0]) * (b[3] - b[1]) + (a[2] - a[0]) * (a[3] - a[1]) for b in boxes[image]]
        overlaps = [part / (whole - part) for part, whole in zip(shared, areas, strict=True)]
        hits.append(max(overlaps, default=0) >= least)
        if hits[-1]:
            del boxes[image][np.argmax(overlaps)]
    right = np.cumsum(hits)
    precision = right / np.arange(1, len(hits) + 1)
    return np.mean([precision[right / total >= level].max(initial=0) for level in np.linspace(0, 1, 101)])


@pytest.mark.parametrize("name", ["yolox.onnx", "ssd_nms.onnx"])
def test_the_metrics_are_those_of_the_predictions(shapes, trained, name):
    found, truth = jitkit.predict(trained(name), shapes.test), [boxes for _, boxes in scenes(16, 1)]
    table = [[average_precision(truth, found, c, least) for c in CLASSES] for least in np.linspace(0.5, 0.95, 10)]
    metrics = jitkit.evaluate(trained(name), shapes.test).metrics
    assert metrics == pytest.approx({"map": np.mean(table), "map50": np.mean(table[0])}, abs=1e-6)
    assert jitkit.evaluate(trained(name), shapes.test, runtime="torch").metrics == pytest.approx(metrics, abs=2e-3)


def test_a_crowd_is_neither_missed_nor_wrong(trained, tmp_path):
    drawn = list(scenes(6, 1))
    document, files = coco_document(drawn), annotated_files("coco", {"test": drawn})
    crowd = {"id": 99, "image_id": 0, "category_id": 1, "bbox": [0, 0, 96, 72], "iscrowd": 1}
    plain = jitkit.evaluate(trained("yolox.onnx"), write_files(tmp_path, files))
    (tmp_path / "annotations/instances_test2017.json").write_text(
        json.dumps(document | {"annotations": [*document["annotations"], crowd]})
    )
    crowded = jitkit.evaluate(trained("yolox.onnx"), tmp_path)
    assert crowded.classes[0].samples == plain.classes[0].samples and crowded.metrics["map"] >= plain.metrics["map"]


@pytest.mark.parametrize("resize", ["squash", "crop", "letterbox"])
def test_boxes_follow_their_shapes_through_every_augmentation(shapes, resize):
    from jitkit.modalities.options import Options
    from jitkit.tasks.binding import Binding, bind

    model = jitkit.load(DETECTORS / "yolox.onnx")
    binding, [split] = bind(model, [shapes.test], Options(resize=resize), jitkit.Progress())
    augmenting = Binding(binding.preprocessor.augmented(["crop", "flip", "shift", "rotate"]), binding.task)
    [batch] = augmenting.batches(split, model, 16).epoch(seed=1)
    boxes = [(image, row) for image, rows in zip(batch.inputs[0], batch.targets.in_input, strict=True) for row in rows]
    boxes = [(image, *row[:5].tolist()) for image, row in boxes if row[4] >= 0]
    brightest = [image[:, int((b + d) / 2), int((a + c) / 2)].argmax() for image, a, b, c, d, _ in boxes]
    assert len(boxes) > 15 and brightest == [0 if label else 2 for *_, label in boxes]  # The model takes BGR.


FEWER, MORE = ("Star", "moon"), ("sun", "star", "moon", "ring", "comet")


@pytest.mark.parametrize(
    ("name", "names"), [("yolov5.onnx", MORE), ("yolov5.pt", MORE), ("yolov8.onnx", FEWER), ("yolov8.pt", MORE)]
)
def test_known_classes_keep_their_scores(tmp_path, name, names):
    model, image = jitkit.load(DETECTORS / name), torch.rand(1, 3, 64, 64)
    before = model(image)
    jitkit.fit(model, with_classes(tmp_path, *names), new_head=True, lr=1e-12, epochs=1, freeze_batchnorm=True)
    before, after = (each.mT if "v8" in name else each for each in (before, model(image)))
    star = after.shape[2] - len(names) + [each.lower() for each in names].index("star")
    torch.testing.assert_close(after[..., [0, 1, 2, 3, star]], before[..., [0, 1, 2, 3, -1]])


def test_a_head_of_one_class_grows_again_and_classes_can_be_added(tmp_path):
    model = jitkit.load(DETECTORS / "yolov8.onnx")
    files = annotated_files("voc", {"train": [(image, [(*boxes[0][:4], 0)]) for image, boxes in scenes(4)]})
    jitkit.fit(model, write_files(tmp_path / "one", files), epochs=1, **FAST)
    assert model(torch.rand(1, 3, 64, 64)).shape == (1, 5, 80)
    jitkit.fit(model, with_classes(tmp_path / "more", "sun", "moon"), add_classes=True, epochs=1, **FAST)
    assert model(torch.rand(1, 3, 64, 64)).shape == (1, 7, 80)
    assert model.extra_files["names"] == "{0: 'disc', 1: 'sun', 2: 'moon'}"


def test_an_exported_program_gets_a_new_head(tmp_path):
    jitkit.load(DETECTORS / "yolov8.pt").save(tmp_path / "m.pt2", (torch.rand(1, 3, 64, 64),))
    jitkit.fit(model := jitkit.load(tmp_path / "m.pt2"), with_classes(tmp_path / "d", *"abcde"), epochs=1, **FAST)
    model.save(tmp_path / "tuned.pt2")
    assert torch.export.load(tmp_path / "tuned.pt2").module()(torch.rand(1, 3, 64, 64)).shape == (1, 9, 80)


class Respelled(nn.Module):
    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, x):
        return self.change(self.model(x))


SPELLINGS = {
    "boxes first, in pixels": ("ssd.onnx", lambda y: (y[1] * 64, y[0]), {}),
    "y first": ("ssd.onnx", lambda y: (y[0], y[1][..., [1, 0, 3, 2]]), {}),
    "logits": ("ssd.onnx", lambda y: {"logits": y[0].log() + 3, "boxes": y[1]}, {}),
    "boxes in 0..1": ("yolov8.onnx", lambda y: torch.cat([y[:, :4] / 64, y[:, 4:]], 1), {}),
    "rows without objectness": ("yolov8.onnx", lambda y: y.mT, {"box_layout": "yolo11"}),
    "raw maps too": ("yolov5.onnx", lambda y: (y, [y.new_zeros(len(y), 3, 8, 8, 7)]), {}),
}


@pytest.mark.parametrize(("name", "change", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_of_a_layout_give_the_same_boxes(shapes, trained, name, change, options):
    model = jitkit.load(trained(name))
    result = jitkit.evaluate(Respelled(model, change), shapes.test.subset(slice(6)), **options)
    assert result.metrics == pytest.approx(jitkit.evaluate(model, shapes.test.subset(slice(6))).metrics, abs=1e-3)


def test_the_data_overrules_a_layouts_usual_normalization(shapes, trained):
    raw = nn.Sequential(nn.Conv2d(3, 3, 1, groups=3).requires_grad_(False), jitkit.load(trained("ssd.onnx")))
    raw[0].weight.fill_(1 / 127.5), raw[0].bias.fill_(-1)
    assert jitkit.evaluate(raw, shapes.test, input_shape="1,3,64,64").normalization == "raw"


def test_an_unknown_layout_is_refused_with_what_was_tried(shapes, tmp_path):
    text = """g (float[1, 3, 64, 64] x) => (float[1, 16, 9] y) <int64[3] s = {1, 16, 9}> {
        c = Conv<strides = [16, 16]>(x, w) y = Reshape(c, s) }"""
    with pytest.raises(JitkitError, match=r"(?s)\[1, 16, 9\].*yolox.*yolov5.*yolov8.*ssd.*--box-layout"):
        jitkit.evaluate(onnx_file(tmp_path / "m.onnx", text, w=(9, 3, 1, 1)), shapes.test)


def test_unknown_classes_are_refused_without_a_new_head(shapes):
    with pytest.raises(JitkitError, match=r"does not know: disc\. It knows ring, square, star.*--new-head"):
        jitkit.evaluate(DETECTORS / "yolov5.onnx", shapes.test)


def test_predict_draws_the_boxes_in_the_images_own_pixels(trained, tmp_path):
    image, truth = next(scenes(1, 1))
    image.resize((480, 360)).save(tmp_path / "large.png")
    arguments = ("predict", trained("yolov8.pt"), tmp_path / "large.png", "--min-score", 0.1, "-o", tmp_path / "out")
    [answer] = run_json(*arguments)["predictions"]
    best = answer["boxes"][0]
    assert min(np.abs(np.array(box[:4]) * 5 - best["box"]).max() for box in truth if box[4] == best["label"]) < 40
    assert min(box["score"] for box in answer["boxes"]) >= 0.1
    drawn, (left, top, _, bottom) = Image.open(answer["output"]), best["box"]
    assert drawn.size == (480, 360) and drawn.getpixel((left + 1, (top + bottom) / 2)) == class_colour(best["label"])


def test_the_report_has_each_class_and_the_worst_images(trained, tmp_path):
    data = shapes_folder(tmp_path / "data", "coco", 2, 6, (64, 100))
    run_json("eval", trained("yolox.onnx"), data, "--report", tmp_path / "r.html")
    assert all(word in (tmp_path / "r.html").read_text() for word in ("AP50", *CLASSES, "Truth", "Prediction"))


class OwnLosses(nn.Module):
    """With the names and the calls of torchvision's detectors. It gives the class of the image's left half."""

    def __init__(self):
        super().__init__()
        self.transform, self.head, self.seen = nn.Identity(), nn.Module(), []
        self.head.classification_head = nn.Module()
        self.head.classification_head.cls_logits, self.head.classification_head.num_classes = nn.Linear(3, 6), 6

    def forward(self, images, targets=None):
        head, left = self.head.classification_head, torch.stack([image[:, :, :48].amax((1, 2)) for image in images])
        logits = head.cls_logits(8 * left - 4).view(len(images), head.num_classes)
        if self.training:
            self.seen += [each["boxes"].tolist() for each in targets]
            labels = torch.stack([each["labels"][:1].sum() for each in targets])
            return {"classification": nn.functional.cross_entropy(logits, labels)}, []
        box, best = torch.tensor([[0.0, 0, 48, 72]]), logits.softmax(1).topk(1)
        return {}, [{"boxes": box, "scores": score, "labels": label} for score, label in zip(*best, strict=True)]


def test_a_model_with_its_own_losses_gets_the_boxes_and_counts_classes_from_one(shapes):
    model, truth = OwnLosses(), [boxes for _, boxes in scenes(7, 1)]
    history = jitkit.fit(model, shapes.test.subset(slice(7)), val=shapes.test, new_head=True, lr=0.1, epochs=6)
    assert history.validation.loss < history.initial.loss and model.head.classification_head.num_classes == 3
    assert any(np.allclose(seen, [box[:4] for box in truth[0]], atol=1e-3) for seen in model.seen if seen)
    found = [each.boxes[0] for each in jitkit.predict(model, shapes.test.subset(slice(7)))]
    assert [(box.label, box.name) for box in found] == [(own[0][4] + 1, CLASSES[own[0][4]]) for own in truth]


class StopAt(jitkit.Progress):
    def step(self, epoch, done, total):
        if (epoch, done) == (2, 1):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("more", [{"augment": ["flip", "crop"]}, {"head_only": True}])
def test_a_stopped_run_resumes_to_the_same_bits(shapes, tmp_path, more):
    data, settings = shapes.test, {"new_head": True, "epochs": 2, "batch_size": 4, **more}
    whole, stopped, resumed = (jitkit.load(DETECTORS / "yolov8.pt") for _ in range(3))
    history = jitkit.fit(whole, data, **settings)
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        jitkit.fit(stopped, data, checkpoint_dir=tmp_path, progress=StopAt(), **settings)
    again = jitkit.fit(resumed, data, checkpoint_dir=tmp_path, resume=True, **settings)
    assert not changed(resumed, weights_of(whole))
    assert [(e.loss, e.metrics) for e in again.epochs] == [(e.loss, e.metrics) for e in history.epochs]


def test_a_new_head_trains_faster_than_the_body(shapes, trained):
    before, model = weights_of(jitkit.load(trained("yolox.onnx"))), jitkit.load(trained("yolox.onnx"))
    jitkit.fit(model, shapes.test.subset(slice(2)), new_head=True, epochs=1, schedule="constant", val_fraction=0)
    moved = {name: float((tensor - before[name]).abs().max()) for name, tensor in model.state_dict().items()}
    for name, step in moved.items():
        assert step == pytest.approx(1e-2 if name.startswith(("boxes", "objects", "scores")) else 1e-4, rel=0.05)


def test_the_shares_of_several_processes_give_the_result_of_one(shapes, trained):
    from jitkit.inference.evaluation import accumulate
    from jitkit.modalities.options import Options
    from jitkit.tasks.batches import Shard
    from jitkit.tasks.binding import bind

    model = jitkit.load(trained("yolox.onnx"))
    binding, [split] = bind(model, [shapes.test.subset(slice(7))], Options(), jitkit.Progress())

    def share(*shard):
        batches = binding.batches(split, model, 2, Shard(*shard))
        return accumulate(lambda x: binding.task.forward(model, x), batches.epoch(), binding.task)

    first, *others = (share(rank, 3) for rank in (2, 1, 0))
    first.sums = {name: value + sum(each.sums[name] for each in others) for name, value in first.sums.items()}
    first.records += [record for each in others for record in each.records]
    joined, alone = first.result(), share(0, 1).result()
    assert joined.metrics == pytest.approx(alone.metrics) and joined.loss == pytest.approx(alone.loss, rel=1e-5)
