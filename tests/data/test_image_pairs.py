"""Masks and target images, in the ways that people save them."""

import numpy as np
import pytest
import torch
from PIL import Image

import jitkit
from jitkit.data.masks import MASK, VOID
from tests.support.data_samples import picture_bytes, write_files
from tests.support.shapes import drawn

COLOURS = np.array([(0, 0, 0), (0, 90, 200), (250, 20, 0)], np.uint8)
IMAGE = picture_bytes(drawn(0)[0], "JPEG")


def with_palette(places, colours):
    image = Image.fromarray(places.astype(np.uint8)).convert("P")
    image.putpalette(colours.flatten().tolist())
    return image


def own_palette(mask, random):
    order = random.permutation(3)
    return with_palette(order.argsort()[mask], COLOURS[order])


def with_alpha(colours, alpha):
    return np.dstack([colours, alpha * 255]).astype(np.uint8)


SPELLINGS = {
    "grey": lambda mask, random: mask,
    "grey as RGB": lambda mask, random: np.dstack([mask] * 3),
    "16 bits": lambda mask, random: mask.astype(np.uint16),
    "palette": lambda mask, random: with_palette(mask, COLOURS[::-1]),
    "a palette of its own": own_palette,
    "colours": lambda mask, random: COLOURS[mask],
    "colours on glass": lambda mask, random: with_alpha(np.where(mask[..., None], COLOURS[mask], 77), mask > 0),
    "shades": lambda mask, random: np.array([0, 128, 255], np.uint8)[mask],
}
OF_TWO = {
    "white": lambda mask: picture_bytes(mask * 255),
    "one bit": lambda mask: picture_bytes(mask > 0),
    "JPEG": lambda mask: picture_bytes(mask * 255, "JPEG", quality=90),
    "black ink": lambda mask: picture_bytes(with_alpha(np.zeros((*mask.shape, 3)), mask)),
}


def folder(root, masks, **more):
    files = {f"masks/{n}.png": mask for n, mask in enumerate(masks)}
    return write_files(root, files | {f"images/{n}.jpg": IMAGE for n in range(len(masks))} | more)


def masks_of(split):
    return torch.stack(split.columns[MASK].take(split.rows)).numpy()


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_classes(tmp_path, name, stream):
    random = np.random.default_rng(0)
    masks = random.integers(0, 3, (5, 24, 32), np.uint8)
    masks[0] = 0
    folder(tmp_path, [picture_bytes(SPELLINGS[name](mask, random)) for mask in masks])
    np.testing.assert_array_equal(masks_of(jitkit.load_data(tmp_path, stream=stream).train), masks)


@pytest.mark.parametrize("name", OF_TWO)
def test_black_and_white_are_two_classes(tmp_path, name):
    masks = [(drawn(seed)[1] == 2).astype(np.uint8) for seed in range(3)]
    np.testing.assert_array_equal(
        masks_of(jitkit.load_data(folder(tmp_path, [*map(OF_TWO[name], masks)])).train), masks
    )


@pytest.mark.parametrize("names", ["sky\nroad\ncar\n", "\ufeffid;name\r\n0;sky\r\n2;car\r\n\r\n1;road\r\n255;void\r\n"])
def test_255_is_void_among_named_numbers(tmp_path, names):
    mask = drawn(0)[1]
    mask[0] = 255
    split = jitkit.load_data(folder(tmp_path, [picture_bytes(mask)], **{"classes.txt": names})).train
    assert split.classes == ("sky", "road", "car")
    np.testing.assert_array_equal(masks_of(split)[0], np.where(mask == 255, VOID, mask.astype(int)))


@pytest.mark.parametrize(
    "line",
    ["{0},{1},{2},{3}", "{0},{1}.0,{2}.0,{3}.0", "{1} {2} {3}\t{0}", "{0}:{1},{2},{3}::", '"{0}";"{1}";"{2}";"{3}"'],
)
def test_a_list_names_and_orders_the_colours(tmp_path, line):
    rows = [("name", "r", "g", "b"), ("car", *COLOURS[2]), ("Void", *COLOURS[0]), ("road", *COLOURS[1])]
    mask, names = drawn(0)[1], "\n".join(line.format(*row) for row in rows)
    split = jitkit.load_data(folder(tmp_path, [picture_bytes(COLOURS[mask])], **{"class_dict.csv": names})).train
    assert split.classes == ("car", "road")
    np.testing.assert_array_equal(masks_of(split)[0], np.array([VOID, 1, 0])[mask])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/images/{}.jpg", "{}/masks/{}.png"),
        ("Images/{}/{}.JPG", "Masks/{}/{}_mask.PNG"),
        ("set/{}_images/city/{}.jpg", "set/{}_labels/city/{}.png"),
    ],
)
def test_files_are_paired_in_any_usual_layout(tmp_path, image, mask):
    for split, stems in (("train", (1, 2, 10)), ("val", (1,))):
        for n in stems:
            write_files(tmp_path, {image.format(split, n): IMAGE, mask.format(split, n): picture_bytes(drawn(n)[1])})
    data = jitkit.load_data(tmp_path)
    np.testing.assert_array_equal(masks_of(data.train), [drawn(n)[1] for n in (1, 2, 10)])
    assert len(data.val) == 1


def test_a_class_without_a_colour_is_not_taken_as_void(tmp_path):
    names = {"class_dict.csv": "name,r,g,b\nsky,n/a,0,0\nroad,0,90,200\n"}
    with pytest.raises(jitkit.JitkitError, match="no colour in 'sky,,0,0'"):
        jitkit.load_data(folder(tmp_path, [picture_bytes(COLOURS[drawn(0)[1]])], **names))


def test_damaged_and_lone_files_are_named_or_left_out(tmp_path):
    masks = [picture_bytes(drawn(seed)[1]) for seed in range(4)]
    folder(tmp_path, masks, **{"masks/0.png": masks[0][:50], "images/2.jpg": b"", "images/9.jpg": IMAGE})
    with pytest.raises(jitkit.JitkitError, match=r"9.jpg has no mask(.|\n)*--skip-damaged"):
        jitkit.load_data(tmp_path)
    split = jitkit.load_data(tmp_path, skip_damaged=True).train
    np.testing.assert_array_equal(masks_of(split), [drawn(1)[1], drawn(3)[1]])


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([picture_bytes(drawn(0)[1], "JPEG")], "is a JPEG file"),
        ([picture_bytes(drawn(0)[0])], "colours"),
        ([picture_bytes(drawn(0)[1].T)], "do not show the same area"),
        ([picture_bytes(drawn(0)[1] // 2 * white) for white in (1, 255)], "with 1 and .* with 255"),
    ],
)
def test_masks_that_would_be_misread_are_refused(tmp_path, masks, message):
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.load_data(folder(tmp_path, masks))


@pytest.mark.parametrize("line", ["{3},{2},{1},{0}", "{0};{1};{2};{3};{4}", "{4}\t{1}\t{0}\t{2}\t{3}"])
@pytest.mark.parametrize("spelling", ["colours", "palette"])
def test_colours_are_named_by_the_header_whatever_their_places_in_a_palette(tmp_path, line, spelling):
    rows = [("name", "R", "G", "B", "id"), ("car", *COLOURS[2], 0), ("sky", *COLOURS[0], 1), ("road", *COLOURS[1], 2)]
    mask, names = drawn(0)[1], "My classes\n\n" + "\n".join(line.format(*row) for row in rows)
    stored = COLOURS[mask] if spelling == "colours" else with_palette(mask, COLOURS)
    split = jitkit.load_data(folder(tmp_path, [picture_bytes(stored)], **{"class_dict.csv": names})).train
    assert split.classes == ("car", "sky", "road")
    np.testing.assert_array_equal(masks_of(split)[0], np.array([1, 2, 0])[mask])


def test_split_folders_may_have_a_year(tmp_path):
    for split in ("train2017", "val2017"):
        write_files(tmp_path, {f"images/{split}/0.jpg": IMAGE, f"masks/{split}/0.png": picture_bytes(drawn(0)[1])})
    data = jitkit.load_data(tmp_path)
    assert (len(data.train), len(data.val)) == (1, 1)
