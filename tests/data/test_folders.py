import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from jitkit.data import pictures
from jitkit.data.reading import load_data, load_images
from jitkit_converters.errors import JitkitError
from tests.support.data_samples import assert_holds, npy_bytes, picture_bytes, pixels_of, sample, write_files

X, _ = sample(4)
PNG = picture_bytes(X[0])
GREY = Image.fromarray(X[0])


def classes(prefix="", names=("cat", "dog")):
    return {f"{prefix}{names[index // 2]}/{index + 9}.png": picture_bytes(image) for index, image in enumerate(X)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prefix", ["", "pets/pets/", "мои фото 写真/"])
def test_class_folders_are_read_in_natural_order(tmp_path, prefix, stream):
    data = load_data(write_files(tmp_path, classes(prefix)), stream=stream)
    assert_holds(data.train, X, [0, 0, 1, 1])
    assert (data.train.classes, data.test, data.train.images.in_memory) == (("cat", "dog"), None, not stream)
    assert data.train.images.name(1).endswith("10.png")


@pytest.mark.parametrize(
    "splits",
    [
        ("train/", "val/", "test/"),
        ("x/Training/", "x/Validation/", "x/TESTING/"),
        ("a_train/a_train/", "valid/", "a_test/"),
    ],
)
def test_splits_number_their_classes_alike(tmp_path, splits):
    files = classes(splits[0]) | classes(splits[1]) | {f"{splits[2]}dog/1.png": PNG}
    data = load_data(write_files(tmp_path, files))
    assert (len(data.train), len(data.val), data.test.labels.tolist()) == (4, 4, [1])
    assert data.test.classes == ("cat", "dog")


def test_a_class_may_be_called_train(tmp_path):
    assert load_data(write_files(tmp_path, classes(names=("bus", "train")))).train.classes == ("bus", "train")


def test_class_folders_may_hold_further_folders(tmp_path):
    split = load_data(write_files(tmp_path, classes(names=("cat/images", "dog/2024/may")))).train
    assert (split.classes, split.labels.tolist()) == (("cat", "dog"), [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("names", "labels", "kept"), [(("10", "7"), [7, 10], None), (("2023", "2024"), [0, 1], ("2023", "2024"))]
)
def test_small_numbers_are_class_numbers(tmp_path, names, labels, kept):
    split = load_data(write_files(tmp_path, classes(names=names))).train
    assert (split.labels[::2].tolist(), split.classes) == (labels, kept)


def test_decomposed_accents_name_the_same_class(tmp_path):
    files = {"train/bär/1.png": PNG, "train/x/1.png": PNG, unicodedata.normalize("NFD", "test/bär/1.png"): PNG}
    assert load_data(write_files(tmp_path, files)).test.classes == ("bär", "x")


def test_clutter_is_passed_over_and_everything_else_is_reported(tmp_path, caplog):
    clutter = {"train/cat/Thumbs.db": b"x", "train/cat/._9.png": b"x", "__MACOSX/train/cat/9.png": b"x"}
    reported = {"train/cat/notes.txt": "x", "train/cover.png": PNG, "extra/1.png": PNG, "test/1.png": PNG}
    data = load_data(write_files(tmp_path, classes("train/") | clutter | reported))
    assert_holds(data.train, X, [0, 0, 1, 1])
    assert [name for name in clutter | reported if name in caplog.text] == list(reported)


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path, {"set/cat/1.png": PNG, "elsewhere/1.png": PNG})
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/up").symlink_to(tmp_path / "set")
    assert load_data(tmp_path / "set").train.labels.tolist() == [0, 1]


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture_bytes(GREY.transpose(Image.Transpose.ROTATE_90), exif=exif)


def shuffled_palette():
    image = Image.fromarray(255 - X[0])
    image.putpalette([255 - value for value in range(256) for _ in range(3)])
    return image


SAME_PICTURE = {
    "a.PNG": PNG,
    "no suffix": PNG,
    "wrong suffix.jpg": PNG,
    "a.bmp": picture_bytes(GREY, "BMP"),
    "a.tiff": picture_bytes(GREY, "TIFF"),
    "a.gif": picture_bytes(GREY, "GIF"),
    "a.webp": picture_bytes(GREY, "WEBP", lossless=True),
    "colour.png": picture_bytes(GREY.convert("RGB")),
    "cmyk.tif": picture_bytes(GREY.convert("CMYK"), "TIFF"),
    "opaque.png": picture_bytes(GREY.convert("RGBA")),
    "white ink on glass.png": picture_bytes(np.dstack([np.full_like(X[0], 255), X[0]])),
    "black ink on glass.png": picture_bytes(np.dstack([X[0] * 0] * 3 + [255 - X[0]])),
    "palette.png": picture_bytes(shuffled_palette()),
    "16 bits.png": picture_bytes(X[0].astype(np.uint16) * 257),
    "16 bits.pgm": picture_bytes(X[0].astype(np.int32) * 257, "PPM"),
    "floats.tif": picture_bytes(X[0].astype(np.float32) / 255, "TIFF"),
    "rotated.png": rotated(),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", SAME_PICTURE)
def test_ordinary_pictures_read_the_same(tmp_path, name, stream):
    split = load_data(write_files(tmp_path, {f"a/{name}": SAME_PICTURE[name], "b/1.png": PNG}), stream=stream).train
    np.testing.assert_allclose(pixels_of(split.images, (1, 6, 6)), X[[0, 0], None], atol=1e-3)


def test_mixed_sizes_are_each_resized(tmp_path):
    wide = np.full((9, 40, 3), (10, 120, 250), np.uint8)
    images = load_data(write_files(tmp_path, classes() | {"emu/1.jpg": picture_bytes(wide, "JPEG")})).train.images
    assert images.shape == (1, 6, 6)
    np.testing.assert_allclose(pixels_of(images, (3, 6, 6))[4].mean((1, 2)), (10, 120, 250), atol=2)


def test_a_large_folder_stays_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MEMORY_BYTES", X.nbytes - 1)
    split = load_data(write_files(tmp_path, classes())).train
    assert not split.images.in_memory
    assert_holds(split, X, [0, 0, 1, 1])


def huge_png():
    chunk = b"IHDR" + struct.pack(">II", 13_000, 13_000) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


BROKEN = {
    "cut short": (classes() | {"dog/bad.png": PNG[:50]}, "bad.png cannot be decoded"),
    "not an image": (classes() | {"dog/bad.jpg": "<html>"}, "bad.jpg is not an image"),
    "too many pixels": (classes() | {"dog/bad.png": huge_png()}, "bad.png claims more than 150,000,000 pixels"),
    "no classes": ({"1.png": PNG, "2.png": PNG}, "have no labels"),
    "splits without classes": ({"train/1.png": PNG, "test/2.png": PNG}, "train have no labels"),
    "empty split": (classes("train/") | {"test/.keep": ""}, "test is empty"),
    "two test folders": (classes("train/") | classes("test_a/") | classes("test_b/"), "several folders for one split"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("files", "message"), BROKEN.values(), ids=BROKEN)
def test_broken_folders_are_explained(tmp_path, files, message):
    with pytest.raises(JitkitError, match=message):
        load_data(write_files(tmp_path, files))


def test_files_folders_and_arrays_join_in_the_order_given(tmp_path):
    write_files(tmp_path, {"z.png": PNG, "some/1.png": picture_bytes(X[1]), "rest.npy": npy_bytes(X[2:] / 255)})
    images = load_images([tmp_path / "z.png", tmp_path / "some", tmp_path / "rest.npy"])
    np.testing.assert_allclose(images.take(torch.tensor([3, 0, 2, 1]), (1, 6, 6)), X[[3, 0, 2, 1], None], atol=1e-3)
    assert [images.name(index) for index in (1, 3)] == [
        str(tmp_path / "some/1.png"),
        f"{tmp_path / 'rest.npy'}, image 1",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_pixel_max_is_the_stored_white_of_a_16_bit_file(tmp_path, stream):
    Image.fromarray(np.full((4, 4), 819, np.uint16)).save(tmp_path / "scan.png")
    images = load_images(tmp_path, pixel_max=4095, stream=stream)
    np.testing.assert_allclose(images.take(torch.arange(1), (1, 4, 4)) / images.white, 0.2, rtol=1e-6)
