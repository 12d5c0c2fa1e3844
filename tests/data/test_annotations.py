"""Pascal VOC, COCO and YOLO annotations, as people really save them."""

import json
import random

import pytest
import torch

import jitkit
from jitkit import JitkitError
from tests.support.data_samples import picture_bytes, write_files
from tests.support.drawn_shapes import CLASSES, annotated_files, coco_document, scenes, voc_text, yolo_text

SIZE = (96, 72)
PICTURE = picture_bytes(next(scenes(1))[0])
BOX = (10, 20, 40, 60, 1)


def boxes_in(split):
    return [split.columns["boxes"].take(row[None])[0, :, :5].round(decimals=2).tolist() for row in split.rows]


def load(folder, files, **options):
    return jitkit.load_data(write_files(folder, files), **options)


@pytest.mark.parametrize("kind", ["voc", "coco", "yolo"])
@pytest.mark.parametrize("seed", range(3))
def test_each_format_gives_the_drawn_boxes(tmp_path, kind, seed):
    size = tuple(random.Random(seed).sample(range(40, 200), 2))
    drawn = {name: list(scenes(11, seed + n, size)) for n, name in enumerate(("train", "val", "test"))}
    data = load(tmp_path, annotated_files(kind, drawn))
    for name, expected in drawn.items():
        split = getattr(data, name)
        assert split.classes == CLASSES
        assert boxes_in(split) == [list(map(list, boxes)) for _, boxes in expected]
        assert torch.equal(split.images.take(split.rows[10:])[0, 0].byte(), first_channel(expected[10][0]))


def first_channel(image):
    return torch.tensor(list(image.getchannel(0).tobytes()), dtype=torch.uint8).reshape(image.size[::-1])


VOC, YOLO = voc_text([BOX], SIZE), yolo_text([BOX], SIZE)
COCO = json.dumps(coco_document([(next(scenes(1))[0], [BOX])]))
NAMES = "names:\n  0: disc\n  1: square\n"
RESPELLED = {
    "UTF-16": {"0.xml": f'<?xml version="1.0" encoding="utf-16"?>{VOC}'.encode("utf-16")},
    "capitals and spaces": {"0.XML": "\ufeff\r\n" + VOC.replace("bndbox", "BndBox").replace(">10<", "> 10,0 <")},
    "a bare ampersand": {"0.xml": VOC.replace("<size>", "<path>R&D</path><size>")},
    "a stale file name": {"0.xml": VOC.replace("<size>", "<filename>old.jpg</filename><size>")},
    "a Windows path": {"coco.json": COCO.replace("0.png", "C:\\\\set\\\\0.PNG").encode("utf-8-sig")},
    "Windows-1252": {"coco.json": COCO.replace("disc", "Bär").encode("cp1252")},
    "ids as text": {"coco.json": COCO.replace('"image_id": 0', '"image_id": "0"')},
    "tabs and commas": {"0.txt": "\r\n" + YOLO.replace(" ", "\t").replace(".", ","), "data.yml": NAMES},
    "comma separated": {"0.txt": YOLO.replace(" ", ","), "classes.txt": "disc\r\nsquare\r\n\r\n"},
    "numbered names": {"0.txt": YOLO, "classes.txt": "0: disc\n1: square\n"},
    "a polygon": {"0.txt": f"1 {10 / 96} {20 / 72} {40 / 96} {30 / 72} {20 / 96} {60 / 72}", "data.yaml": NAMES},
}


@pytest.mark.parametrize("files", RESPELLED.values(), ids=RESPELLED)
def test_other_spellings_read_like_the_clean_one(tmp_path, files):
    split = load(tmp_path, {"0.png": PICTURE, **files}).train
    [[[*box, label]]] = boxes_in(split)
    assert (box, split.classes[int(label)]) == ([10, 20, 40, 60], "square")


def test_empty_and_outside_boxes_are_counted_and_bare_images_are_negatives(tmp_path, caplog):
    boxes = [BOX, (5, 5, 5, 9, 0), (100, 0, 120, 9, 0), (80, 60, 110, 70, 0)]
    split = load(tmp_path, {"0.png": PICTURE, "1.png": PICTURE, "0.xml": voc_text(boxes, SIZE)}).train
    assert boxes_in(split) == [[list(BOX), [80, 60, 96, 70, 0]], []]
    for words in ("Left out 2 box(es)", "1 box(es) reach beyond", "1 image(s) have no annotation"):
        assert words in caplog.text


def test_boxes_follow_an_image_that_was_shrunk_after_it_was_annotated(tmp_path, caplog):
    split = load(tmp_path, {"0.png": PICTURE, "0.xml": voc_text([BOX], (192, 144))}).train
    assert boxes_in(split) == [[[5, 10, 20, 30, 0]]] and "are scaled" in caplog.text


def test_the_lists_of_voc_make_the_splits_and_its_masks_are_no_images(tmp_path):
    files = {f"VOC2012/{place}/{n}.png": PICTURE for n in "abc" for place in ("JPEGImages", "SegmentationClass")}
    files |= {f"VOC2012/Annotations/{n}.xml": VOC for n in "abc"}
    lists = {"trainval": "a\nb\nc", "val": "b", "train": "a\nc", "disc_val": "a 1"}
    data = load(tmp_path, files | {f"VOC2012/ImageSets/Main/{name}.txt": text for name, text in lists.items()})
    assert (len(data.train), data.val.locate(0)) == (2, str(tmp_path / "VOC2012/JPEGImages/b.png"))


def test_data_yaml_places_the_splits_and_keeps_names_as_text(tmp_path):
    files = {f"{place}/images/0.png": PICTURE for place in "ab"} | {f"{place}/labels/0.txt": YOLO for place in "ab"}
    write_files(tmp_path, files | {"d.yaml": "train: /content/x/b/images\nval: [a/images]\nnames: [no, 007]"})
    for path in (tmp_path, tmp_path / "d.yaml"):
        data = jitkit.load_data(path)
        assert data.train.classes == ("no", "007") and data.train.locate(0) == str(tmp_path / "b/images/0.png")
        assert data.val.columns["boxes"].locate(0) == str(tmp_path / "a/labels/0.txt")


def test_class_folders_stay_a_classifiers_data_unless_their_annotations_are_named(tmp_path):
    files = {f"{name}/{name}.png": PICTURE for name in CLASSES} | {f"xml/{name}.xml": VOC for name in CLASSES}
    assert load(tmp_path, files).train.labels.tolist() == [0, 1]
    assert len(boxes_in(jitkit.load_data(tmp_path, labels=tmp_path / "xml").train)) == 2


def test_class_folders_stay_so_beside_a_coco_file_that_names_them(tmp_path):
    files = {"disc/0.png": PICTURE, "square/1.png": PICTURE, "a.json": COCO}
    assert load(tmp_path / "classes", files).train.labels.tolist() == [0, 1]
    assert "boxes" in load(tmp_path / "parts", {"x/0.png": PICTURE, "y/1.png": PICTURE, "a.json": COCO}).train.columns


BAD = {
    "is no valid XML": {"0.xml": VOC[:-9]},
    "entities": {"0.xml": f'<!DOCTYPE a [<!ENTITY b "c">]>{VOC}'},
    "object 1, has 'ten'": {"0.xml": VOC.replace(">10<", ">ten<")},
    "an image called 7": {"0.xml": VOC, "7.xml": VOC},
    "may be about": {"0.xml": VOC, "0.jpg": PICTURE},
    "category_id 9": {"a.json": COCO.replace('"category_id": 2', '"category_id": 9')},
    "lacks 'file_name'": {"a.json": COCO.replace("file_name", "name")},
    "is no valid JSON": {"a.json": COCO[:-9]},
    "is annotated in": {"a.json": COCO, "b.json": COCO},
    "line 2, has the class 2": {"0.txt": YOLO + "2 .5 .5 .1 .1", "data.yaml": NAMES},
    "in pixels": {"0.txt": "0 25 40 30 40"},
    "is no valid YAML": {"0.txt": YOLO, "data.yaml": "names: [a"},
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_annotation_is_refused_with_its_cause(tmp_path, words):
    with pytest.raises(JitkitError, match=words):
        load(tmp_path, {"0.png": PICTURE, **BAD[words]})


def test_a_skipped_annotation_does_not_make_its_image_a_negative(tmp_path):
    files = {"0.png": PICTURE, "1.png": PICTURE, "0.xml": VOC, "1.xml": VOC[:-9]}
    assert boxes_in(load(tmp_path, files, skip_damaged=True).train) == [[[*BOX[:4], 0]]]


def test_an_image_may_keep_an_old_suffix_in_its_stem(tmp_path):
    assert boxes_in(load(tmp_path, {"0.jpg.png": PICTURE, "0.jpg.xml": VOC}).train) == [[[*BOX[:4], 0]]]
