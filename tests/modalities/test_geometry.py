import numpy as np
import pytest
import torch
from PIL import Image

import jitkit
from jitkit.data import pictures
from jitkit.data.sources import unlabelled
from jitkit.modalities.image.layout import Layout
from jitkit.modalities.image.normalization import PRESETS
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.modalities.image.resize import Resize

RULES = [Resize(), Resize("crop", 0.875), Resize("letterbox", fill=0), Resize("letterbox", fill=0, centered=False)]
SIZES, BOXES = [(90, 140), (150, 80)], torch.tensor([[55.0, 30, 85, 55], [25, 60, 50, 95]])


def feeding(resize=RULES[0], shape=(3, 48, 64)):
    return ImagePreprocessor(Layout(shape, shape), PRESETS["unit"], resize)


def masks():
    made = [torch.zeros(1, *size, dtype=torch.long) for size in SIZES]
    for mask, (x1, y1, x2, y2) in zip(made, BOXES.long().tolist(), strict=True):
        mask[:, y1:y2, x1:x2] = 1
    return made


def box_of(mask):
    ys, xs = mask.nonzero().T
    return torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()


@pytest.mark.parametrize("names", [(), ("shift", "flip"), ("flip", "crop"), ("rotate", "shift", "crop", "flip")])
@pytest.mark.parametrize("resize", RULES, ids=str)
def test_boxes_and_masks_lie_where_the_pixels_went(resize, names):
    split = unlabelled([Image.fromarray(mask[0].byte().numpy() * 255) for mask in masks()])
    preprocessor, generator = feeding(resize).augmented(names), torch.Generator().manual_seed(1)
    prepared = preprocessor(preprocessor.load(split, torch.arange(2)), lambda n: torch.rand(2, n, generator=generator))
    bright, geometry = prepared.inputs[0][:, 0] > 0.5, prepared.geometry
    boxes = geometry.boxes_to_input(BOXES, torch.arange(2))
    torch.testing.assert_close(boxes, torch.stack([box_of(each) for each in bright]), atol=1.2, rtol=0)
    carried = geometry.maps_to_input(masks(), nearest=True, fill=255)
    assert carried.dtype == torch.long and ((carried[:, 0] == 1) != bright).sum() < 0.08 * bright.sum()
    for index, mask in enumerate(masks()):
        back = geometry.map_to_image(prepared.inputs[0][index, :1], index, fill=0) > 0.5
        assert (back != mask).sum() < 0.1 * mask.sum()
    if "rotate" not in names:
        torch.testing.assert_close(geometry.boxes_to_image(boxes, torch.arange(2)), BOXES, atol=1e-3, rtol=0)


def test_a_letterboxs_padding_is_void_at_any_stride():
    preprocessor = feeding(Resize("letterbox", centered=False))
    prepared = preprocessor(preprocessor.load(unlabelled(np.zeros((1, 24, 64), np.uint8)), torch.arange(1)))
    assert prepared.inputs[0][0, 0, 23:25, 0].tolist() == pytest.approx([0, 114 / 255])
    carried = prepared.geometry.maps_to_input(torch.ones(1, 1, 3, 8), (6, 8), nearest=True, fill=255)
    assert carried[0, 0, :, 0].tolist() == [1, 1, 1, 255, 255, 255]


def test_color_changes_each_image_within_black_and_white():
    pixels, preprocessor = torch.rand(4, 3, 48, 64) * 255, feeding().augmented(["color"])
    [changed] = preprocessor((pixels, 255.0, torch.tensor([[48, 64]] * 4)), lambda n: torch.rand(4, n)).inputs
    assert 0 <= changed.min() < changed.max() <= 1 and ((changed - pixels / 255).abs().amax((1, 2, 3)) > 0.005).all()


def test_photos_are_decoded_once(tmp_path, monkeypatch):
    for number, size in enumerate(SIZES):
        Image.new("RGB", size, (number, 9, 9)).save(tmp_path / f"{number}.png")
    monkeypatch.setattr(pictures, "MEMORY_BYTES", 1)
    split, preprocessor = unlabelled(tmp_path), feeding()
    first = preprocessor.load(split, torch.arange(2))[0]
    (tmp_path / "0.png").unlink()
    assert torch.equal(preprocessor.augmented(["flip"]).load(split, torch.tensor([1, 0]))[0], first.flip(0))


@pytest.mark.parametrize(("name", "usual"), [("flowers", ("crop", "flip")), ("fashion-mnist", ()), ("mnist", ())])
def test_only_photos_are_usually_augmented(shared, name, usual):
    split = jitkit.load_data(shared / "data" / name).test
    assert feeding(shape=(3, 64, 64)).usual_augmentations(split) == usual
